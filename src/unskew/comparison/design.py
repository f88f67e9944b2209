"""A comparison's jobs, all checked before any of them runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from unskew.base.text import listed, printable
from unskew.comparison.entries import Contender, Fit, Sweep, fitted
from unskew.errors import InputError
from unskew.job import Job

# What a round is in each loop. In all the others it is one gradient step.
_ROUNDS = {"epochs": "local epochs", "relay": "one site's turn", "stratified-relay": "a run of samples"}

Cell = tuple[str, str]  # an entry's label, and the swept key's value ("" without a sweep)


@dataclass(frozen=True)
class Design:
    job: Job
    entries: Sequence[Contender]
    seeds: Sequence[int]
    sweep: Sweep | None
    jobs: Mapping[Cell, Job]
    notes: Sequence[str]

    @classmethod
    def of(cls, job: Job, entries: Sequence[Contender], seeds: int, sweep: Sweep | None) -> Design:
        if seeds < 1:
            raise InputError("--seeds must be at least 1; three or more give a usable interval.")
        fits: dict[Cell, Fit] = {}
        for value in sweep.values if sweep else [""]:
            case = {e.label: fitted(job, e, [f"{sweep.key}={value}"] if sweep else []) for e in entries}
            rivals = {entry.label: case[entry.label] for entry in entries if not entry.yardstick}
            if sweep:
                _check_swept(sweep, value, list(rivals.values() or case.values()))
            _check_rounds({e.label: case[e.label].job for e in entries if not e.sets("rounds", "passes")})
            fits |= {(label, value): fit for label, fit in case.items()}
        notes = [
            f"{printable(label)} runs without {listed(fit.dropped)}, which it refuses: {fit.reason}"
            for (label, _), fit in fits.items()
            if fit.dropped
        ]
        notes += [
            f"{printable(label)} is not the published method: it has the job's own {listed(shared)}."
            for (label, _), fit in fits.items()
            if (shared := [name for name in fit.job.method.plug_ins if name not in label])
        ]
        jobs = {cell: fit.job for cell, fit in fits.items()}
        if any(own.data.task_name != job.data.task_name for own in jobs.values()):
            raise InputError("--vary changes the task, and different tasks' scores can't be compared.")
        if any(own.rounds is not None for own in jobs.values()):
            notes += _yardstick_budget(entries)
        return cls(job, entries, range(job.seed, job.seed + seeds), sweep, jobs, list(dict.fromkeys(notes)))

    @property
    def task(self) -> str:
        return self.job.data.task_name

    @property
    def values(self) -> Sequence[str]:
        return self.sweep.values if self.sweep else ("",)

    @property
    def baseline(self) -> str:
        labels = [entry.label for entry in self.entries]
        return "fedavg" if "fedavg" in labels else labels[0]

    def name(self, cell: Cell) -> str:
        return printable(f"{cell[0]}, {self.sweep.key}={cell[1]}" if self.sweep else cell[0])


def _check_swept(sweep: Sweep, value: str, fits: Sequence[Fit]) -> None:
    if all(any(f"{sweep.key}.".startswith(f"{key}.") for key in fit.dropped) for fit in fits):
        raise InputError(f"--vary {printable(f'{sweep.key}={value}')}: no method takes it. {fits[0].reason}")
    if sweep.over_attacks and not fits[0].job.simulation.attackers:
        raise InputError(f"--vary {sweep.key} needs someone to attack; set simulation.attackers.")


def _check_rounds(jobs: Mapping[str, Job]) -> None:
    """`auto` and `summed` size their steps to the rounds that they are given, so they go with any."""
    kinds = {
        _ROUNDS.get(job.method.loop.name, "one gradient step"): label
        for label, job in jobs.items()
        if job.rounds and job.method.name != "auto" and job.method.loop.name != "summed"
    }
    if len(kinds) > 1:
        unlike = " and ".join(f"{kind} for {printable(label)}" for kind, label in kinds.items())
        raise InputError(
            f"The budget is in rounds, but a round is {unlike}. Give it in passes (--set passes=10), or give"
            " a method a budget of its own (NAME:rounds=1000)."
        )


def _yardstick_budget(entries: Sequence[Contender]) -> list[str]:
    names = [entry.label for entry in entries if entry.yardstick and not entry.sets("passes", "rounds")]
    text = (
        f"The budget is in rounds, so the yardsticks ({listed(names)}) get the default number of passes;"
        " to choose it, list pooled:passes=N among the methods."
    )
    return [text] if names else []
