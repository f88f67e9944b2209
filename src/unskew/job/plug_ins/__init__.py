"""A user's own parts of a method: how they are imported, and how their answers are checked."""
