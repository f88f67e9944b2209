"""Trying a model before anyone waits for it: its size and its first run."""
