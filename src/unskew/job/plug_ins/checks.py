"""A plug-in's arithmetic, watched. A tensor of the wrong shape would broadcast, and train without a word."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, cast

from unskew.base.lazy import torch
from unskew.base.settings import Part
from unskew.errors import InputError, UnskewError

# From the result and the method's arguments to what is wrong, if anything.
Check = Callable[..., "str | None"]


def _vector(found: object, length: int) -> str | None:
    if not isinstance(found, torch.Tensor) or found.shape != (length,):
        given = f"the shape {list(found.shape)}" if isinstance(found, torch.Tensor) else type(found).__name__
        return f"must return a tensor of shape [{length}], not {given}"
    return None if found.isfinite().all() else "has returned a value that is not finite"


def _server_step(found: object, state: Any, cohort: Any) -> str | None:
    try:
        json.dumps(state.values)
    except TypeError:
        return "must keep tensors in state.vector(key); state.values takes only what JSON can hold"
    return _vector(found, len(cohort.delta))


def _in_place(found: object, grad: object, *_: object) -> str | None:
    return None if found is None or found is grad else "must change `grad` in place, and return nothing"


def _unchecked(*_: object) -> None:
    """Only its exceptions are watched."""


_CHECKS: dict[str, dict[str, Check]] = {
    "optimizer": {"direction": _server_step, "step": _unchecked},
    "corrections": {"direction": _in_place} | dict.fromkeys(("steer", "stage", "advance"), _unchecked),
    "rule": {"__call__": lambda found, stack, *_: _vector(found, stack.width)},
    "pre": {"matrix": _unchecked},
    "weighting": {"weights": _unchecked},
    "objective": {"shape": _unchecked},
}


def watched(kind: type[Part], slot: str, title: str) -> type[Part]:
    """The same part, whose mistakes are InputErrors that start with its `title`."""
    methods = {
        name: _watching(getattr(kind, name), check, f"{title}: its {name}")
        for name, check in _CHECKS.get(slot, {}).items()
        if not getattr(kind, name).__module__.startswith("unskew.")
    }
    return cast("type[Part]", type(kind.__name__, (kind,), {"__module__": kind.__module__, **methods}))


def _watching(method: Callable[..., Any], check: Check, where: str) -> Callable[..., Any]:
    from unskew.models.factory import described  # it needs torch

    def call(part: Part, *arguments: Any) -> Any:
        try:
            found = method(part, *arguments)
        except UnskewError:
            raise
        except Exception as error:
            is_frozen = "frozen" in str(error)
            problem = "must keep its memory in state.vector(key), not in itself" * is_frozen
            raise InputError(
                f"{where} {problem or f'failed: {described(error)}'}.", public=f"{where} failed"
            ) from error
        if fault := check(found, *arguments):
            raise InputError(f"{where} {fault}.", public=f"{where} {fault}")
        return found

    return call
