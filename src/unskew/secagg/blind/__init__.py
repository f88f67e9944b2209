"""Counts over the federation that are compared with a threshold, and never opened."""
