"""Reading a job file's keys, and changing them with KEY=VALUE."""

from __future__ import annotations

import codecs
import copy
import csv
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unskew.base.text import printable
from unskew.errors import InputError

MAX_JOB_BYTES = 1 << 20
_DATA_SUFFIXES = (".csv", ".tsv", ".data", ".gz", ".xls", ".xlsx", ".parquet", ".npz")

# What a line that does not parse may hold, and the remedy.
_HINTS = {
    r"[“”‘’]": 'Use straight quotes ("), not curly ones.',
    r"[^\S \t]|\u200b": "Retype the line's spaces: one is a special kind, as copied from a web page.",
    r"^\s*```": "Remove the ``` lines around the job.",
    r"\\": "Write a path with forward slashes, or in 'single quotes'.",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
    r"=\s*(\d*,\d|\.\d)": "Write a number as in 0.05 or 1000.",
    r"^[^=]*:": "Write key = value, under [section] headings.",
    r"": 'Text needs quotes, as in name = "fedavg", and a key stands only once.',
}


def read_table(path: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The keys that the file and the overrides give, unchecked."""
    file = Path(path)
    if file.is_dir() or file.suffix.lower() in _DATA_SUFFIXES:
        job = file / "job.toml"
        remedy = f"Did you mean {job}?" if job.is_file() else f"Write one with `unskew init {path}`."
        raise InputError(f"{path} is not a job file. {remedy}")
    return overridden(parse(_read_text(file), str(path)), overrides)


def parse(text: str, source: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        hint = next(hint for pattern, hint in _HINTS.items() if re.search(pattern, line))
        problem = f"{printable(str(error))}: {printable(line.strip(), 100)}"
        raise InputError(f"{source} is not valid TOML: {problem}. {hint}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{source} nests too deeply or holds too long a number to be a job file.") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_JOB_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read the job file {path}: {error.strerror}. Check the path, or write one with"
            " `unskew init DATA`."
        ) from None
    if len(raw) > MAX_JOB_BYTES:
        raise InputError(f"{path} is over the 1 MB limit for a job file. Is it the data? Try `unskew init`.")
    return text_of(raw)


def text_of(raw: bytes) -> str:
    """A job file's."""
    return _decoded(raw).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decoded(raw: bytes) -> str:
    """TOML is UTF-8, but editors on Windows also save UTF-16 and Windows-1252."""
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return raw.decode("utf-32", "replace")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")


def overridden(table: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    table = copy.deepcopy(table)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {printable(override)}: write KEY=VALUE, as in --set method.name=wola.")
        _assign(table, _names(key), parse_value(text))
    return table


def _names(key: str) -> list[str]:
    """A dotted key's parts. As in TOML, a part in quotes may hold dots: data.missing."chol.total"."""
    return [name.strip() for name in next(csv.reader([" ".join(key.strip().splitlines())], delimiter="."))]


def parse_value(text: str) -> Any:
    """A TOML value, else the text itself."""
    if text.strip() in ("nan", "inf"):  # attacks' names; no key takes them as numbers
        return text.strip()
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text.strip()


def _assign(table: dict[str, Any], names: list[str], value: Any) -> None:
    if names in (["passes"], ["rounds"]):
        table.pop("passes", None)
        table.pop("rounds", None)
    for name in names[:-1]:
        inner = table.get(name, {})
        if isinstance(inner, list) and len(inner) == 1:  # a chain of one part
            inner = inner[0]
        if isinstance(inner, str):  # a part that was given by name
            inner = {"name": inner}
        if not isinstance(inner, dict):
            raise InputError(f"--set {'.'.join(names)}: {name} has no keys of its own; set it as a whole.")
        table[name] = table = inner
    table[names[-1]] = value
