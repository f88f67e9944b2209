"""All that one simulated run gave away, beside the rows that it was given."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.audit.finding import NotTried
from unskew.audit.observations import Observation, SentVector
from unskew.audit.planted import is_planted
from unskew.audit.population import Population
from unskew.client.training.rows import Rows
from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.data.schema import NumberColumn, Schema
from unskew.job import Job
from unskew.models.flat import FlatModel
from unskew.trees.columns import columns_of
from unskew.trees.queries import Level

_MOST_VALUES = 2**27  # of all rows' inputs together


class SentHistograms(NamedTuple):
    """One site's answer to a question about a level of the trees."""

    site: str
    mask: object  # it is seen only in the sum of all that have this one
    question: Level
    values: NDArray[np.int64]


class SentCounts(NamedTuple):
    """One site's counts in the quarters of some `cells`, as in `trees.search.Count`."""

    cells: NDArray[np.int64]
    length: int
    values: NDArray[np.int64]


class SiteRows(NamedTuple):
    raw: RawData
    samples: Samples


class InputScale(NamedTuple):
    """An input is (value - centre) / spread. Flags are not scaled."""

    centre: Tensor
    spread: Tensor
    is_flag: Tensor

    @classmethod
    def of(cls, schema: Schema, inputs: int) -> InputScale:
        centre, spread, is_flag = (
            torch.zeros(inputs).double(),
            torch.ones(inputs).double(),
            torch.zeros(inputs),
        )
        if inputs == math.prod(schema.input_shape) and schema.mean:
            centre, spread = (
                torch.tensor(own).double().repeat_interleave(inputs // len(own))
                for own in (schema.mean, schema.std)
            )
        elif inputs == math.prod(schema.input_shape) and schema.columns:
            starts = np.cumsum([0, *(group.width for group in columns_of(schema))])
            is_flag += 1
            for start, column in zip(starts, schema.columns, strict=False):
                if isinstance(column, NumberColumn):
                    centre[start], spread[start], is_flag[start] = column.mean, column.std, 0
        return cls(centre, spread, is_flag.bool())


@dataclass(frozen=True, eq=False)
class Trace:
    """One model's. With the model `auto`, a run has several."""

    model: str
    is_trial: bool
    schema: Schema
    flat: FlatModel
    others: Samples
    sites: dict[str, SiteRows] = field(default_factory=dict)
    sent: list[SentVector] = field(default_factory=list)
    histograms: list[SentHistograms] = field(default_factory=list)
    counts: list[SentCounts] = field(default_factory=list)

    @property
    def shapes(self) -> Sequence[tuple[int, ...]]:
        return self.flat.shapes

    @property
    def is_dense(self) -> bool:
        """Whether it is nothing but linear layers and ReLUs."""
        return self.flat.is_dense

    @cached_property
    def inputs(self) -> int:
        first = self.others.pair(torch.arange(1))[0]
        return first.numel() if isinstance(first, Tensor) else 0

    @property
    def starts_dense(self) -> bool:
        """Whether its first layer is linear in the whole row, with a bias."""
        units = self.shapes[0][0] if self.shapes and self.shapes[0] else 0
        return list(self.shapes[:2]) == [(units, self.inputs), (units,)]

    @cached_property
    def scaling(self) -> InputScale:
        return InputScale.of(self.schema, self.inputs)

    @property
    def places(self) -> dict[str, slice]:
        """Where each site's rows are in the population."""
        ends = np.cumsum([len(own.samples) for own in self.sites.values()]).tolist()
        return dict(zip(self.sites, map(slice, [0, *ends], ends), strict=False))

    @cached_property
    def planted_at(self) -> str | None:
        """The site whose first row has the audit's secret, unless that is not trained on."""
        return next((name for name, own in self.sites.items() if is_planted(own.raw)), None)

    def has_planted(self, seen: Observation) -> bool:
        return bool(self.planted_at and seen.terms) and self.places[str(self.planted_at)].start in seen.rows

    def require_vectors(self) -> None:
        if (self.schema.text and not self.starts_dense) or not self.inputs:
            raise NotTried("It needs rows of numbers in one shape.")

    @cached_property
    def population(self) -> Population:
        self.require_vectors()
        samples = [own.samples for own in self.sites.values()]
        if self.inputs * (sum(map(len, samples)) + len(self.others)) > _MOST_VALUES:
            raise NotTried("The data is too large to hold at once; audit a part of it.")
        people = RawData.concat([own.raw for own in self.sites.values()]).people()
        rows, labels = torch.cat(list(map(_flat, samples))), torch.cat([own.y for own in samples])
        return Population(
            rows, labels, torch.from_numpy(people), self.places, _flat(self.others), self.others.y
        )

    def is_like(self, other: Trace) -> bool:
        """Whether the two have one model and the same inputs, but for their scaling."""
        return (self.model, self.shapes, self.is_trial) == (other.model, other.shapes, other.is_trial)

    def translated(self, seen: Observation, other: Trace) -> Observation:
        """One of the `other` training's observations, as if its inputs were scaled like this one's."""
        ours, theirs = self.scaling, other.scaling
        gain, shift = (
            (ours.spread / theirs.spread).float(),
            ((ours.centre - theirs.centre) / theirs.spread).float(),
        )
        (units, inputs), model, vector = self.shapes[0], seen.model.clone(), seen.vector.clone()
        weight, bias = model[: units * inputs].view(units, inputs), model[units * inputs :][:units]
        bias.add_(weight @ shift), weight.mul_(gain)
        weight, bias = vector[: units * inputs].view(units, inputs), vector[units * inputs :][:units]
        weight.sub_(torch.outer(bias, shift)).div_(gain)
        return replace(seen, model=model, vector=vector)


def first_visits(raw: RawData) -> NDArray[np.intp]:
    return np.sort(np.unique(raw.people(), return_index=True)[1])


def _flat(samples: Samples) -> Tensor:
    return samples.take(torch.arange(len(samples))).cpu().flatten(1).float()


class Losses(NamedTuple):
    """The final model's on some rows, and each row's class, or 0 in a task without."""

    losses: Tensor
    classes: Tensor
    said: tuple[str, ...] = ()  # a language model's responses to the first of them


@dataclass(frozen=True, eq=False)
class Recording:
    """`texts` has all that each party could read: the server's under None, and a site's under its name."""

    job: Job
    rows: Mapping[str, Rows]
    others: RawData
    traces: Sequence[Trace]
    texts: Mapping[str | None, bytes]
    privacy: Mapping[str, object]  # as in result.json
    losses: Mapping[str | None, Losses]  # by site, and under None for the others

    @property
    def final(self) -> Trace:
        return self.traces[-1]

    @property
    def largest(self) -> str:
        """The site that attacks, since it knows the most rows."""
        return max(self.rows, key=lambda site: len(self.rows[site].train))
