"""The job that `unskew init` starts from the result of `describe`, for a coordinator who has no rows."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from unskew.analyses.results import ALL, OTHER, Frequencies, NumberSummary, Summary, TableOne
from unskew.base.folders import RESULT, read_json
from unskew.base.text import listed, printable
from unskew.data.names import class_key, name_key, nearest_name
from unskew.data.tables.outcomes.flags import FLAGS
from unskew.errors import InputError
from unskew.job.init.starter import LIKELY_LABELS, Starter, hint_line, key_line, list_lines, spelt

Columns = Mapping[str, Summary]

_KEPT = ("dataset", "derive", "where", "missing", "numeric", "categorical", "dates", "group", "differs")


def result_in(source: str) -> Path | None:
    """The result.json that a source of `init` names, or whose folder it does."""
    path = Path(source) / RESULT if Path(source).is_dir() else Path(source)
    return path if path.name == RESULT and path.is_file() else None


def described_job(path: Path, *, label: str | None, task: str | None, time: str | None) -> Starter:
    result = read_json(path)
    try:
        found, earlier = TableOne.model_validate(result), tomllib.loads(result["job"]).get("data", {})
        columns = _with_groups(found)
    except (ValidationError, KeyError, TypeError, tomllib.TOMLDecodeError):
        raise InputError(f'{path} is not the result of a job with analysis.name = "describe".') from None
    label, time = _label(columns, label), time and _named(columns, time)
    levels = _levels(columns[label])
    task = task or ("survival" if time else "classification" if levels else "regression")
    shared = [name for name in columns if name not in (label, time) and not _lacking(found, name)]
    lines = [
        f"# From a description of {found.rows:,} rows at {listed(found.sites)}.",
        "# Run it with `unskew submit` or `unskew serve`. To simulate it, give data.source.",
        hint_line("title", "My study", "shown to whoever approves the job at a site"),
        "\n[data]",
        *(_inline(key, earlier[key]) for key in _KEPT if key in earlier),
        key_line("task", task, "classification, regression or survival"),
        *([key_line("time", time, "how long each row was followed")] if time else ()),
        key_line("label", label, "the event: 1 happened, 0 censored" if time else "the column to predict"),
        *_relabel(levels, task),
        "use = [  # leave out what is not known when you predict",
        *_inputs(found, columns, (label, time)),
        "]",
        "\n[model]",
        key_line("name", "auto", "or linear, mlp, trees"),
        "\n# For intervals, calibration, and the range to expect at a new site, take these in:",
        "# [validation]",
        hint_line("new_site", True),
        "\n# For effects with intervals, take out [model] and `use`, and take these in:",
        "# [analysis]",
        hint_line("name", "cox" if task == "survival" else "glm"),
        *(
            f"# {line}"
            for line in list_lines("terms", [_as_term(name) for name in shared], "ten rows each").splitlines()
        ),
    ]
    return Starter(
        "\n".join(lines) + "\n", f"{found.rows:,} rows at {len(found.sites)} sites, with the label {label!r}"
    )


def _with_groups(found: TableOne) -> Columns:
    groups = {name: own.rows for name, own in found.groups.items() if name != ALL}
    return found.groups[ALL].columns | (
        {found.by: Frequencies(missing=None, levels=groups)} if found.by else {}
    )


def _named(columns: Columns, name: str) -> str:
    if own := {name_key(own): own for own in columns}.get(name_key(name)):
        return own
    raise InputError(
        f"The description has no column {printable(name)!r}; {nearest_name(name, list(columns))}"
    )


def _label(columns: Columns, label: str | None) -> str:
    likely = [name for key in LIKELY_LABELS for name in columns if name_key(name) == key]
    if not (label or likely):
        raise InputError(
            f"Which column is to be predicted? Pass its name as --label, such as {listed(columns, 12)}."
        )
    return _named(columns, label or likely[0])


def _levels(own: Summary) -> list[str]:
    """A column of numbers has two if its mean and sd are those of 0 and 1, or of 1 and 2."""
    if isinstance(own, Frequencies):
        return [name for name in own.levels if name != OTHER]
    if not isinstance(own, NumberSummary):
        return []
    share = (own.mean or 0) % 1
    is_flag = own.sd and 0 < (own.mean or 0) < 2 and abs(own.sd**2 - share * (1 - share)) < 0.06 * own.sd**2
    return [str(int(own.mean or 0) + step) for step in (0, 1)] if is_flag else []


def _relabel(levels: list[str], task: str) -> Iterator[str]:
    if task == "survival" and len(levels) == 2 and not set(map(class_key, levels)) <= FLAGS.keys():
        yield _inline("relabel", {levels[0]: "0", levels[1]: "1"}) + "  # a guess: check which is the event"


def _lacking(found: TableOne, name: str) -> list[str]:
    return [site for site, own in found.inventory.items() if name_key(name) not in map(name_key, own)]


def _inputs(found: TableOne, columns: Columns, outcome: tuple[str | None, ...]) -> Iterator[str]:
    for name, own in columns.items():
        if name in outcome:
            continue
        kind = "numbers" if isinstance(own, NumberSummary) else "dates"
        about = listed(own.levels, 4) if isinstance(own, Frequencies) else kind
        about += f"; {own.missing / found.rows:.0%} missing" if own.missing else ""
        lacking, text = _lacking(found, name), spelt(name)
        yield f"    # {text},  # not at {listed(lacking)}" if lacking else f"    {text},  # {about}"


def _as_term(name: str) -> str:
    return f"`{name}`" if re.search(r"[:*(),]", name) else name


def _inline(key: str, value: Any) -> str:
    if not isinstance(value, dict):
        return key_line(key, value)
    entries = (key_line(tomli_w.dumps({name: 0}).rpartition(" = ")[0], own) for name, own in value.items())
    return f"{key} = {{ {', '.join(entries)} }}"
