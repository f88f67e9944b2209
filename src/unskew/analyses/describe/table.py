"""The server's side of `describe`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from unskew.analyses.describe.counts import CellCounts, CellSizes, Variable, variables
from unskew.analyses.describe.moments import (
    Dominance,
    MomentSums,
    Ranks,
    Series,
    filled_groups,
    screened,
    sound,
)
from unskew.analyses.disclosure.gates import Passed, ask
from unskew.analyses.disclosure.overlap import CohortHeadcount, Overlap
from unskew.analyses.quantiles import PROBES, Search, search
from unskew.analyses.results import (
    ALL,
    MISSING,
    OTHER,
    DateSummary,
    Frequencies,
    GroupSummary,
    NumberSummary,
    Summary,
    TableOne,
)
from unskew.analyses.statistic import Sites
from unskew.analyses.study import Floats, Ints, Mask, StudyContext
from unskew.data.names import name_key
from unskew.data.schema import NumberColumn
from unskew.data.tables.date_parts import DAY

Key = tuple[str, tuple[int, ...]]  # a series's column and groups
_RARE = "A few people, whose value of `by` is rare or missing, are in no figure: they could be subtracted."
_QUARTERS = (0.25, 0.5, 0.75)


def describe(sites: Sites, clearance: Passed[Overlap], inventory: dict[str, dict[str, str]]) -> TableOne:
    study, codes = sites.study, clearance.gate.selection.groups
    heads = sites.sum(CohortHeadcount(clearance=clearance))
    cells = ask(sites, CellSizes(clearance=clearance))
    counts = sites.sum(CellCounts(clearance=clearance, cells=cells))
    hidden, flow = cells.gate.hidden(cells.cells, study), heads.flow
    summaries = _Numbers(sites, clearance, cells, heads.groups).summaries()
    levels = study.levels(study.analysis.by) if study.analysis.by else ()
    names = [ALL, *(f"{ALL} (level)" if levels[code] == ALL else levels[code] for code in codes)]
    groups = {}
    for row, (name, rows) in enumerate(zip(names, [flow.analysed, *heads.groups], strict=False)):
        own = {key[0]: found for key, found in summaries.items() if key[1] == ((row - 1,) if row else ())}
        columns = {v.column.name: _figures(v, counts[row], hidden[row], own, study) for v in variables(study)}
        groups[name] = GroupSummary(rows=int(rows), columns=columns)
    return TableOne(
        sites=sites.names,
        rows=flow.analysed,
        flow=flow,
        notes=[*_unlike(inventory, study), *[_RARE] * (flow.left_out != 0 and not flow.thinned)],
        clusters=heads.people if heads.people < flow.analysed else None,
        by=study.analysis.by,
        ungrouped={name: groups.pop(name) for name in (OTHER, MISSING) if name in groups},
        groups=groups,
        inventory=inventory,
        left_out=study.schema.left_out,
    )


def _unlike(inventory: Mapping[str, Mapping[str, str]], study: StudyContext) -> Iterator[str]:
    """Where a column counts as missing, though the site has one of that name."""
    for column in (own for own in study.schema.columns if isinstance(own, NumberColumn) and not own.date):
        usual = ("number", f"number in {column.unit}", "too few values to tell")
        for site, own in inventory.items():
            kind = {name_key(name): kind for name, kind in own.items()}.get(name_key(column.name), "number")
            if kind not in usual and (column.unit or not kind.startswith("number")):
                yield f"At {site}, {column.name} is {kind}, unlike elsewhere, and counts as missing."


def _figures(
    variable: Variable,
    counts: Ints,
    hidden: Mask,
    summaries: Mapping[str, NumberSummary],
    study: StudyContext,
) -> Summary:
    column, cells = variable
    *shown, missing = (None if hide else int(n) for n, hide in zip(counts[cells], hidden[cells], strict=True))
    if isinstance(column, NumberColumn):
        nothing = NumberSummary(missing=None, mean=None, sd=None, quartiles=None)
        found = summaries.get(column.name, nothing).model_copy(update={"missing": missing})
        return _as_dates(found, column.std) if column.date else found
    levels = dict(zip(study.levels(column.name), shown, strict=False))
    return Frequencies(missing=missing, levels={k: n for k, n in levels.items() if (k, n) != (OTHER, 0)})


def _as_dates(seconds: NumberSummary, spread: float) -> DateSummary:
    def written(moment: float) -> str:
        if spread < 2 * DAY:
            return str(np.datetime64(round(moment), "s"))
        return str(np.datetime64(round(moment / DAY), "D"))

    low, middle, high = map(written, seconds.quartiles or (0, 0, 0))
    return DateSummary(
        missing=seconds.missing,
        mean=None if seconds.mean is None else written(seconds.mean),
        sd_days=None if seconds.sd is None else seconds.sd / DAY,
        quartiles=seconds.quartiles and (low, middle, high),
        approximate=seconds.approximate,
    )


@dataclass(frozen=True)
class _Numbers:
    sites: Sites
    clearance: Passed[Overlap]
    cells: Passed[CellSizes]
    sizes: Ints  # of the groups

    def summaries(self) -> dict[Key, NumberSummary]:
        study = self.sites.study
        if not (quartiles := self._quartiles()):
            return {}
        series = [self._series(key, quartiles) for key in quartiles]
        screen = screened(self.sites, self.clearance, series)
        opened = dict(zip(quartiles, sound(screen, study).sum(1).tolist(), strict=True))
        rest = self._withhold_more(opened, quartiles)
        caps = screen.gate.spread.gate.verdicts(screen.gate.spread.cells, study)[1]
        moments = MomentSums(
            clearance=self.clearance,
            cells=self.cells,
            screen=screen,
            rest=rest,
            opened=tuple(opened.values()),
            units=np.array([_unit(*own) for own in zip(quartiles.values(), caps, strict=True)]),
        )
        found = zip(
            series,
            self.sites.sum(moments),
            moments.units,
            moments.rough(self.cells.cells, study),
            strict=True,
        )
        twenty = screen.gate.spread.gate.twenty(screen.gate.spread.cells)
        return {
            key: _summary(*own, opened[key], quartiles[key] if enough else None)
            for key, own, enough in zip(quartiles, found, twenty, strict=True)
        }

    def _quartiles(self) -> dict[Key, Sequence[float]]:
        """Of every series that has five people."""
        study, gate = self.sites.study, self.cells.gate
        rows, width = gate.table_shape(study)
        many = self.cells.cells.reshape(2 * rows + 1, width)[rows : 2 * rows]
        columns = {v.column: v.cells.start for v in variables(study) if isinstance(v.column, NumberColumn)}
        found = [(c, (r - 1,) if r else ()) for c, at in columns.items() for r in range(rows) if many[r, at]]
        if not (series := tuple(Series(column.name, groups) for column, groups in found)):
            return {}
        everything = np.tile([np.inf] + [np.nan] * (PROBES - 1), len(series))
        sizes = self.sites.sum(Ranks(clearance=self.clearance, series=series, probes=everything))[:, 0]
        searches = [
            Search(quarter * size, size, column.mean, column.std)
            for (column, _), size in zip(found, sizes.clip(min=1), strict=True)
            for quarter in _QUARTERS
        ]
        thrice = tuple(own for own in series for _ in _QUARTERS)
        values = search(
            searches, lambda at: self.sites.sum(Ranks(clearance=self.clearance, series=thrice, probes=at))
        )
        return {own[:2]: sorted(values[3 * index : 3 * index + 3]) for index, own in enumerate(series)}

    def _series(self, key: Key, quartiles: Mapping[Key, Sequence[float]]) -> Series:
        overall = quartiles[key[0], ()]
        centre = quartiles.get(key, overall)[1]
        return Series(
            *key, centre, tuple(sorted({0.0, 1.0, centre, *overall})), 3 * (overall[2] - overall[0])
        )

    def _withhold_more(
        self, opened: dict[Key, int], quartiles: Mapping[Key, Sequence[float]]
    ) -> Passed[Dominance] | None:
        """Everybody's sum less the groups' that are shown is the others', so they must be sound together."""
        study = self.sites.study
        filled = filled_groups(self.cells.gate, self.cells.cells, study)
        while True:
            rests = {
                (column, power): tuple(g for g in groups if opened.get((column, (g,)), 0) < power)
                for column, groups in filled.items()
                for power in range(1, opened.get((column, ()), 0) + 1)
            }
            rests = {at: rest for at, rest in rests.items() if rest not in ((), filled[at[0]])}
            if not (keys := list(dict.fromkeys((column, rest) for (column, _), rest in rests.items()))):
                return None
            screen = screened(self.sites, self.clearance, [self._series(key, quartiles) for key in keys])
            powers = dict(zip(keys, sound(screen, study).sum(1).tolist(), strict=True))
            if not (failed := [at for at, rest in rests.items() if powers[at[0], rest] < at[1]]):
                return screen
            for column, power in failed:
                shown = sorted(set(filled[column]) - set(rests[column, power]), key=self.sizes.__getitem__)
                for group in shown[: len(rests[column, power])]:
                    opened[column, (group,)] = min(opened[column, (group,)], power - 1)


def _unit(quartiles: Sequence[float], cap: float) -> float:
    """About one deviation."""
    return (quartiles[2] - quartiles[0]) / 1.35 or cap / 4 or 1.0


def _summary(
    series: Series, sums: Floats, unit: float, is_rough: bool, powers: int, quartiles: Sequence[float] | None
) -> NumberSummary:
    rows, total, squares = max(float(sums[0]), 1.0), float(sums[1]), float(sums[2])
    mean = series.centre + unit * total / rows
    sd = unit * math.sqrt(max(squares - total**2 / rows, 0) / max(rows - 1, 1))
    if is_rough:
        digits = 1 - math.floor(math.log10(unit / rows))
        mean, sd = round(mean, digits), round(sd, digits)
    return NumberSummary(
        missing=None,
        mean=mean if powers > 0 else None,
        sd=sd if powers > 1 else None,
        quartiles=(quartiles and (quartiles[0], quartiles[1], quartiles[2])) or None,
        approximate=bool(is_rough and powers),
    )
