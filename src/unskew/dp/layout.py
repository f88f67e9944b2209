"""The private census's first stage: the form of the data, the common names, and the columns' ranges.

Its words are `form:JSON` and `column:NAME`, which are public, and the `class:NAME` and `value:COLUMN\\0NAME`
that passed their thresholds. Its numbers are a vote for each public word, and then `magnitudes`.
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Literal, cast

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from unskew.base.text import natural_key
from unskew.census.layout import spoilt
from unskew.data.limits import MAX_AXES, MAX_COLUMNS, MAX_NAME_BYTES
from unskew.data.names import best_spelling, class_key, name_key, tidy_value
from unskew.data.raw import REASONS, RawData
from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.data.targets.multi_label import MAX_LABELS
from unskew.dp import sums
from unskew.dp.budget import Guarantee
from unskew.dp.noise import opened
from unskew.dp.units import only_numbers
from unskew.secagg.secret import Secret
from unskew.secagg.survey import Tally
from unskew.sums.share import Bounded, Share, SurveyShares

if TYPE_CHECKING:
    from unskew.data.tables.table import Table

TARGET = "\0target"  # in place of a column's name
_MOST_RANGES = 64  # an array with more channels gets one range for all


class Form(BaseModel):
    """What a file's header or an array's type says, and no row does."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    shape: tuple[Annotated[int, Field(ge=1)], ...] = Field(max_length=MAX_AXES)  # empty for a table
    label: str | None
    dtype: str | None
    scaled: bool
    bytes: bool
    depth: Literal[8, 16] | None
    targets: int = Field(
        ge=0, le=MAX_LABELS
    )  # how many numbers of a row's target the census takes moments of

    @classmethod
    def of(cls, raw: RawData, spec: DataSpec) -> Form:
        scaled = raw.kind in ("arrays", "images") and not raw.dtype
        stored = getattr(getattr(raw, "x", None), "dtype", np.uint16 if raw.depth == 16 else np.uint8)
        is_bytes, label = scaled and len(raw.shape) == 3 and stored == np.uint8, getattr(raw, "label", None)
        return cls(
            shape=raw.shape,
            label=label,
            dtype=raw.dtype,
            scaled=scaled,
            bytes=is_bytes,
            depth=raw.depth,
            targets=target_values(raw, spec).shape[1],
        )

    @property
    def kind(self) -> Literal["table", "image", "array"]:
        return "table" if not self.shape else "image" if len(self.shape) == 3 else "array"

    @property
    def essence(self) -> object:
        return self.shape, name_key(self.label or ""), self.dtype, self.scaled, self.targets


@dataclass(frozen=True)
class Outline:
    """What the words alone say. It sets the length of the numbers, which is thus the same at every site."""

    words: Sequence[str]
    spec: DataSpec

    def having(self, prefix: str) -> list[str]:
        return [word.removeprefix(prefix) for word in self.words if word.startswith(prefix)]

    @cached_property
    def public(self) -> list[str]:
        return [word for word in self.words if word.startswith(("form:", "column:"))]

    @cached_property
    def forms(self) -> dict[str, Form]:
        try:
            return {f"form:{text}": Form.model_validate_json(text) for text in self.having("form:")}
        except ValidationError:
            raise spoilt("the sites' data is of no known kind") from None

    @cached_property
    def columns(self) -> list[str]:
        """By `name_key`, those that their names do not rule out."""
        return sorted({name_key(name) for name in self.having("column:") if not set_aside(name, self.spec)})

    @cached_property
    def unbounded(self) -> list[str]:
        """The columns, or `#N` for an array's channels, whose ranges have to be found."""
        words = set(map(name_key, self.spec.categorical))
        columns = [key for key in self.columns if key not in words and not self.spec.bounds_of(key)]
        scaled = [
            form.shape[0] for form in self.forms.values() if form.scaled and form.shape and not form.bytes
        ]
        channels = 0 if self.spec.bounds_of("*") else max(scaled, default=0)
        if len(columns) > MAX_COLUMNS:
            raise spoilt("there are more columns than any site may have")
        target = [TARGET] * (self.spec.task_name == "regression" and not target_bounds(self.spec))
        return [*target, *columns, *(f"#{n}" for n in range(channels if channels <= _MOST_RANGES else 1))]

    @cached_property
    def worded(self) -> list[str]:
        """The columns that may hold categories."""
        numbers = set(map(name_key, (*self.spec.numeric, *self.spec.bounds)))
        return [key for key in self.columns if key not in numbers]


def set_aside(name: str, spec: DataSpec, categories: Sequence[str] = ("a", "b")) -> str | None:
    """Why a column is left out, going only by its name and by categories that were released."""
    from unskew.data.tables.cells import Convention
    from unskew.data.tables.roles import role_of

    if name_key(name) in map(name_key, (*spec.numeric, *spec.categorical, *spec.bounds)):
        return None
    common = Counter(dict.fromkeys(categories, 1000))
    return REASONS.get(role_of(name, np.array([2.0, 1e5]) + 1e5, Convention(), Counter)) or REASONS.get(
        role_of(name, np.full(4, np.inf), Convention(), lambda: common)
    )


def survey(raw: RawData, spec: DataSpec) -> SurveyShares:
    """`raw` has one row for each unit."""
    public = [f"form:{Form.of(raw, spec).model_dump_json()}"]
    if raw.kind == "table":
        public += [f"column:{name}" for name in cast("Table", raw).features]
    own, words = Outline(tuple(public), spec), list[Share | Bounded]([Share.of(public, public=True)])
    if spec.finds_classes:
        words.append(_names("classes", "class:", _class_weights(raw), 1))
    if own.worded:
        weights = _category_weights(cast("Table", raw), own.worded)
        words.append(_names("categories", "value:", weights, len(own.worded)))

    def numbers(vocabulary: Sequence[str]) -> list[Share | Bounded]:
        outline = Outline(vocabulary, spec)
        votes = Share.of([int(word in own.public) for word in outline.public], public=True)
        if not (slots := outline.unbounded):
            return [votes]

        def magnitudes(secret: Secret) -> sums.Floats:
            return sums.magnitudes(_slotted(raw, spec, slots, secret)).ravel()

        return [votes, Bounded("ranges", magnitudes, lambda peers: peers + json.dumps(slots).encode())]

    return SurveyShares(words, numbers)


def _names(charge: str, prefix: str, weights: dict[str, float], most: int) -> Bounded:
    names = sorted(weights)
    values = np.array([weights[name] for name in names], float)
    return Bounded(charge, lambda _: values, names=[prefix + name for name in names], most=most)


def _class_weights(raw: RawData) -> dict[str, float]:
    """A table's row names its class as it spells it, since the usual spelling is the other rows' doing."""
    label = getattr(raw, "label", None)
    pairs = Counter(zip(raw.column(label).tolist() if label else raw.labels, raw.labels, strict=True))
    weights: dict[str, float] = defaultdict(float)
    for (cell, name), rows in pairs.items():
        weights[tidy_value(cell) if class_key(cell) == class_key(name) else str(name)] += rows
    return weights


def _category_weights(table: Table, keys: Sequence[str]) -> dict[str, float]:
    names = {key: table.find(key) or key for key in keys}
    words = {key: np.isinf(table.stored.values[name][table.rows]) for key, name in names.items()}
    each = 1 / np.sqrt(np.maximum(np.sum(list(words.values()), 0), 1))
    weights: dict[str, float] = defaultdict(float)
    for key, name in names.items():
        spellings, codes = table.stored.coded(name)
        totals = np.bincount(codes[table.rows][words[key]], each[words[key]])
        for code in np.flatnonzero(totals).tolist():
            if 0 < len(spellings[code].encode()) <= MAX_NAME_BYTES:
                weights[f"{key}\0{spellings[code]}"] += totals[code]
    return weights


def _slotted(raw: RawData, spec: DataSpec, slots: Sequence[str], secret: Secret) -> sums.Floats:
    values = np.full((len(raw), len(slots)), np.nan)
    if raw.kind == "table":
        values = column_values(cast("Table", raw), slots)
    elif Form.of(raw, spec).scaled and (places := [i for i, slot in enumerate(slots) if slot[0] == "#"]):
        own = channel_values(raw, secret)
        if own.shape[1] > len(places):
            own = np.take_along_axis(own, _below(secret, "channel", len(raw), own.shape[1])[:, None], 1)
        values[:, places[: own.shape[1]]] = own
    if slots[0] == TARGET:
        values[:, :1] = target_values(raw, spec)
    return values


def target_values(raw: RawData, spec: DataSpec) -> sums.Floats:
    has_moments = spec.task_name in ("regression", "multi-label") and raw.target_values is not None
    return np.asarray(raw.target_values, float) if has_moments else np.zeros((len(raw), 0))


def target_bounds(spec: DataSpec) -> sums.Range | None:
    return spec.bounds_of(spec.label_column or "y")


def column_values(table: Table, keys: Sequence[str]) -> sums.Floats:
    values = np.full((len(table), len(keys)), np.nan)
    for place, key in enumerate(keys):
        if (name := table.find(key)) in table.stored.values:
            values[:, place] = only_numbers(table.stored.values[name][table.rows])
    return values


def channel_values(raw: RawData, secret: Secret) -> sums.Floats:
    """[rows, channels]: each row's values at one place, drawn at random."""
    import torch

    form, channels = Form.of(raw, DataSpec()), raw.shape[0]
    plain = {"mean": (0.0,) * channels, "std": (1.0,) * channels, "depth": form.depth}
    inputs = raw.inputs(Schema(kind=form.kind, classes=("a", "b"), input_shape=form.shape, **plain))
    places = torch.from_numpy(_below(secret, "place", len(raw), int(np.prod(raw.shape[1:]))))
    values = np.zeros((len(raw), channels))
    for rows in torch.arange(len(raw)).split(256) if len(raw) else ():
        batch = inputs.fetch(rows).reshape(len(rows), channels, -1)
        values[rows.numpy()] = batch[torch.arange(len(rows)), :, places[rows]].numpy()
    return values


def _below(secret: Secret, purpose: str, count: int, limit: int) -> np.ndarray:
    return (secret.words(purpose, count) % np.uint64(limit)).astype(np.int64)


@dataclass(frozen=True)
class PrivateLayout:
    """What every site concludes from the first stage. Columns go by their usual spelling."""

    form: Form
    classes: tuple[str, ...]
    targets: tuple[sums.Range, ...]
    ranges: dict[str, sums.Range]  # of a table's columns of numbers, or of an array's channels
    categories: dict[str, tuple[str, ...]]
    left_out: dict[str, str]
    charged: tuple[str, ...]

    @property
    def measured(self) -> list[sums.Range]:
        """The ranges of all that the second stage takes moments of."""
        return [*self.targets, *self.ranges.values()]

    @classmethod
    def of(cls, tally: Tally, spec: DataSpec, guarantee: Guarantee) -> PrivateLayout:
        outline, sites = Outline(tally.vocabulary, spec), len(tally.roster)
        votes, slots = dict(zip(outline.public, tally.totals, strict=False)), outline.unbounded
        if len(tally.totals) != len(votes) + len(slots) * sums.BINS or not outline.forms:
            raise spoilt("it has the wrong number of totals")
        counts, noise = opened(tally.totals[len(votes) :], "ranges", guarantee, sites)
        found = {slot: sums.range_of(own, noise) for slot, own in zip(slots, counts.reshape(-1, sums.BINS))}  # noqa: B905
        form = outline.forms[max(sorted(outline.forms), key=votes.__getitem__)]
        asked = {"classes": spec.finds_classes, "categories": outline.worded, "ranges": slots}
        charged = tuple(name for name, is_asked in asked.items() if is_asked)
        classes = tuple(map(tidy_value, spec.classes or ())) or _merged(outline.having("class:"))
        targets = [
            (target_bounds(spec) or found.get(TARGET)) if spec.task_name == "regression" else (0.0, 1.0)
        ]
        head = form, classes if spec.has_classes else (), tuple(filter(None, targets * form.targets))
        if form.shape:
            known = (0.0, 255.0) if form.bytes else spec.bounds_of("*")
            names = [f"#{channel}" for channel in range(form.shape[0] * form.scaled)]
            ranges = {name: known or found.get(name, found.get("#0")) or (-1.0, 1.0) for name in names}
            return cls(*head, ranges, {}, {}, charged)
        return cls(*head, *_columns(outline, votes, found, sites), charged)


def _columns(
    outline: Outline, votes: dict[str, int], found: dict[str, sums.Range | None], sites: int
) -> tuple[dict[str, sums.Range], dict[str, tuple[str, ...]], dict[str, str]]:
    spec, values = outline.spec, defaultdict(list)
    spellings: dict[str, dict[str, int]] = defaultdict(dict)
    for name in sorted(outline.having("column:")):
        spellings[name_key(name)][name] = votes[f"column:{name}"]
    for key, _, value in (word.partition("\0") for word in outline.having("value:")):
        values[key].append(value)
    ranges, categories, left_out = {}, {}, {}
    for key, own in sorted(spellings.items()):
        name = max(own, key=own.__getitem__)
        bounds = None if key in map(name_key, spec.categorical) else spec.bounds_of(key) or found.get(key)
        why = "most sites lack it" if 2 * sum(own.values()) <= sites else set_aside(name, spec)
        if not why and values[key] and not (why := set_aside(name, spec, values[key])):
            categories[name] = _merged(values[key])
        if not why and bounds:
            ranges[name] = bounds
        elif name not in categories:
            left_out[name] = why or TOO_FEW
    return ranges, categories, left_out


TOO_FEW = "too few rows share a category or a magnitude in it for this privacy budget"


def _merged(spellings: Sequence[str]) -> tuple[str, ...]:
    by_key = defaultdict(list)
    for spelling in spellings:
        if not class_key(spelling) or len(spelling.encode()) > MAX_NAME_BYTES:
            raise spoilt("a name is empty or too long")
        by_key[class_key(spelling)].append(spelling)
    return tuple(sorted(map(best_spelling, by_key.values()), key=natural_key))
