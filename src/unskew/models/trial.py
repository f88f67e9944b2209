"""Trying a user's model on made-up rows, so that its faults show before anyone waits for a run."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from unskew.data.schema import Schema
from unskew.errors import InputError
from unskew.models.checks.first_run import RAW_HINT, misshapen, placement
from unskew.models.factory import described, refusal
from unskew.models.flat import FlatModel

Step = Callable[[Tensor], Tensor]

_SEVERAL = 3  # rows; building the model has tried two
_ROUND_NUMBER = 32  # for a model that splits its batch evenly, as ghost BatchNorm does
_SQUASHES = ("Sigmoid", "Tanh", "Relu")  # as autograd names them

_NOT_LOGITS = (
    "where logits are needed, so it trains badly or its confidences are wrong. Return the last linear "
    "layer's outputs as they are"
)
_NOT_FINITE = "gives NaN or infinite outputs on made-up rows; look for a log or a division in it"
_SLOPES_NOT_FINITE = (
    "has NaN or infinite gradients on made-up rows, though its outputs are finite; look for a square root, a "
    "norm or a log of zero"
)
_NO_SLOPES = (
    "gives every weight a gradient of zero on made-up rows, so it may never learn; look for layers that all "
    "start at zero, or for a rounding"
)
_STATEFUL = "If it keeps a tensor from one batch to the next, such as a hidden state, start afresh each time"
_RANDOM = (
    "predicts at random: the same rows gave different outputs. If it calls F.dropout, pass "
    "training=self.training; and make its layers in __init__, not in forward"
)
_MIXES_ROWS = (
    "gives a row other outputs beside other rows. Look for a layer that works along the batch, such as a "
    "recurrent or attention layer without batch_first=True"
)
_STRAY_WEIGHTS = (
    "uses weights that are not among its parameters, so they are neither trained nor saved. Make its layers "
    "in __init__, and keep lists of them in nn.ModuleList"
)


def try_model(
    build: Callable[[], nn.Module], name: str, schema: Schema, width: int, device: torch.device
) -> list[str]:
    """Warnings about a model that can train; InputError for one that can't.

    It builds a model of its own, and leaves every random generator as it was.
    """
    with _unobserved(device):
        trial = _Trial(FlatModel(build(), device), name, schema, width)
        buffers = trial.model.read_buffers()  # a factory may hand out the same layers twice
        with torch.no_grad():
            trial.predict()
        with torch.enable_grad():
            trial.train()
        if len(trial.model.read_buffers()) == len(buffers):
            trial.model.write_buffers(buffers)
    return [f"The model {name} {problem}." for problem in dict.fromkeys(trial.problems)]


@contextmanager
def _unobserved(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@dataclass(frozen=True)
class _Trial:
    model: FlatModel
    name: str
    schema: Schema
    width: int
    problems: list[str] = field(default_factory=list)

    def predict(self) -> None:
        self.model.module.eval()
        x, outputs = self._several("while predicting", self._forward)
        self._check_logits(outputs)
        if not outputs.isfinite().all():
            self.problems.append(_NOT_FINITE)
        elif not all(_same(outputs, self._forward(x)) for _ in range(3)):
            self.problems.append(_RANDOM)
        elif isinstance(copies := _attempt([x[[1] * len(x)]], self._forward), tuple):
            self.problems.extend([] if _same(outputs[1], copies[1][1]) else [_MIXES_ROWS])
        self._warn_unless(self._rows(1), self._forward, "can't predict a single row")
        if self.schema.mean:
            signed = 2 * torch.randn(x.shape).to(x)
            self._warn_unless([signed], self._forward, "fails on standardised values", f". {RAW_HINT}")

    def train(self) -> None:
        self.model.module.train()
        x, outputs = self._several("while training", self._backward)
        if isinstance(again := _attempt([x], self._backward), Exception):
            raise refusal(self.name, f"fails on its second batch: {_cause(again)}. {_STATEFUL}") from again
        self._check_logits(outputs)
        if _has_stray_weights(outputs, self.model.module):
            self.problems.append(_STRAY_WEIGHTS)
        with self.model.batch_of(1):
            self._warn_unless(self._rows(1), self._backward, "can't train on a batch of one row")

    def _forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.model.module(x.clone())
        if problem := misshapen(outputs, len(x), self.width if self.schema.target.has_width else None):
            raise InputError(problem)
        return outputs

    def _backward(self, x: Tensor) -> Tensor:
        outputs = self._forward(x)
        if outputs.requires_grad:
            value = (outputs.float() * torch.randn_like(outputs, dtype=torch.float32)).sum()
            found = torch.autograd.grad(value, self.model.trainable, allow_unused=True)
            if slopes := [slope.to_dense() for slope in found if slope is not None]:
                if len(x) > 1 and outputs.isfinite().all() and x.any():
                    self._check_slopes(slopes)
                return outputs
        raise InputError("passes no gradient to its weights; look for detach(), no_grad() or a NumPy call")

    def _check_slopes(self, slopes: list[Tensor]) -> None:
        matrices = [slope for slope in slopes if slope.ndim > 1]
        if not all(slope.isfinite().all() for slope in slopes):
            self.problems.append(_SLOPES_NOT_FINITE)
        elif matrices and not any(slope.any() for slope in matrices):
            self.problems.append(_NO_SLOPES)

    def _rows(self, n: int) -> list[Tensor]:
        """Batches to choose from, since the model may take only some values: small ids, or no padding."""
        dtype, shape = placement(self.model.module)[1], (n, *self.schema.input_shape)
        varied = torch.rand(shape) if dtype.is_floating_point else torch.randint(1, 3, shape)
        return [x.to(self.model.device, dtype) for x in (varied, torch.ones(shape), torch.zeros(shape))]

    def _several(self, when: str, step: Step) -> tuple[Tensor, Tensor]:
        """A batch and its outputs, or the refusal."""
        if isinstance(found := _attempt(self._rows(_SEVERAL), step), tuple):
            return found
        problem = f"fails {when}, on a batch of {_SEVERAL} rows: {_cause(found)}"
        if isinstance(found, InputError) or not isinstance(
            even := _attempt(self._rows(_ROUND_NUMBER), step), tuple
        ):
            raise refusal(self.name, problem) from found
        self.problems.append(problem)
        return even

    def _warn_unless(self, batches: list[Tensor], step: Step, problem: str, hint: str = "") -> None:
        if isinstance(found := _attempt(batches, step), Exception):
            self.problems.append(f"{problem}: {_cause(found)}{hint}")

    def _check_logits(self, outputs: Tensor) -> None:
        if not self.schema.target.wants_logits:
            return
        last_step = type(outputs.grad_fn).__name__
        if (outputs >= 0).all() and ((outputs.float().sum(1) - 1).abs() < 0.005).all():
            self.problems.append(f"gives probabilities, as from a softmax, {_NOT_LOGITS}")
        elif last := next((kind for kind in _SQUASHES if last_step.startswith(kind)), None):
            self.problems.append(f"ends in a {last.lower()}, {_NOT_LOGITS}")


def _attempt(batches: list[Tensor], step: Step) -> tuple[Tensor, Tensor] | Exception:
    """The first batch that passes, with its outputs; or the first batch's error."""
    errors: list[Exception] = []
    for x in batches:
        try:
            return x, step(x)
        except SystemExit as error:
            errors.append(InputError(f"calls exit({error.code!r})"))
        except Exception as error:
            errors.append(error)
    return errors[0]


def _cause(error: Exception) -> str:
    return f"it {error}" if isinstance(error, InputError) else described(error)


def _same(a: Tensor, b: Tensor) -> bool:
    """But for rounding, in the outputs' own type."""
    share = max(1e-3, 4 * torch.finfo(a.dtype).eps) if a.is_floating_point() else 0
    return bool((a - b).abs().max() <= share * a.abs().max())


def _has_stray_weights(outputs: Tensor, module: nn.Module) -> bool:
    own, seen, waiting = set(map(id, module.parameters())), set(), [outputs.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if isinstance(weight := getattr(node, "variable", None), nn.Parameter) and id(weight) not in own:
                return True
            waiting += [earlier for earlier, _ in node.next_functions]
    return False
