"""Reading columns of numbers, and noting how: with which decimal mark, and in which unit.

A site's file is read by what its own cells show. A file given to a trained model follows training, so that
no row's answer depends on the rows beside it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping

import polars as pl

from unskew.base.text import listed, printable
from unskew.data.names import name_key
from unskew.data.schema import NumberColumn, trained_columns
from unskew.data.spec import DataSpec
from unskew.data.tables import cells
from unskew.data.tables.cells import MARKS, Convention, Parsed
from unskew.data.tables.units import Undressed, undressed
from unskew.errors import InputError

_FEW = 5  # values like 10mg or >7 that are taken for categories


def parse_columns(
    frame: pl.DataFrame, spec: DataSpec, where: Callable[[int], str], usual_mark: str | None
) -> Parsed:
    """`where` names a row for messages; `usual_mark` settles what 1,234 is if nothing else does."""
    known = trained_columns(spec)
    trained = {name: c for name in frame.columns if isinstance(c := known.get(name_key(name)), NumberColumn)}
    plain = frame.select(pl.all().cast(pl.Float64, strict=False))
    found = {c.name: _undressed(c, n, spec, bool(trained)) for c, n in zip(frame, plain, strict=True)}
    odd = {name: cells.odd_cells(each.cells, each.plain) for name, each in found.items()}
    codes = set(map(name_key, spec.categorical))
    numerals = {
        name: each.cells
        for name, each in found.items()
        if each.cells.dtype == pl.String and name_key(name) not in codes
        if trained or each.plain.count() or len(odd[name])
    }
    marks = _marks(numerals, odd, {name: c.decimal for name, c in trained.items()}, spec, where, usual_mark)
    parsed = Parsed({}, {})
    for column, (name, each) in zip(frame, found.items(), strict=True):
        numbers, mark = each.plain, marks.get(name, usual_mark)
        has_others = len(odd[name]) or (trained and numbers.null_count() > column.null_count())
        if name in numerals and (has_others or mark == ","):
            numbers = cells.written_numbers(each.cells, mark if spec.verbatim else mark or ".", where)
        parsed.conventions[name] = written = _convention(each, numbers, mark)
        if trained:
            _check_unit(name, written, trained[name], where)
        nones_are_gaps = bool(trained) if trained or written.is_coded else None
        parsed.values[name] = cells.with_words(column, numbers, spec.missing_in(name), nones_are_gaps)
    return parsed


def parse_among(
    column: pl.Series,
    others: pl.DataFrame,
    spec: DataSpec,
    where: Callable[[int], str],
    usual_mark: str | None,
) -> tuple[cells.Values, Convention]:
    """One column. Only the `others` can tell what 12,500 is."""
    is_unclear = column.dtype == pl.String and column.str.contains(r"[.,．，]\d{3}").any()
    is_unclear = is_unclear and (column.str.contains(",").any() or usual_mark != ".")
    parsed = parse_columns(
        others.with_columns(column) if is_unclear else column.to_frame(), spec, where, usual_mark
    )
    return parsed.values[column.name], parsed.conventions[column.name]


def _undressed(column: pl.Series, plain: pl.Series, spec: DataSpec, lenient: bool) -> Undressed:
    as_stored = spec.verbatim or name_key(column.name) in map(name_key, spec.categorical)
    if as_stored or plain.null_count() == column.null_count():
        return Undressed(column, plain, Counter())
    return undressed(column, plain, spec.missing_in(column.name), lenient=lenient)


def _convention(found: Undressed, numbers: pl.Series, mark: str | None) -> Convention:
    units = tuple(unit for unit, _ in found.units.most_common())
    usual = units[0] if len(units) == 1 and 2 * found.units.total() > numbers.count() else None
    is_worded = bool(found.limits) or any(unit[-1].isalnum() for unit in units)
    is_coded = is_worded and len(units) < 2 and numbers.drop_nulls().n_unique() <= _FEW
    bare = numbers.count() - found.units.total() if len(units) == 1 else 0
    return Convention(mark, usual, units, found.limits, bare, is_coded)


def _check_unit(name: str, found: Convention, trained: NumberColumn, where: Callable[[int], str]) -> None:
    if trained.unit and (others := [unit for unit in found.units if unit != trained.unit]):
        raise InputError(
            f"{where(0).rpartition(', ')[0]}: column {printable(name)!r} has the unit {listed(others)}, but "
            f"the model was trained on {printable(trained.unit)}. Convert these cells."
        )


def _marks(
    columns: Mapping[str, pl.Series],
    odd: Mapping[str, pl.Series],
    trained: Mapping[str, str | None],
    spec: DataSpec,
    where: Callable[[int], str],
    usual_mark: str | None,
) -> dict[str, str | None]:
    """Each column's decimal mark: the job's, its own, training's, the other columns', or the usual one."""
    if spec.decimal:
        return dict.fromkeys(columns, spec.decimal)
    only_points = not trained and not any(each.str.contains(r",|\..*\.").any() for each in odd.values())
    if only_points and (usual_mark == "." or any(_shown(column, None) for column in columns.values())):
        return dict.fromkeys(columns, ".")
    shown = {name: _shown(column, odd.get(name), trained.get(name)) for name, column in columns.items()}
    votes = Counter(filter(None, shown.values()))
    in_file = None if votes["."] == votes[","] else cells.commonest(votes)
    departs = any(own and trained.get(name) in MARKS and own != trained[name] for name, own in shown.items())
    marks: dict[str, str | None] = {}
    for name, own in shown.items():
        learnt = trained.get(name)
        if learnt in MARKS:
            mark: str | None = own or (in_file if departs else None) or learnt
            marks[name] = mark
            why = "as the file's other cells show, and unlike training" if mark != learnt else None
            if mark == learnt == "," and usual_mark == "." and not in_file:
                why = "as in training"
        else:
            marks[name] = mark = own or in_file or (None if learnt else usual_mark)
            why = "like most other columns" if not own and (mark == "," or len(votes) > 1) else None
        if spec.verbatim and not mark:
            mark, why = ".", "though it may separate thousands"
        if why or not mark:
            _report_unclear(columns[name], mark, why, where)
    return marks


def _shown(column: pl.Series, odd: pl.Series | None, preferred: str | None = None) -> str | None:
    """The mark that most of a column's cells need."""
    head = column.head(cells.SAMPLE)
    sample = _marked(head if odd is None else pl.concat([head, odd]))
    marks = cells.marks_needed(sample) if len(sample) else Counter[str]()
    if not marks and len(column) > len(head):
        marks = cells.marks_needed(_marked(column))
    if preferred and marks and marks[preferred] == max(marks.values()):
        return preferred
    return cells.commonest(marks)


def _marked(column: pl.Series) -> pl.Series:
    return column.filter(column.str.contains("[.,．，]"))


def _report_unclear(
    column: pl.Series, mark: str | None, why: str | None, where: Callable[[int], str]
) -> None:
    """Of the first cell that can be read two ways, if there is one."""
    rows = column.str.contains(r"[.,．，]\d{3}").arg_true()
    for row in rows.filter(cells.can_be_either(column.gather(rows)))[:1]:
        if mark is None:
            raise cells.ambiguous(column, row, where)
        cells.warn_of_mark(column, row, f"{MARKS[mark]}, {why}", where)
