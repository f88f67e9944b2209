"""Keys of [data] that could set one person apart, and so need the word of the site's operator."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, cast

from unskew.base.text import printable
from unskew.data.names import class_key, name_key
from unskew.data.spec import DataSpec

if TYPE_CHECKING:
    from unskew.data.raw import RawData
    from unskew.data.tables.table import Table

_USUAL_CODE = re.compile(r"(0|-\d|-?(7{2,}|8{2,}|9|9+[6-9]))([.,](0+|9+))?|(0000|1900|9999)-\d\d-\d\d")


def unusual_gaps(spec: DataSpec) -> list[str]:
    """Of `data.missing`, numbers that someone may have; and words too, for one of several outcomes.

    A row with a gap in its outcome is left out, and a site's number of rows is exact. So a gap in one outcome
    can pick a person, and one in the other ask a question.
    """
    from unskew.data.tables.cells import GAPS, GAPS_AMONG_NUMBERS

    outcomes = spec.target_columns if len(spec.target_columns) > 1 else ()
    values = [value for own in spec.missing.values() for value in own if re.search(r"\d", value)]
    values += [value for name in outcomes for value in spec.missing_in(name)]
    usual = {"", *GAPS, *GAPS_AMONG_NUMBERS}
    return sorted({v for v in values if class_key(v) not in usual and not _USUAL_CODE.fullmatch(v.strip())})


def overruling(spec: DataSpec) -> str | None:
    """How the job's keys might overrule a site's choice of a person. A person's ID as the group does not."""
    from unskew.data.tables.people import told_of
    from unskew.data.tables.roles import is_person_id

    if spec.group is False:
        return "sets data.group = false"
    if spec.group:
        return None if is_person_id(spec.group) else f"sets data.group = {printable(spec.group)!r}"
    ids = [name for name in told_of(spec) if is_person_id(name) or name_key(name) == "id"]
    return f"puts {printable(ids[0])!r} to another use than as an ID" if ids else None


def parts_people(spec: DataSpec, raw: RawData) -> str | None:
    """How the job overrules what the site itself would take for a person, if it does."""
    if spec.group is False and (raw.kind != "table" or spec.files or spec.columns):
        return "the job sets data.group = false"
    if raw.kind != "table":
        return None
    from unskew.data.tables.people import parted

    table = cast("Table", raw)
    name = parted(table.stored.text, table.person)
    return name and f"the job does not go by {printable(name)!r}, which repeats"
