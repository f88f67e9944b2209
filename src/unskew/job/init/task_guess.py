"""How `unskew init` tells what is to be predicted, where its flags don't say."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import polars as pl

from unskew.base.text import listed
from unskew.data.names import class_key, name_key
from unskew.data.tables.cells import GAPS, is_number
from unskew.data.tables.outcomes.classes import FEW_CLASSES, LABEL_NAMES
from unskew.data.tables.outcomes.flags import CENSORING, FLAGS, state_of
from unskew.data.tables.roles import SAMPLE
from unskew.errors import InputError

_ENDPOINT = r"os|dfs|pfs|pfi|rfs|dss|efs|dmfs"
_EVENT = re.compile(
    r"e|(f|fu |vital |surv\w* )?stat(us)?|delta"
    r"|(.* )?(events?|death|dead|died|relapsed?|recurrence|observed)( .*)?"
    rf"|({_ENDPOINT})( status)?|{CENSORING.pattern}"
)
_TIME = re.compile(
    r"t|(f|fu|s|surv|rfs)?time|tte|aval|lenfol|duration|days|weeks|months|(time|days|months|years) to .*"
    rf"|follow ?up.*|(overall )?(surv\w*|{_ENDPOINT}|fu|event) (time|days|months|years)"
    r"|(time|survival) (in )?(days|weeks|months|years)"
)
_ONE_OF_SEVERAL = re.compile(r"(class|label|target|tag|dx|diagnosis|y)( .+|\d+)")
_MOST_GRADES = 20  # whole numbers that are still taken for classes


def task_keys(cells: pl.DataFrame, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keys `task`, `label` and `time`, as far as they are `given` or the table shows them."""
    keys, own = dict(given), {name_key(name): name for name in cells.columns}
    label, task = keys.get("label"), keys.get("task")
    if label and "," in label and name_key(label) not in own:
        return keys | {"label": [name.strip() for name in label.split(",")]}
    named = own.get(name_key(label)) if label else next((own[key] for key in LABEL_NAMES if key in own), None)
    if label and not named:
        return keys  # reading the file says which columns there are
    if task in (None, "survival") and (survival := _survival(cells, named, keys)):
        return keys | survival
    if task in (None, "multi-label") and not (named or "time" in keys) and (labels := _labels(cells)):
        return keys | {"label": labels}
    if named and task is None and "time" not in keys and _is_measurement(cells[named]):
        return keys | {"label": named, "task": "regression"}
    return keys | ({"label": named} if task and named else {})


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def _survival(cells: pl.DataFrame, named: str | None, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Of several endpoints, overall survival; the others' columns would give its answer away."""
    every = [c.name for c in cells if _EVENT.fullmatch(_words(c.name)) and _is_status(c)]
    events = [name for name in every if named in (None, name)]
    events = [named] if named and ("task" in keys or "time" in keys) else events
    found = [c.name for c in cells if _TIME.fullmatch(_words(c.name)) and _is_time(c)]
    times = [keys["time"]] if "time" in keys else found
    if not (pairs := [(event, time) for event in events for time in times if event != time]):
        return {}
    alike = [pair for pair in pairs if _words(pair[0]).split()[0] == _words(pair[1]).split()[0]]
    pairs = [pair for pair in alike if _words(pair[0]).split()[0] == "os"] or alike or pairs
    if len(pairs) > 1:
        raise InputError(
            f"This looks like survival data. Name the event ({listed(events)}) as --label and the time "
            f"({listed(times)}) as --time, or choose another --task."
        )
    others = [name for name in (*every, *found) if name not in pairs[0] and re.match(_ENDPOINT, _words(name))]
    return {"label": pairs[0][0], "time": pairs[0][1]} | ({"ignore": others} if others else {})


def _is_status(cells: pl.Series) -> bool:
    """Yes and no, a few codes, or words such as dead and alive."""
    values = _values(cells).keys()
    if any(state_of(value) is not None for value in values):
        return len(values) <= 6
    return _is_flag(cells) or (bool(values) and values <= {"0", "1", "2", "3"})


def _is_time(cells: pl.Series) -> bool:
    """Also with a unit, or as a length of time."""
    values = _values(cells)
    amounts = sum(
        n for value, n in values.items() if is_number(value) or re.fullmatch(r"[\d.,]+ ?[a-z]+", value)
    )
    lengths = sum(n for value, n in values.items() if re.match(r"\d+ days?,? \d", value))
    return len(values) > 2 and amounts + lengths > 0.95 * values.total()


def _values(cells: pl.Series) -> Counter[str]:
    sample = cells.gather_every(1 + len(cells) // SAMPLE).cast(pl.String).drop_nulls()
    return Counter(key for key in map(class_key, sample) if key not in GAPS)


def _is_flag(cells: pl.Series) -> bool:
    return bool(values := _values(cells)) and values.keys() <= FLAGS.keys()


def _is_numeric(cells: pl.Series) -> bool:
    values = _values(cells)
    return (
        len(values) > 2 and sum(n for value, n in values.items() if is_number(value)) > 0.95 * values.total()
    )


def _labels(cells: pl.DataFrame) -> list[str]:
    """Columns of 0 and 1 with names such as label_a and label_b."""
    found = [c.name for c in cells if _ONE_OF_SEVERAL.fullmatch(_words(c.name)) and _is_flag(c)]
    return found if 1 < len(found) < cells.width else []


def _is_measurement(cells: pl.Series) -> bool:
    """Numbers of many values. Whole ones may number classes, if they are called so or are about even."""
    if not _is_numeric(cells) or len(values := _values(cells)) <= min(_MOST_GRADES, len(cells) // 2):
        return False
    if not all(value.removeprefix("-").isdecimal() for value in values):
        return True
    if len(values) <= _MOST_GRADES:
        return False
    if max(map(int, values)) > 2 * max(len(values), FEW_CLASSES):
        return True
    return name_key(cells.name) not in ("label", "class") and max(values.values()) >= 5 * min(values.values())
