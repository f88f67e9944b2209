"""Refusing a model that the machine cannot hold, before its weights take up any memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from unskew.base.memory import free_memory, is_out_of_memory
from unskew.base.wording import size
from unskew.data.samples import Batch
from unskew.errors import InputError, RunError
from unskew.models.spec import ModelSpec

# How many float32 copies of the trainable weights a process holds, at the least.
TO_PREDICT, TO_TRAIN, TO_SIMULATE = 0, 3, 5


class MemoryBudget:
    """The memory that is free for one model and for `copies` of what it trains."""

    def __init__(self, spec: ModelSpec, input_shape: tuple[int, ...], copies: int) -> None:
        self._spec, self._shape, self._copies, self._free = spec, input_shape, copies, free_memory()

    @contextmanager
    def building(self) -> Iterator[None]:
        """Layers declare a weight before they fill it, and until then it costs nothing."""
        sizes: dict[int, int] = {}
        all_train = ":" not in self._spec.name and self._spec.freeze == "none" and not self._spec.lora
        total = 0

        def count(_layer: nn.Module, _name: str, weight: nn.Parameter | None) -> None:
            nonlocal total
            if weight is not None and not is_lazy(weight) and id(weight) not in sizes:
                sizes[id(weight)] = weight.nbytes + 4 * weight.numel() * self._copies * all_train
                if (total := total + sizes[id(weight)]) > self._free:
                    raise MemoryError

        try:
            with register_module_parameter_registration_hook(count):
                yield
        except (MemoryError, RuntimeError, InputError) as error:
            if not (is_out_of_memory(error) or is_out_of_memory(error.__cause__)):
                raise
            raise self._refusal(total) from None

    def check(self, model: nn.Module) -> None:
        """Once it is built, and known what trains."""
        needed = sum(p.nbytes + 4 * p.numel() * self._copies * p.requires_grad for p in model.parameters())
        if needed > self._free:
            raise self._refusal(needed)

    def _refusal(self, needed: int) -> InputError:
        spec = self._spec
        remedies = ["choose a smaller model.name"]
        if len(self._shape) == 3 and not spec.is_torchvision:
            cnn = ['set model.name = "cnn"'] if spec.name in ("linear", "mlp") else remedies
            remedies = ["lower data.image_size", *cnn]
        remedies += (
            ['set model.freeze = "backbone"'] if (spec.weights or spec.hub) and spec.freeze == "none" else []
        )
        amount = f"at least {size(needed)}" if needed > self._free else "more"
        return InputError(
            f"The model {spec.name} is too large for this machine: {size(self._free)} of memory is free, and "
            f"with inputs of shape {list(self._shape)} it needs {amount}. "
            + (f"To shrink it, {' or '.join(remedies)}." if self._copies else "Use a larger machine."),
            public="the model is too large for its memory",
        )


@contextmanager
def room_for(batch: Batch) -> Iterator[None]:
    """A step holds every layer's output for every row, which may be far more than the weights."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        problem = "a batch does not fit in memory; lower train.batch_size"
        if not isinstance(batch, Tensor):
            problem = problem.replace("batch_size", "micro_batch")
            raise InputError(f"With {len(batch):,} rows at once, {problem}.", public=problem) from error
        problem += " or data.image_size" * (batch.ndim >= 4) + ", or set train.micro_batch"
        kind = InputError if batch.is_cpu else RunError  # a shared GPU may have room again next round
        raise kind(f"With the shape {list(batch.shape)}, {problem}.", public=problem) from error
