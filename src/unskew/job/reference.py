"""The manual of job keys, methods and parts, written from the code so that it cannot drift."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

from unskew.job.job import SECTIONS, Job
from unskew.settings import Part, Settings, Slot
from unskew.simulation.attacks import ATTACKS
from unskew.strategies.method import NEUTRAL, SLOTS, Method
from unskew.strategies.presets import PRESETS

PARTS: dict[str, Slot[Any]] = {f"method.{key}": slot for key, slot in SLOTS.items()} | {
    "simulation.attack": ATTACKS
}


def summary(part: type[Settings]) -> str:
    return " ".join(inspect.cleandoc(part.__doc__ or "").split("\n\n")[0].split())


def keys(table: type[Settings], values: Mapping[str, Any] | None = None) -> Iterator[tuple[str, str, str]]:
    """Each key's name, its value or default as TOML (empty if it has none of its own), and what it means."""
    for name, field in table.model_fields.items():
        if field.description and not (name == "name" and issubclass(table, Part)):
            value = (
                values.get(name)
                if values
                else None
                if field.is_required() or field.default_factory
                else field.default
            )
            yield name, "" if value is None else json.dumps(value), field.description


def names() -> list[str]:
    return [*PRESETS, *(name for slot in PARTS.values() for name in slot.members)]


def recipe(name: str) -> str:
    parts = Method.model_validate(name).parts()
    return (
        "chosen from the census"
        if name == "auto"
        else ", ".join(part.name for slot, part in parts if slot == "loop" or part.name != NEUTRAL[slot])
    )


def overview() -> list[str]:
    lines = ["Methods (method.name): when each helps, and its parts"]
    lines += [f"  {name:15} {preset.helps} [{recipe(name)}]" for name, preset in PRESETS.items()]
    lines += ["", "Parts; each key replaces one of the method's own"]
    lines += [f"  {key:19} {', '.join(slot.members)}" for key, slot in PARTS.items()]
    return [*lines, "", "`unskew methods NAME` shows the settings of a method or a part."]


def about(name: str) -> list[str]:
    lines = []
    if name in PRESETS:
        lines.append(f"{name}: {PRESETS[name].helps}")
        for slot, part in Method.model_validate(name).parts():
            lines += _about_part(f"method.{slot}", part)
        lines += [f"  train.{key} = {json.dumps(value)}" for key, value in PRESETS[name].train.items()]
        return lines
    for key, members in ((key, slot.members) for key, slot in PARTS.items()):
        lines += _about_part(key, members[name].model_construct()) if name in members else []
    return lines


def _about_part(key: str, part: Part) -> list[str]:
    lines = [f'  {key} = "{part.name}": {summary(type(part))}']
    for name, value, meaning in keys(type(part), part.model_dump(mode="json")):
        lines.append(f"      {key}.{name}{f' = {value}' if value else ''}: {meaning}")
    return lines + [f"      The server learns {line}." for line in part.discloses()]


def markdown() -> str:
    """The text of docs/keys.md."""
    lines = ["# Job keys", "", "Written from the code by `make docs`. [Jobs](jobs.md) explains the file."]
    for section, table in {"": Job, **SECTIONS}.items():
        lines += [
            "",
            f"## [{section}]" if section else "## At the top",
            "",
            *([summary(table), ""] if section else []),
        ]
        lines += _table(
            ("Key", "Default", "Meaning"), [(f"`{k}`", v and f"`{v}`", text) for k, v, text in keys(table)]
        )
    for key, slot in PARTS.items():
        rows = []
        for name, part in slot.members.items():
            settings = "<br>".join(f"`{k}{v and f' = {v}'}`: {text}" for k, v, text in keys(part))
            rows.append((f"`{name}`", summary(part), settings, "; ".join(part.model_construct().discloses())))
        lines += [
            "",
            f"## Parts for `{key}`",
            "",
            *_table(("Name", "Does", "Settings", "The server also learns"), rows),
        ]
    return "\n".join(lines) + "\n"


def _table(header: tuple[str, ...], rows: list[Any]) -> list[str]:
    ruled = [header, ["---"] * len(header), *rows]
    return ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in ruled]
