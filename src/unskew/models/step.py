"""The job's own training step, which alone knows how the model is called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from unskew.base.memory import is_out_of_memory
from unskew.data.samples import Batch, Items
from unskew.errors import InputError
from unskew.models.checks.first_run import placement
from unskew.models.factory import described, imported_factory
from unskew.models.spec import ModelSpec


class _Function(NamedTuple):
    role: str
    name: str
    function: Callable[..., Any]

    def call(self, *arguments: Any) -> Any:
        try:
            return self.function(*arguments)
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            raise self.failure(f"failed: {described(error)}") from error

    def by_row(self, model: nn.Module, batch: Any, rows: int) -> Tensor:
        found = self.call(model, batch)
        if not isinstance(found, Tensor):
            raise self.failure(
                f"gives a {type(found).__name__}. Return just the tensor, with a value for each row"
            )
        if found.shape not in ((rows,), (rows, 1)):
            raise self.failure(
                f"gives shape {list(found.shape)}, not one value for each of {rows} rows. Use"
                ' reduction="none", and average over all axes but the first'
            )
        return found.as_subclass(Tensor).reshape(rows).float()  # MONAI's own kind miscounts its rows

    def failure(self, problem: str) -> InputError:
        what = f"{self.role} {self.name}"
        return InputError(f"The {what} {problem}.", public=f"the {what} failed here")


@dataclass(frozen=True)
class OwnStep:
    step: _Function
    metrics: tuple[_Function, ...]  # in the order of their names
    collate: _Function

    @classmethod
    def of(cls, spec: ModelSpec, allow: Sequence[str], folder: Path | None) -> OwnStep:
        def imported(role: str, name: str, takes: str = "model, batch") -> _Function:
            with imported_factory(name, allow, folder, role, takes) as function:
                return _Function(role, name, function)

        assert spec.step is not None
        collate = _Function("collate function", "of torch (set data.collate for your own)", default_collate)
        return cls(
            imported("step", spec.step),
            tuple(imported("metric", name) for _, name in sorted(spec.metrics.items())),
            imported("collate function", spec.collate, "items") if spec.collate else collate,
        )

    def __call__(self, model: nn.Module, x: Batch, y: Tensor) -> Tensor:
        """Each row's loss [n, 1], and outside training its metrics too [n, 1 + metrics]."""
        items = x.items if isinstance(x, Items) else list(zip(x, y, strict=True))
        device, is_training = placement(model)[0], torch.is_grad_enabled()
        found = [
            function.by_row(model, _moved(self.collate.call(items), device), len(items))
            for function in (self.step, *(() if is_training else self.metrics))
        ]
        if is_training and not found[0].requires_grad:
            raise self.step.failure("passes no gradient to the model; look for item(), detach or no_grad")
        return torch.stack(found, 1)


def _moved(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved = copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: _moved(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(_moved(part, device) for part in batch)
    return batch
