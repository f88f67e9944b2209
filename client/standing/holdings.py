"""A site's data as its officer may see it: names and counts, and never a cell."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from unskew.base.text import printable
from unskew.base.wording import counted
from unskew.client.policy import Policy
from unskew.data.names import name_key
from unskew.data.raw import REASONS
from unskew.data.read import read_data
from unskew.data.sources import data_file
from unskew.data.sources.tables import is_data_file
from unskew.data.spec import DataSpec
from unskew.errors import InputError, UnskewError
from unskew.job import Job
from unskew.queries.disclosures import ColumnUse, columns_of

if TYPE_CHECKING:
    from unskew.data.tables.table import Table

log = logging.getLogger(__name__)

_KINDS = {"number": "numbers", "category": "categories", "id": "names or IDs", "date": "dates"}
_KINDS |= {"text": "free text", "unsure": "unclear"}


@dataclass(frozen=True)
class Use:
    """What one job would read here."""

    name: str
    rows: int = 0
    people: int = 0
    columns: ColumnUse | None = None  # of a table
    dropped: int = 0  # the rows that it would not take
    person: str | None = None  # the column that says whose each row is
    fault: str = ""  # why the site would not take part with this data


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    gaps: int
    findings: tuple[str, ...]


@dataclass(frozen=True)
class HeldData:
    name: str
    rows: int = 0
    kind: str = ""
    columns: tuple[Column, ...] = ()
    fault: str = ""


def use_by(job: Job, source: str, policy: Policy) -> Use:
    name = _name(source) if job.data.dataset is None else f"the data set {printable(job.data.dataset)}"
    try:
        raw = read_data(source, job.data, allow=[source])
        policy.check_data(job, raw)
    except InputError as error:
        return Use(name, fault=without_cells(error))
    people = len(np.unique(raw.people()))
    if raw.kind != "table":
        return Use(name, len(raw), people)
    table = cast("Table", raw)
    person = table.person and table.find(table.person)
    return Use(name, len(raw), people, columns_of(job, table), sum(table.dropped().values()), person)


def data_sets(source: str, policy: Policy) -> list[HeldData]:
    if not is_data_file(Path(source)):
        return [_data_set(_name(source), source, DataSpec(group=False), policy)]
    try:
        names = list(data_file.data_sets(Path(source)))
    except InputError as error:
        return [HeldData(_name(source), fault=without_cells(error))]
    return [_data_set(printable(name), source, DataSpec(dataset=name, group=False), policy) for name in names]


def _data_set(name: str, source: str, spec: DataSpec, policy: Policy) -> HeldData:
    try:
        raw = read_data(source, spec, labelled=False, allow=[source])
    except InputError as error:
        return HeldData(name, fault=without_cells(error))
    if raw.kind != "table":
        return HeldData(name, len(raw), raw.kind)
    table = cast("Table", raw)
    return HeldData(name, len(raw), raw.kind, tuple(_column(table, each, policy) for each in table.features))


def _column(table: Table, name: str, policy: Policy) -> Column:
    role, counts = table.roles[name], table.value_counts(name)
    gaps = len(table) - counts.total()
    findings = _findings(table, name, gaps, len(counts), policy)
    return Column(printable(name), _KINDS.get(role, role), gaps, tuple(findings))


def _findings(table: Table, name: str, gaps: int, values: int, policy: Policy) -> Iterator[str]:
    if name_key(name) in map(name_key, policy.rules.never):
        yield "This site's rules bar it from every job."
    elif (role := table.roles[name]) in REASONS:
        yield f"As a rule jobs leave it out, since {REASONS[role]}."
    elif values <= 1:
        yield "It has the same value in every row." if values else "It is empty."
    elif role == "number":
        if words := int(np.isnan(table.numbers(name, strict=False)).sum()) - gaps:
            yield f"It has text in place of a number in {counted(words, 'row')}."
        if len(units := table.convention(name).units) > 1:
            yield f"Its cells are in {len(units)} different units."
    if values and 2 * gaps > len(table):
        yield "Most of its cells are empty."


def _name(source: str) -> str:
    return printable(Path(source).name)


def without_cells(error: UnskewError) -> str:
    """The whole message may quote cells, so it goes only to the terminal."""
    log.warning("%s", error)
    return printable(error.public or "its data does not fit the job's keys", 600)
