"""Fitting made-up rows to the gradients of `linear` and `mlp`."""
