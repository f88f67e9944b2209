"""Analyses that train no network: tables, curves and regressions, exact, from masked sums."""
