"""A stock app's named weights, as the two flat vectors that the server step works on."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor

from unskew.base.text import listed, printable
from unskew.errors import BadMessage, InputError, RunError
from unskew.protos.arrays import to_array, to_tensor

# BatchNorm's statistics as PyTorch and Keras name them.
STATISTICS = ("*running_mean", "*running_var", "*moving_mean", "*moving_variance")


def to_record(weights: Mapping[str, Tensor]) -> ArrayRecord:
    """A state_dict as Flower's own `ArrayRecord(weights)` would hold it, but bfloat16 is allowed too."""
    record = ArrayRecord()
    for name, tensor in weights.items():
        narrow = tensor.dtype is torch.bfloat16
        record[name] = to_array(tensor.cpu().clone()) if narrow else Array(tensor.numpy(force=True))
    return record


def to_state_dict(record: ArrayRecord) -> dict[str, Tensor]:
    """The inverse of `to_record`, in fresh memory."""
    return {name: to_tensor(array).clone() for name, array in record.items()}


class NamedWeights:
    """The global model of one round.

    Only changes to it are ever held as float32, so float64 weights and large counters keep their digits.
    Whole numbers are buffers. Masks (booleans, or values that are not finite) never change.
    """

    def __init__(self, record: ArrayRecord, buffers: Collection[str]) -> None:
        """`buffers` holds names or glob patterns, beyond BatchNorm's usual ones."""
        try:
            self._tensors = {name: to_tensor(array) for name, array in record.items()}
        except BadMessage as error:
            raise InputError(f"The global model must consist of numeric arrays: {error}.") from None
        if unfit := [name for name, tensor in self._tensors.items() if tensor.is_complex()]:
            raise InputError(f"{listed(unfit)}: send complex weights as pairs (torch.view_as_real).")
        if unmatched := [each for each in buffers if not any(_is(name, [each]) for name in record)]:
            raise InputError(
                f"buffers: the model has nothing named {listed(unmatched)}; it has {listed(record)}."
            )
        self._params, self._buffers = list[str](), list[str]()
        for name, tensor in self._tensors.items():
            if tensor.dtype != torch.bool and bool(tensor.isfinite().all()):
                trains = tensor.is_floating_point() and not _is(name, [*STATISTICS, *buffers])
                (self._params if trains else self._buffers).append(name)
        if not self._params:
            raise InputError("The global model has no finite weights that train; check `initial_arrays`.")

    @property
    def layout(self) -> list[tuple[str, torch.Size]]:
        return [(name, self._tensors[name].shape) for name in self._params]

    def params(self) -> Tensor:
        return torch.cat([self._tensors[name].reshape(-1).float() for name in self._params])

    def zeros(self) -> tuple[Tensor, Tensor]:
        return torch.zeros(sum(self._sizes(self._params))), torch.zeros(sum(self._sizes(self._buffers)))

    def deltas(self, reply: ArrayRecord) -> tuple[Tensor, Tensor]:
        """Before less after, for parameters and for buffers. BadMessage unless the reply is of this model."""
        if missing := self._tensors.keys() - reply.keys():
            raise BadMessage(f"it lacks {listed(sorted(missing), 3)}")
        if extra := reply.keys() - self._tensors.keys():
            raise BadMessage(f"the model has no {listed(sorted(extra), 3)}")
        vectors = self.zeros()
        for names, vector in zip((self._params, self._buffers), vectors, strict=True):
            for name, piece in zip(names, vector.split(self._sizes(names)), strict=False):
                piece.copy_(self._delta(name, to_tensor(reply[name])).reshape(-1))
                if not piece.dot(piece).isfinite():  # Adam and the distance rules square it
                    raise BadMessage(f"its {printable(name)} is not finite, or absurdly large")
        return vectors

    def _delta(self, name: str, after: Tensor) -> Tensor:
        before = self._tensors[name]
        # scikit-learn, for one, answers in the precision of its data, whatever it was sent.
        same_kind = after.dtype == before.dtype or (after.is_floating_point() and before.is_floating_point())
        if after.shape != before.shape or not same_kind:
            found, wanted = (f"{t.dtype} {list(t.shape)}".removeprefix("torch.") for t in (after, before))
            raise BadMessage(f"its {printable(name)} is {found}, not {wanted}")
        return _wide(before) - _wide(after.to(before.dtype))

    def moved(self, params: Tensor, buffers: Tensor) -> ArrayRecord:
        """The model plus these changes, in its own order and dtypes."""
        weights = dict(self._tensors)
        for names, vector in ((self._params, params), (self._buffers, buffers)):
            for name, piece in zip(names, vector.split(self._sizes(names)), strict=False):
                before = weights[name]
                change = piece.view(before.shape)
                after = _wide(before) + (change if before.is_floating_point() else change.round().long())
                if name.endswith(("running_var", "moving_variance")):
                    after = after.clamp(min=0)
                weights[name] = after.to(before.dtype)
                if not weights[name].isfinite().all():
                    raise RunError(
                        f"Training has diverged: {printable(name)} is not finite. Lower the learning rates"
                        " or, if nodes may lie, set `tolerate`."
                    )
        return to_record(weights)

    def _sizes(self, names: list[str]) -> list[int]:
        return [self._tensors[name].numel() for name in names] or [0]


def _is(name: str, patterns: Collection[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _wide(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.long()
    return tensor if tensor.dtype is torch.float64 else tensor.float()
