"""Reading a Dataset's items, with the random generators that its transforms use set for each."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from unskew.base.memory import is_out_of_memory
from unskew.errors import InputError

_PROBES = 24  # second readings; a flip with a chance of a half passes them all once in 16 million


@dataclass(frozen=True, eq=False)
class Source:
    """`training` and `scoring` have the same rows, and are one Dataset unless the factory gave two."""

    name: str
    training: Any
    scoring: Any
    is_raw: bool

    def item(self, index: int, seed: int | None = None) -> Any:
        """To train on, given a `seed`; else to score, and always the same. Call it within `borrowed`."""
        own = index if seed is None else seed
        random.seed(own)
        np.random.seed(own % 2**32)
        torch.default_generator.manual_seed(own)
        dataset = self.scoring if seed is None else self.training
        with self.blamed(f", item {index}"):
            if reseed := getattr(getattr(dataset, "transform", None), "set_random_state", None):
                reseed(own % 2**32)  # MONAI's have generators of their own
            return dataset[index]

    def labelled(self, index: int, seed: int | None = None) -> tuple[NDArray[Any], Any]:
        """The sample, and its label or None."""
        item = self.item(index, seed)
        with self.blamed(f", item {index}"):
            x, *rest = item if isinstance(item, tuple | list) else (item,)
            if not hasattr(x, "shape"):
                convert = ", as torchvision's ToTensor does" * hasattr(x, "getpixel")
                raise TypeError(
                    f"its sample is of type {type(x).__name__}; return (tensor, label){convert}, or set "
                    "model.step"
                )
            if hasattr(x, "detach"):
                x = x.detach().cpu()
                x = x if self.is_raw and x.dtype != torch.bfloat16 else x.float()  # NumPy lacks it
            return np.atleast_1d(np.asarray(x, None if self.is_raw else np.float32)), next(iter(rest), None)

    def varies(self) -> bool:
        """Whether training meets a row in more than one form."""
        if self.training is not self.scoring:
            return True
        indices = np.linspace(0, len(self.scoring) - 1, _PROBES).astype(int).tolist()
        return not all(_same(self.item(i), self.item(i, 2**31 + n)) for n, i in enumerate(indices))

    @contextmanager
    def blamed(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                problem = "a batch does not fit in memory; set train.micro_batch, or make the items smaller"
                raise InputError(f"{self.name}{where}: {problem}.", public=problem) from None
            raise failed(self.name + where, error) from error


@contextmanager
def borrowed() -> Iterator[None]:
    """Leaves the global generators as they were, since dropout and the caller draw from them too."""
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.default_generator.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.default_generator.set_state(tensors)


def failed(what: str, error: Exception) -> InputError:
    return InputError(f"{what} failed: {type(error).__name__}: {error}", public="its Dataset failed")


def _same(first: Any, second: Any) -> bool:
    """As far as arrays and numbers show it. Other objects may differ just by being new."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return _same(list(first.values()), list(second.values()))
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(_same, first, second))
    plain: Callable[[Any], NDArray[Any]] = np.asarray
    if isinstance(first, torch.Tensor):
        plain = lambda tensor: tensor.detach().cpu().double().numpy()  # noqa: E731
    ours, theirs = plain(first), plain(second)
    return ours.dtype.kind == "O" or np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == "f")
