"""Gradient-boosted trees that need nothing but sums over rows."""
