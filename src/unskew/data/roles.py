"""What one site makes of a column: numbers, categories, or something that must stay at home."""

from __future__ import annotations

import re

import numpy as np
import polars as pl

from unskew.data.cells import Values
from unskew.data.limits import MAX_CATEGORIES, MAX_NAME_BYTES

ENOUGH = 20  # filled cells needed to judge a column by how often its values repeat
_SAMPLE = 20_000

_PERSON = "patient|customer|client|subject|person|user|employee|student|member|participant|doctor|physician"
_ID_NAME = re.compile(
    rf"(.* )?(id|uuid|guid|mrn|ssn|iban|identifier|surname|e ?mail|phone|address)( number| no)?|id .*"
    rf"|({_PERSON})( ?id| number| no| code)|index|row|unnamed 0|#"
)
_PERSON_NAME = re.compile(rf"((first|last|full|given|family|middle|{_PERSON})s? ?)?name|{_PERSON}")
_SERIAL_NAME = re.compile(r".*\b(number|no|nr)")
_NOTE_NAME = re.compile(r"(.* )?(comments?|notes?|remarks?|description|free text)")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"(?i)^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?|\d{1,2}:\d\d.*"
    rf"|\d{{1,2}}[-. ]+{_MONTH}[-., ]+\d{{2,4}}.*|{_MONTH}\.? \d{{1,2}},? \d{{4}}.*)$"
)
_ANSWERS = ["yes", "no", "y", "n", "true", "false", "none", "0", "1"]


def few_strays(words: int, numbers: int) -> bool:
    """Whether so few words among numbers can be taken for slips, and read as missing."""
    return words == 0 or (words <= max(1, numbers // 20) and numbers >= 3)


def role_of(text: pl.Series, values: Values) -> str:
    """One of `layout.BALLOT`, from a column's name and cells."""
    words, numbers = int(np.isinf(values).sum()), int(np.isfinite(values).sum())
    if not words + numbers:
        return "unsure"
    name = _spaced(text.name)
    if few_strays(words, numbers) or (numbers > words and len(np.unique(values[:_SAMPLE])) > ENOUGH):
        is_flag = bool(_ID_NAME.fullmatch(name)) and np.isin(values[np.isfinite(values)], (0, 1)).all()
        return "id" if _ID_NAME.fullmatch(name) and not is_flag else "number"
    filled = np.flatnonzero(~np.isnan(values))
    return _role_of_words(name, text.gather(filled[:: 1 + len(filled) // _SAMPLE]).cast(pl.String))


def is_serial(name: str, values: Values, *, first: bool) -> bool:
    """Whether a whole file's column of numbers only numbers its rows."""
    n = len(values)
    if (
        n < 8
        or not np.isfinite(values[:100]).all()
        or np.any(values[:100] % 1)
        or not np.isfinite(values).all()
    ):
        return False
    if _SERIAL_NAME.fullmatch(_spaced(name)):
        return len(np.unique(values)) > max(ENOUGH, 0.3 * n)
    if np.all(values[1:] > values[:-1]) and (first or values[-1] - values[0] == n - 1):
        return n >= ENOUGH or bool(values[-1] - values[0] == n - 1)
    return bool(n >= ENOUGH and n - 1 <= np.ptp(values) < 1.5 * n) and len(np.unique(values)) == n


def _role_of_words(name: str, cells: pl.Series) -> str:
    counts = cells.str.strip_chars().str.to_lowercase().alias("value").value_counts()
    distinct, rows = counts["value"], counts["count"]
    if distinct.is_in(_ANSWERS).all():
        return "category"
    if _ID_NAME.fullmatch(name) or _PERSON_NAME.fullmatch(name) or distinct.str.contains(r"\w@\w+\.").any():
        return "id"
    if 2 * distinct.str.contains(_DATE).sum() > len(distinct):
        return "date"
    wordy = distinct.str.count_matches(r"\s+").sum() > 5 * len(distinct)
    if _NOTE_NAME.fullmatch(name) or wordy or (distinct.str.len_bytes() > MAX_NAME_BYTES).any():
        return "text"
    mostly_unique = 2 * (rows == 1).sum() > len(cells)
    if len(cells) < ENOUGH:
        return "unsure" if mostly_unique else "category"
    many = len(distinct) > min(MAX_CATEGORIES, max(50, len(cells) // 10))
    return "id" if mostly_unique or many else "category"


def _spaced(name: str) -> str:
    """PatientID, patient_id and Patient-Id all as "patient id"."""
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
