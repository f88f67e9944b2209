"""The manual of job keys, methods and parts, written from the code so that it cannot drift."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unskew.base.settings import Part, Settings, Slot
from unskew.job.job import SECTIONS, Job
from unskew.strategies.method import NEUTRAL, SLOTS, Method
from unskew.strategies.presets import PRESETS
from unskew.strategies.robust.attacks import ATTACKS

PARTS: dict[str, Slot[Any]] = {f"method.{key}": slot for key, slot in SLOTS.items()} | {
    "simulation.attack": ATTACKS
}


def summary(part: type[Settings]) -> str:
    return " ".join(inspect.cleandoc(part.__doc__ or "").split("\n\n")[0].split())


def keys(table: type[Settings], values: Mapping[str, Any] | None = None) -> Iterator[tuple[str, str, str]]:
    """Each key's name, its value or default as TOML (empty if it has none of its own), and what it means."""
    for name, field in table.model_fields.items():
        if field.description and not (name == "name" and issubclass(table, Part)):
            default = None if field.is_required() or field.default_factory else field.default
            value = values.get(name) if values else default
            yield name, "" if value is None else json.dumps(value), field.description


def names() -> list[str]:
    return [*PRESETS, *(name for slot in PARTS.values() for name in slot.members)]


def recipe(name: str) -> str:
    if name == "auto":
        return "chosen from the census"
    parts = Method.model_validate(name).parts()
    return ", ".join(part.name for slot, part in parts if slot == "loop" or part.name != NEUTRAL[slot])


def overview() -> list[str]:
    lines = ["Methods (method.name): when each helps, and its parts"]
    lines += [f"  {name:15} {preset.helps} [{recipe(name)}]" for name, preset in PRESETS.items()]
    lines += ["", "Parts; each key replaces one of the method's own"]
    lines += [f"  {key:19} {', '.join(slot.members)}" for key, slot in PARTS.items()]
    return [*lines, "", "`unskew methods NAME` shows the settings of a method or a part."]


def about(name: str) -> list[str]:
    """The settings of the preset with this name, or else of the parts that have it."""
    if name not in PRESETS:
        found = [(key, slot.members[name]) for key, slot in PARTS.items() if name in slot.members]
        return [line for key, part in found for line in _about_part(key, part.model_construct())]
    lines = [f"{name}: {PRESETS[name].helps}"]
    for slot, part in Method.model_validate(name).parts():
        lines += _about_part(f"method.{slot}", part)
    return lines + [f"  train.{key} = {json.dumps(value)}" for key, value in PRESETS[name].train.items()]


def _about_part(key: str, part: Part) -> list[str]:
    lines = [f'  {key} = "{part.name}": {summary(type(part))}']
    for name, value, meaning in keys(type(part), part.model_dump(mode="json")):
        lines.append(f"      {key}.{name}{f' = {value}' if value else ''}: {meaning}")
    return lines + [f"      The server learns {line}." for line in part.discloses()]


def markdown() -> str:
    """The text of docs/reference/keys.md."""
    lines = ["# Job keys", "", "Written from the code by `make docs`. [Jobs](jobs.md) explains the file."]
    lines += ["", "## At the top", "", *_key_table(Job)]
    for section, table in SECTIONS.items():
        lines += ["", f"## [{section}]", "", summary(table), "", *_key_table(table)]
    rows = [(f"`{name}`", recipe(name), preset.helps) for name, preset in PRESETS.items()]
    lines += ["", "## Presets for `method.name`", "", *markdown_table(("Name", "Parts", "Helps with"), rows)]
    for key, slot in PARTS.items():
        lines += ["", f"## Parts for `{key}`", "", *_part_table(slot)]
    return "\n".join(lines) + "\n"


def _key_table(table: type[Settings]) -> list[str]:
    rows = [(f"`{key}`", value and f"`{value}`", text) for key, value, text in keys(table)]
    return markdown_table(("Key", "Default", "Meaning"), rows)


def _part_table(slot: Slot[Any]) -> list[str]:
    rows = []
    for name, part in slot.members.items():
        settings = "<br>".join(f"`{key}{value and f' = {value}'}`: {text}" for key, value, text in keys(part))
        rows.append((f"`{name}`", summary(part), settings, "; ".join(part.model_construct().discloses())))
    return markdown_table(("Name", "Does", "Settings", "The server also learns"), rows)


def markdown_table(header: tuple[str, ...], rows: Sequence[Sequence[str]]) -> list[str]:
    ruled = [header, ["---"] * len(header), *rows]
    return ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in ruled]
