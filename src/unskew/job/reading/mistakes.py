"""pydantic's findings, in the words of a job file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import date, time
from typing import Any

from pydantic import ValidationError

from unskew.base.text import printable

_IN_TOML = {
    "a integer": "a whole number",
    "a boolean": "true or false",
    "a string": "text",
    "a tuple": "a list",
    "a dictionary": "a table, such as { key = value }",
}


def describe(error: ValidationError, source: str, homes: Mapping[str, str]) -> str:
    """One line per key. `homes` says in which section each known key lives, for keys in the wrong one."""
    by_key: dict[str, list[Any]] = {}
    for finding in error.errors(include_url=False):
        by_key.setdefault(_key(finding["loc"]), []).append(finding)
    lines = [
        f"{key}: {_problem(found, homes)}" if key else _problem(found, homes) for key, found in by_key.items()
    ]
    lines = [printable(line, 900) for line in lines[:10]]
    return f"{source}: {lines[0]}" if len(lines) == 1 else "\n  ".join([f"{source}:", *lines])


def _key(location: tuple[int | str, ...]) -> str:
    """The dotted key, without the names that pydantic gives to the branches of a union."""
    names = []
    for name in location:
        if isinstance(name, int) or not name.isidentifier() or name in ("str", "int", "float", "bool"):
            break
        names.append(name)
    return ".".join(names)


def _problem(findings: list[Any], homes: Mapping[str, str]) -> str:
    for finding in findings:
        if finding["type"] == "value_error":
            text = str(finding["ctx"]["error"])
            for key, home in homes.items():
                if text.startswith(f"unknown key {key!r};") and len(finding["loc"]) < 2:
                    return f"unknown key {key!r} here; it belongs {home}."
            return text
        if finding["type"] == "model_type":
            return f"should be a section with keys of its own, not {finding['input']!r}."
    wanted = " or ".join(dict.fromkeys(_wanted(finding["msg"]) for finding in findings))
    lead = "should be " if findings[0]["msg"].startswith("Input should be ") else ""
    return f"{lead}{wanted}; got {_shown(findings[0]['input'])}."


def _wanted(message: str) -> str:
    text = re.sub(r", (unable to parse|got a number|unable to interpret).*", "", message)
    text = text.removeprefix("Input should be ").replace("a valid ", "a ")
    return _IN_TOML.get(text, text)


def _shown(value: object) -> str:
    return str(value) if isinstance(value, date | time) else repr(value)
