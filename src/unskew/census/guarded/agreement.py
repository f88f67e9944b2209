"""Finding the site whose unit or coding is not the others'. Skew is expected, so the evidence must be strong.

Each site votes, with figures of twenty people or more, and then holds its own against the others' total.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from unskew.base.text import listed, printable
from unskew.census import stages
from unskew.census.guarded.figures import COVER, UNIT, Blur, Floats, People, Spread
from unskew.census.guarded.holding import CLASS, Named, SiteHolding
from unskew.census.layout import LACKING, InputLayout
from unskew.data.names import class_key, name_key
from unskew.data.raw import RawData
from unskew.data.spec import DataSpec
from unskew.data.tables.date_parts import parts_of
from unskew.secagg.blind.counts import FIVE

if TYPE_CHECKING:
    from unskew.data.tables.table import Table

ENOUGH = 20  # people behind a vote
MOST_COLUMNS = 500  # of numbers, in a table that is checked

_UNIT = "unit"  # the prefix of a word that is the unit of the outcome's cells
_LEVELS = (2, 3, 4, 5)  # that a column of codes may have
_COUNTER = 2**15  # more than there are sites
_REMEDY = "Correct it at that site, or list it in data.differs if the sites really differ"
_COMMON = 0.02  # of the rows, for a category to bear on the outcome's coding
_PLENTY = 20_000  # rows to vote on
_SURE = 4.0  # standard errors


class Doubt(NamedTuple):
    """`own` quotes the site's data; `public` is for the server, and `blind` for one that knows no column."""

    own: str
    public: str
    blind: str

    @classmethod
    def about(cls, column: str, problem: str, figures: str = "", remedy: str = _REMEDY) -> Doubt:
        name = printable(column)
        own = f"column {name!r} {problem}{figures}. {remedy}"
        return cls(own, f"its column {name!r} {problem}. {remedy}", f"one of its columns {problem}. {remedy}")


def far_target(column: str, example: float) -> Doubt:
    problem = "has values a thousand times further out than all others"
    remedy = "Correct them, or list them in data.missing"
    own = f"the target {printable(column)!r} {problem}, such as {example:.15g}. {remedy}"
    return Doubt(
        own, f"its target {printable(column)!r} {problem}. {remedy}", f"its target {problem}. {remedy}"
    )


def misfits(raw: RawData, layout: InputLayout, spec: DataSpec) -> dict[str, Doubt]:
    """By column: those that seem to be renamed here, and those whose cells state another unit."""
    if raw.kind != "table" or layout.kind != "table" or spec.is_described:
        return {}
    table, parts, found = cast("Table", raw), parts_of(spec.dates), dict[str, Doubt]()
    wanted = [name for name in (*layout.numbers, *layout.categories) if name_key(name) not in parts]
    known = {
        *map(name_key, wanted),
        *parts,
        *(name_key(n) for n, why in layout.left_out.items() if why != LACKING),
    }
    spare = listed(name for name in table.features if name_key(name) not in known)
    for name in wanted:
        if table.find(name) not in table.stored.values:
            problem, remedy = "is missing, and may have another name", "Rename it, or add it with empty cells"
            found |= {name: Doubt.about(name, problem, f", such as {spare}", remedy)} if spare else {}
        elif (unit := layout.units.get(name)) and (own := table.convention(name).unit) not in (None, unit):
            figures = f": {listed([own])} for {printable(unit)}"
            found[name] = Doubt.about(name, "is in another unit than the other sites'", figures, "Convert it")
    return found


def _amounts(layout: InputLayout, spec: DataSpec) -> list[str]:
    """The columns that may be in another unit. The outcome's comes last."""
    if layout.kind != "table" or len(layout.numbers) > MOST_COLUMNS:
        return []
    return [*layout.numbers, *_outcome_amount(layout, spec)]


def _outcome_amount(layout: InputLayout, spec: DataSpec) -> list[str]:
    has_one = layout.kind == "table" and spec.task_name in ("regression", "survival")
    return list(spec.target_columns[:1]) if has_one else []


def length(layout: InputLayout, spec: DataSpec, vocabulary: Sequence[str]) -> int:
    return 1 + 6 * len(_amounts(layout, spec)) + 2 * len(vocabulary) if layout.kind == "table" else 0


def words(holding: SiteHolding) -> list[str]:
    names = _outcome_amount(holding.layout, holding.spec)
    return [f"{_UNIT}:{unit}" for name in names if (unit := holding.table.unit_of(name))]


@dataclass(frozen=True, eq=False)
class Ballot:
    """One site's votes, or the total of the others'."""

    holding: SiteHolding
    vocabulary: Sequence[str]
    levels: (
        Floats  # for each amount: 1, the mean of its logarithm, that squared, and the logarithm's deviation
    )
    codings: list[int]  # for each amount: a counter for each number of levels, from 0 and from 1
    holders: Floats  # for each word: 1 if five people here have it
    leaning: Floats  # 1; then how each amount and word goes with a yes-or-no outcome, as a vector of length 1

    @classmethod
    def of(cls, holding: SiteHolding, vocabulary: Sequence[str], blur: Blur) -> Ballot:
        if (step := len(holding.raw) // _PLENTY) > 1:
            holding = replace(holding, raw=holding.raw.take(np.arange(0, len(holding.raw), step)))
        amounts, people = _values(holding), holding.people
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
            holding, vocabulary, np.reshape(levels, (-1, 4)), codings, np.array(holders, float), leaning
        )

    def numbers(self) -> list[int]:
        reals = np.concatenate([self.levels.ravel(), self.holders, self.leaning])
        whole = [*self.codings, *(round(real * UNIT) for real in reals.tolist())]
        return whole if self.holding.layout.kind == "table" else []

    def others(self, totals: Sequence[int]) -> Ballot:
        rest = [total - own for total, own in zip(totals, self.numbers(), strict=True)]
        codings, reals = rest[: len(self.codings)], np.array(rest[len(self.codings) :], float) / UNIT
        levels, holders, leaning = np.split(reals, np.cumsum([self.levels.size, len(self.holders)]))
        return Ballot(self.holding, self.vocabulary, levels.reshape(-1, 4), codings, holders, leaning)


def _values(holding: SiteHolding) -> list[Floats]:
    layout, spec = holding.layout, holding.spec
    if not _amounts(layout, spec):
        return []
    inputs = [stages.numbers_of(holding.table, name, layout) for name in layout.numbers]
    inputs = [np.where(np.isnan(Spread.of(values).offsets), np.nan, values) for values in inputs]
    return inputs + [stages.targets_of(holding.raw, spec)[:, 0] for _ in _outcome_amount(layout, spec)]


def _level(values: Floats, people: People, blur: Blur, purpose: str) -> list[float]:
    """A change of unit moves the logarithms, and leaves their spread as it was."""
    sizes = np.abs(values)
    if people.count(sizes > 0) < ENOUGH or len(np.unique(sizes[sizes > 0])) < FIVE:
        return [0.0] * 4
    logs = np.log(np.where(sizes > 0, sizes, np.nan))
    found = blur.column(purpose, Spread.of(logs, math.inf), math.inf)
    return [1.0, found.mean, found.mean**2, found.std]


def _coding(values: Floats, people: People) -> int:
    """A vote, if the values are just 0, 1, ... or 1, 2, ..., and five people have each."""
    found = np.unique(values[~np.isnan(values)])
    if len(found) not in _LEVELS or found[0] not in (0, 1) or (np.diff(found) != 1).any():
        return 0
    is_full = all(people.count(values == value) >= FIVE for value in found)
    return is_full * int(_COUNTER ** (2 * _LEVELS.index(len(found)) + int(found[0])))


def _outcome(holding: SiteHolding, vocabulary: Sequence[str]) -> Floats | None:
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


def _standardised(holding: SiteHolding, vocabulary: Sequence[str]) -> Iterator[tuple[int, Floats]]:
    """The inputs that five people vary in, by place in `Ballot.leaning`, in deviations from their mean."""
    amounts = _values(holding)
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
    vector = np.zeros(len(_amounts(holding.layout, holding.spec)) + len(vocabulary))
    if (outcome := _outcome(holding, vocabulary)) is not None:
        y = (outcome - outcome.mean()) / outcome.std()
        exact = {place: float(values @ y) for place, values in _standardised(holding, vocabulary)}
        noise = blur.normal("leaning", totals := list(exact.values()), len(exact))
        vector[list(exact)] = totals + noise * COVER * 3 * np.abs(y).max() * holding.people.most_rows
    return np.append(1.0, vector / np.linalg.norm(vector)) if vector.any() else np.zeros(1 + len(vector))


def doubts(own: Ballot, totals: Sequence[int], apart: float, *, has_liars: bool) -> Iterator[Doubt]:
    """`apart` is the site's `mix_apart`. A job that `has_liars` is there to train beside flipped labels."""
    if not totals:
        return
    holding, others = own.holding, own.others(totals)
    found = [*_of_units(own, others), *_of_amounts(own, others, apart)]
    found += () if has_liars else _of_outcome(own, others)
    named = [(holding.layout.label or "label", holding.label)] if holding.label else []
    named += zip(holding.layout.categories, holding.categories, strict=True) if apart < 0.6 else ()
    found += _of_names(own, others, named)
    exempt = {*map(name_key, holding.spec.differs)}
    by_column = {name: doubt for name, doubt in reversed(found) if name_key(name) not in exempt}
    yield from reversed(by_column.values())


Found = Iterator[tuple[str, Doubt]]


def mix_apart(holding: SiteHolding, class_rows: Mapping[str, int]) -> float:
    """From 0 to 1: how unlike the others' its mix of classes is. Other classes have other inputs."""
    if not holding.label:
        return 0.0
    here, pooled = holding.label.rows(), {class_key(k): n for k, n in stages.merged(class_rows).items()}
    ours = np.array([here.get(key, 0) for key in pooled], float)
    theirs = (np.array(list(pooled.values())) - ours).clip(min=1e-9)
    return float(np.abs(ours / max(ours.sum(), 1) - theirs / theirs.sum()).sum() / 2)


def _of_units(own: Ballot, others: Ballot) -> Found:
    pairs = zip(own.vocabulary, others.holders.round(), strict=True)
    votes = {word: sites for word, sites in pairs if word.startswith(f"{_UNIT}:")}
    for ours in words(own.holding):
        if votes[usual := max(sorted(votes), key=votes.__getitem__)] > votes[ours]:
            name, units = own.holding.spec.target_columns[0], (ours, usual)
            here, there = (printable(word.partition(":")[2]) for word in units)
            plural = "s" * (here.isalpha() and len(here) > 2)
            yield name, Doubt.about(name, f"is in {here}{plural}, and other sites' is in {there}{plural}")


def _of_amounts(own: Ballot, others: Ballot, apart: float) -> Found:
    for at, name in enumerate(_amounts(own.holding.layout, own.holding.spec)):
        if ratio := _other_unit(own.levels[at], others.levels[at], apart):
            times = f"{ratio:.3g} times" if ratio > 1 else f"1/{1 / ratio:.3g} of"
            problem = "seems to be in another unit than the other sites'"
            yield name, Doubt.about(name, problem, f": its values are about {times} theirs")
        elif own.codings[at] and apart < 0.6:
            place = round(math.log(own.codings[at], _COUNTER))
            alike, shifted = (others.codings[at] // _COUNTER**p % _COUNTER for p in (place, place ^ 1))
            if shifted >= max(2, 2 * alike + 1):
                first = place % 2
                yield (
                    name,
                    Doubt.about(name, f"is coded from {first} up, and the other sites' from {1 - first}"),
                )


def _other_unit(own: Floats, others: Floats, apart: float) -> float | None:
    """The ratio to the others' unit. A small one counts only if the others agree, and the rows are alike."""
    (votes, level, _, spread), sites = own, round(others[0])
    if not votes or sites < 1:
        return None
    usual, square, their_spread = others[1:] / sites
    gap, between = abs(level - usual), math.sqrt(max(square - usual**2, 0))
    narrow, wide = sorted((spread, their_spread))
    is_alike = wide <= 2 * narrow
    is_large = gap >= max(math.log(10), 2 * wide, 1.3 * between) and is_alike and apart < 0.6
    is_plain = gap >= max(math.log(1.8), (3.5 if is_alike else 10) * wide, 6 * between) and apart < 0.35
    return math.exp(min(level - usual, 100)) if is_large or (is_plain and sites >= 2) else None


def _of_names(own: Ballot, others: Ballot, named: Sequence[tuple[str, Named]]) -> Found:
    """Names that hardly another site has, in place of those that most of them share."""
    holding = own.holding
    sites: dict[str, dict[str, float]] = {}
    for word, count in zip(own.vocabulary, others.holders.round(), strict=True):
        prefix, _, value = word.partition(":")
        sites.setdefault(prefix, {})[class_key(value)] = count
    for name, column in named:
        votes, rows = sites.get(column.prefix, {}), column.rows()
        ours = [key for key, count in column.people(holding.people).items() if count >= FIVE]
        least = max(2, 1 + max((votes.get(key, 0) for key in ours), default=0))
        theirs = [key for key, count in sorted(votes.items()) if count >= least and not rows.get(key)]
        is_most = sum(rows[key] for key in ours) >= 0.9 * sum(rows.values()) >= 0.9 * ENOUGH
        is_pair = abs(len(ours) - len(theirs)) <= 1 and len(votes) - len(ours) - len(theirs) <= 1
        if is_most and is_pair and min(len(ours), len(theirs)) >= 2:
            figures = f": it has {listed(ours, 4)}, and they have {listed(theirs, 4)}"
            yield name, Doubt.about(name, "has other names for its values than the other sites'", figures)


def _of_outcome(own: Ballot, others: Ballot) -> Found:
    """What goes with a yes at the other sites clearly goes with a no here."""
    holding, sites, theirs = own.holding, round(others.leaning[0]), others.leaning[1:]
    if not own.leaning[0] or own.leaning[1:] @ theirs > -max(0.6, sites / 4):
        return
    outcome = _outcome(holding, own.vocabulary)
    score = sum(theirs[place] * values for place, values in _standardised(holding, own.vocabulary))
    people = holding.people.total(len(holding.raw))
    if outcome is not None and np.corrcoef(score, outcome)[0, 1] * math.sqrt(people) < -_SURE:
        name = holding.spec.label_column or holding.layout.label or "label"
        yield name, Doubt.about(name, "seems to be coded the other way round from the other sites'")
