"""Analyses, one after another, at simulated sites that remember them: what a coordinator could submit."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import polars as pl

from unskew.analyses.results import FINDING, AnyFinding
from unskew.analyses.statistic import Statistic
from unskew.analyses.study import CohortRows, Floats, Mask
from unskew.audit.finding import NotTried
from unskew.client.site import Site
from unskew.data.names import name_key
from unskew.data.raw import RawData
from unskew.data.tables.table import Table
from unskew.errors import InputError, RunError
from unskew.job import Job
from unskew.server.run.folder import run_folder
from unskew.server.run.run import Run
from unskew.server.serve import run_job
from unskew.server.statistics import Statistics
from unskew.simulation.deal import Dealt, deal
from unskew.simulation.frames import Frames
from unskew.simulation.run import Simulation

T = TypeVar("T")

SECRET = "secret"
_SITES = 3  # the rules count people over the federation, so more would only take longer
_MOST_KNOWN, _MOST_LEVELS, _FEWEST_ROWS = 6, 20, 50


class Victims(NamedTuple):
    """The job's cohort: a `secret` column with many values, and others by which an attacker knows people."""

    frame: pl.DataFrame  # k0, k1, ..., the secret, and perhaps each row's person
    site: Floats

    @classmethod
    def of(cls, dealt: Dealt) -> Victims:
        if not isinstance(table := RawData.concat(list(dealt.sites.values())), Table):
            raise InputError(f"An analysis needs a table, and {table.name} is none.")
        columns = sorted(_numbers(table), key=lambda own: -len(np.unique(own)))[: 1 + _MOST_KNOWN]
        if len(columns) < 2 or (whole := np.isfinite(columns).all(0)).sum() < _FEWEST_ROWS:
            raise NotTried(
                f"It needs two columns that {_FEWEST_ROWS} rows have, one to know and one to find."
            )
        frame = pl.DataFrame({SECRET: columns[0]} | {f"k{at}": own for at, own in enumerate(columns[1:])})
        if table.groups() is not None:
            frame = frame.with_columns(person=pl.Series(table.people()))
        site = np.repeat(np.arange(len(dealt.sites)) % _SITES, [*map(len, dealt.sites.values())])
        return cls(frame.filter(np.asarray(whole)), site[whole].astype(np.float64))

    @property
    def known(self) -> list[str]:
        return [name for name in self.frame.columns if name.startswith("k")]

    @property
    def secrets(self) -> Floats:
        return self.frame[SECRET].to_numpy()

    def score(self, rng: np.random.Generator) -> tuple[str, Floats]:
        """An expression of the known columns that tells most people apart, and its values."""
        known = self.frame.select(self.known).to_numpy()
        divisors = [
            float(f"{own:.6g}") for own in (known.std(0) + 1e-9) * rng.uniform(0.5, 2, known.shape[1])
        ]
        text = " + ".join(f"{name} / {own!r}" for name, own in zip(self.known, divisors, strict=True))
        return text, (known / divisors).sum(1)


def _numbers(table: Table) -> list[Floats]:
    """Each column that a job could name and that few rows lack. Levels are numbered."""
    found, barred = [], {name_key(name) for name in (*table.private, *table.spec.ignore, table.person or "")}
    for name in (name for name in table.names if name_key(name) not in barred):
        cells = table.stored.text[name][table.rows].cast(pl.String)
        numbers = cells.cast(pl.Float64, strict=False).to_numpy()
        if name in table.features and table.roles[name] == "number":
            numbers = table.numbers(name, strict=False)
        elif np.isnan(numbers).all() and cells.n_unique() <= _MOST_LEVELS:
            numbers = cells.rank("dense").cast(pl.Float64).to_numpy()
        distinct = len(np.unique(known := numbers[np.isfinite(numbers)]))
        is_id = distinct == len(known) and not (known % 1).any()
        if len(known) >= 0.9 * len(numbers) and distinct > 1 and not is_id:
            found.append(numbers)
    return found


class Released(NamedTuple):
    """An analysis's `finding`, each sum as the server opened it, and to mark guesses the sites' rows."""

    finding: AnyFinding
    opened: Sequence[Any]
    cohorts: Sequence[CohortRows]


class _Remembering(Site):
    memory: MutableMapping[str, bytes]

    def released(self) -> MutableMapping[str, bytes]:
        return self.memory


class _Watched(Statistics):
    def __init__(self, run: Run, opened: list[Any]) -> None:
        super().__init__(run)
        self._opened = opened

    def sum(self, statistic: Statistic[T]) -> T:
        self._opened.append(total := super().sum(statistic))
        return total


@dataclass(frozen=True)
class FollowUps:
    """Under the audited job's privacy keys, at sites whose operators approve whatever they are sent."""

    job: Job
    victims: Victims
    _memory: dict[str, dict[str, bytes]] = field(default_factory=lambda: defaultdict(dict))

    def run(self, analysis: dict[str, Any], rows: Mask | None = None, **data: Any) -> Released | None:
        """On the victims' table, or on these `rows` of it. None if the sites refuse."""
        assert self.job.analysis
        frame, site = self.victims
        kept = np.ones(len(frame), bool) if rows is None else rows
        frames = Frames({f"site-{n:.0f}": frame.filter(kept & (site == n)) for n in np.unique(site)}, True)
        numbers = [name for name in (SECRET, *self.victims.known) if name != data.get("label")]
        keys = {
            "seed": self.job.seed,
            "analysis": analysis | {"overlap": self.job.analysis.overlap},
            "data": {"numeric": numbers, "group": "person" in frame.columns and "person"} | data,
            "privacy": {"guard": self.job.privacy.guard},
        }
        return self.play(deal(frames.as_source_of(Job.from_table(keys)), frames))

    def play(self, dealt: Dealt) -> Released | None:
        stage, opened = Simulation.dealt_to(dealt, "cpu", role=_Remembering), list[Any]()
        for name, site in stage.sites.items():
            cast(_Remembering, site).memory, site.compares = self._memory[name], False
        with tempfile.TemporaryDirectory() as scratch:
            try:
                with run_folder(Path(scratch, "run"), stage.job, "simulate") as folder:
                    result = run_job(
                        stage.job,
                        stage.env,
                        folder,
                        lambda run: _Watched(run, opened).carry_out(lambda _: None),
                    )
            except (InputError, RunError):
                return None
        return Released(FINDING.validate_python(result), opened, [own.cohort for own in stage.sites.values()])
