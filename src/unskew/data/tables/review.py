"""Warnings for a site whose rows look unlike the federation's. They quote data, and stay at the site."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Iterator

from unskew.base.text import listed, printable
from unskew.data.moments import Moments
from unskew.data.names import class_key, name_key
from unskew.data.raw import RawData
from unskew.data.schema import CategoryColumn, NumberColumn, Schema
from unskew.data.tables.table import Table

_ENOUGH = 10  # values needed to say anything about their spread


def review(schema: Schema, raw: RawData) -> list[str]:
    found = list(_of_labels(schema, raw))
    if isinstance(raw, Table) and schema.kind == "table":
        found += _of_table(schema, raw)
    elif raw.kind == "arrays" and schema.kind == "image" and raw.shape == schema.input_shape and schema.mean:
        ours = raw.moments()[0]
        if ours.n and not 0.1 < ours.std / schema.std[0] < 10:
            found.append(
                f"pixels vary by {ours.std:.3g} here and by {schema.std[0]:.3g} in the federation. Does one "
                "run from 0 to 1, and the other to 255?"
            )
    return [f"{printable(raw.name)}: {warning}" for warning in found]


def _of_labels(schema: Schema, raw: RawData) -> Iterator[str]:
    ours = raw.class_counts()
    if len(ours) > 50 and len(ours) > len(raw) / 5:
        yield f"the label has {len(ours):,} values in {len(raw):,} rows. Is it an ID or a measurement?"
    if raw.kind != "arrays" and len(ours) <= 50:
        yield from _of_slips(ours)
    if schema.counts is None or raw.kind == "arrays" or not 2 <= len(ours) < len(schema.classes):
        return
    pooled = dict(zip(map(class_key, schema.classes), schema.counts, strict=True))
    if sum(schema.counts) > len(raw) and all(pooled.get(class_key(name)) == n for name, n in ours.items()):
        others = [name for name in schema.classes if class_key(name) not in set(map(class_key, ours))]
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


def _of_table(schema: Schema, table: Table) -> Iterator[str]:
    if table.targets:  # whoever only wants predictions has no use for these
        by_reason = defaultdict(list)
        for name, reason in schema.left_out.items():
            if table.find(name):
                by_reason[reason].append(name)
        for reason, names in by_reason.items():
            yield f"left out, as {reason}: {listed(names)}."
        known = {name_key(name) for name in (*schema.left_out, *(column.name for column in schema.columns))}
        if extra := [name for name in table.features if name_key(name) not in known]:
            yield f"left out, as the model does not use it: {listed(extra)}."
    for column in schema.columns:
        if table.find(column.name):
            found = (
                _of_numbers(column, table)
                if isinstance(column, NumberColumn)
                else _of_categories(column, table)
            )
            yield from (f"column {printable(column.name)!r} {warning}" for warning in found)


def _of_numbers(column: NumberColumn, table: Table) -> Iterator[str]:
    if strays := table.strays(column.name):
        yield f"has text among its numbers, taken as missing: {strays}."
    ours = Moments.of(table.numbers(column.name, strict=False))
    theirs = f"the federation's mean is {column.mean:.4g}, give or take {column.std:.3g}"
    distance = abs(ours.mean - column.mean) / column.std
    if len(table) >= _ENOUGH and not ours.n:
        yield "has no values here."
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
    words = [name for name in column.categories if name[0].isalpha()]
    if table.targets and words and table.roles.get(table.find(column.name) or "") == "number":
        yield f"has numbers here, but words at other sites ({listed(words, 3)}). Are the two coded alike?"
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
