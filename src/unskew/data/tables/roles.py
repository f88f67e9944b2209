"""What one site makes of a column: numbers, categories, or something that must stay at home."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import polars as pl

from unskew.data.limits import MAX_CATEGORIES, MAX_COLUMNS, MAX_NAME_BYTES
from unskew.data.names import name_key
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import Convention, Values
from unskew.data.tables.date_parts import parts_of

ENOUGH = 20  # filled cells needed to judge a column by how often its values repeat
SAMPLE = 20_000  # cells that are plenty for it

_NINES = [10**digits - 1 for digits in range(2, 11)]
_CODES = (  # as questionnaires and registries write "unknown", "refused" and "not asked"
    *(sign * nines for nines in (9, *_NINES, 99.9, 999.9, 9999.9, 99.99, 999.99) for sign in (1, -1)),
    *(nines - less for nines in _NINES[:4] for less in (1, 2)),
    *(sign * nines // 9 * digit for nines in _NINES[:3] for digit in (7, 8) for sign in (1, -1)),
    *(-7, -8),
)
_FEW_UNITS = 4
_PERSON = "patient|customer|client|subject|person|user|employee|student|member|participant|doctor|physician"
_ID_NAME = re.compile(
    rf"(.* )?(id|uuid|guid|mrn|ssn|iban|identifier|surname|e ?mail|phone|address)( number| no)?|id .*"
    rf"|({_PERSON})( ?id| number| no| code)|index|row|unnamed 0|#"
)
_PEOPLE = "patient|pat|pt|subject|subj|participant|person|individual|respondent|member|customer|user|employee"
_PERSON_ID = re.compile(
    rf"(.* )?(({_PEOPLE}|student|passenger|donor) ?(id|identifier|number|num|nbr|nr|no|code|key|uu?id|hash)"
    r"|usubjid|pid|eid|mrn|ssn|empi|pseudonym|nhs ?(number|no)"
    r"|medical record (number|no)|patienten ?(id|nr|nummer))"
    rf"|id (of )?({_PEOPLE})|patient|subject|subj|participant|person"
)
_JOINED_ID = re.compile(
    r"(record|case|study|visit|encounter|admission|(icu)?stay|hadm|sample|specimen|family)id"
)
_AMOUNT_NAME = re.compile(
    r"price|cost|charge|income|salary|wage|amount|revenue|sales|budget|value|total|count|population|area|volume"
    r"|size|bytes|load|copies|reads|platelet|time|epoch|second|\b(ts|ms|usd|eur)\b"
)
_PERSON_NAME = re.compile(rf"((first|last|full|given|family|middle|{_PERSON})s? ?)?name|{_PERSON}")
_SERIAL_NAME = re.compile(r".*\b(number|no|nr)")
_DATE_NAME = re.compile(r"(.* )?(date|timestamp|dob)( .*)?")
_NOTE_NAME = re.compile(r"(.* )?(comments?|notes?|remarks?|description|free text)")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ t].*)?|\d{1,2}:\d\d.*"
    rf"|\d{{1,2}}[-. ]+{_MONTH}[-., ]+\d{{2,4}}.*|{_MONTH}\.? \d{{1,2}},? \d{{4}}.*"
)
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d(\d\d){0,3})?$")
_DAY_FIRST = r"^[0-3]\d[0-3]\d(19|20)\d\d$"
_MEASURE = re.compile(r"[<>]?-?\d+([.,]\d+ ?| )[a-zμ°/]{1,6}")
_EMAIL = re.compile(r"\w@[\w-]+\.")
_ANSWERS = frozenset({"yes", "no", "y", "n", "true", "false", "none", "0", "1"})


def declared_roles(spec: DataSpec) -> dict[str, str]:
    """What the job says that columns are, by `name_key`."""
    roles = {"number": spec.numeric, "category": spec.categorical}
    dated = dict.fromkeys([*map(name_key, spec.dates), *parts_of(spec.dates)], "number")
    return dated | {name_key(name): role for role, names in roles.items() for name in names}


def few_strays(words: int, numbers: int) -> bool:
    """Whether so few words among numbers can be taken for slips, and read as missing."""
    return words == 0 or (words <= max(1, numbers // 20) and numbers >= 3)


def role_of(
    name: str,
    values: Values,
    written: Convention,
    count_spellings: Callable[[], Counter[str]],
    detect: bool = True,
) -> str:
    """One of `layout.BALLOT`, from a column's name and cells."""
    words, numbers = int(np.count_nonzero(np.isinf(values))), int(np.count_nonzero(np.isfinite(values)))
    if not words + numbers:
        return "unsure"
    if not written.is_coded and (few_strays(words, numbers) or (numbers > words and _varied(values))):
        return _role_of_numbers(spaced(name), values, detect)
    spellings = count_spellings()
    # Called numbers, measurements in a few units get a message that names those.
    is_measured = 1 < len(written.units) <= _FEW_UNITS and len(spellings) > ENOUGH
    if is_measured and 2 * sum(any(map(str.isdigit, value)) for value in spellings) > len(spellings):
        return "id" if is_id_name(name) else "number"
    return _role_of_words(spaced(name), spellings)


def _varied(values: Values) -> bool:
    return len(np.unique(values[:SAMPLE])) > ENOUGH


def is_serial(name: str, values: Values, *, first: bool) -> bool:
    """Whether a whole file's column of numbers only numbers its rows, but for a few gaps or stray words."""
    rows, head = len(values), values[:100]
    if rows < 8 or np.any(head[np.isfinite(head)] % 1):
        return False
    n = int(np.count_nonzero(filled := np.isfinite(values)))
    if not few_strays(rows - n, n):
        return False
    values = values if n == rows else values[filled]
    if _SERIAL_NAME.fullmatch(spaced(name)):
        return len(np.unique(values)) > max(ENOUGH, 0.3 * n)
    counts_up = bool(n - 1 <= values[-1] - values[0] < rows)
    if np.all(values[1:] > values[:-1]) and (first or counts_up):
        return n >= ENOUGH or counts_up
    return bool(n >= ENOUGH and n - 1 <= np.ptp(values) < 1.5 * n) and len(np.unique(values)) == n


def _role_of_numbers(name: str, values: Values, detect: bool) -> str:
    if is_id_name(name) if detect else _ID_NAME.fullmatch(name):
        return "number" if np.isin(values[np.isfinite(values)], (0, 1)).all() else "id"  # has_id is a flag
    # Spreadsheets count days from 1900; 20240131 and Unix times are larger still.
    if is_date_name(name) and np.nanmin(values) > 10_000:
        return "date"
    return "id" if detect and _are_long_codes(name, values[:SAMPLE]) else "number"


def _are_long_codes(name: str, values: Values) -> bool:
    """Whole numbers of six digits or more. Amounts thin out towards their largest, and IDs don't."""
    values = values[np.isfinite(values)]
    if len(values) < ENOUGH or values.max() < 1e5 or (values % 1).any() or _AMOUNT_NAME.search(name):
        return False
    distinct = np.unique(values)
    is_unique = len(distinct) >= 0.98 * len(values)
    low, middle, high = np.quantile(distinct, (0.01, 0.5, 0.99))
    if (
        low < 0
        or middle < 1e5
        or (not is_unique and len(distinct) < 50)
        or 2 * (distinct % 100 == 0).mean() > 1
    ):
        return False
    if all(_COMPACT_DATE.match(f"{value:.0f}") for value in distinct[:: 1 + len(distinct) // 50]):
        return False
    at_top = (distinct >= high - (high - low) / 10).mean()
    return bool(at_top >= 0.055 or (is_unique and low >= 1e8))


def missing_codes(values: Values) -> tuple[float, ...]:
    """Such numbers as 999 and -9, where they stand far apart from all the others."""
    ends = (
        np.fmin.reduce(values, initial=np.inf),
        np.fmax.reduce(values, where=values < np.inf, initial=-np.inf),
    )
    if not np.isin(ends, _CODES).any():
        return ()
    is_code = np.isin(values, _CODES)
    if len(rest := values[np.isfinite(values) & ~is_code]) < ENOUGH or not (span := np.ptp(rest)):
        return ()
    codes, counts = np.unique(values[is_code], return_counts=True)
    is_apart = (
        (codes > rest.max() + 3 * span) | (codes < rest.min() - 3 * span) | (codes < 0) & (rest.min() >= 0)
    )
    return tuple(codes[is_apart & ((counts >= 3) | (np.abs(codes) > 700))].tolist())


def is_padded(cells: pl.Series) -> bool:
    """Whether these are many codes of one length, such as 004217, which nobody would write an amount as."""
    if cells.dtype != pl.String or not any(re.fullmatch(r"0\d{4,}", cell or "") for cell in cells.head(50)):
        return False
    codes = cells.head(SAMPLE).drop_nulls()
    is_even = bool(codes.str.contains(r"^\d+$").all()) and codes.str.len_bytes().n_unique() == 1
    return is_even and codes.n_unique() > 50 and not codes.str.contains(_DAY_FIRST).all()


def is_id_name(name: str) -> bool:
    return any(pattern.fullmatch(spaced(name)) for pattern in (_ID_NAME, _PERSON_ID, _JOINED_ID))


def is_person_id(name: str) -> bool:
    return bool(_PERSON_ID.fullmatch(spaced(name)))


def is_person_name(name: str) -> bool:
    return bool(_PERSON_NAME.fullmatch(spaced(name)))


def is_private_name(name: str) -> bool:
    """Whether a column of words would stay at the site for its name alone."""
    return is_id_name(name) or is_person_name(name) or bool(_NOTE_NAME.fullmatch(spaced(name)))


def is_date_name(name: str) -> bool:
    return bool(_DATE_NAME.fullmatch(spaced(name)))


def _role_of_words(name: str, spellings: Counter[str]) -> str:
    counts: Counter[str] = Counter()
    for spelling, rows in spellings.items():
        counts[spelling.casefold()] += rows
    if counts.keys() <= _ANSWERS:
        return "category"
    if is_id_name(name) or is_person_name(name) or any(map(_EMAIL.search, counts)):
        return "id"
    if 2 * sum(bool(_DATE.fullmatch(value)) for value in counts) > len(counts):
        return "date"
    wordy = sum(value.count(" ") for value in counts) > 5 * len(counts)
    if _NOTE_NAME.fullmatch(name) or wordy or any(len(value.encode()) > MAX_NAME_BYTES for value in counts):
        return "text"
    mostly_unique = 2 * sum(rows == 1 for rows in counts.values()) > counts.total()
    if counts.total() < ENOUGH:
        return "unsure" if mostly_unique else "category"
    many = len(counts) > min(MAX_CATEGORIES, max(50, counts.total() // 10))
    if not (mostly_unique or many):
        return "category"
    # Called numbers, measurements with their units get a message that names the line.
    return "number" if 2 * sum(bool(_MEASURE.fullmatch(value)) for value in counts) > len(counts) else "id"


@lru_cache(MAX_COLUMNS)
def spaced(name: str) -> str:
    """PatientID, patient_id and Patient-Id all as "patient id"."""
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
