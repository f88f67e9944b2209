"""What a site has spent on private jobs. It outlives every run, and only ever grows.

A run is charged its whole ε and δ before its first release, and is never refunded. Runs' costs are added,
which holds however each job was chosen, and for runs side by side (Rogers et al. 2016).
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from unskew.base.files import FILE_MODE, write_atomically
from unskew.data.names import name_key
from unskew.job import Job


class Unreadable(Exception):
    """The ledger cannot be trusted. The text says why, and names no path."""


class Cost(NamedTuple):
    epsilon: float
    delta: float


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    receipt: str  # names the run, and changes whenever the site would draw its noise anew
    time: str
    job: str
    epsilon: float = Field(gt=0)
    delta: float = Field(gt=0)
    group: str | None  # the column whose values were the job's units; None for rows

    @classmethod
    def of(cls, job: Job, receipt: str) -> Entry:
        promise = job.guarantee
        assert promise is not None
        group, now = (
            job.data.group if promise.unit == "group" else None,
            f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        )
        return cls(
            receipt=receipt, time=now, job=job.hash, epsilon=promise.epsilon, delta=promise.delta, group=group
        )

    def cost(self, group: str | None) -> Cost:
        """For each value of the column `group`, or with None for each row."""
        if name_key(group or "") == name_key(self.group or ""):
            return Cost(self.epsilon, self.delta)
        if group is None:  # taking a row out of its group is removing one group and adding another
            return Cost(2 * self.epsilon, min(1.0, (1 + math.exp(min(self.epsilon, 700))) * self.delta))
        return Cost(math.inf, 1.0)


def total(entries: Sequence[Entry], group: str | None) -> Cost:
    costs = [entry.cost(group) for entry in entries]
    return Cost(math.fsum(cost.epsilon for cost in costs), math.fsum(cost.delta for cost in costs))


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    format: Literal[1]
    runs: list[Entry]
    sha256: str


@dataclass(frozen=True)
class Ledger:
    """A JSON file. A hidden one beside it counts its entries, so that losing it is no fresh start."""

    path: Path

    def entries(self) -> list[Entry]:
        try:
            # In this order, another process's charge can only make the ledger the longer of the two.
            counted = self._witness.read_bytes() if self._witness.exists() else b"0"
            stored = self.path.read_bytes() if self.path.exists() else None
        except OSError as error:
            raise Unreadable(f"cannot be read ({error.strerror})") from None
        try:
            kept = (
                _File(format=1, runs=[], sha256=_digest([]))
                if stored is None
                else _File.model_validate_json(stored)
            )
        except ValidationError as error:
            is_newer = any(e["loc"] == ("format",) and e["type"] == "literal_error" for e in error.errors())
            raise Unreadable("was written by a newer unskew" if is_newer else "is damaged") from None
        if kept.sha256 != _digest(kept.runs) or not counted.strip().isdigit():
            raise Unreadable("is damaged")
        if len(kept.runs) < int(counted):
            raise Unreadable("is missing" if stored is None else "lacks its latest charges")
        return kept.runs

    def charge(self, entry: Entry, check: Callable[[list[Entry]], None]) -> None:
        """Add the entry unless it is there. `check` gets the ledger as it would be, and may raise.

        An OSError has changed nothing that a second call would not finish, so it is one to wait out.
        """
        lock = FileLock(self.path.with_name(f".{self.path.name}.lock"), mode=FILE_MODE)
        with _naming(self.path), lock:
            runs = self.entries()
            if is_new := all(run.receipt != entry.receipt for run in runs):
                runs.append(entry)
            check(runs)
            if is_new:
                kept = _File(format=1, runs=runs, sha256=_digest(runs))
                write_atomically(self.path, kept.model_dump_json(indent=1) + "\n")
            if is_new or not self._witness.exists():
                write_atomically(self._witness, f"{len(runs)}\n")

    @property
    def _witness(self) -> Path:
        return self.path.with_name(f".{self.path.name}.count")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _digest(runs: Sequence[Entry]) -> str:
    return hashlib.sha256("\n".join(run.model_dump_json() for run in runs).encode()).hexdigest()
