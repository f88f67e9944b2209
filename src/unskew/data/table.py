"""A table's rows: each column as it was written, and as parsed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unskew.data.cells import Values
from unskew.data.limits import MAX_CATEGORIES, MAX_MAGNITUDE, MAX_NAME_BYTES
from unskew.data.names import class_key, name_key, tidy_value
from unskew.data.raw import RawData, fingerprint, mixed
from unskew.data.roles import ENOUGH, few_strays, role_of
from unskew.data.schema import NumberColumn, Schema
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.files import replacing
from unskew.settings import suggestion
from unskew.text import listed, printable

if TYPE_CHECKING:
    from unskew.data.samples import Inputs


@dataclass(frozen=True, eq=False)
class Table(RawData):
    """`values` has every column but the label and the ignored ones, as `cells` parses them.

    `private` holds the roles of the columns that the whole file showed to be IDs, text or dates, which a
    few of its rows might not. `lines` numbers the rows as the file does, in units of `unit`.
    """

    text: pl.DataFrame
    values: dict[str, Values]
    private: dict[str, str]
    label: str | None
    lines: NDArray[Any]
    unit: str
    spec: DataSpec

    kind = "table"

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def names(self) -> list[str]:
        return self.text.columns

    @property
    def features(self) -> list[str]:
        return list(self.values)

    @cached_property
    def roles(self) -> dict[str, str]:
        """This site's vote on each feature."""
        told = declared_roles(self.spec)
        return {
            name: told.get(name_key(name)) or self.private.get(name) or role_of(self.text[name], values)
            for name, values in self.values.items()
        }

    def find(self, name: str) -> str | None:
        """This table's spelling of a column's name."""
        return self._by_key.get(name_key(name))

    def require(self, names: Sequence[str]) -> None:
        if lacking := [name for name in names if self.find(name) not in self.values]:
            wanted = set(map(name_key, names))
            spare = [name for name in self.features if name_key(name) not in wanted]
            raise InputError(
                f"{self.name} lacks the column {listed(lacking)}, which the model needs."
                + (
                    f" It has {listed(spare)}, which the model doesn't use; rename any that are the same."
                    * bool(spare)
                )
                + " A column that was not measured may be added with empty cells.",
                public=f"it lacks {len(lacking)} of the federation's columns",
            )

    def column(self, name: str) -> NDArray[np.str_]:
        """The cells as they were written, with empty text for empty ones."""
        return np.array(self.text[self._own(name)].cast(pl.String).fill_null("").to_list(), dtype=str)

    def numbers(self, name: str, *, strict: bool = True) -> Values:
        """NaN for gaps and for a few stray words. Unless `strict` is off, more words are an InputError."""
        values = self.values[self._own(name)]
        unusable = np.abs(values) >= MAX_MAGNITUDE
        if not unusable.any():
            return values
        if strict and not few_strays(int(unusable.sum()), int(np.isfinite(values).sum())):
            raise InputError(
                f"{self.name}: column {printable(name)!r} should hold numbers (below 4e18), but has "
                f"{self.strays(name)}. Correct these, or list them in data.missing, or list the column in "
                "data.categorical or data.ignore.",
                public="it has text in one of the federation's columns of numbers",
            )
        return np.where(unusable, np.nan, values)

    def strays(self, name: str) -> str:
        """The first few cells that are not numbers, with their lines; empty if there are none."""
        own = self._own(name)
        rows = np.flatnonzero(np.abs(self.values[own]) >= MAX_MAGNITUDE).tolist()
        shown = [
            f"{printable(str(self.text[own][r]), 30)!r} in {self.unit} {self.lines[r]}" for r in rows[:3]
        ]
        return ", ".join(shown) + (f" and {len(rows) - 3:,} more" if len(rows) > 3 else "")

    def value_counts(self, name: str) -> Counter[str]:
        """Rows for each tidied spelling in a column, gaps left out."""
        counts: Counter[str] = Counter()
        for cell, rows in (
            self._filled(self._own(name)).drop_nulls().alias("value").value_counts().iter_rows()
        ):
            counts[tidy_value(cell)] += rows
        del counts[""]
        return counts

    def shareable(self, name: str) -> list[str]:
        """The values that this site will name to the others, once the federation takes the column for categories."""
        role = self.roles[self._own(name)]
        if role not in ("category", "number", "unsure"):
            return []
        counts = self.value_counts(name)
        if role == "number" and len(counts) > ENOUGH:
            return []
        declared = name_key(name) in declared_roles(self.spec)
        fits = [value for value in sorted(counts) if len(value.encode()) <= MAX_NAME_BYTES]
        if declared and (len(counts) > MAX_CATEGORIES or len(fits) < len(counts)):
            raise InputError(
                f"{self.name}: column {printable(name)!r} has {len(counts):,} values. The limit is "
                f"{MAX_CATEGORIES:,} categories of {MAX_NAME_BYTES} bytes; take it out of data.categorical.",
                public="one of data.categorical has too many or too long values",
            )
        # In a handful of rows, a value that occurs once may well be someone's name.
        least = 1 if declared or counts.total() >= ENOUGH else 2
        return sorted((v for v in fits if counts[v] >= least), key=counts.__getitem__)[-MAX_CATEGORIES:]

    def inputs(self, schema: Schema) -> Inputs:
        import torch

        from unskew.data.samples import Sparse

        self.require([column.name for column in schema.columns])
        if self.label and schema.label and name_key(self.label) != name_key(schema.label):
            raise InputError(
                f"{self.name}: the label is {schema.label!r}, not {self.label!r}. Set data.label."
            )
        numbers: dict[int, NDArray[Any]] = {}
        ones, place, width = [], 0, schema.input_shape[0]
        for column in schema.columns:
            if isinstance(column, NumberColumn):
                numbers.update(zip(range(place, place + column.width), self._scaled(column), strict=False))
            else:
                places = {class_key(name): place + index for index, name in enumerate(column.categories)}
                ones.append(self._places(column.name, places, nowhere=width))
            place += column.width
        matrices = (
            _side_by_side(list(numbers.values()), len(self), np.float32),
            _side_by_side(ones, len(self), np.int32),
        )
        dense, sparse = map(torch.from_numpy, matrices)
        return Sparse(dense, torch.tensor(list(numbers), dtype=torch.long), sparse, width)

    def fingerprints(self) -> NDArray[np.uint64]:
        total = np.zeros(len(self), np.uint64)
        for name in self.values.keys() - self.private.keys():
            total += mixed(self._hashed(name) ^ np.uint64(fingerprint(name_key(name).encode())))
        return total

    def groups(self) -> NDArray[np.uint64] | None:
        """A row whose group is empty is a group of its own."""
        if self.spec.group is None:
            return None
        cells = self.text[self._own(self.spec.group)].cast(pl.String)
        keys = _mapped(cells, lambda cell: _key_hash(cell) if cell.strip() else 0, 0, pl.UInt64())
        return np.where(keys == 0, self.fingerprints(), keys) if (keys == 0).any() else keys

    def save(self, folder: Path, stem: str) -> Path:
        written = [self._plainly(name) for name in self.names]
        if self.label:
            written[self.names.index(self.label)] = pl.Series(self.label, self.labels, dtype=pl.String)
        # An apostrophe keeps a spreadsheet from running a cell as a formula; `names.tidy` takes it off again.
        formula = r"^\s*([=@]|[+-].*[^\d.eE+-])"
        frame = pl.DataFrame(written).with_columns(pl.all().str.replace(formula, "'${1}"))
        frame.columns = [f"'{name}" if name[0] in "=@+-" else name for name in self.names]
        path = folder / f"{stem}.csv"
        with replacing(path) as scratch:
            frame.write_csv(scratch)
        return path

    def saved_spec(self, spec: DataSpec) -> DataSpec:
        """Also names the label and the private columns, which one site's few rows might not give away."""
        ignore = tuple(dict.fromkeys((*spec.ignore, *self.private)))
        keys = {"label": self.label, "ignore": ignore, "relabel": {}, "decimal": None, "encoding": None}
        return spec.model_copy(update=keys)

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {name_key(name): name for name in self.names}

    def _own(self, name: str) -> str:
        if own := self.find(name):
            return own
        raise InputError(
            f"{self.name} has no column {printable(name)!r}; {suggestion(name, map(printable, self.names))}",
            public="it lacks a column that the job names",
        )

    def _filled(self, own: str) -> pl.Series:
        cells, gaps = self.text[own].cast(pl.String), np.flatnonzero(np.isnan(self.values[own]))
        return cells.clone().scatter(gaps, None) if len(gaps) > cells.null_count() else cells

    def _scaled(self, column: NumberColumn) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        values = self.numbers(column.name)
        absent = np.isnan(values) | np.isin(values, column.missing)
        scaled = ((values - column.mean) / column.std).astype(np.float32)
        scaled[absent] = 0
        return scaled, absent

    def _places(self, name: str, places: dict[str, int], nowhere: int) -> NDArray[Any]:
        cells = self._filled(self._own(name))
        return _mapped(cells, lambda cell: places.get(class_key(cell), nowhere), nowhere, pl.Int32())

    def _hashed(self, own: str) -> NDArray[np.uint64]:
        values = self.values[own]
        keys = (np.where(np.isnan(values), -np.inf, values) + 0.0).view(np.uint64)  # one NaN and one zero
        if (words := np.isposinf(values)).any():
            keys = np.where(words, _mapped(self.text[own].cast(pl.String), _key_hash, 0, pl.UInt64()), keys)
        return keys

    def _plainly(self, own: str) -> pl.Series:
        """The column's text, with numbers such as 1.234,5 rewritten so that any few rows are unambiguous."""
        cells = self.text[own].cast(pl.String)
        if own not in self.values:
            return cells
        values = self.values[own]
        rows = np.flatnonzero(
            np.isfinite(values) & (cells.cast(pl.Float64, strict=False).to_numpy() != values)
        )
        return cells.clone().scatter(rows, pl.Series(values[rows]).cast(pl.String)) if len(rows) else cells

    def _rows(self, indices: NDArray[np.intp]) -> dict[str, Any]:
        values = {name: column[indices] for name, column in self.values.items()}
        return {"text": self.text[indices], "values": values, "lines": self.lines[indices]}

    def _joined(self, others: Sequence[Self]) -> dict[str, Any]:
        """Keeps the columns that all parts have."""
        parts = [self, *others]
        shared = [name for name in self.names if all(part.find(name) for part in others)]
        texts = [pl.DataFrame([part.text[part._own(n)].alias(n) for n in shared]) for part in parts]
        values = {
            name: np.concatenate([part.values[part._own(name)] for part in parts])
            for name in shared
            if all(part._own(name) in part.values for part in parts)
        }
        lines = np.concatenate([part.lines for part in parts])
        return {"text": pl.concat(texts, how="vertical_relaxed"), "values": values, "lines": lines}


def declared_roles(spec: DataSpec) -> dict[str, str]:
    """By `name_key`."""
    roles = {"number": spec.numeric, "category": spec.categorical}
    return {name_key(name): role for role, names in roles.items() for name in names}


def _key_hash(cell: str) -> int:
    return fingerprint(class_key(cell).encode())


def _mapped(
    cells: pl.Series, number_for: Callable[[str], int], empty: int, dtype: pl.DataType
) -> NDArray[Any]:
    """Calls `number_for` once for each different cell."""
    distinct = cells.drop_nulls().unique().to_list()
    numbers = pl.Series([*map(number_for, distinct), empty], dtype=dtype).to_numpy()
    return numbers[cells.cast(pl.Enum(distinct)).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()]


def _side_by_side(columns: Sequence[NDArray[Any]], rows: int, dtype: type) -> NDArray[Any]:
    return np.ascontiguousarray(np.array(columns, dtype=dtype).reshape(len(columns), rows).T)
