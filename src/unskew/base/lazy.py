"""torch and numpy, imported on first use.

Checking a job file imports every part and settings class, and must not wait seconds for torch.
Modules on that path write `from unskew.base.lazy import torch`; all others import it as usual.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["np", "torch"]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # doctest, pydantic and copy probe for these
            raise AttributeError(attribute)
        value = getattr(import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value


if TYPE_CHECKING:
    import numpy as np
    import torch
else:
    np = _LazyModule("numpy")
    torch = _LazyModule("torch")
