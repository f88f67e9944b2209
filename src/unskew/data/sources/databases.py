"""The rows that a query gives, from SQLite or PostgreSQL. Nothing can be written through either."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from unskew.base.text import listed, printable
from unskew.data.tables.formats.delimited import Grid
from unskew.data.tables.formats.typed import cells_of
from unskew.errors import InputError

SQLITE = b"SQLite format 3\0"
POSTGRES = ("postgresql://", "postgres://")

_SECONDS_TO_CONNECT = 20
_READS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)


def read_sqlite(path: Path, query: str | None, name: str) -> Grid:
    """With no query, the database's only table."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
            # Even a read-only connection could attach or copy to another file.
            database.set_authorizer(lambda action, *_: 0 if action in _READS else sqlite3.SQLITE_DENY)
            cursor = database.execute(query or _only_table(database, name))
            return _grid([column[0] for column in cursor.description or ()], cursor.fetchall(), name)
    except sqlite3.Error as error:
        raise _failed(name, str(error)) from None


def read_postgres(address: str, query: str | None, name: str) -> Grid:
    try:
        import psycopg
    except ImportError:
        raise InputError(
            f"{name} is in PostgreSQL. To read it: pip install 'unskew[postgres]'",
            public="it has not installed psycopg",
        ) from None
    if not query:
        raise InputError(f'{name} needs a query, such as "SELECT * FROM cohort".', public="it has no query")
    settings: dict[str, Any] = {
        "connect_timeout": _SECONDS_TO_CONNECT,
        "application_name": "unskew",
    } | _settings(address, name)
    try:
        with closing(psycopg.connect(**settings)) as database:
            database.read_only = True
            cursor = database.cursor("unskew")  # a cursor at the server takes one SELECT, and nothing else
            cursor.execute(query.strip().rstrip(";").encode(database.info.encoding))
            rows = cursor.fetchall()
            names = [column.name for column in cursor.description or ()]
            cursor.close()
            return _grid(names, rows, name)
    except psycopg.Error as error:
        cause = str(error).partition("\n")[0]
        raise _failed(
            name, cause.replace(secret, "…") if (secret := settings.get("password")) else cause
        ) from None


def _settings(address: str, name: str) -> dict[str, Any]:
    """libpq's own messages quote an address that it can't take apart, and so the password in it."""
    import psycopg

    try:
        if re.fullmatch(r"\w+://([^@/]*@)?[^@]*", address):
            return dict(psycopg.conninfo.conninfo_to_dict(address))
    except psycopg.Error:
        pass
    raise InputError(
        f"{name}: the source should be like postgresql://user@host:5432/database. Keep the password in "
        "~/.pgpass or PGPASSWORD, or percent-encode the signs in it.",
        public="its database can't be read",
    )


def _only_table(database: sqlite3.Connection, name: str) -> str:
    found = database.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')")
    tables = [table for (table,) in found if not table.startswith("sqlite_")]
    if len(tables) != 1:
        raise InputError(
            f"{name} has the tables {listed(tables) or '(none)'}. Say which rows to read with a `query` in a "
            "data file; docs/site-data.md has an example.",
            public="it has no query",
        )
    return 'SELECT * FROM "{}"'.format(tables[0].replace('"', '""'))


def _grid(names: list[str], rows: Sequence[Sequence[Any]], name: str) -> Grid:
    if not rows:
        raise InputError(f"{name}: the query gives no rows.", public="its data has no rows")
    columns = [cells_of(cells).alias(str(at)) for at, cells in enumerate(zip(*rows, strict=True))]
    return Grid(pl.DataFrame(columns), names, np.arange(1, len(rows) + 1), usual_mark=".")


def _failed(name: str, cause: str) -> InputError:
    return InputError(
        f"{name}: the database says: {printable(cause, 300)}. The query must be one SELECT, from a source "
        "that this account may read.",
        public="its database can't be read",
    )
