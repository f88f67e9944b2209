"""When two spellings of a class, a category or a column are the same name."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from unskew.base.text import listed, printable

NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # East Asian full-width forms, as ASCII

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff\u00ad\u200e\u200f"))
_DECIMAL = re.compile(r"([+-]?)([0-9]*)[.,]([0-9]+)|([+-]?)([0-9]+)\.?")
_FINDINGS = re.compile(
    r"ill|sick|unwell|diseased?|abnormal|anomal(y|ous)|malignant|cancer|tumou?r|case|affected|infected|dead|died"
    r"|death|deceased|expired|event|relapsed?|recurrence|readmitted|fraud(ulent)?|default(ed)?|churn(ed)?|bad"
    r"|fail(ed|ure)?|fault(y)?|defect(ive)?|spam|yes|true|pos(itive)?|present|detected|ja|oui|s[ií]|krank|malade"
)
_NO_FINDINGS = re.compile(
    r"well|healthy|normal|benign|controls?|unaffected|alive|living|survived|censored|no|none|false|neg(ative)?"
    r"|absent|ok(ay)?|good|clean|legit(imate)?|genuine|nein|non|gesund|sain|(no|not|non)[ _-].+"
)


@lru_cache(1 << 16)
def tidy(text: str) -> str:
    """Composed Unicode, single spaces and none at the ends, and no apostrophe put before a formula's sign."""
    text = " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())
    return text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text


def name_key(name: str) -> str:
    """Equal for names that differ only in spacing, case or width."""
    return tidy(name.translate(NARROW)).casefold()


def tidy_value(text: str) -> str:
    """`tidy`, and one spelling for a number: 1.0 is 1, and .50 is 0.5. Codes such as 007 are kept."""
    text = tidy(text)
    match = _DECIMAL.fullmatch(text)
    if not match or ("," in text and len(match[3]) == 3):  # 1,000 may be a thousand
        return text
    whole, fraction = match[2] or match[5] or "0", (match[3] or "").rstrip("0")
    number = whole + (f".{fraction}" if fraction else "")
    return f"-{number}" if text[0] == "-" and number != "0" else number


@lru_cache(1 << 16)
def class_key(value: str) -> str:
    """Equal for labels or categories that differ only in spacing, case, width, or 1 against 1.0."""
    return tidy_value(value.translate(NARROW)).casefold()


def merged_codes(numerals: Iterable[str]) -> list[str]:
    """Such pairs as 250.1 and 250.10, which `class_key` takes for one. 3 beside 3.0 is only untidy."""
    alike = defaultdict(set)
    for cell in numerals:
        alike[tidy_value(cell)].add(tidy(cell).replace(",", ".").lstrip("+0"))
    return sorted(" and ".join(sorted(each)) for key, each in alike.items() if len(each) > 1 and "." in key)


def best_spelling(spellings: Iterable[str]) -> str:
    """The spelling to show, whatever their order: Adelie before adelie before ADELIE."""
    return min(spellings, key=lambda name: (name.isupper(), not name[:1].isupper(), name.swapcase()))


def finding_last(names: Iterable[str]) -> tuple[str, ...]:
    """Risks and thresholds are of the second of two classes. Names that don't tell keep their order."""
    names = tuple(names)

    def sign(name: str) -> int:
        return bool(_FINDINGS.fullmatch(key := class_key(name))) - bool(_NO_FINDINGS.fullmatch(key))

    return tuple(sorted(names, key=sign)) if len(names) == 2 else names


def missing_numbers(values: Iterable[str]) -> tuple[float, ...]:
    """Those of `data.missing`'s values that are numbers."""
    keys = map(class_key, values)
    return tuple(
        float(key) for key in keys if re.fullmatch(r"-?[0-9]{1,99}(\.[0-9]+)?(e[+-]?[0-9]{1,2})?", key)
    )


def nearest_name(name: str, names: Sequence[str]) -> str:
    """The remedy for a column or sheet that a file lacks. A file may have thousands, so few are listed."""
    by_key = {name_key(own): own for own in names}
    if nearest := difflib.get_close_matches(name_key(name), by_key, n=1):
        return f"did you mean {printable(by_key[nearest[0]])!r}?"
    return f"choose from {listed(names, 12)}."
