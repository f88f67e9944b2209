"""Exact sums over the sites that show nobody one site's numbers."""
