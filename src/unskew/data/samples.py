"""Encoded rows, from which training and scoring draw batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from unskew.base.memory import is_out_of_memory
from unskew.errors import InputError

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Items:
    """Some of a Dataset's items as they came, which only `model.step` understands."""

    items: list[Any]

    def __len__(self) -> int:
        return len(self.items)

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> Items:
        """The step moves them, once they are collated."""
        return self


Batch = Tensor | Items


class Inputs(ABC):
    """Rows in their most compact form, which become the model's input only a batch at a time."""

    is_random: bool = False  # whether training meets a row in several forms
    most_rows: int | None = None  # that should go through a model together
    prefetch: bool = False  # whether another thread reads a batch ahead

    @abstractmethod
    def fetch(self, indices: Tensor) -> Tensor: ...

    def pair(self, indices: Tensor, rng: np.random.Generator | None) -> tuple[Batch, Tensor | None]:
        """With the targets, where those are made with the inputs. Only training gives an `rng`."""
        return self.fetch(indices), None

    def only(self, rows: Tensor) -> Inputs:
        return Picked(self, rows)

    def at_most(self, rows: int) -> Self:
        """For inputs that have a `most_rows` of their own."""
        return replace(cast(Any, self), most_rows=rows)  # type: ignore[no-any-return]

    @abstractmethod
    def joined(self, others: Sequence[Self]) -> Self: ...

    @property
    def device(self) -> torch.device:
        """Where the rows are, and so where `fetch` wants its indices."""
        return _CPU

    def to(self, device: torch.device) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Scaling:
    """Standardises a fresh batch [n, C, ...] in place, by channel."""

    mean: Tensor
    std: Tensor

    @classmethod
    def of(cls, mean: Sequence[float], std: Sequence[float], sample_dims: int) -> Scaling:
        shape = (-1, *[1] * (sample_dims - 1))
        return cls(*(torch.tensor(v, dtype=torch.float32).view(shape) for v in (mean or [0], std or [1])))

    def __call__(self, batch: Tensor) -> Tensor:
        return batch.float().sub_(self.mean.to(batch.device)).div_(self.std.to(batch.device))


@dataclass(frozen=True, eq=False)
class Dense(Inputs):
    """A tensor [n, ...]: pixels that still need their `scaling`, or finished inputs."""

    x: Tensor
    scaling: Scaling | None = None

    @property
    def device(self) -> torch.device:
        return self.x.device

    def fetch(self, indices: Tensor) -> Tensor:
        batch = self.x.index_select(0, indices.to(self.x.device))
        return self.scaling(batch) if self.scaling else batch

    def joined(self, others: Sequence[Self]) -> Self:
        parts = [self, *others]
        if all(part.scaling for part in parts):
            return replace(self, x=torch.cat([part.x.to(self.x.device) for part in parts]))
        finished = [part.fetch(torch.arange(len(part.x))).to(self.x.device) for part in parts]
        return replace(self, x=torch.cat(finished), scaling=None)

    def to(self, device: torch.device) -> Self:
        if not _fits(self.x.nbytes, device):
            return self
        scaling = self.scaling and Scaling(self.scaling.mean.to(device), self.scaling.std.to(device))
        return replace(self, x=self.x.to(device), scaling=scaling)


@dataclass(frozen=True, eq=False)
class Sparse(Inputs):
    """A table: `numbers` [n, k] go to `places` [k], and a 1 to each of `ones` [n, c] below `width`."""

    numbers: Tensor
    places: Tensor
    ones: Tensor
    width: int

    @property
    def device(self) -> torch.device:
        return self.numbers.device

    def fetch(self, indices: Tensor) -> Tensor:
        indices = indices.to(self.numbers.device)
        batch = self.numbers.new_zeros(len(indices), self.width + 1)
        batch.index_copy_(1, self.places, self.numbers[indices])
        return batch.scatter_(1, self.ones[indices].long(), 1.0)[:, :-1].contiguous()

    def joined(self, others: Sequence[Self]) -> Self:
        parts, device = [self, *others], self.numbers.device
        numbers = torch.cat([part.numbers.to(device) for part in parts])
        return replace(self, numbers=numbers, ones=torch.cat([part.ones.to(device) for part in parts]))

    def to(self, device: torch.device) -> Self:
        if not _fits(self.numbers.nbytes + self.ones.nbytes, device):
            return self
        moved = {name: getattr(self, name).to(device) for name in ("numbers", "places", "ones")}
        return replace(self, **moved)


@dataclass(frozen=True, eq=False)
class Lazy(Inputs):
    """Rows that stay where they are until `load` is asked for some of the `items`."""

    items: NDArray[Any]
    load: Callable[[NDArray[Any]], NDArray[Any]]
    scaling: Scaling | None
    prefetch: bool = True

    def fetch(self, indices: Tensor) -> Tensor:
        batch = torch.from_numpy(self.load(self.items[indices.cpu().numpy()]))
        return self.scaling(batch) if self.scaling else batch

    def joined(self, others: Sequence[Self]) -> Self:
        return replace(self, items=np.concatenate([part.items for part in (self, *others)]))


@dataclass(frozen=True, eq=False)
class Picked(Inputs):
    """Some `rows` of other inputs, without a copy."""

    whole: Inputs
    rows: Tensor

    def fetch(self, indices: Tensor) -> Tensor:
        return self.whole.fetch(self.rows[indices.cpu()])

    def joined(self, others: Sequence[Self]) -> Self:
        fetched = torch.cat([part.whole.fetch(part.rows) for part in (self, *others)])
        return replace(self, whole=Dense(fetched), rows=torch.arange(len(fetched)))


@dataclass(frozen=True, eq=False)
class Texts(Inputs):
    """A column of text, which waits for the model's tokeniser."""

    texts: list[str]

    def fetch(self, indices: Tensor) -> Tensor:
        raise TypeError("Texts make no batch; encode the rows with the model, which tokenises them.")

    def joined(self, others: Sequence[Self]) -> Self:
        return replace(self, texts=[text for part in (self, *others) for text in part.texts])


def _fits(n_bytes: int, device: torch.device) -> bool:
    """Data may take half of an accelerator's free memory; the model needs the rest."""
    return device.type != "cuda" or n_bytes <= torch.cuda.mem_get_info(device)[0] // 2


@dataclass(frozen=True, eq=False)
class Samples:
    """Inputs with their encoded targets `y`, which stay on the CPU. Batches arrive on `device`."""

    inputs: Inputs
    y: Tensor
    augment: tuple[str, ...] = ()
    device: torch.device = _CPU

    @classmethod
    def of(cls, inputs: Inputs, y: NDArray[Any], augment: tuple[str, ...]) -> Samples:
        return cls(inputs, torch.from_numpy(y), augment)

    @classmethod
    def concat(cls, parts: Sequence[Samples]) -> Samples:
        """Rows that one schema encoded, one part after another."""
        inputs = [part.inputs for part in parts]
        if len({type(part) for part in inputs}) > 1:
            inputs = [Dense(part.inputs.fetch(torch.arange(len(part)))) for part in parts]
        return replace(parts[0], inputs=inputs[0].joined(inputs[1:]), y=torch.cat([part.y for part in parts]))

    def __len__(self) -> int:
        return len(self.y)

    def only(self, rows: Tensor) -> Samples:
        return replace(self, inputs=self.inputs.only(rows), y=self.y[rows])

    @property
    def is_random(self) -> bool:
        """Whether training needs an `rng` for these rows."""
        return bool(self.augment) or self.inputs.is_random

    def take(self, indices: Tensor, rng: np.random.Generator | None = None) -> Tensor:
        """A fresh batch [len(indices), *input_shape], augmented only when given an `rng`."""
        return as_tensor(self._drawn(indices, rng)[0])

    def batches(self, indices: Iterable[Tensor], rng: np.random.Generator | None = None) -> Iterator[Tensor]:
        return (as_tensor(x) for x, _ in self.pairs(indices, rng))

    def pair(self, indices: Tensor, rng: np.random.Generator | None = None) -> tuple[Batch, Tensor]:
        """The rows' inputs, on `device`, and their targets, on the CPU."""
        x, y = self._drawn(indices, rng)
        return x, self.y.index_select(0, indices) if y is None else y

    def pieces(
        self, rows: Tensor, count: int, rng: np.random.Generator | None
    ) -> Iterator[tuple[Batch, Tensor]]:
        """`rows` in so many batches, with the targets on `device` too."""
        if self.inputs.device == _CPU:
            batches = rows.tensor_split(count) if count > 1 else [rows]
            return ((x, y.to(self.device)) for x, y in self.pairs(batches, rng))
        whole = rows.to(self.inputs.device), self.y[rows].to(self.device)  # one copy each, for all the pieces
        return (
            (self.take(some, rng), y) for some, y in zip(*(t.tensor_split(count) for t in whole), strict=True)
        )

    def _drawn(self, indices: Tensor, rng: np.random.Generator | None) -> tuple[Batch, Tensor | None]:
        try:
            x, y = self.inputs.pair(indices, rng)
            x = self._finish(x, rng) if isinstance(x, Tensor) else x.to(self.device)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            problem = "a batch does not fit in memory; set train.micro_batch, or lower train.batch_size"
            raise InputError(f"With {len(indices):,} rows at once, {problem}.", public=problem) from None
        return x, y

    def pairs(
        self, indices: Iterable[Tensor], rng: np.random.Generator | None = None
    ) -> Iterator[tuple[Batch, Tensor]]:
        """`pair` for each, reading the next batch's files while the caller works on this one."""
        if not self.inputs.prefetch:
            yield from (self.pair(batch, rng) for batch in indices)
            return
        with ThreadPoolExecutor(1) as reader:
            ready: Future[tuple[Batch, Tensor]] | None = None
            for batch in indices:
                ready, due = reader.submit(self.pair, batch, rng), ready
                if due:
                    yield due.result()
            if ready:
                yield ready.result()

    def to(self, device: torch.device | str) -> Samples:
        """Send batches to `device`, and keep the rows there too if they fit."""
        device = torch.device(device)
        return replace(self, inputs=self.inputs.to(device), device=device)

    def _finish(self, batch: Tensor, rng: np.random.Generator | None) -> Tensor:
        batch = batch.to(self.device)
        if rng is not None and "flip" in self.augment:
            batch = _flipped(batch, rng)
        if rng is not None and "crop" in self.augment:
            batch = _shifted(batch, rng)
        return batch


def as_tensor(batch: Batch) -> Tensor:
    if not isinstance(batch, Tensor):
        raise InputError(
            "Only model.step knows how to call the model on these items. To predict, call "
            "unskew.load(RUN, allow).module from your own code."
        )
    return batch


def _flipped(images: Tensor, rng: np.random.Generator) -> Tensor:
    chosen = torch.from_numpy(rng.random(len(images)) < 0.5).to(images.device)
    return torch.where(chosen.view(-1, 1, 1, 1), images.flip(-1), images)


def _shifted(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Move each of [n, C, H, W] by up to an eighth of its side, repeating the edge."""
    n, _, height, width = images.shape
    reach = max(1, min(height, width) // 8)
    padded = functional.pad(images, [reach] * 4, mode="replicate")
    top, left = torch.from_numpy(rng.integers(0, 2 * reach + 1, (2, n))).to(images.device)
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(n, device=images.device), :, top, left]
