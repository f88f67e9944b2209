"""What a run folder says of its run, in a size that does not grow with the rounds."""

from __future__ import annotations

import itertools
import json
import math
import tomllib
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unskew import migrations
from unskew.base.folders import RESULT
from unskew.base.text import natural_key
from unskew.tasks.measures import KEYS
from unskew.trained.result import read_result

MOST_SPANS = 240
PLACEHOLDER = 8  # characters shown
ROLES = ("sites", "late", "rejected")  # the keys of a round that list sites
TRAINING = ("train_loss", "learning_rate", "gradient_norm", "update_norm")  # notes of any method
_ACCOUNTS = {"round", "progress", "passes", "bytes_up", "bytes_down", "seconds", "metrics", *KEYS}


@dataclass
class Span:
    """Consecutive rounds, added up."""

    rounds: int = 0
    last: dict[str, Any] = field(default_factory=dict)
    scored: dict[str, Any] | None = None  # the last round that has scores
    roles: dict[str, Counter[str]] = field(default_factory=lambda: {role: Counter() for role in ROLES})
    notes: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    weights: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    causes: dict[str, str] = field(default_factory=dict)  # why each site was last rejected

    def add(self, line: dict[str, Any]) -> None:
        self.rounds, self.last = self.rounds + 1, line
        self.scored = line if line.keys() & KEYS else self.scored
        for role in ROLES:
            self.roles[role].update(line.get(role, ()))
        self.causes |= line.get("causes", {})
        for site, weight in line.get("weights", {}).items():
            self.weights[site].append(weight)
        for key, value in line.items():
            if key not in _ACCOUNTS and isinstance(value, int | float) and math.isfinite(value):
                self.notes[key].append(value)


@dataclass(frozen=True)
class RunRecord:
    mark: Mapping[str, Any]  # run.json
    job: Mapping[str, Any]
    result: Mapping[str, Any] | None  # None until the run has finished
    spans: list[Span]

    @classmethod
    def read(cls, folder: Path, result: Mapping[str, Any] | None = None) -> RunRecord:
        if result is None and (folder / RESULT).exists():
            result = read_result(folder)
        job = tomllib.loads((folder / "job.toml").read_text("utf-8"))
        record = cls(
            migrations.read("run", folder / "run.json"), job, result, _spans(folder / "metrics.jsonl")
        )
        if record.blind:
            return replace(record, mark=_abridged(record.mark), result=result and _abridged(result))
        return record

    @property
    def blind(self) -> bool:
        return bool(self.job.get("privacy", {}).get("blind_server"))

    @property
    def sites(self) -> list[str]:
        """With those that joined after the start."""
        seen = (site for span in self.spans for role in ROLES for site in span.roles[role])
        return sorted({*self.mark.get("sites", ()), *seen}, key=natural_key)

    @property
    def scored(self) -> list[dict[str, Any]]:
        return [span.scored for span in self.spans if span.scored]

    def tally(self, role: str) -> Counter[str]:
        """In how many rounds each site had this role."""
        return sum((span.roles[role] for span in self.spans), Counter())

    def notes(self) -> dict[str, tuple[list[int], list[float]]]:
        """The figures that the method put on record: rounds, and the mean up to each."""
        series: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        for span in self.spans:
            for key, values in span.notes.items():
                series[key][0].append(span.last["round"])
                series[key][1].append(sum(values) / len(values))
        return dict(series)


def _abridged(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Placeholders are long and random, so their first characters tell them apart."""
    classes = [name[:PLACEHOLDER] for name in facts.get("classes", ())]
    recall = {name[:PLACEHOLDER]: share for name, share in facts.get("recall", {}).items()}
    return {**facts, "classes": classes, "recall": recall}


def _spans(path: Path) -> list[Span]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        count = sum(text.endswith(b"\n") for text in file)  # a live run may be half-way through a line
        file.seek(0)
        spans, length = list[Span](), math.ceil(count / MOST_SPANS)
        for index, text in enumerate(itertools.islice(file, count)):
            if index % length == 0:
                spans.append(Span())
            spans[-1].add(json.loads(text))
    return spans
