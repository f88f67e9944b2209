"""The guarded census's last stage: the names that have passed, and figures under noise.

Its words are `class:NAME` and `N:VALUE`, as in the exact census. Its numbers are listed in `NoisyTotals`.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from unskew.census import stages
from unskew.census.guarded import agreement, ballot, follow_up
from unskew.census.guarded.figures import COVER, UNIT, Blur, Floats, Spread, published
from unskew.census.guarded.headcount import SMALL, Headcount, Shape, spreads
from unskew.census.guarded.holding import CLASS, Named, SiteHolding
from unskew.census.layout import InputLayout, spoilt
from unskew.data.limits import MAX_CATEGORIES, MAX_NAME_BYTES, MAX_ROWS
from unskew.data.moments import Moments
from unskew.data.names import class_key, tidy_value
from unskew.data.scans.layout import N_FACTS
from unskew.data.schema import CategoryColumn, NumberColumn, Schema
from unskew.data.spec import DataSpec
from unskew.data.targets import TARGETS
from unskew.data.targets.target import Target
from unskew.errors import InputError
from unskew.secagg.blind.counts import FIVE
from unskew.secagg.secret import Secret
from unskew.secagg.survey import Survey, Tally

FEW = 2  # stands for the count of a declared class that fewer than five people have
TOO_FEW = "fewer than five people share a value in it"
ALL_ALIKE = "it is constant, or fewer than five people differ"

_FAR = 8.0  # times the ceiling


@dataclass(frozen=True, eq=False)
class Offer:
    """A site's side. `holding` lacks the rows of classes that have not passed, and `held` is scored later."""

    holding: SiteHolding
    held: SiteHolding
    passed: Headcount
    common: Secret
    blur: Blur
    has_left_out: bool

    @cached_property
    def names(self) -> dict[str, tuple[Named, str]]:
        """By word, its column and its key."""
        return {
            f"{own.prefix}:{own.spellings[key]}": (own, key)
            for own in self.holding.undeclared
            for key in self.passed.keys_in(own, self.common)
        }

    def survey(self) -> Survey:
        return Survey([*self.names, *ballot.words(self.holding)], self._numbers, bits=256)

    def _numbers(self, vocabulary: Sequence[str]) -> list[int]:
        raw, spec, blur = self.holding.raw, self.holding.spec, self.blur
        (rows,) = blur.counts("rows", [len(raw)]) if spec.is_analysed else [len(raw) * UNIT]
        head = [
            rows,
            self._any("left out", self.has_left_out),
            stages.variety(raw) if spec.has_classes else 0,
        ]
        by_channel = raw.moments() if _channels(self.holding.layout, spec) else []
        channels = [blur.channel(f"channel {at}", own, len(raw)) for at, own in enumerate(by_channel)]
        return [
            *head,
            *self._counts(vocabulary),
            *itertools.chain(*self._columns(), *channels),
            *ballot.Ballot.of(self.holding, vocabulary, blur).numbers(),
            *self._of_targets(),
        ]

    def _any(self, purpose: str, is_so: bool) -> int:
        """Its total does not tell at how many sites."""
        return 1 + self.blur.secret.seed(purpose) % 2**20 if is_so else 0

    def _counts(self, vocabulary: Sequence[str]) -> Iterator[int]:
        """The rows with each word, and of each declared class."""
        by_column = {own.prefix: own.rows() for own in self.holding.undeclared}
        rows = {word: by_column[own.prefix][key] for word, (own, key) in self.names.items()}
        words = sorted(vocabulary)  # whose own order is another in each run
        noisy = self.blur.counts("names", [rows.get(word, 0) for word in words])
        yield from map(dict(zip(words, noisy, strict=True)).__getitem__, vocabulary)
        if (label := self.holding.label) and (declared := self.passed.declared):
            rows = label.rows()
            yield from self.blur.counts(
                "classes", [rows.get(key, 0) * full for key, full in declared.items()]
            )

    def _columns(self) -> Iterator[tuple[int, ...]]:
        """Each one's moments, and whether it has values far beyond all others."""
        columns = zip(spreads(self.holding), self.held.columns(), self.passed.shapes, strict=True)
        for at, ((values, spread), held, shape) in enumerate(columns):
            takes_part = shape.small_sites or self.holding.people.count(~np.isnan(spread.offsets)) >= SMALL
            moments = self.blur.column(f"column {at}", spread, shape.ceiling) if takes_part else (0, 0, 0)
            yield *moments, self._any(f"far {at}", _has_far(np.append(values, held), spread, shape))

    def _of_targets(self) -> list[int]:
        if (spec := self.holding.spec).has_classes or spec.task_name == "regression":
            return []
        values = stages.targets_of(self.holding.raw, spec)
        if spec.task_name == "survival":
            return follow_up.sums(values, self.passed.follow_up, self.blur)
        sums = TARGETS[spec.task_name].sums(values, spec)
        return self.blur.counts("labels", sums) if spec.task_name == "multi-label" else sums

    def disagreements(self, totals: NoisyTotals, *, has_liars: bool) -> Iterator[agreement.Doubt]:
        own = ballot.Ballot.of(self.holding, totals.tally.vocabulary, self.blur)
        apart = agreement.mix_apart(self.holding, totals.words[CLASS] or totals.declared)
        return agreement.doubts(own, totals.votes, apart, has_liars=has_liars)


def _has_far(values: Floats, spread: Spread, shape: Shape) -> bool:
    furthest = np.fmax.reduce(np.abs(values - spread.median), initial=0.0)
    return spread.jump > 1 or bool(furthest > _FAR * shape.ceiling)


def _channels(layout: InputLayout, spec: DataSpec) -> int:
    """How many moments there are beside those of the measured columns."""
    has_pixels = layout.scaled and len(layout.shape) > 1 and not layout.fixed_scaling
    return layout.shape[0] if has_pixels else N_FACTS * len(spec.files)


class NoisyTotals:
    """The totals, checked, in the order in which they travel."""

    def __init__(self, tally: Tally, layout: InputLayout, passed: Headcount, spec: DataSpec) -> None:
        self.tally, self._layout, self._passed, self._spec = tally, layout, passed, spec
        rest = iter(tally.totals)

        def take(count: int) -> list[int]:
            if len(found := list(itertools.islice(rest, count))) < count:
                raise spoilt("it has the wrong number of totals")
            return found

        def counts(count: int) -> list[int]:
            if max(map(abs, found := take(count)), default=0) > MAX_ROWS * UNIT:
                raise spoilt("a count is impossibly large")
            return [round(each / UNIT) for each in found]

        self.rows, (left_out, self._variety) = max(*counts(1), spec.is_analysed), take(2)
        self.has_left_out = bool(left_out)
        self.words: dict[str, dict[str, int]] = defaultdict(dict)
        for word, count in zip(tally.vocabulary, counts(len(tally.vocabulary)), strict=True):
            prefix, _, value = word.partition(":")
            if not class_key(value) or len(value.encode()) > MAX_NAME_BYTES:
                raise spoilt("a name is empty or too long")
            self.words[prefix][value] = count
        names = map(tidy_value, stages.listed_classes(spec))
        self.declared = dict(zip(names, counts(len(passed.declared)), strict=True))
        self._columns = [(Moments(*take(3)), bool(*take(1))) for _ in passed.shapes]
        self._channels = [Moments(*take(3)) for _ in range(_channels(layout, spec))]
        self.votes = take(ballot.length(layout, spec, tally.vocabulary))
        self._of_targets = list(rest)
        if not all(own.possible for own in (*self._channels, *(own for own, _ in self._columns))):
            raise spoilt("a variance or its number of values is negative")
        if not 0 < self.rows <= MAX_ROWS:
            raise spoilt("the number of rows is zero or impossibly large")

    def schema(self, *, blind: bool) -> Schema:
        layout, spec = self._layout, self._spec
        if spec.has_classes:
            fields = stages.class_fields(self._class_counts(), self._variety, self.tally, spec, blind=blind)
        else:
            fields = {"classes": (), "counts": (self.rows,), "target": self._target()}
        if layout.kind == "table":
            return stages.table_schema(layout, spec, fields, dict(self._table()), self._channels)
        scaling = [published(own) for own in self._channels]
        if layout.scaled and len(layout.shape) == 1:
            places = range(layout.shape[0])
            scaling, limits = [published(self._columns[at][0]) for at in places], [*map(self._limit, places)]
            fields["limits"] = tuple(limits) if any(limits) else None
        return stages.array_schema(layout, spec, fields, scaling)

    def _class_counts(self) -> dict[str, int]:
        """They add up to the rows."""
        if self.declared:
            pairs = zip(self.declared.items(), self._passed.declared.values(), strict=True)
            counts = {name: max(count, FIVE) if is_full else FEW for (name, count), is_full in pairs}
        else:
            counts = {
                name: max(count, FIVE)
                for name, count in stages.ordered(self.words[CLASS], self._spec).items()
            }
        if len(counts) < 1 + self.has_left_out:
            problem = "fewer than two classes have five people each; list the classes in data.classes"
            raise InputError(f"At all sites together, {problem}, or check data.label.", public=problem)
        ends = np.cumsum(list(counts.values())) * self.rows / sum(counts.values())
        return dict(zip(counts, np.diff(ends.round(), prepend=0).astype(int).tolist(), strict=True))

    def _target(self) -> Target:
        spec, rows, totals = self._spec, self.rows, self._of_targets
        if spec.task_name == "survival":
            return follow_up.concluded(totals, self._passed.follow_up, rows, spec)
        if spec.task_name == "regression":
            mean, std = published(self._columns[-1][0])
            target = stages.target_of(Moments.of_normal(rows, mean, std**2)[1:], rows, spec)
            return target.model_copy(update={"mean": mean, "std": std})
        if spec.task_name == "multi-label" and len(totals) % 2 == 0:
            yes, known = (np.array(totals, float) / UNIT).round().reshape(2, -1)
            known = np.where(known > rows - 2 * COVER, rows, known).clip(min=2)
            totals = list(map(int, [*yes.clip(FEW).clip(max=known - 1), *known]))
        return stages.target_of(totals, rows, spec)

    def _limit(self, at: int) -> float | None:
        """In deviations. An analysis answers for the values as they are."""
        (moments, has_far), ceiling = self._columns[at], self._passed.shapes[at].ceiling
        if not has_far or self._spec.is_analysed:
            return None
        return float(f"{max(stages.LEAST_LIMIT, 2 * ceiling / moments.std):.1g}") if moments.std else 1.0

    def _table(self) -> Iterator[tuple[str, NumberColumn | CategoryColumn | str]]:
        for at, name in enumerate(self._layout.numbers):
            (moments, _), has_gaps = self._columns[at], self._passed.shapes[at].gaps
            found = stages.number_column(name, published(moments), has_gaps, self._spec, self._layout)
            if not moments.n:
                yield name, "it is empty, or fewer than five people have a value"
            else:
                limit: dict[str, Any] = {"limit": self._limit(at)}
                yield name, found.model_copy(update=limit) if found else ALL_ALIKE
        for at, name in enumerate(self._layout.categories):
            if not (names := tuple(stages.merged(self.words[str(at)]))):
                yield name, TOO_FEW
            elif len(names) > MAX_CATEGORIES:
                yield name, f"it has more than {MAX_CATEGORIES:,} categories"
            else:
                is_varied = len(names) > 1 or self._passed.varied[at]
                yield name, CategoryColumn(name=name, categories=names) if is_varied else ALL_ALIKE
