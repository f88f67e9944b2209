"""What is compared: methods with keys of their own, a swept key, and the job that each of them gets."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unskew.base.settings import suggestion
from unskew.base.text import printable
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.reading.overrides import overridden
from unskew.strategies.method import Method
from unskew.strategies.presets import PRESETS
from unskew.strategies.train import Train

YARDSTICKS = ("pooled", "alone")
_SHARED = ("seed", "data", "simulation")  # they decide the splits
_NOT_FOR_YARDSTICKS = {
    "train": ("epochs", "sites_per_round", "compression"),
    "simulation": ("attack", "false_counts"),
    "privacy": ("secure_aggregation",),
}


def split_list(text: str) -> list[str]:
    """Split at the commas that stand outside brackets and quotes."""
    items, depth = [""], 0
    for token in re.findall(r""""[^"]*"|'[^']*'|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items if item.strip()]


def _full_key(key: str) -> str:
    """A key of [method] or [train] may be written without its section."""
    head = re.split(r"[.=]", key)[0]
    if head in Method.model_fields:
        return f"method.{key}"
    return f"train.{key}" if head in Train.model_fields else key


@dataclass(frozen=True)
class Contender:
    """One row of the table: a preset, and KEY=VALUE texts that hold for it alone."""

    label: str
    method: str
    own: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Contender:
        method, *pairs = re.split(r":(?=\s*[\w.]+\s*=)", text)
        where = f"--methods {printable(text)}"
        if ":" in method:
            raise InputError(f"{where}: write NAME:KEY=VALUE, as in fedavg:train.lr=0.1.")
        if method not in PRESETS:
            raise InputError(f"{where}: unknown method; {suggestion(method, PRESETS)}")
        entry = cls(text, method, tuple(_full_key(re.sub(r"\s*=", "=", p.strip(), count=1)) for p in pairs))
        if entry.sets("method.name", *_SHARED):
            raise InputError(f"{where}: all methods share that key. Use --set, or sweep it with --vary.")
        return entry

    @property
    def yardstick(self) -> bool:
        return self.method in YARDSTICKS

    def sets(self, *keys: str) -> bool:
        """Whether it gives one of these keys, or a key inside one."""
        return any(pair.startswith((f"{key}=", f"{key}.")) for pair in self.own for key in keys)


def entries_of(methods: str | Iterable[str], yardsticks: Iterable[str]) -> list[Contender]:
    """The methods in the order given, then the yardsticks. One that is named with keys is not added again."""
    texts = [methods] if isinstance(methods, str) else methods
    entries = [Contender.parse(item) for item in dict.fromkeys(i for text in texts for i in split_list(text))]
    if not entries:
        raise InputError("--methods names no method. Write, for example, --methods fedavg,scaffold.")
    named = {entry.method for entry in entries}
    entries += [Contender.parse(name) for name in yardsticks if name not in named]
    return sorted(entries, key=lambda entry: entry.yardstick)


def labels_of(methods: str | Sequence[str]) -> list[str]:
    """As a standing server takes them; none for a job that compares nothing."""
    return [entry.label for entry in entries_of(methods, ())] if methods else []


@dataclass(frozen=True)
class Sweep:
    key: str
    values: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Sweep:
        key, _, listed = text.partition("=")
        sweep = cls(_full_key(key.strip()), tuple(dict.fromkeys(split_list(listed))))
        if not sweep.key or not sweep.values:
            raise InputError(f"--vary {printable(text)}: write KEY=a,b,c, as in simulation.alpha=0.1,1,10.")
        if sweep.key in ("seed", "method", "method.name"):
            raise InputError(
                f"--vary {sweep.key}: use {'--seeds' if key == 'seed' else '--methods'} for that."
            )
        return sweep

    @property
    def over_attacks(self) -> bool:
        return f"{self.key}.".startswith("simulation.attack.")


@dataclass(frozen=True)
class Fit:
    """An entry's job, and the keys of the shared job that its method refused, with the reason."""

    job: Job
    dropped: tuple[str, ...] = ()
    reason: str = ""


def fitted(job: Job, entry: Contender, changes: Sequence[str] = ()) -> Fit:
    """Keep as many of the shared [method] and [train] keys as the entry's method takes.

    Keys are tried together, since some are valid only beside others, as a rule is beside `tolerate`.
    """
    table = overridden(job.to_table(), changes)
    table["method"]["name"] = entry.method
    if entry.yardstick:
        idle = [(section, key) for section, keys in _NOT_FOR_YARDSTICKS.items() for key in keys]
        table = _without(table, idle)
        table.pop("rounds", None)
    errors: list[InputError] = []
    for dropped in _ways_to_drop(table):
        keys = overridden(_without(table, dropped), entry.own)
        try:
            own = Job.from_table(keys, job.folder, source=entry.label)
        except InputError as error:
            errors.append(error)
            continue
        reason = str(errors[0]).removeprefix(f"{entry.label}:") if errors else ""
        return Fit(own, tuple(".".join(key) for key in dropped), " ".join(reason.split()))
    raise errors[-1]


def _ways_to_drop(table: Mapping[str, Any]) -> Iterator[Sequence[tuple[str, str]]]:
    """The fewest keys first. Past a few, whole sections: there would be too many ways to try."""
    method = [("method", key) for key in table["method"] if key != "name"]
    train = [("train", key) for key in table.get("train", {})]
    for count in range(5):
        yield from itertools.combinations(method + train, count)
    yield from (method, method + train)


def _without(table: Mapping[str, Any], keys: Sequence[tuple[str, str]]) -> dict[str, Any]:
    return {
        name: {key: value for key, value in section.items() if (name, key) not in keys}
        if isinstance(section, dict)
        else section
        for name, section in table.items()
    }
