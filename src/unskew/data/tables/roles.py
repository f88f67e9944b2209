"""What one site makes of a column: numbers, categories, or something that must stay at home."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from unskew.data.limits import MAX_CATEGORIES, MAX_COLUMNS, MAX_NAME_BYTES
from unskew.data.names import name_key
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import Convention, Values
from unskew.data.tables.date_parts import parts_of

ENOUGH = 20  # filled cells needed to judge a column by how often its values repeat
SAMPLE = 20_000  # cells that are plenty for it

_FEW_UNITS = 4
_PERSON = "patient|customer|client|subject|person|user|employee|student|member|participant|doctor|physician"
_ID_NAME = re.compile(
    rf"(.* )?(id|uuid|guid|mrn|ssn|iban|identifier|surname|e ?mail|phone|address)( number| no)?|id .*"
    rf"|({_PERSON})( ?id| number| no| code)|index|row|unnamed 0|#"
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
    name: str, values: Values, written: Convention, count_spellings: Callable[[], Counter[str]]
) -> str:
    """One of `layout.BALLOT`, from a column's name and cells."""
    words, numbers = int(np.count_nonzero(np.isinf(values))), int(np.count_nonzero(np.isfinite(values)))
    if not words + numbers:
        return "unsure"
    if not written.is_coded and (few_strays(words, numbers) or (numbers > words and _varied(values))):
        return _role_of_numbers(_spaced(name), values)
    spellings = count_spellings()
    # Called numbers, measurements in a few units get a message that names those.
    is_measured = 1 < len(written.units) <= _FEW_UNITS and len(spellings) > ENOUGH
    if is_measured and 2 * sum(any(map(str.isdigit, value)) for value in spellings) > len(spellings):
        return "id" if _ID_NAME.fullmatch(_spaced(name)) else "number"
    return _role_of_words(_spaced(name), spellings)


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
    if _SERIAL_NAME.fullmatch(_spaced(name)):
        return len(np.unique(values)) > max(ENOUGH, 0.3 * n)
    counts_up = bool(n - 1 <= values[-1] - values[0] < rows)
    if np.all(values[1:] > values[:-1]) and (first or counts_up):
        return n >= ENOUGH or counts_up
    return bool(n >= ENOUGH and n - 1 <= np.ptp(values) < 1.5 * n) and len(np.unique(values)) == n


def _role_of_numbers(name: str, values: Values) -> str:
    if _ID_NAME.fullmatch(name):
        return "number" if np.isin(values[np.isfinite(values)], (0, 1)).all() else "id"  # has_id is a flag
    # Spreadsheets count days from 1900; 20240131 and Unix times are larger still.
    return "date" if _DATE_NAME.fullmatch(name) and np.nanmin(values) > 10_000 else "number"


def _role_of_words(name: str, spellings: Counter[str]) -> str:
    counts: Counter[str] = Counter()
    for spelling, rows in spellings.items():
        counts[spelling.casefold()] += rows
    if counts.keys() <= _ANSWERS:
        return "category"
    if _ID_NAME.fullmatch(name) or _PERSON_NAME.fullmatch(name) or any(map(_EMAIL.search, counts)):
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
def _spaced(name: str) -> str:
    """PatientID, patient_id and Patient-Id all as "patient id"."""
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
