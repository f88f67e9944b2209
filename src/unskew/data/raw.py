"""One holder's rows as they were read, before the federation has agreed on a schema."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unskew.base.text import listed
from unskew.data.labels import Labels
from unskew.data.names import class_key
from unskew.data.spec import DataSpec
from unskew.errors import InputError

if TYPE_CHECKING:
    from unskew.data.moments import Moments
    from unskew.data.samples import Inputs
    from unskew.data.schema import Schema

# Why a column of a table stays at its site, by the column's role.
REASONS = {"id": "it looks like names or IDs", "text": "it is free text", "date": "it holds dates or times"}


@dataclass(frozen=True, eq=False)
class RawData(ABC):
    """Rows of one `kind`. `name` is for messages; `targets` is None for rows read without labels."""

    name: str
    targets: Labels | None

    kind: ClassVar[Literal["arrays", "table", "images", "dataset"]]

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Of one sample; empty for a table, whose width the schema decides."""

    @abstractmethod
    def inputs(self, schema: Schema) -> Inputs:
        """The rows as the schema encodes them, or InputError if they don't fit it."""

    @abstractmethod
    def fingerprints(self) -> NDArray[np.uint64]:
        """A hash of each row's content, whatever its position and label."""

    def row_keys(self) -> NDArray[np.uint64]:
        """What a site knows each row by, from job to job."""
        return self.fingerprints()

    @abstractmethod
    def save(self, folder: Path, stem: str) -> Path:
        """Write a file that `saved_spec` reads back as the same rows and labels."""

    @abstractmethod
    def _rows(self, indices: NDArray[np.intp]) -> dict[str, Any]:
        """The fields that change when only these rows are kept."""

    @abstractmethod
    def _joined(self, others: Sequence[Self]) -> dict[str, Any]:
        """The fields that change when these rows are appended."""

    @cached_property
    def labels(self) -> NDArray[np.str_]:
        """Each row's class name; empty text for rows read without labels."""
        if self.targets is None:
            return np.full(len(self), "")
        return np.array(self.targets.names, dtype=str)[self.targets.codes]

    @property
    def ids(self) -> NDArray[np.str_] | None:
        """What tells the rows apart for a reader, where their order doesn't: each image's path."""
        return None

    @property
    def target_values(self) -> NDArray[Any] | None:
        """The targets of a task without classes."""
        return self.targets.values if self.targets else None

    def class_counts(self) -> dict[str, int]:
        return self.targets.counts() if self.targets else {}

    def class_indices(self, classes: Sequence[str]) -> NDArray[np.int64]:
        """Each row's position among `classes`; -1 for rows read without labels."""
        if self.targets is None:
            return np.full(len(self), -1, dtype=np.int64)
        position = {class_key(name): index for index, name in enumerate(classes)}
        if unknown := [name for name in self.class_counts() if class_key(name) not in position]:
            raise InputError(
                f"{self.name} has the label {listed(unknown)}, but the classes are {listed(classes, 12)}. "
                "Correct it, rename it with data.relabel, or train with it listed in data.classes.",
                public="it has labels that are not among the classes",
            )
        indices = [position.get(class_key(name), -1) for name in self.targets.names]
        return np.array(indices, dtype=np.int64)[self.targets.codes]

    def take(self, indices: ArrayLike) -> Self:
        """The rows at these positions, or where this mask is true."""
        chosen = np.asarray(indices)
        rows = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.intp)
        targets = self.targets and self.targets.take(rows)
        return replace(self, targets=targets, **self._rows(rows))

    def with_labels(self, names: Iterable[str]) -> Self:
        return replace(self, targets=Labels.of(names if isinstance(names, np.ndarray) else list(names)))

    @staticmethod
    def concat(parts: Sequence[RawData]) -> RawData:
        first = parts[0]
        for part in parts:
            if (part.kind, part.shape) != (first.kind, first.shape):
                raise InputError(f"{part.name} and {first.name} differ in kind or shape, so can't be pooled.")
        labels = [part.targets for part in parts if part.targets]
        targets = Labels.concat(labels) if len(labels) == len(parts) else None
        return replace(first, targets=targets, **first._joined(parts[1:]))

    def digest(self) -> str:
        """Changes when a row, its label or their order does."""
        digest = hashlib.sha256(repr(self.shape).encode())
        digest.update(self._content())
        if self.targets:
            used = np.unique(self.targets.codes)
            digest.update(repr([class_key(self.targets.names[code]) for code in used]).encode())
            digest.update(np.searchsorted(used, self.targets.codes).astype("<i8").tobytes())
            digest.update(b"" if self.target_values is None else self.target_values.tobytes())
        return digest.hexdigest()

    def saved_spec(self, spec: DataSpec) -> DataSpec:
        """The keys for reading what `save` wrote, whose labels are already renamed."""
        return spec.model_copy(update={"relabel": {}})

    def moments(self) -> list[Moments]:
        """One for each channel; none for data that is not scaled by channel."""
        return []

    @property
    def is_bytes(self) -> bool:
        """Whether these are pixels from 0 to 255, for which a fixed scaling will do."""
        return False

    @property
    def depth(self) -> Literal[8, 16] | None:
        """Set if these are image files, whose white is 255; 16 if any has more than 8 bits a channel."""
        return None

    @property
    def dtype(self) -> str | None:
        """Set under `data.raw`: the NumPy type in which the samples reach the model."""
        return None

    def groups(self) -> NDArray[np.uint64] | None:
        """A hash of whose each row is, the same in every job; None if each row is a person."""
        return None

    def people(self) -> NDArray[np.intp]:
        """Each row's person, numbered from 0 with no gaps."""
        groups = self.groups()
        return np.arange(len(self)) if groups is None else np.unique(groups, return_inverse=True)[1]

    def column(self, name: str) -> NDArray[np.str_]:
        raise InputError(f"{self.name} is not a table, so it has no column {name!r}.")

    def rotated(self, degrees: float) -> RawData:
        raise InputError(f"Only images held as arrays can be rotated, and {self.name} is not such data.")

    def noisy(self, deviation: float, seed: int) -> RawData:
        raise InputError(f"Only images held as arrays can be given noise, and {self.name} is not such data.")

    def _content(self) -> bytes | memoryview:
        return self.fingerprints().astype("<u8").tobytes()


def fingerprint(content: Any) -> int:
    """64 bits that depend only on a buffer's bytes."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def distinct(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Rows that are alike are told apart by their number among those."""
    order = np.argsort(keys, kind="stable")
    numbered = np.empty_like(keys)
    numbered[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return keys + numbered


def mixed(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble each key (the finaliser of SplitMix64, Steele et al. 2014)."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))
