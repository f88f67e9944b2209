"""An analysis over frames in memory: the real queries, on the wire and past the site's checks, unmasked."""

import hashlib
import itertools

import numpy as np
import pandas as pd

from unskew.analyses.disclosure.overlap import Covered, admit
from unskew.analyses.run import Holdings, analyse
from unskew.analyses.study import CohortRows, Seat, StudyContext
from unskew.census.stages import plain_schema
from unskew.data.memory import frame_of, table_of
from unskew.job import Job
from unskew.secagg.secret import Secret
from unskew.sums.query import Context

RUNS = itertools.count()


def secret(name):
    return Secret(hashlib.sha256(name.encode()).digest())


class InMemory:
    """`opened` has each query with its total, which is all that the server sees."""

    def __init__(self, frames, memory=None, **keys):
        job = Job.from_table(keys)
        tables = {
            name: table_of(frame_of(own, name), job.data, name, labelled=True) for name, own in frames.items()
        }
        self.study = StudyContext.of(Context(job, plain_schema(list(tables.values()), job.data)))
        self.names, self.opened, run = sorted(tables), [], f"run {next(RUNS)}"
        self.cohorts = {}
        for name, table in tables.items():
            kept = None if memory is None else memory.setdefault(name, {})
            seat = Seat(name, run, tuple(self.names), secret("all"), secret(name), kept)
            self.cohorts[name] = CohortRows.of(self.study, seat, table)

    def sum(self, statistic):
        received, total = type(statistic).from_payload(statistic.payload()), 0
        for cohort in self.cohorts.values():
            total = total + received.values(cohort).reshape(statistic.shape(self.study))
            if isinstance(received, Covered):
                admit(received, cohort)
        self.opened.append((statistic, total))
        return statistic.meaning(total, self.study)

    def conclusion(self):
        return analyse(self, {name: Holdings.of(cohort) for name, cohort in self.cohorts.items()})

    def last(self, kind):
        return next(query for query, _ in reversed(self.opened) if isinstance(query, kind))


def split(frame, by="site"):
    return {str(name): own.drop(columns=by) for name, own in frame.groupby(by)}


def found(frame, memory=None, **keys):
    return InMemory(split(frame), memory, **keys).conclusion().finding


def delong(score, ill):
    """The AUC and its variance."""
    wins = np.sign(np.subtract.outer(score[ill == 1], score[ill == 0])) / 2 + 0.5
    return wins.mean(), sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))


def patients(rows=1000, seed=0, sites=(0.5, 0.3, 0.19, 0.01)):
    """Sites that differ in size, in age and in every outcome's level."""
    rng = np.random.default_rng(seed)
    site = rng.choice(len(sites), rows, p=sites)
    age, crp = (rng.normal(60, 10, rows) + 4 * site).round(), rng.lognormal(1, 0.7, rows).round(2)
    sex, stage = rng.choice(["F", "M"], rows), rng.choice(["I", "II", "III"], rows, p=[0.3, 0.5, 0.2])
    eta = 0.04 * (age - 62) + 0.5 * (sex == "M") + 0.6 * (stage == "III") + 0.05 * crp + 0.4 * site - 1
    until, lost = rng.exponential(300 * np.exp(-eta)), rng.uniform(0, 1200, rows)
    columns = {
        "site": site,
        "age": age,
        "sex": sex,
        "stage": stage,
        "crp": np.where(rng.random(rows) < 0.06, np.nan, crp),
    }
    return pd.DataFrame(
        columns
        | {
            "ill": (rng.random(rows) < 1 / (1 + np.exp(-eta))).astype(int),
            "pressure": (130 + 10 * eta + rng.normal(0, 8, rows)).round(1),
            "visits": rng.poisson(np.exp(eta + 1)),
            "days": np.ceil(np.minimum(until, lost) / 7) * 7,
            "died": (until <= lost).astype(int),
        }
    )
