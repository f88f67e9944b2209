"""A site that stays: it judges each job that the server offers, and takes part in those it agrees to."""
