"""The methods: the base classes of their parts, and the Flower strategies that run them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unskew.flower import FedAdam, FedAvg, FedAvgM, FedYogi, MethodStrategy
    from unskew.strategies.flower.weights import to_record, to_state_dict
    from unskew.strategies.parts.corrections import Correction, Steer
    from unskew.strategies.parts.curricula import Curriculum
    from unskew.strategies.parts.loops import Epochs, Gradient, Loop, Summed
    from unskew.strategies.parts.objectives import Objective
    from unskew.strategies.parts.optimizers import Optimizer
    from unskew.strategies.parts.weightings import Weighting
    from unskew.strategies.robust.preaggregators import Pre
    from unskew.strategies.robust.rules import Rule

__all__ = [
    "Correction", "Curriculum", "Epochs", "FedAdam", "FedAvg", "FedAvgM", "FedYogi", "Gradient", "Loop",
    "MethodStrategy", "Objective", "Optimizer", "Pre", "Rule", "Steer", "Summed", "Weighting", "to_record",
    "to_state_dict",
]  # fmt: skip

_HOMES = {
    "unskew.flower": ("FedAdam", "FedAvg", "FedAvgM", "FedYogi", "MethodStrategy"),
    ".flower.weights": ("to_record", "to_state_dict"),
    ".parts.corrections": ("Correction", "Steer"),
    ".parts.curricula": ("Curriculum",),
    ".parts.loops": ("Epochs", "Gradient", "Loop", "Summed"),
    ".parts.objectives": ("Objective",),
    ".parts.optimizers": ("Optimizer",),
    ".parts.weightings": ("Weighting",),
    ".robust.preaggregators": ("Pre",),
    ".robust.rules": ("Rule",),
}


def __getattr__(name: str) -> Any:
    """Import on first use: checking a job imports this package, and must not wait for torch or Flower."""
    for home in (home for home, names in _HOMES.items() if name in names):
        return getattr(import_module(home, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
