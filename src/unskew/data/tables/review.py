"""Warnings for a site whose rows look unlike the federation's. They quote data, and stay at the site."""

from __future__ import annotations

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from unskew.base.text import listed, printable
from unskew.data.moments import Moments
from unskew.data.names import class_key, name_key
from unskew.data.raw import REASONS, RawData
from unskew.data.schema import CategoryColumn, NumberColumn, Schema, TrainedSpec
from unskew.data.tables.cells import is_number
from unskew.data.tables.date_parts import parts_of
from unskew.data.tables.table import Table

_ENOUGH = 10  # values needed to say anything about their spread
_FAR = 4  # standard deviations; a network carries its trend on past the dates that it has seen
_WHOLE_FILE = "all rows"
_PARTICULARS = re.compile(r"(?<=[ (])-?\d[\d.,e+-]*|(?<=labels here) \(.*")


def review(schema: Schema, raw: RawData, slack: float = 0) -> list[str]:
    """What looks wrong in these rows, beside the federation's. It quotes data: keep it at the site.

    Each warning is given once for a table, however many simulated sites hold its rows. Noise may have moved
    the schema's counts by `slack`.
    """
    if schema.is_blind:
        return []
    found = list(_of_labels(schema, raw, slack)) if schema.classes else []
    if isinstance(raw, Table) and schema.kind == "table":
        found = _not_yet_given(raw, [*found, *_of_rows(schema, raw)])
        if _WHOLE_FILE not in raw.stored.warned:
            raw.stored.warned.add(_WHOLE_FILE)
            found += _of_file(schema, replace(raw, rows=slice(None), targets=None), bool(raw.targets))
    elif raw.kind == "arrays" and schema.kind == "image" and raw.shape == schema.input_shape and schema.mean:
        ours = raw.moments()[0]
        if ours.n and not 0.1 < ours.std / schema.std[0] < 10:
            found.append(
                f"pixels vary by {ours.std:.3g} here and by {schema.std[0]:.3g} in the federation. Does one "
                "run from 0 to 1, and the other to 255?"
            )
    return [f"{printable(raw.name)}: {warning}" for warning in found]


def _not_yet_given(table: Table, warnings: list[str]) -> list[str]:
    """Simulated sites share a file, and their warnings would differ only in the figures or labels."""
    fresh = []
    for warning in warnings:
        if (gist := _PARTICULARS.sub("", warning)) not in table.stored.warned:
            fresh.append((gist, warning))
    table.stored.warned.update(gist for gist, _ in fresh)
    return [warning for _, warning in fresh]


def _of_labels(schema: Schema, raw: RawData, slack: float) -> Iterator[str]:
    ours = raw.class_counts()
    if len(ours) > 50 and (len(ours) > len(raw) / 5 or (raw.kind == "table" and all(map(is_number, ours)))):
        yield (
            f"the label has {len(ours):,} values in {len(raw):,} rows. If it is an ID, check data.label; "
            "if it is a measurement, set data.task."
        )
    if raw.kind != "arrays" and len(ours) <= 50:
        yield from _of_slips(ours)
    if schema.counts is None or raw.kind == "arrays" or not 2 <= len(ours) < len(schema.classes):
        return
    pooled = dict(zip(map(class_key, schema.classes), schema.counts, strict=True))
    is_own = (abs(pooled.get(class_key(name), 0) - n) <= min(slack, n / 2) for name, n in ours.items())
    if sum(schema.counts) > len(raw) and all(is_own):
        here = set(map(class_key, ours))
        others = [name for name in schema.classes if class_key(name) not in here]
        yield (
            f"no other site has any of the labels here ({listed(ours)}); they have {listed(others)}. "
            "If these are other names for the same classes, join them with data.relabel."
        )


def _of_slips(counts: dict[str, int]) -> Iterator[str]:
    """A rare label that is nearly a common one, unless digits tell them apart, as in grade1 and grade2."""
    for name, rows in counts.items():
        common = [other for other in counts if counts[other] >= 10 * rows and _digits(other) == _digits(name)]
        if nearest := difflib.get_close_matches(name, common, n=1, cutoff=0.85):
            rare, usual = printable(name), printable(nearest[0])
            yield f"is the rare label {rare!r} a slip for {usual!r}? data.relabel can join them."


def _digits(name: str) -> list[str]:
    return [char for char in name if char.isdigit()]


def _of_file(schema: Schema, table: Table, in_training: bool) -> Iterator[str]:
    """What holds for a whole file, whichever site has which of its rows."""
    if in_training:  # whoever only wants predictions has no use for these
        by_reason = defaultdict(list)
        for name, reason in schema.left_out.items():
            if table.find(name):
                by_reason[reason].append(name)
        for reason, names in by_reason.items():
            remedy = " To use such a column, list it in data.dates." * (reason == REASONS["date"])
            yield f"left out, as {reason}: {listed(names)}.{remedy}"
        known = {name_key(name) for name in (*schema.left_out, *(column.name for column in schema.columns))}
        known |= parts_of(table.spec.dates).keys()
        if extra := [name for name in table.features if name_key(name) not in known]:
            yield f"left out, as the model does not use it: {listed(extra)}."
    columns = [column for column in schema.file_columns if table.find(column.name)]
    if columns and not in_training and (empty := _empty_rows(table, [column.name for column in columns])):
        yield f"{table.stored.unit} {empty} has no value that the model uses, so its answer says little."
    numbers = [column.name for column in columns if isinstance(column, NumberColumn)]
    if limits := [f"{name} ({n:,})" for name in numbers if (n := table.convention(name).limits)]:
        yield f"cells such as <0.5 or >1000 are read at their limit, in {listed(limits)}."
    for column in columns:
        found = (
            _of_cells(column, table) if isinstance(column, NumberColumn) else _of_categories(column, table)
        )
        yield from (f"column {printable(column.name)!r} {warning}" for warning in found)


def _empty_rows(table: Table, names: list[str]) -> str:
    rows = np.arange(len(table))
    for name in names:
        rows = rows[np.isnan(table.stored.values[table.find(name) or name][rows])]
    return listed(map(str, table.lines[rows].tolist()), 5)


def _of_rows(schema: Schema, table: Table) -> Iterator[str]:
    for column in schema.file_columns:
        if table.find(column.name):
            found = (
                _of_numbers(column, table) if isinstance(column, NumberColumn) else _of_codes(column, table)
            )
            yield from (f"column {printable(column.name)!r} {warning}" for warning in found)


def _of_codes(column: CategoryColumn, table: Table) -> Iterator[str]:
    words = [name for name in column.categories if name[0].isalpha()]
    if table.targets and words and table.roles.get(table.find(column.name) or "") == "number":
        yield f"has numbers here, but words at other sites ({listed(words, 3)}). Are the two coded alike?"


def _of_cells(column: NumberColumn, table: Table) -> Iterator[str]:
    if strays := table.strays(column.name):
        yield f"has text among its {'dates' if column.date else 'numbers'}, taken as missing: {strays}."
    written = table.convention(column.name)
    if written.codes:
        codes = listed(f"{code:.15g}" for code in written.codes)
        yield f"has {codes} far from its other values, taken as missing. data.numeric keeps such numbers."
    if written.units and not column.unit and (len(written.units) == 1 or isinstance(table.spec, TrainedSpec)):
        yield f"has cells in {listed(written.units)}, read as they stand. Are the bare numbers in that unit?"
    elif written.unit and written.bare:
        yield f"has {written.bare:,} numbers with no unit, taken to be in {printable(written.unit)}."
    elif column.unit == "%" and not written.units and column.mean > 1:
        sizes = np.abs(table.numbers(column.name, strict=False))
        if (sizes > 0).any() and not (sizes > 1).any():
            yield "is in percent for the model, but has only fractions here. Write 0.9 as 90 or 90%."


def _of_numbers(column: NumberColumn, table: Table) -> Iterator[str]:
    values = table.numbers(column.name, strict=False)
    is_far = np.abs(values - column.mean) > (column.limit or np.inf) * column.std
    ours = Moments.of(values if 2 * is_far.sum() > len(values) else values[~is_far])
    theirs = f"the federation's mean is {column.mean:.4g}, give or take {column.std:.3g}"
    distance = abs(ours.mean - column.mean) / column.std
    if len(table) >= _ENOUGH and not ours.n:
        yield "has no values here."
    elif column.date:
        if ours.n and distance > _FAR:
            here, usual = (
                np.datetime64(round(mean), "s").astype("datetime64[D]") for mean in (ours.mean, column.mean)
            )
            yield f"has dates around {here} here, far from the federation's, which are around {usual}."
    elif ours.n >= _ENOUGH and not ours.std and distance > 1:
        yield f"is always {ours.mean:g} here; {theirs}. If that means unmeasured, add it to data.missing."
    elif ours.n and (distance > 6 or (ours.n >= _ENOUGH and _stands_apart(ours, column))):
        yield f"has the mean {ours.mean:.4g} here; {theirs}. Is it in another unit?"


def _stands_apart(ours: Moments, column: NumberColumn) -> bool:
    """A site in another unit inflates the federation's spread, so its own spread is the better ruler."""
    gap = abs(ours.mean - column.mean)
    size = sorted((abs(ours.mean), abs(column.mean)))
    return ours.std > 0 and gap > 2.5 * ours.std and gap > column.std / 2 and size[1] > 1.4 * size[0]


def _of_categories(column: CategoryColumn, table: Table) -> Iterator[str]:
    known = set(map(class_key, column.categories))
    for name in column.categories:
        if (bare := name.rstrip(".,;:")) != name and class_key(bare) in known:
            yield f"has both {printable(name)!r} and {printable(bare)!r}, which count as two categories."
    unseen = {
        value: n for value, n in table.value_counts(column.name).items() if class_key(value) not in known
    }
    if unseen:
        rows = sum(unseen.values())
        yield (
            f"has {rows:,} row{'s' * (rows > 1)} with a category that the model does not know, taken as "
            f"missing: {listed(sorted(unseen), 5)}."
        )
