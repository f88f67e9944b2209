"""What unskew 0.1 knew, frozen in release.json: its runs keep their identities, and its sites can join."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Any

from unskew.base.settings import Part, Settings
from unskew.data.spec import NEWEST_RULES
from unskew.errors import InputError
from unskew.strategies.method import Method

_FROZEN = json.loads(files("unskew.job").joinpath("release.json").read_bytes())
_DEFAULTS, _WORDS = _FROZEN["defaults"], _FROZEN["words"]


@dataclass(frozen=True)
class Edition:
    """What a run keeps from its start to its end, though no key of its job says it. 1 is as in 0.1."""

    auto: int = 2  # how `auto` chooses
    reading: int = NEWEST_RULES  # how files become rows

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Edition:
        """From a folder's mark or a request. 0.1 named none."""
        match record.get("edition", vars(RELEASED)):
            case {"auto": int(auto), "reading": int(reading), **others} if not others:
                if 0 < auto <= NEWEST.auto and 0 < reading <= NEWEST.reading:
                    return cls(auto, reading)
        raise InputError("This run has an edition that only a newer unskew knows. Upgrade unskew.")


RELEASED, NEWEST = Edition(1, 1), Edition()


def spelt_out(settings: Settings, home: str = "") -> dict[str, Any]:
    """The keys of 0.1, with its defaults, and any later key that is given and is not at its default."""
    released = _DEFAULTS.get(home := f"{home}.{settings.name}" if isinstance(settings, Part) else home, {})
    given = settings.given() if isinstance(settings, Method) else settings.model_fields_set
    table, plain = dict(released), settings.model_dump(mode="json")
    for key, value in settings:
        path, default = f"{home}.{key}".lstrip("."), type(settings).model_fields[key].default
        if isinstance(value, Settings):
            plain[key] = spelt_out(value, path)
        elif isinstance(value, tuple) and all(isinstance(part, Part) for part in value):
            plain[key] = [spelt_out(part, path) for part in value]
        if key in released:
            counts = isinstance(value, Settings) or (key in settings.model_fields_set and value is not None)
        else:
            counts = key == "name" or (key in given and value != default and plain[key] not in ({}, []))
        if counts:
            table[key] = plain[key]
    return table


def newer_than_release(wire: Mapping[str, Any], method: Method) -> Iterator[str]:
    """What 0.1 does not know, or refused, of a job as the sites get it."""
    tables = {"": wire} | {name: table for name, table in wire.items() if name in _DEFAULTS}
    for slot, part in method.parts():
        tables[f"method.{slot}.{part.name}"] = part.model_dump(mode="json", exclude_unset=True)
    for home, table in tables.items():
        if home not in _DEFAULTS:
            yield home
            continue
        for key, value in table.items():
            if key not in _DEFAULTS[home]:
                yield f"{home}.{key}".lstrip(".")
            elif not _known(f"{home}.{key}", value):
                yield f"{home}.{key} = {json.dumps(value)}"
    if (model := wire["model"]).get("norm", "none") != "none" and model.get("name") != "cnn":
        yield "model.norm for this model"
    if wire.get("privacy", {}).get("secure_aggregation") and method.loop.name == "stratified":
        yield "masking this loop"


def _known(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return key != "data.label" and all(_known(key, item) for item in value)
    if key not in _WORDS or not isinstance(value, str):
        return True
    return not value.startswith(("timm:", "hf:")) and any(fnmatchcase(value, word) for word in _WORDS[key])
