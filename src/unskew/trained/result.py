"""Reading result.json back."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

from pydantic import ValidationError

from unskew.analyses.results import FINDING
from unskew.base.folders import RESULT, read_json
from unskew.base.text import listed
from unskew.errors import InputError
from unskew.tasks.measures import MEASURES

Kinds = Mapping[str, type | UnionType]

_NUMBER = int | float
_OF_RUN: Kinds = {"method": str, "rounds": int, "scored_on": str, "rejected": dict} | dict.fromkeys(
    ("passes", "bytes_up", "bytes_down", "seconds"), _NUMBER
)
_OF_SITE: Kinds = {"site": str, "here": dict | NoneType}
_OF_CLASSES: Kinds = {"classes": list} | dict.fromkeys(("accuracy", "balanced_accuracy"), _NUMBER | NoneType)


def read_result(folder: Path) -> dict[str, Any]:
    """A run's. Without the file, the same command finishes the run again from its checkpoint."""
    remedy = "Restore it, or delete it and repeat the command that made it."
    return _checked(folder / RESULT, _OF_RUN, {**_OF_CLASSES, "recall": dict}, remedy)


def read_site_result(folder: Path) -> dict[str, Any]:
    remedy = "Restore it; the model beside it does not need it. For another job, choose another --out."
    return _checked(folder / RESULT, _OF_SITE, _OF_CLASSES, remedy)


def _checked(path: Path, always: Kinds, of_classes: Kinds, remedy: str) -> dict[str, Any]:
    result = read_json(path)
    if "analysis" in result:
        try:
            FINDING.validate_python(result)
        except ValidationError as error:
            where = listed(map(str, error.errors()[0]["loc"][1:2])) or "analysis"
            raise InputError(f"{path} is damaged: it lacks a usable {where}. {remedy}") from None
        return result
    task = str(result.get("task", "classification"))
    scores = {measure.key: _NUMBER | NoneType for measure in MEASURES.get(task, ())[:1] if always is _OF_RUN}
    kinds = {**always, **(of_classes if task == "classification" else scores)}
    if wrong := [key for key, kind in kinds.items() if not isinstance(result.get(key, ...), kind)]:
        raise InputError(f"{path} is damaged: it lacks a usable {listed(wrong)}. {remedy}")
    return result
