"""The methods: parts, presets, and the Flower strategies that run them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unskew.strategies.flower import (
        FedAdam,
        FedAvg,
        FedAvgM,
        FedYogi,
        MethodStrategy,
        to_record,
        to_state_dict,
    )

__all__ = ["FedAdam", "FedAvg", "FedAvgM", "FedYogi", "MethodStrategy", "to_record", "to_state_dict"]


def __getattr__(name: str) -> Any:
    """Import on first use: checking a job imports this package, and must not wait for torch or Flower."""
    if name in __all__:
        return getattr(import_module(f"{__name__}.flower"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
