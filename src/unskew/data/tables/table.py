"""Some or all rows of a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unskew.base.text import listed, printable
from unskew.data.limits import MAX_CATEGORIES, MAX_MAGNITUDE, MAX_NAME_BYTES
from unskew.data.names import class_key, name_key, nearest_name
from unskew.data.raw import RawData, fingerprint, mixed
from unskew.data.schema import CategoryColumn, NumberColumn, Schema, TrainedSpec
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import Convention, Unsettled, Values
from unskew.data.tables.columns import Coded, Columns
from unskew.data.tables.date_parts import parts_of
from unskew.data.tables.dates import iso
from unskew.data.tables.history import OUTSIDE
from unskew.data.tables.people import is_nobody
from unskew.data.tables.roles import ENOUGH, SAMPLE, declared_roles, few_strays, role_of
from unskew.data.tables.times.zones import UTC, needs_zone
from unskew.data.tables.units import undressed
from unskew.data.targets import TARGETS
from unskew.errors import InputError

if TYPE_CHECKING:
    from unskew.data.samples import Inputs


@dataclass(frozen=True, eq=False)
class Table(RawData):
    """The `rows` of a file's `stored` columns. Columns are asked for by name, in any spacing or case.

    `private` holds the roles of the columns that the whole file showed to be IDs, text or dates, which a
    few of its rows might not. `person` is the column that says whose each row is, if any has several.
    """

    stored: Columns
    rows: NDArray[np.intp] | slice
    private: dict[str, str]
    label: str | None
    spec: DataSpec
    person: str | None = None

    kind = "table"

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def names(self) -> list[str]:
        return list(self.stored.by_key.values())

    @property
    def features(self) -> list[str]:
        """All columns but the label, the group and the ignored ones."""
        return list(self.stored.values)

    @cached_property
    def lines(self) -> NDArray[Any]:
        """Where each row is in its file."""
        return self.stored.lines[self.rows]

    @cached_property
    def roles(self) -> dict[str, str]:
        """This site's vote on each feature."""
        told = declared_roles(self.spec)
        return {
            name: told.get(name_key(name))
            or self.private.get(name)
            or role_of(
                name,
                self._values(name),
                self.convention(name),
                partial(self.value_counts, name),
                self.spec.detect,
            )
            for name in self.features
        }

    def find(self, name: str) -> str | None:
        """This table's spelling of a column's name."""
        return name if name in self.stored.values else self.stored.by_key.get(name_key(name))

    def convention(self, name: str) -> Convention:
        return self.stored.conventions.get(self._own(name), Convention())

    def unit_of(self, name: str) -> str | None:
        """That of most cells, in any column of the file."""
        cells = self.stored.text[self._own(name)][self.rows].head(SAMPLE).cast(pl.String)
        units = undressed(cells, cells.cast(pl.Float64, strict=False), (), lenient=True).units
        return next((unit for unit, count in units.items() if 2 * count > len(cells)), None)

    def require_units(self, units: Mapping[str, str]) -> None:
        for name, unit in units.items():
            if (own := self.convention(name).unit) not in (None, unit):
                raise Unsettled(
                    f"{self.name}: column {printable(name)!r} has the unit {listed([own])}, but the "
                    f"federation's is {printable(unit)}. Convert it, or list it in data.ignore.",
                    public="one of its columns is in another unit than the other sites'",
                    guess={"ignore": [name]},
                    why=f"its units differ: {listed([own, unit])}",
                )

    def require_zones(self, zones: Mapping[str, Sequence[str]]) -> None:
        """Times in UTC show other hours than the other sites' local ones."""
        for name, found in zones.items():
            if self.find(name) and self.convention(name).zones == (UTC,) != tuple(found):
                raise needs_zone(f"{self.name}: column {printable(name)!r} is in UTC, unlike other sites'")

    def require(self, names: Sequence[str]) -> None:
        parts = parts_of(self.spec.dates)
        names = [name for name in names if name_key(name) not in parts]
        if lacking := [name for name in names if self.find(name) not in self.stored.values]:
            wanted = {*map(name_key, names), *parts}
            spare = listed(name for name in self.features if name_key(name) not in wanted)
            raise Unsettled(
                f"{self.name} lacks the column {listed(lacking)}, which the model needs."
                + (spare and f" It has {spare}, which the model doesn't use; rename any that are the same.")
                + " A column that was not measured may be added with empty cells.",
                public=f"it lacks {len(lacking)} of the federation's columns",
                guess={"ignore": lacking},
                why="a site lacks it",
            )

    def column(self, name: str) -> NDArray[np.str_]:
        """The cells as they were written, with empty text for empty ones."""
        if (own := self._own(name)) not in self.stored.text.columns:
            raise InputError(f"{printable(name)!r} follows from a date, and is no column of {self.name}.")
        cells = self.stored.text[own][self.rows]
        return np.array(cells.cast(pl.String).fill_null("").to_list(), dtype=str)

    def numbers(self, name: str, *, strict: bool = True) -> Values:
        """NaN for gaps, their codes and stray words. If `strict`, training allows only a few such words."""
        values, codes = self._numbers(name, strict), self.convention(name).codes
        return np.where(np.isin(values, codes), np.nan, values) if codes else values

    def _numbers(self, name: str, strict: bool = True) -> Values:
        values = self._values(name)
        unusable = np.abs(values) >= MAX_MAGNITUDE
        if not unusable.any():
            return values
        # A simulated site, or a holdout, may well get more than its share of a file's few strays.
        is_fine = _has_few_strays(values) or _has_few_strays(self.stored.values[self._own(name)])
        if strict and not is_fine and not isinstance(self.spec, TrainedSpec):
            raise self._not_numbers(name)
        return np.where(unusable, np.nan, values)

    def gaps(self, name: str) -> NDArray[np.bool_]:
        return np.isnan(self._values(name))

    def strays(self, name: str) -> str:
        """The first few cells that are not numbers, with their lines; empty if there are none."""
        found = np.flatnonzero(np.abs(self._values(name)) >= MAX_MAGNITUDE)
        if not len(found):
            return ""
        first = self.take(found[:3])
        pairs = zip(first.column(name).tolist(), first.lines, strict=True)
        shown = ", ".join(f"{printable(cell, 30)!r} in {self.stored.unit} {line}" for cell, line in pairs)
        return shown + (f" and {len(found) - 3:,} more" if len(found) > 3 else "")

    def value_counts(self, name: str) -> Counter[str]:
        """Rows for each tidied spelling in a column, gaps left out."""
        return self._coded(name).counts()

    def shareable(self, name: str) -> list[str]:
        """The values this site will name to the others, of a column that they take for categories."""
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

        from unskew.data.samples import Sparse, Texts

        if schema.text:
            if name_key(schema.text) != name_key(self.spec.text or ""):  # the job was accepted; this was not
                problem = "the model reads another column of text than data.text"
                raise InputError(f"{self.name}: {problem}.", public=problem)
            return Texts(self.texts(schema.text))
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
                ones.append(self._places(column, place, nowhere=width))
            place += column.width
        dense = torch.from_numpy(_side_by_side(list(numbers.values()), len(self), np.float32))
        sparse = torch.from_numpy(_side_by_side(ones, len(self), np.int32))
        return Sparse(dense, torch.tensor(list(numbers), dtype=torch.long), sparse, width)

    def fingerprints(self) -> NDArray[np.uint64]:
        total = np.zeros(len(self), np.uint64)
        if self.spec.text:
            total += np.array([fingerprint(text.encode()) for text in self.texts(self.spec.text)], np.uint64)
        for name in self.stored.values.keys() - self.private.keys():
            total += mixed(self._hashed(name) ^ np.uint64(fingerprint(name_key(name).encode())))
        return total

    def groups(self) -> NDArray[np.uint64] | None:
        """A row whose group is empty is a group of its own."""
        if self.person is None:
            return None
        keys = self._coded(self.person).mapped(
            lambda cell: 0 if is_nobody(cell, self.spec) else _key_hash(cell), np.uint64
        )
        return np.where(keys == 0, self.fingerprints(), keys) if not keys.all() else keys

    def row_keys(self) -> NDArray[np.uint64]:
        """A hash of each row's cells, as the site offers them. No job's cohort or columns change it."""
        given = self.stored.history.given
        return _keys_of((self.stored.text if given is None else given)[self.rows])

    def unlabelled_keys(self) -> NDArray[np.uint64]:
        """The same, of the file's rows that were left out for lacking the outcome."""
        cells = None if self.stored.history.is_outside else self.stored.history.unlabelled
        return _keys_of(pl.DataFrame() if cells is None else cells)

    def with_gaps_for(self, numbers: Mapping[str, str | None], categories: Sequence[str]) -> Table:
        """With an empty column for each that it lacks, or whose numbers are words here or in another unit."""
        stored, lacking = (
            self.stored,
            [name for name in categories if self.find(name) not in self.stored.values],
        )
        for name, unit in numbers.items():
            own = self.find(name) or name
            is_usable = own in stored.values and _has_few_strays(stored.values[own])
            if not (is_usable and (unit is None or self.convention(own).unit in (None, unit))):
                lacking.append(own)
        if not lacking:
            return self
        padded = Columns(
            stored.text.with_columns(pl.lit(None, pl.String).alias(name) for name in lacking),
            stored.values | dict.fromkeys(lacking, np.full(len(stored.lines), np.nan)),
            stored.lines,
            stored.unit,
            {name: own for name, own in stored.conventions.items() if name not in lacking},
            history=replace(
                stored.history, given=stored.text if stored.history.given is None else stored.history.given
            ),
        )
        return replace(self, stored=padded)

    def branches(self) -> dict[str, NDArray[np.bool_]]:
        """Which rows take each branch of the job's expressions. All sites have the same, in one order."""
        return {name: taken[self.rows] for name, taken in self.stored.history.branches.items()}

    def dropped(self) -> dict[str, int]:
        """By reason, the rows that were left out. Sites that share a file each count some, and none twice."""
        dropped = self.stored.history.dropped
        if self.stored.history.is_outside:
            return {OUTSIDE: len(self.stored.lines) + sum(int(counts.sum()) for counts in dropped.values())}
        return {why: int(counts[self.rows].sum()) for why, counts in dropped.items()}

    def save(self, folder: Path, stem: str) -> Path:
        """Before the job's `derive`, which whoever reads the file applies again."""
        labels = {self.label: pl.Series(self.labels, dtype=pl.String)} if self.label else {}
        if self.keeps_labels:
            labels = {}
        elif self.target_values is not None:
            kind, columns = (
                TARGETS[self.spec.task_name],
                zip(self.spec.target_columns, self.target_values.T, strict=True),
            )
            labels = {
                self._own(name): _as_cells(own)
                for at, (name, own) in enumerate(columns)
                if not kind.is_flag(at)
            }
        path = folder / f"{stem}.csv"
        stored = self.stored.take(self.rows).as_given(set(map(name_key, self.spec.derive)))
        dates = {
            name: iso(stored.values[name], stored.text[name], zoned=not self.spec.time_zone)
            for name in self._dates
            if name in stored.values
        }
        stored.write_csv(path, labels | dates | self._rewritten())
        return path

    def saved_spec(self, spec: DataSpec) -> DataSpec:
        """Also names the label and the private columns, which one site's few rows might not give away."""
        ignore = () if spec.use else (name for name in self.private if name != self.person)
        keys: dict[str, Any] = {"ignore": tuple(dict.fromkeys((*spec.ignore, *ignore))), "dataset": None}
        keys["label"] = self.label if spec.has_classes else spec.label
        if self.person and not (spec.row_by_row or (spec.use and self.person in self.features)):
            keys["group"] = spec.group if isinstance(spec.source, tuple) else self.person
        if spec.has_classes and not self.keeps_labels:
            keys["relabel"] = {}
        elif spec.task_name == "multi-label" and "" not in spec.relabel:  # as the whole file was read
            keys["missing"] = spec.missing | {
                name: (*spec.missing_in(name), "") for name in spec.target_columns
            }
        return spec.model_copy(
            update=keys | {"encoding": None} | ({} if spec.expressions else {"decimal": None})
        )

    @property
    def keeps_labels(self) -> bool:
        """Whether `save` writes the labels' cells as they were, since the job makes more of them."""
        involved = set(map(name_key, (*self.spec.derive, *self.spec.expression_columns)))
        outcome = map(name_key, (self.label or "", *self.spec.target_columns))
        is_text = not self.spec.has_classes and TARGETS[self.spec.task_name].in_cells
        return self.spec.lists_labels or is_text or not involved.isdisjoint(outcome)

    def _rewritten(self) -> dict[str, pl.Series]:
        """Further columns that `save` can't write as they were."""
        return {}

    @property
    def _dates(self) -> list[str]:
        return [own for name in self.spec.dates if (own := self.find(name)) and own in self.stored.values]

    def texts(self, name: str) -> list[str]:
        """Without the apostrophe that keeps a spreadsheet from taking a cell for a formula."""
        cells = self.stored.text[self._own(name)][self.rows].cast(pl.String).fill_null("")
        return cells.str.replace(r"^'(\s*[=@+-])", "${1}").str.strip_chars().to_list()

    def _own(self, name: str) -> str:
        if own := self.find(name):
            return own
        raise InputError(
            f"{self.name} has no column {printable(name)!r}; {nearest_name(name, self.names)}",
            public="it lacks a column that the job names",
        )

    def _not_numbers(self, name: str) -> Unsettled:
        units = self.convention(name).units
        words = self.take(np.abs(self._values(name)) >= MAX_MAGNITUDE).value_counts(name)
        problem = f"has several units: {listed(units)}, as in" if len(units) > 1 else "has"
        guess: dict[str, Any] = {"ignore": [name]}
        why = f"its units differ: {listed(units, 4)}" if len(units) > 1 else "it mixes numbers and text"
        if len(words) <= 3 and min(words.values()) > 2 and not any(map(str.isdigit, "".join(words))):
            guess, why = (
                {"missing": {name: sorted(words)}},
                'a guess: words among numbers mean "not measured"',
            )
        wanted, keys = "numbers (below 4e18)", "data.categorical or data.ignore"
        if self._own(name) in self._dates:
            wanted, keys = "dates, such as 2024-01-31", "data.ignore"
        return Unsettled(
            f"{self.name}: column {printable(name)!r} should hold {wanted}, but {problem} "
            f"{self.strays(name)}. Correct these, as `recode` in a site's data file can; or list them in "
            "data.missing, or the column in "
            f"{keys}.",
            public="it has text in one of the federation's columns of numbers",
            guess=guess,
            why=why,
        )

    def _values(self, name: str) -> Values:
        return self.stored.values[self._own(name)][self.rows]

    def _coded(self, name: str) -> Coded:
        spellings, codes = self.stored.coded(self._own(name))
        return Coded(spellings, codes[self.rows])

    def _scaled(self, column: NumberColumn) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        values = self._numbers(column.name)  # the schema has the codes that count
        absent = np.isnan(values)
        if column.missing:
            absent |= np.isin(values, column.missing)
        scaled = ((values - column.mean) / column.std).astype(np.float32)
        scaled[absent] = 0
        return scaled.clip(-column.limit, column.limit) if column.limit else scaled, absent

    def _places(self, column: CategoryColumn, first: int, nowhere: int) -> NDArray[Any]:
        places = {class_key(name): place for place, name in enumerate(column.categories, first)}
        return self._coded(column.name).mapped(lambda cell: places.get(class_key(cell), nowhere), np.int32)

    def _hashed(self, name: str) -> NDArray[np.uint64]:
        values = self._values(name)
        keys: NDArray[np.uint64] = (np.where(np.isnan(values), -np.inf, values) + 0.0).view(np.uint64)
        if (words := values == np.inf).any():
            keys = np.where(words, self._coded(name).mapped(_key_hash, np.uint64), keys)
        return keys

    def _positions(self) -> NDArray[np.intp]:
        return np.arange(len(self)) if isinstance(self.rows, slice) else self.rows

    def _rows(self, indices: NDArray[np.intp]) -> dict[str, Any]:
        return {"rows": indices if isinstance(self.rows, slice) else self.rows[indices]}

    def _joined(self, others: Sequence[Self]) -> dict[str, Any]:
        parts = [self, *others]
        if all(part.stored is self.stored for part in others):
            return {"rows": np.concatenate([part._positions() for part in parts])}
        return {
            "stored": Columns.concat([part.stored.take(part.rows) for part in parts]),
            "rows": slice(None),
            "person": next(
                (p.person for p in parts if p.person and all(q.find(p.person) for q in parts)), None
            ),
        }


def _keys_of(frame: pl.DataFrame) -> NDArray[np.uint64]:
    """A column is known by its place, since `data.columns` can give it any name."""
    total = np.zeros(frame.height, np.uint64)
    for place, cells in enumerate(frame):
        values = cells.cast(pl.Float64, strict=False).to_numpy()
        keys = (values + 0.0).view(np.uint64)
        if (words := ~np.isfinite(values)).any():
            keys[words] = Coded.of(cells.filter(words)).mapped(_key_hash, np.uint64)
        total += mixed(keys ^ np.uint64(fingerprint(str(place).encode())))
    return total


def _as_cells(values: Values) -> pl.Series:
    return pl.Series(values, nan_to_null=True).cast(pl.String).str.strip_suffix(".0")


def _has_few_strays(values: Values) -> bool:
    return few_strays(int((np.abs(values) >= MAX_MAGNITUDE).sum()), int(np.isfinite(values).sum()))


def _key_hash(cell: str) -> int:
    return fingerprint(class_key(cell).encode())


def _side_by_side(columns: Sequence[NDArray[Any]], rows: int, dtype: type) -> NDArray[Any]:
    return np.ascontiguousarray(np.array(columns, dtype=dtype).reshape(len(columns), rows).T)
