"""Generalised linear models and Cox regression, by Newton steps over summed scores."""
