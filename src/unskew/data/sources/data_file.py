"""A site's data file: its named data sets, each with a source and the steps to the study's columns."""

from __future__ import annotations

import re
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from unskew.base.settings import Settings
from unskew.base.text import listed, printable
from unskew.data.limits import MAX_COLUMNS
from unskew.data.names import name_key
from unskew.data.spec import DataSpec, Expressions, Text, Texts, is_address
from unskew.errors import InputError

if TYPE_CHECKING:
    from unskew.data.tables.views.view import View

_READING = ("sheet", "encoding", "decimal", "date_order", "time_zone", "columns")
_PUBLIC = "its data file has a mistake"


class DataSet(Settings):
    """One table of the file. Keys that say how a file is written take the place of the job's."""

    source: str = Field(
        min_length=1, description="A file or folder, from this file; or a PostgreSQL address."
    )
    query: str | None = Field(None, description="For a database: one SELECT.")
    codes: Texts = Field((), description="Stata, SPSS and SAS: columns to read without their value labels.")
    rename: dict[str, Text] = Field(default_factory=dict, description="The study's name for each column.")
    recode: dict[str, dict[str, Text]] = Field(
        default_factory=dict, description="By column, the study's spelling of each value; empty for a gap."
    )
    derive: Expressions = Field(default_factory=dict, description="New or converted columns.")
    where: str | None = Field(None, description="The rows that belong to the data set.")
    sheet: Text | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    time_zone: str | None = None
    columns: Texts | None = Field(None, max_length=MAX_COLUMNS)

    @model_validator(mode="after")
    def _as_in_a_job(self) -> Self:
        try:
            DataSpec.model_validate(self.model_dump(include={*_READING, "where"}))
        except ValidationError as error:
            raise ValueError(_problem(error)) from None
        return self

    def views(self) -> list[View]:
        if not (self.rename or self.recode or self.derive or self.where):
            return []
        from unskew.data.tables.views.view import site_views

        return site_views(self.rename, self.recode, self.derive, self.where)

    def reading(self, spec: DataSpec) -> DataSpec:
        return spec.model_copy(update=self.model_dump(include=set(_READING), exclude_none=True))


def data_sets(path: Path) -> dict[str, DataSet]:
    """No message quotes a value of the file, since any might be a password."""
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line \d+", str(error))
        raise InputError(
            f"{path} is not valid TOML in UTF-8{f' ({place[0]})' if place else ''}. Text needs quotes, and a "
            "path with backslashes 'single quotes'.",
            public=_PUBLIC,
        ) from None
    if not tables or not all(isinstance(table, dict) for table in tables.values()):
        raise InputError(
            f"{path} is not a site's data file, in which each data set has a [name] and a `source` below it. "
            "docs/site-data.md has an example.",
            public=_PUBLIC,
        )
    return {name: _data_set(table, f"{path} [{printable(name)}]", path) for name, table in tables.items()}


def chosen(path: Path, wanted: str | None) -> tuple[str, DataSet]:
    """The data set that a job asks for, and what messages call it."""
    sets = data_sets(path)
    names = [name for name in sets if wanted is None or name_key(name) == name_key(wanted)]
    if len(names) == 1:
        return f"{path} [{printable(names[0])}]", sets[names[0]]
    if wanted is None:
        raise InputError(
            f"{path} has the data sets {listed(sets)}. Choose one with data.dataset.",
            public="it has several data sets, and the job has no data.dataset",
        )
    raise InputError(
        f"data.dataset is {printable(wanted)!r}, but {path} has {listed(sets)}.",
        public="it lacks the data set that data.dataset names",
    )


def _data_set(table: dict[str, Any], name: str, path: Path) -> DataSet:
    try:
        found = DataSet.model_validate(table)
    except ValidationError as error:
        raise InputError(f"{name}: {_problem(error)}", public=_PUBLIC) from None
    if is_address(found.source):
        return found
    return found.model_copy(update={"source": str(path.absolute().parent / Path(found.source).expanduser())})


def _problem(error: ValidationError) -> str:
    first = error.errors()[0]
    key = f"{first['loc'][0]}: " if first["loc"] else ""
    return printable(key + first["msg"].removeprefix("Value error, "), 900)
