"""Which column says whose each row is. No split may part one person's rows, so it is found unasked."""

from __future__ import annotations

import logging
import re
from collections import Counter
from typing import Literal

import numpy as np
import polars as pl

from unskew.base.text import listed, printable
from unskew.data.names import class_key, name_key
from unskew.data.schema import TrainedSpec
from unskew.data.spec import DataSpec
from unskew.data.tables import roles
from unskew.data.tables.cells import GAPS, GAPS_AMONG_NUMBERS, Convention, Unsettled
from unskew.data.tables.roles import ENOUGH, SAMPLE

log = logging.getLogger(__name__)

Evidence = Literal["person", "id", "values"]  # a name such as patient_id; such as case_id; only the cells

_THINGS = re.compile(  # IDs of what many people share, and codes
    r"(.* )?(site|hospital|hosp|cent(er|re)|clinic|ward|unit|department|facility|institution|practice|region"
    r"|country|city|area|arm|batch|lot|plate|scanner|device|type|category|class|source|status|disposition"
    r"|concept|item|test|drug|product|procedure|proc|diagnosis|diag|dx|icd|atc|drg|cpt|snomed|loinc|ndc|zip"
    r"|zipcode|postcode|postal|index|row|unnamed|surname|address|#)(s|id)?\d*( .*)?"
)
_FEWEST = 10  # values of an ID that is not named for a person; fewer are sites or kinds
_CODE = re.compile(r"(?!-?\d{1,5}$)(?=.*\d)[\w-]+")


def person_column(text: pl.DataFrame, spec: DataSpec, source: str) -> str | None:
    """The ID that repeats, for a job with no `data.group`. If several could be it, no training begins."""
    told = set(map(name_key, told_of(spec)))
    columns = [column for column in text if name_key(column.name) not in told]
    if spec.row_by_row:
        return _named_for_a_person(columns, source)
    if not (keys := _repeating(columns)):
        return None
    first, *others = keys
    rivals = [name for name in others if not _is_within(keys[name], keys[first])]
    if rivals and not isinstance(spec, TrainedSpec):
        raise _unsettled(source, [first, *rivals])
    log.info(
        "%s: %r repeats, so its rows stay together as one person's. data.group says otherwise.",
        printable(source),
        printable(first),
    )
    return first


def told_of(spec: DataSpec) -> list[str]:
    """The columns that the job has another use for."""
    declared = *spec.numeric, *spec.categorical, *spec.dates, *roles.declared_roles(spec)
    return [*declared, *spec.target_columns, *spec.files, spec.text or ""]


def _repeating(columns: list[pl.Series]) -> dict[str, pl.Series]:
    """The keys of each column that could be the person, the likeliest first."""
    found = {c.name: kind for c in columns if (kind := _evidence(c))}
    keys = {name: _keys(column) for column in columns if (name := column.name) in found}
    distinct = {name: own.n_unique() - own.has_nulls() for name, own in keys.items()}
    repeating = [name for name in found if _is_shared(keys[name], distinct[name], found[name])]
    if "person" in map(found.get, repeating):
        repeating = [name for name in repeating if found[name] != "values"]
    elif any(found[name] == "person" and distinct[name] > 1 for name in found):
        return {}
    repeating.sort(key=lambda name: (found[name] != "person", distinct[name]))
    return {name: keys[name] for name in repeating}


def parted(text: pl.DataFrame, person: str | None) -> str | None:
    """A column named for a person, whose rows are parted by `person` where that is not the site's choice."""
    for column in text:
        is_named = roles.is_person_id(column.name) and _evidence(column) == "person"
        if not (is_named or (person is None and name_key(column.name) == "id")):
            continue
        keys = _keys(column)
        repeats = 1 < keys.drop_nulls().n_unique() < keys.count()
        if repeats and not (person and _is_within(keys, _keys(text[person]))):
            return None if person == next(iter(_repeating(text.get_columns())), None) else column.name
    return None


def _named_for_a_person(columns: list[pl.Series], source: str) -> str | None:
    """Under `privacy.epsilon` no row may decide it. Grouping by an ID that never repeats changes nothing."""
    named = [
        column for column in columns if roles.is_person_id(column.name) and name_key(column.name) != "pid"
    ]
    for column in [*named, *(column for column in columns if name_key(column.name) == "id")][:1]:
        if (keys := _keys(column).drop_nulls()).n_unique() < len(keys):
            log.warning(
                "%s: %r repeats, so the holdout keeps its rows together. The guarantee is for each row, as "
                "the "
                'job says; for each person it takes data.group and privacy.unit = "group".',
                printable(source),
                printable(column.name),
            )
            return column.name
    return None


def identifies(column: pl.Series, spec: DataSpec) -> bool:
    """Whether this is an ID or free text. The job can overrule what only the cells suggest."""
    key = name_key(column.name)
    is_named = roles.is_id_name(column.name) and not _THINGS.fullmatch(roles.spaced(column.name))
    is_named |= roles.is_person_id(roles.spaced(column.name))
    if key in (name_key(spec.group or ""), name_key(spec.text or ""), *map(name_key, spec.files)):
        return True
    if spec.row_by_row:  # where no row may decide what becomes of the others
        return is_named or (roles.is_private_name(column.name) and key not in roles.declared_roles(spec))
    if (role := _role(column)) not in ("id", "text"):
        return False
    if is_named or key in roles.declared_roles(spec):
        return is_named
    keys = _keys(column).drop_nulls()
    return role == "text" or _evidence(column) is not None or 2 * keys.n_unique() > len(keys)


def _evidence(column: pl.Series) -> Evidence | None:
    name = roles.spaced(column.name)
    if roles.is_person_id(name):
        keys = _keys(column.head(SAMPLE)).drop_nulls().unique()
        is_words = len(keys) < ENOUGH and not keys.str.contains(r"\d").any() and not name.endswith("id")
        return None if is_words or set(keys) <= {"0", "1"} else "person"
    if _THINGS.fullmatch(name) or (name == "code" or name.endswith(" code")):
        return None
    if roles.is_id_name(column.name):
        return "id"
    head = [str(cell).strip().removesuffix(".0") for cell in column.head(100).to_list() if cell is not None]
    looks_so = 2 * sum(bool(_CODE.fullmatch(cell)) for cell in head) > len(head) or roles.is_person_name(name)
    return "values" if looks_so and _role(column) == "id" else None


def _role(column: pl.Series) -> str:
    """As `roles` judges a column, which here may be one that the job ignores."""
    cells = _keys(column.head(SAMPLE))
    values = cells.cast(pl.Float64, strict=False).to_numpy()
    is_word = np.isnan(values) & cells.is_not_null().to_numpy()
    if is_word.any() and 2 * cells.str.contains(r"^[<>$€£(-]?\s*[\d.,]+\s*[%)]?$").sum() > cells.count():
        return "id" if roles.is_id_name(column.name) else "number"
    values = np.where(is_word, np.inf, values)
    if roles.is_serial(column.name, values, first=False) or roles.is_padded(column):
        return "id"
    return roles.role_of(column.name, values, Convention(), lambda: Counter(cells.drop_nulls()))


def _keys(column: pl.Series) -> pl.Series:
    keys = column.cast(pl.String).str.strip_chars().str.to_lowercase().str.strip_suffix(".0")
    return keys.set(keys.is_in(list(GAPS | GAPS_AMONG_NUMBERS)).fill_null(False), None)


def is_nobody(cell: str, spec: DataSpec) -> bool:
    """Where only a column's name has spoken, words and zeros in it are no IDs."""
    if spec.row_by_row and not spec.group:
        return not re.search("[1-9]", cell)
    return class_key(cell) in GAPS or class_key(cell) in GAPS_AMONG_NUMBERS


def _is_shared(keys: pl.Series, distinct: int, evidence: Evidence) -> bool:
    """Among codes that only look like IDs, a few may well meet by chance."""
    rows = keys.count()
    if evidence == "values":
        return ENOUGH <= distinct <= 0.95 * rows and 2 * rows > len(keys)
    is_person = evidence == "person" or roles.spaced(keys.name) == "id"
    return (2 if is_person else _FEWEST) <= distinct < rows


def _is_within(inner: pl.Series, outer: pl.Series) -> bool:
    """Whether keeping `outer`'s rows together keeps `inner`'s together too, as with patients' stays."""
    pairs = pl.DataFrame({"inner": inner, "outer": outer}).drop_nulls().unique()
    return pairs["inner"].n_unique() == pairs.height


def _unsettled(source: str, names: list[str]) -> Unsettled:
    return Unsettled(
        f"{source}: the values of {listed(names)} repeat, and any might say whose a row is. Set data.group "
        "to the column that names the person; or to false, if each row is another person.",
        public="the job needs data.group",
        guess={"group": names[0]},
        why=f"a guess at whose each row is; {listed(names[1:])} could be too",
    )
