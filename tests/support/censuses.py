"""Simulations on data frames that stop after the census, and what their parties could open."""

import itertools
from dataclasses import dataclass

import numpy as np
import polars as pl

from unskew import Job
from unskew.server.run.folder import run_folder
from unskew.server.run.run import Run
from unskew.simulation.frames import Frames
from unskew.simulation.run import Simulation

_numbers = itertools.count()


def job_of(folder, guard=True, data=(), **keys):
    table = {"rounds": 3, "model": {"name": "linear"}, "privacy": {"guard": guard}}
    return Job.from_table(table | {"data": {"label": "label", "holdout": 0.0} | dict(data)} | keys, folder)


def clinics(rows=200, seed=0, sites="abc", **cells):
    """Alike sites. Each keyword gives a column's first cells by site, as in `load={"a": [7]}`."""
    rng, frames = np.random.default_rng(seed), {}
    for site in sites:
        age = rng.normal(60, 10, rows).round(1)
        columns = {"age": age, "allergy": rng.choice(["none known", "penicillin"], rows), "load": 0 * age}
        columns["label"] = np.where(rng.logistic(60, 6, rows) < age, "back", "home")
        columns = {name: column.tolist() for name, column in columns.items()}
        for name, by_site in cells.items():
            columns[name][: len(by_site.get(site, ()))] = by_site.get(site, ())
        frames[site] = pl.DataFrame(columns, strict=False)
    return frames


@dataclass
class Counted:
    run: Run
    sites: dict

    @property
    def schema(self):
        return self.run.census.schema

    def column(self, name):
        return next((column for column in self.schema.columns if column.name == name), None)

    def opened(self, site="c"):
        return self.sites[site].tallies().values()

    def words(self):
        return " ".join(word for tally in self.opened() for word in tally.vocabulary)


def counted(folder, frames, **keys):
    frames = Frames.of(frames)
    job = frames.as_source_of(job_of(folder, **keys))
    stage = Simulation.of(job, "cpu", frames=frames)
    with run_folder(folder / f"census-{next(_numbers)}", job, "simulate") as out:
        return Counted(Run(stage.job, stage.env, out, lambda: None), stage.sites)
