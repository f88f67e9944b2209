"""Finding the site whose unit or coding is not the others'. Skew is expected, so the evidence must be strong.

Each site holds its own `Ballot` against the others' total.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from unskew.base.text import listed, printable
from unskew.census import stages
from unskew.census.guarded.ballot import (
    COUNTER,
    ENOUGH,
    UNIT_WORD,
    Ballot,
    amounts_of,
    outcome_of,
    standardised,
    values_of,
    words,
)
from unskew.census.guarded.figures import Floats, People, Spread
from unskew.census.guarded.headcount import ABSURD
from unskew.census.guarded.holding import CLASS, Named, SiteHolding, measured
from unskew.census.layout import LACKING, InputLayout
from unskew.data.names import class_key, name_key
from unskew.data.raw import RawData
from unskew.data.spec import DataSpec
from unskew.data.tables.date_parts import parts_of
from unskew.data.tables.outcomes.flags import FLAGS
from unskew.secagg.blind.counts import FIVE

if TYPE_CHECKING:
    from unskew.data.tables.table import Table

_REMEDY = "Correct it at that site, or list it in data.differs if the sites really differ"
_TICKED = "says yes or is empty, where the other sites' says yes or no"
_FILL = "Fill it at that site, or list it in data.differs if empty means unknown"
_SURE = 4.0  # standard errors
_FEW_NAMES = 4
_SYNONYMS = [
    {"f", "w", "v", "k", "female", "woman", "weiblich", "femme", "mujer", "vrouw"},
    {"m", "h", "male", "man", "männlich", "homme", "hombre"},
    {"1", "y", "j", "o", "s", "yes", "true", "ja", "oui", "si", "sí"},
    {"0", "n", "no", "false", "nein", "non", "nee"},
]
_NARROW = 0.25  # the deviation of a logarithm, under which zero is no value that could be measured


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


def slips(holding: SiteHolding) -> Iterator[Doubt]:
    """No limit can be put on a target, so one that is absurd stops the job."""
    if (spec := holding.spec).task_name != "regression" or spec.is_analysed:
        return
    values, name = stages.targets_of(holding.raw, spec)[:, 0], printable(measured(holding.layout, spec)[-1])
    problem = "has values a thousand times further out than all others"
    remedy = "Correct them, or list them in data.missing"
    for far in values[np.isnan(Spread.of(values, ABSURD).offsets)][:1]:
        own = f"the target {name!r} {problem}, such as {far:.15g}. {remedy}"
        yield Doubt(own, f"its target {name!r} {problem}. {remedy}", f"its target {problem}. {remedy}")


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


def doubts(own: Ballot, totals: Sequence[int], apart: float, *, has_liars: bool) -> Iterator[Doubt]:
    """`apart` is the site's `mix_apart`. A job that `has_liars` is there to train beside flipped labels."""
    if not totals:
        return
    holding, others = own.holding, own.others(totals)
    found = [*_of_units(own, others), *_of_amounts(own, others, apart), *_of_gaps(own, others, apart)]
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
    votes = {word: sites for word, sites in pairs if word.startswith(f"{UNIT_WORD}:")}
    for ours in words(own.holding):
        if votes[usual := max(sorted(votes), key=votes.__getitem__)] > votes[ours]:
            name, units = own.holding.spec.target_columns[0], (ours, usual)
            here, there = (printable(word.partition(":")[2]) for word in units)
            plural = "s" * (here.isalpha() and len(here) > 2)
            yield name, Doubt.about(name, f"is in {here}{plural}, and other sites' is in {there}{plural}")


def _of_amounts(own: Ballot, others: Ballot, apart: float) -> Found:
    for at, name in enumerate(amounts_of(own.holding.layout, own.holding.spec)):
        if ratio := _other_unit(own.levels[at], others.levels[at], apart):
            times = f"{ratio:.3g} times" if ratio > 1 else f"1/{1 / ratio:.3g} of"
            problem = "seems to be in another unit than the other sites'"
            yield name, Doubt.about(name, problem, f": its values are about {times} theirs")
        elif own.codings[at] and apart < 0.6:
            place = round(math.log(own.codings[at], COUNTER))
            alike, shifted = (others.codings[at] // COUNTER**p % COUNTER for p in (place, place ^ 1))
            if shifted >= max(2, 2 * alike + 1):
                first = place % 2
                yield (
                    name,
                    Doubt.about(name, f"is coded from {first} up, and the other sites' from {1 - first}"),
                )


def _other_unit(own: Floats, others: Floats, apart: float) -> float | None:
    """The ratio to the others' unit. A small one counts only if the others agree, and the rows are alike."""
    (votes, level, _, spread, _), sites = own, round(others[0])
    if not votes or sites < 1:
        return None
    usual, square, their_spread = others[1:4] / sites
    gap, between = abs(level - usual), math.sqrt(max(square - usual**2, 0))
    narrow, wide = sorted((spread, their_spread))
    is_alike = wide <= 2 * narrow
    is_large = gap >= max(math.log(10), 1.5 * wide, 1.3 * between) and is_alike and apart < 0.6
    is_plain = gap >= max(math.log(1.5), (3 if is_alike else 10) * wide, 6 * between) and apart < 0.35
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
        if not (is_most and is_pair and min(len(ours), len(theirs)) >= 2):
            ours, theirs = _renamed(column, votes, holding.people) if column.prefix != CLASS else ([], [])
        if ours:
            figures = f": it has {listed(ours, 4)}, and they have {listed(theirs, 4)}"
            yield name, Doubt.about(name, "has other names for its values than the other sites'", figures)
        elif column.prefix != CLASS and _is_ticked(column, votes, holding.people):
            yield name, Doubt.about(name, _TICKED, remedy=_FILL)


def _renamed(column: Named, votes: Mapping[str, float], people: People) -> tuple[list[str], list[str]]:
    """Of a few names, as with W and M for F and M: those only here, and those at every site but this."""
    counts, everywhere = column.people(people), max(votes.values(), default=0)
    ours = [key for key, count in counts.items() if count >= ENOUGH and not votes.get(key)]
    theirs = [key for key, sites in sorted(votes.items()) if sites == everywhere and not counts.get(key)]
    is_uniform = all(sites in (0, everywhere) for sites in votes.values())
    is_plain = is_uniform and everywhere >= 2 and len(ours) == len(theirs) < len(counts) <= _FEW_NAMES
    is_renamed = is_plain and all(any(_may_be_one(own, other) for other in theirs) for own in ours)
    return (ours, theirs) if is_renamed else ([], [])


def _may_be_one(own: str, other: str) -> bool:
    """Counts alone can't tell a new name from another scanner, or another arm of a trial."""
    return own.startswith(other) or other.startswith(own) or any({own, other} <= same for same in _SYNONYMS)


def _is_ticked(column: Named, votes: Mapping[str, float], people: People) -> bool:
    has_noes = any(sites and FLAGS.get(key) == 0 for key, sites in votes.items())
    return has_noes and {*map(FLAGS.get, column.keys)} == {1} and people.count(column.codes < 0) >= ENOUGH


def _of_gaps(own: Ballot, others: Ballot, apart: float) -> Found:
    """An empty cell where the others write 0, or 0 where they leave it empty."""
    holding = own.holding
    names = amounts_of(holding.layout, holding.spec) if apart < 0.6 else []
    for at, (name, values) in enumerate(zip(names, values_of(holding), strict=False)):
        (sites, _, _, spreads, with_zeros), known = others.levels[at], values[~np.isnan(values)]
        is_ticked = others.codings[at] % COUNTER and len(known) and (known == 1).all()
        has_own_zeros = own.levels[at, 4] and round(sites) and not round(with_zeros) and known.min() == 0
        if is_ticked and holding.people.count(np.isnan(values)) >= ENOUGH:
            yield name, Doubt.about(name, _TICKED, remedy=_FILL)
        elif has_own_zeros and max(spreads / sites, own.levels[at, 3]) < _NARROW:
            remedy = "If that means unmeasured, list it in data.missing; if not, in data.differs"
            yield name, Doubt.about(name, "has zeros, far below all other values", remedy=remedy)


def _of_outcome(own: Ballot, others: Ballot) -> Found:
    """What goes with a yes at the other sites clearly goes with a no here."""
    holding, sites, theirs = own.holding, round(others.leaning[0]), others.leaning[1:]
    if not own.leaning[0] or own.leaning[1:] @ theirs > -max(0.6, sites / 4):
        return
    outcome = outcome_of(holding, own.vocabulary)
    score = sum(theirs[place] * values for place, values in standardised(holding, own.vocabulary))
    people = holding.people.total(len(holding.raw))
    if outcome is not None and np.corrcoef(score, outcome)[0, 1] * math.sqrt(people) < -_SURE:
        name = holding.spec.label_column or holding.layout.label or "label"
        yield name, Doubt.about(name, "seems to be coded the other way round from the other sites'")
