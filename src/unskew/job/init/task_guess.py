"""How `unskew init` tells what is to be predicted, where its flags don't say."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import polars as pl

from unskew.data.names import class_key, name_key
from unskew.data.tables.cells import GAPS, is_number
from unskew.data.tables.roles import SAMPLE
from unskew.data.tables.targets import FLAGS
from unskew.data.tables.tidying import FEW_CLASSES, LABEL_NAMES

_EVENT = re.compile(
    r"e|status|(.* )?(event|death|dead|died|relapsed?|recurrence|observed)( .*)?|(os|dfs|pfs|rfs)( status)?"
)
_TIME = re.compile(
    r"t|time|futime|duration|days|months|(time|days|months|years) to .*|follow ?up.*"
    r"|(surv\w*|os|dfs|pfs|rfs|fu|event) (time|days|months|years)"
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
    if task in (None, "survival"):
        event = named if task or "time" in keys else None
        event = event or _one(cells, _EVENT, _is_flag, among=[named] if named else cells.columns)
        if event and (time := keys.get("time") or _one(cells, _TIME, _is_numeric, among=cells.columns)):
            return keys | {"label": event, "time": time}
    if task in (None, "multi-label") and not (named or "time" in keys) and (labels := _labels(cells)):
        return keys | {"label": labels}
    if named and task is None and "time" not in keys and _is_measurement(cells[named]):
        return keys | {"label": named, "task": "regression"}
    return keys | ({"label": named} if task and named else {})


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def _one(cells: pl.DataFrame, pattern: re.Pattern[str], fits: Any, among: list[str]) -> str | None:
    found = [name for name in among if pattern.fullmatch(_words(name)) and fits(cells[name])]
    return found[0] if len(found) == 1 else None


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
