"""Federated learning that still works when the sites' data is skewed."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Flower reads these when it is imported; unskew calls no host that the user did not name.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"

if TYPE_CHECKING:
    from unskew.errors import InputError, RunError
    from unskew.job import Job
    from unskew.server.transport.local_grid import LocalGrid
    from unskew.simulation.run import simulate
    from unskew.trained.model import load

__version__ = "0.3.0"
__all__ = ["InputError", "Job", "LocalGrid", "RunError", "load", "simulate"]

_HOMES = {
    "InputError": "unskew.errors",
    "RunError": "unskew.errors",
    "Job": "unskew.job",
    "LocalGrid": "unskew.server.transport.local_grid",
    "simulate": "unskew.simulation.run",
    "load": "unskew.trained.model",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `unskew --help` does not wait for torch."""
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name == "strategies":
        return import_module("unskew.strategies")
    raise AttributeError(f"module 'unskew' has no attribute {name!r}")
