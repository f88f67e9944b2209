"""Kaplan-Meier curves on a grid with five events or more in each step, and the log-rank test by site."""
