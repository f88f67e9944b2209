"""What a round reads and changes. The server holds all of it, so one checkpoint is the whole run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from unskew.base.lazy import torch


@dataclass
class State:
    """The global model and the method's memory.

    A round changes it in place, and only after its last exchange, so that a round which is cut short can
    be run again.
    """

    params: torch.Tensor  # [d] float32: all that trains
    buffers: torch.Tensor  # [b] float32: running statistics and counters
    round: int = 0  # rounds finished
    seen: int = 0  # samples the honest sites have trained on
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # JSON
    shapes: Sequence[tuple[int, ...]] = ()  # of the tensors in `params`; they come from the model, unsaved
    names: Sequence[str] = ()  # likewise
    origin: torch.Tensor | None = None  # the weights, where `params` holds only a change to them; unsaved

    def vector(self, key: str, fill: float = 0.0) -> torch.Tensor:
        """A parameter-sized memory, made on first use."""
        if key not in self.tensors:
            self.tensors[key] = torch.full_like(self.params, fill)
        return self.tensors[key]


@dataclass(frozen=True)
class Facts:
    """All that is known of a federation once the census is over. Server and sites settle the job from it."""

    sites: int
    rows: int
    n_classes: int  # 1 for a task without classes
    counts: tuple[int, ...] | None  # pooled, per class; None if the census was skipped
    n_params: int
    n_buffers: int = 0
    batch_norm: bool = False
    classes_per_site: float | None = None  # the sites' mean of exp(entropy of the labels)
    can_refit: bool = False
    small_quorum: bool = False  # whether the server may go on with fewer sites than a masked sum needs
    long_lived: bool = True  # whether a site's process lasts from one message to the next
    convolves: bool = False  # whether a convolution trains
    is_table: bool = False  # columns and a built-in task, so that inputs and targets are all scaled
    width: int = 0  # the numbers in a row, where that is known and the model starts from nothing; else 0
    charged: tuple[str, ...] = ()  # the releases of a private census

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Facts:
        counts = values["counts"]
        lists = {
            "counts": None if counts is None else tuple(counts),
            "charged": tuple(values.get("charged", ())),
        }
        return cls(**{**values, **lists})

    @property
    def prior(self) -> list[float]:
        counts = self.counts or (1,) * self.n_classes
        total = sum(counts)
        return [count / total for count in counts]


@dataclass(frozen=True)
class Profile:
    """What one site has told the server about its data: only the fields that the method's parts ask for."""

    size: int = 0
    score: float = 0.0
    classes: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()


@dataclass
class Update:
    """One site's checked reply."""

    site: str
    delta: torch.Tensor  # before - after, or a gradient: it points uphill
    buffers: torch.Tensor  # before - after
    samples: int = 1
    steps: int = 1
    lr: float = 1.0
    loss: float = 0.0


@dataclass
class Cohort:
    """A round's updates, combined."""

    sites: list[str]
    delta: torch.Tensor
    buffers: torch.Tensor
    gradient: torch.Tensor | None = None  # of delta / (lr * steps), for the corrections that need it
    mean_square: float = 0.0  # of the single updates' norms
    staged: dict[str, torch.Tensor] = field(default_factory=dict)  # per-site memory to store


@dataclass
class Outcome:
    """What a round did: who counted, with how many samples, and what the method wants on record."""

    samples: dict[str, int]
    notes: dict[str, Any] = field(default_factory=dict)
