"""A site's votes on units and codings, from figures of twenty people or more. `agreement` judges by them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from unskew.census import stages
from unskew.census.guarded.figures import COVER, UNIT, Blur, Floats, People, Spread
from unskew.census.guarded.holding import CLASS, SiteHolding
from unskew.census.layout import InputLayout
from unskew.data.limits import MAX_MAGNITUDE
from unskew.data.names import class_key, name_key
from unskew.data.spec import DataSpec
from unskew.secagg.blind.counts import FIVE

if TYPE_CHECKING:
    from unskew.data.tables.table import Table

ENOUGH = 20  # people behind a vote
MOST_COLUMNS = 500  # of numbers, in a table that is checked

UNIT_WORD = "unit"  # the prefix of a word that is the unit of the outcome's cells
_LEVELS = (2, 3, 4, 5)  # that a column of codes may have
COUNTER = 2**15  # more than there are sites
_COMMON = 0.02  # of the rows, for a category to bear on the outcome's coding
_PLENTY = 20_000  # rows to vote on


def amounts_of(layout: InputLayout, spec: DataSpec) -> list[str]:
    """The columns that may be in another unit. The outcome's comes last."""
    if layout.kind != "table" or len(layout.numbers) > MOST_COLUMNS:
        return []
    return [*layout.numbers, *_operands(layout, spec), *_outcome_amount(layout, spec)]


def _operands(layout: InputLayout, spec: DataSpec) -> list[str]:
    """The columns that only the job's expressions read."""
    others = {*map(name_key, (*layout.numbers, *layout.categories, *spec.derive, *spec.target_columns))}
    return [
        name for key, name in {name_key(n): n for n in spec.expression_columns}.items() if key not in others
    ]


def _outcome_amount(layout: InputLayout, spec: DataSpec) -> list[str]:
    has_one = layout.kind == "table" and spec.task_name in ("regression", "survival")
    return list(spec.target_columns[:1]) if has_one else []


def length(layout: InputLayout, spec: DataSpec, vocabulary: Sequence[str]) -> int:
    return 1 + 7 * len(amounts_of(layout, spec)) + 2 * len(vocabulary) if layout.kind == "table" else 0


def words(holding: SiteHolding) -> list[str]:
    names = _outcome_amount(holding.layout, holding.spec)
    return [f"{UNIT_WORD}:{unit}" for name in names if (unit := holding.table.unit_of(name))]


@dataclass(frozen=True, eq=False)
class Ballot:
    """One site's votes, or the total of the others'."""

    holding: SiteHolding
    vocabulary: Sequence[str]
    # For each amount: 1, its logarithm's mean, that squared, the logarithm's deviation; 1 if it has zeros.
    levels: Floats
    codings: list[int]  # for each amount: a counter for each number of levels, from 0 and from 1
    holders: Floats  # for each word: 1 if five people here have it
    leaning: Floats  # 1; then how each amount and word goes with a yes-or-no outcome, as a vector of length 1

    @classmethod
    def of(cls, holding: SiteHolding, vocabulary: Sequence[str], blur: Blur) -> Ballot:
        if (step := len(holding.raw) // _PLENTY) > 1:
            holding = replace(holding, raw=holding.raw.take(np.arange(0, len(holding.raw), step)))
        amounts, people = values_of(holding), holding.people
        blur = replace(blur, people=people)
        levels = [_level(values, people, blur, f"level {at}") for at, values in enumerate(amounts)]
        counted = {own.prefix: own.people(people) for own in holding.undeclared}
        own_words = words(holding)
        holders = [
            word in own_words or counted.get(prefix, {}).get(class_key(value), 0) >= FIVE
            for word in vocabulary
            for prefix, _, value in [word.partition(":")]
        ]
        codings = [_coding(values, people) for values in amounts]
        leaning = _leaning(holding, vocabulary, blur)
        return cls(
            holding, vocabulary, np.reshape(levels, (-1, 5)), codings, np.array(holders, float), leaning
        )

    def numbers(self) -> list[int]:
        reals = np.concatenate([self.levels.ravel(), self.holders, self.leaning])
        whole = [*self.codings, *(round(real * UNIT) for real in reals.tolist())]
        return whole if self.holding.layout.kind == "table" else []

    def others(self, totals: Sequence[int]) -> Ballot:
        rest = [total - own for total, own in zip(totals, self.numbers(), strict=True)]
        codings, reals = rest[: len(self.codings)], np.array(rest[len(self.codings) :], float) / UNIT
        levels, holders, leaning = np.split(reals, np.cumsum([self.levels.size, len(self.holders)]))
        return Ballot(self.holding, self.vocabulary, levels.reshape(-1, 5), codings, holders, leaning)


def values_of(holding: SiteHolding) -> list[Floats]:
    layout, spec = holding.layout, holding.spec
    if not amounts_of(layout, spec):
        return []
    inputs = [stages.numbers_of(holding.table, name, layout) for name in layout.numbers]
    inputs += [_operand(holding.table, name) for name in _operands(layout, spec)]
    inputs = [np.where(np.isnan(Spread.of(values).offsets), np.nan, values) for values in inputs]
    return inputs + [stages.targets_of(holding.raw, spec)[:, 0] for _ in _outcome_amount(layout, spec)]


def _operand(table: Table, name: str) -> Floats:
    """The expressions have read it already, so a number that could be two is read either way."""
    if (own := table.find(name)) is None or own not in table.stored.text.columns:
        return np.full(len(table), np.nan)
    cells = table.stored.text[own][table.rows].cast(pl.String).str.strip_chars().str.replace(",", ".")
    values = cells.cast(pl.Float64, strict=False).to_numpy()
    return np.where(np.abs(values) < MAX_MAGNITUDE, values, np.nan)


def _level(values: Floats, people: People, blur: Blur, purpose: str) -> list[float]:
    """A change of unit moves the logarithms, and leaves their spread as it was."""
    sizes, has_zeros = np.abs(values), float(people.count(values == 0) >= FIVE)
    if people.count(sizes > 0) < ENOUGH or len(np.unique(sizes[sizes > 0])) < FIVE:
        return [0.0] * 4 + [has_zeros]
    logs = np.log(np.where(sizes > 0, sizes, np.nan))
    found = blur.column(purpose, Spread.of(logs, math.inf), math.inf)
    return [1.0, found.mean, found.mean**2, found.std, has_zeros]


def _coding(values: Floats, people: People) -> int:
    """A vote, if the values are just 0, 1, ... or 1, 2, ..., and five people have each."""
    found = np.unique(values[~np.isnan(values)])
    if len(found) not in _LEVELS or found[0] not in (0, 1) or (np.diff(found) != 1).any():
        return 0
    is_full = all(people.count(values == value) >= FIVE for value in found)
    return is_full * int(COUNTER ** (2 * _LEVELS.index(len(found)) + int(found[0])))


def outcome_of(holding: SiteHolding, vocabulary: Sequence[str]) -> Floats | None:
    """1 or 0 for each row, if the outcome has two values, and enough people here have each."""
    spec, label = holding.spec, holding.label
    named = [word.partition(":")[2] for word in vocabulary if word.startswith(f"{CLASS}:")]
    keys = sorted({class_key(name) for name in stages.listed_classes(spec) or named})
    if spec.task_name == "survival":
        outcome = stages.targets_of(holding.raw, spec)[:, 1]
    elif label and len(keys) == 2 and keys[1] in label.keys:
        outcome = (label.codes == label.keys.index(keys[1])).astype(np.float64)
    else:
        return None
    fewest = min(holding.people.count(outcome == value) for value in (0, 1))
    return outcome if fewest >= ENOUGH / 2 and holding.layout.kind == "table" else None


def standardised(holding: SiteHolding, vocabulary: Sequence[str]) -> Iterator[tuple[int, Floats]]:
    """The inputs that five people vary in, by place in `Ballot.leaning`, in deviations from their mean."""
    amounts = values_of(holding)
    places = {word: place for place, word in enumerate(vocabulary, len(amounts))}
    flags = (
        (places[word], (own.codes == code).astype(np.float64))
        for own in holding.categories
        for code, (key, rows) in enumerate(own.rows().items())
        if rows >= _COMMON * len(holding.raw) and (word := f"{own.prefix}:{own.spellings.get(key)}") in places
    )
    for place, values in itertools.chain(enumerate(amounts[: len(holding.layout.numbers)]), flags):
        known = values[~np.isnan(values)]
        if len(known) and holding.people.count(np.abs(values - np.median(known)) > 0) >= FIVE:
            yield place, np.nan_to_num((values - known.mean()) / known.std()).clip(-3, 3)


def _leaning(holding: SiteHolding, vocabulary: Sequence[str], blur: Blur) -> Floats:
    vector = np.zeros(len(amounts_of(holding.layout, holding.spec)) + len(vocabulary))
    if (outcome := outcome_of(holding, vocabulary)) is not None:
        y = (outcome - outcome.mean()) / outcome.std()
        exact = {place: float(values @ y) for place, values in standardised(holding, vocabulary)}
        noise = blur.normal("leaning", totals := list(exact.values()), len(exact))
        vector[list(exact)] = totals + noise * COVER * 3 * np.abs(y).max() * holding.people.most_rows
    return np.append(1.0, vector / np.linalg.norm(vector)) if vector.any() else np.zeros(1 + len(vector))
