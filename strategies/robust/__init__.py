"""Aggregation that withstands lying sites, and the attacks that simulations try on it."""
