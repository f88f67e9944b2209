"""Trying a model before anyone waits for it: its size, its first run and its behaviour."""
