"""A search of all that a party can read for cells that fewer than five people have."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from unskew.audit.attacks.attack import RowAttack
from unskew.audit.finding import NotTried, judged
from unskew.audit.viewpoint import Viewpoint
from unskew.data.raw import RawData
from unskew.data.schema import NumberColumn, Schema
from unskew.data.tables.table import Table
from unskew.reports.audit_result import Count

FEW = 5  # people
_LONG = 8  # characters; a shorter cell is in any page by chance, and counts only as a whole JSON string
_LEAST = 3
_SHORT_NUMBER = re.compile(r"[-+]?(\d{0,6}|\d*[.,]\d*)(e[-+]?\d+)?")
_CLOSE = 0.02  # of a number's distance from the usual value

Holders = dict[str, set[int]]  # the rows that have each cell


class _Pool(NamedTuple):
    """Some sites' rows, one after another."""

    cells: Holders
    people: list[object]

    @classmethod
    def of(cls, parts: Mapping[str, RawData]) -> _Pool:
        pool = cls(defaultdict(set), [])
        for site, raw in parts.items():
            for column in _columns(raw):
                for row, cell in enumerate(column, len(pool.people)):
                    pool.cells[" ".join(cell.lower().split())].add(row)
            groups = raw.groups()
            pool.people.extend(
                ((site, row) for row in range(len(raw))) if groups is None else groups.tolist()
            )
        return pool

    def rare(self) -> Holders:
        return {
            cell: rows
            for cell, rows in self.cells.items()
            if len(cell) >= _LEAST
            and len({self.people[row] for row in rows}) < FEW
            and not _SHORT_NUMBER.fullmatch(cell)
        }


def _columns(raw: RawData) -> Iterator[list[str]]:
    if raw.target_values is None:
        yield raw.labels.tolist()
    if raw.ids is not None:
        yield raw.ids.tolist()
    if isinstance(raw, Table):
        yield from (raw.column(name).tolist() for name in raw.stored.text.columns)


def _spellings(cell: str) -> set[str]:
    quoted = {json.dumps(cell), f'"{cell}"'}
    return quoted if len(cell) < _LONG else {text[1:-1] for text in quoted}


def _found(cells: Collection[str], text: str) -> set[str]:
    needles = {spelling: cell for cell in cells for spelling in _spellings(cell)}
    hits = (
        pl.Series([text]).str.extract_many(pl.Series([list(needles)]), overlapping=True)[0] if needles else ()
    )
    whole = (hit for hit in set(hits) if re.search(rf"(?<![\w.]){re.escape(hit)}(?!\w)", text))
    return {needles[hit] for hit in whole}


def _rows_with(holders: Holders, text: str, public: str) -> set[int]:
    return {row for cell in _found(holders, text) if cell not in public for row in holders[cell]}


def _lone_numbers(schema: Schema, parts: Collection[RawData], rows: int) -> Iterator[tuple[int, bool]]:
    """Each row with a number that hardly any other has, and whether the mean times `rows` is just that."""
    tables = [raw for raw in parts if isinstance(raw, Table)]
    for column in (c for c in schema.columns if isinstance(c, NumberColumn) and tables and not c.part):
        values = np.concatenate([table.numbers(column.name, strict=False) for table in tables])
        if not len(known := values[~np.isnan(values)]):
            continue
        usual = np.median(known)
        if len(odd := np.flatnonzero(abs(values - usual) > 0)) < FEW:
            guess = (column.mean - usual) * (rows - (len(values) - len(known)))
            is_close = abs(values[odd] - usual - guess) < _CLOSE * abs(guess)
            yield from zip(odd.tolist(), is_close.tolist(), strict=True)


class StoredFiles(RowAttack):
    name, title = "stored_files", "Rare cells in stored files"
    how = (
        "Searches the run's folder, and all that a site is sent or can decrypt, for any cell or class that"
        " fewer than five people have; and each published mean for a number that is one person's."
    )

    def __call__(self, view: Viewpoint) -> Count:
        run, schema = view.run, view.run.final.schema
        parts = {site: own.train for site, own in run.rows.items()}
        ours, others = _Pool.of(parts), _Pool.of({"": run.others})
        known = _Pool.of({view.site: parts[view.site]}).cells if view.site else {}
        held = {f"{site}, held back": own.held for site, own in run.rows.items()}
        few = _Pool.of(parts | held).rare().keys() - known  # those who are held back stand behind a name too
        rare = {cell: rows for cell, rows in ours.rare().items() if cell in few}
        control = {cell: rows for cell, rows in others.rare().items() if cell not in ours.cells}
        lone, other_lone = (
            list(_lone_numbers(schema, own, len(ours.people))) for own in (parts.values(), [run.others])
        )
        if not (rare or lone):
            raise NotTried("No word or class in the data is that of fewer than five people.")
        text = run.texts[view.site].decode(errors="replace").lower()
        common = [cell for cell, rows in ours.cells.items() if len({ours.people[row] for row in rows}) >= FEW]
        names = run.others.names if isinstance(run.others, Table) else ()
        public = "\n".join([run.job.to_toml(), *names, *common]).lower()
        rows = _rows_with(rare, text, public) | {row for row, shown in lone if shown}
        lucky = _rows_with(control, text, public) | {row for row, shown in other_lone if shown}
        return judged(len(rows), len(ours.people), len(lucky), len(run.others), len(rows), tolerated=0)
