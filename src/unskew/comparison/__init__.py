"""Several methods on the same splits, initial model and budget, over several seeds."""

from unskew.comparison.run import compare

__all__ = ["compare"]
