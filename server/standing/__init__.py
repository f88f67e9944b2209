"""A server that stays: it takes jobs from operators, and runs them one at a time."""
