"""The guarded census's second stage: what do five people have in common? No count is opened.

Its words are keyed hashes of the names of classes and categories. Its counts are of people: those with each
word and each declared class; for each column of numbers those beyond each rung, at small sites, and with a
gap; for each column of categories those without their site's commonest; and last those of `follow_up`.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unskew.census import stages
from unskew.census.guarded import follow_up
from unskew.census.guarded.figures import RUNGS, Floats, People, Spread
from unskew.census.guarded.holding import Named, SiteHolding, measured
from unskew.census.layout import InputLayout, spoilt
from unskew.data.names import class_key
from unskew.data.spec import DataSpec
from unskew.secagg.blind.counts import BITS, FIVE
from unskew.secagg.secret import Secret
from unskew.secagg.survey import MAX_WORDS, Survey, Tally

SMALL = 2 * FIVE  # people; the median of fewer may be one person's value
ABSURD = 1000.0  # a jump that no target has but by a slip

_WIDTH = len(RUNGS) + 2


def hashed(common: Secret, prefix: str, key: str) -> str:
    """`common` is a secret of the run that all sites have."""
    word = f"{prefix}:{key}".encode(errors="surrogatepass")
    return hashlib.blake2b(word, key=common.key, digest_size=16).hexdigest()


def spreads(holding: SiteHolding) -> list[tuple[Floats, Spread]]:
    """Each measured column. A target keeps all its tail, since the model has to learn that."""
    columns, has_target = list(holding.columns()), holding.spec.task_name == "regression"
    inputs = [(values, Spread.of(values)) for values in columns[: len(columns) - has_target]]
    return inputs + [(values, Spread.of(values, ABSURD)) for values in columns[len(inputs) :]]


def survey(holding: SiteHolding, held: SiteHolding, common: Secret) -> Survey:
    """Those who are `held` back stand behind a name too."""
    spec, people = holding.spec, holding.people
    words = [hashed(common, own.prefix, key) for own in holding.undeclared for key in own.spellings]
    if len(words) > MAX_WORDS:
        raise stages.too_wide()

    def counts(vocabulary: Sequence[str]) -> list[int]:
        holders = Counter[str]()
        for part in holding, held:
            for own in part.undeclared:
                holders.update({hashed(common, own.prefix, k): n for k, n in own.people(part.people).items()})
        found = [holders[word] for word in vocabulary]
        if declared := stages.listed_classes(spec):
            here, back = (
                part.people.by(part.raw.class_indices(declared), len(declared)) for part in (holding, held)
            )
            found += (here + back).tolist()
        for values, spread in spreads(holding):
            filled = people.count(~np.isnan(spread.offsets))
            found += [*spread.beyond_rungs(people), filled * (filled < SMALL), people.count(np.isnan(values))]
        found += [_unusual(own, people) for own in holding.categories]
        if spec.task_name == "survival":
            found += follow_up.headcounts(stages.targets_of(holding.raw, spec), people)
        return list(np.minimum(found, FIVE).tolist())

    return Survey(words, counts, BITS)


def _unusual(column: Named, people: People) -> int:
    return people.count(column.codes != np.bincount(column.codes[column.codes >= 0], minlength=1).argmax())


class Shape(NamedTuple):
    """What five people have in a column of numbers."""

    ceiling: float  # fewer lie further from their site's median
    small_sites: bool  # values at small sites, which then count too
    gaps: bool


@dataclass(frozen=True)
class Headcount:
    """What has passed."""

    hashes: frozenset[str]
    declared: dict[str, bool]  # by class key
    shapes: list[Shape]
    varied: list[bool]  # for each column of categories
    follow_up: Sequence[int]

    @classmethod
    def of(cls, tally: Tally, layout: InputLayout, spec: DataSpec) -> Headcount:
        declared = [class_key(name) for name in stages.listed_classes(spec)]
        lengths = [len(tally.vocabulary), len(declared), _WIDTH * len(measured(layout, spec))]
        lengths += [len(layout.categories), follow_up.LENGTH * (spec.task_name == "survival")]
        if len(tally.totals) != sum(lengths):
            raise spoilt("it has the wrong number of counts")
        words, classes, numbers, varied, times = np.split(
            np.array(tally.totals, bool), np.cumsum(lengths)[:-1]
        )
        ceilings = np.append(RUNGS, np.inf)
        return cls(
            frozenset(word for word, passed in zip(tally.vocabulary, words, strict=True) if passed),
            dict(zip(declared, classes.tolist(), strict=True)),
            [
                Shape(float(ceilings[own[:-2].sum()]), *own[-2:].tolist())
                for own in numbers.reshape(-1, _WIDTH)
            ],
            varied.tolist(),
            times.tolist(),
        )

    def keys_in(self, named: Named, common: Secret) -> list[str]:
        """Those that this site may name."""
        return [key for key in named.spellings if hashed(common, named.prefix, key) in self.hashes]
