"""A table that trees fit and a line does not, and boosting without a federation around it."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import torch
from safetensors.torch import load_file

import unskew
from unskew.client.guards.tree_noise import with_noise
from unskew.client.visits import person_size
from unskew.data.holdout import by_content
from unskew.data.raw import mixed
from unskew.secagg.secret import Secret
from unskew.trees.boosting import Booster
from unskew.trees.columns import InputGroup
from unskew.trees.sums import SiteSums

WARDS = [f"ward {letter}" for letter in "abcdefgh"]


def patients(rows, seed=0):
    """The risk lies in a band of ages, in a missing test, and in every other ward."""
    rng = np.random.default_rng(seed)
    age, test, ward = (
        rng.uniform(20, 90, rows).round(1),
        rng.normal(5, 2, rows).round(3),
        rng.integers(0, 8, rows),
    )
    untested = rng.random(rows) < 0.2
    risk = 4 * (abs(age - 55) < 15) + 2.5 * untested + 3 * (ward % 2) * (age > 55) - 3.5
    table = {"age": age, "test": pl.Series(np.where(untested, np.nan, test), nan_to_null=True)}
    table |= {"ward": np.array(WARDS)[ward], "noise": rng.normal(size=rows).round(3)}
    return pl.DataFrame(table | {"label": np.where(risk + rng.logistic(size=rows) > 0, "ill", "well")})


@dataclass
class Grown:
    folder: Path
    result: dict

    @property
    def weights(self):
        return load_file(self.folder / "model.safetensors")

    @property
    def notes(self):
        return json.loads((self.folder / "run.json").read_text())


def job_for(folder, sites, test=None, model="trees", data=(), **keys):
    """A file for each of the `sites`' frames."""
    folder.mkdir(exist_ok=True)
    for number, frame in enumerate(sites):
        frame.write_csv(folder / f"site-{number}.csv")
    data = {"source": [f"site-{number}.csv" for number in range(len(sites))], **dict(data)}
    if test is not None:
        test.write_csv(folder / "test.csv")
        data["test"] = "test.csv"
    return unskew.Job.from_table({"data": data, "model": {"name": model}, **keys}, folder)


def simulated(job, name="run", **options):
    out = job.folder / name
    return Grown(out, unskew.simulate(job, out, device="cpu", report=False, **options))


def thirds(frame, by=None):
    frame = frame if by is None else frame.sort(by)
    size = -(-len(frame) // 3)
    return [frame.slice(start, size) for start in range(0, len(frame), size)]


class SquaredError:
    def rows(self, outputs, y):
        return (outputs - y).square().sum(1) / 2

    def slope(self, outputs, y, divisor):
        return outputs - y

    def curvature(self, outputs, y):
        return torch.ones_like(outputs)


def site_sums(x, y, columns=None, keys=None, people=None):
    """For regression on the inputs `x`, which by default are all plain numbers."""
    x, y = torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float64).view(len(x), -1)
    keys = mixed(np.arange(1, len(x) + 1, dtype=np.uint64)) if keys is None else keys
    columns = columns or [InputGroup(True, 0)] * x.shape[1]
    return SiteSums(x.__getitem__, y, keys, by_content(keys, 0.1, 0), columns, SquaredError(), 0, people)


def guarded_total(site):
    """With the noise of three sites."""
    part, asked = person_size(site.people) * 1.5**0.5, itertools.count()
    return lambda query: with_noise(
        query.answer(site), query.need(site), part, Secret(bytes(32)).branch(str(next(asked)))
    )


def boosted(x, y, columns=None, keys=None, rounds=30, depth=3, patience=5, rate=0.3, people=None):
    """The forest, and how many rounds it took. With `people`, under the guard."""
    columns, site = columns or [InputGroup(True, 0)] * x.shape[1], site_sums(x, y, columns, keys, people)
    booster = Booster(columns, len(x), torch.zeros(1), 1, depth, rate, 0.5, patience, has_tails=True)
    total = (lambda query: query.answer(site)) if people is None else guarded_total(site)
    (forest, course), taken = booster.begin(total), 0
    while not course.finished:
        forest, course = booster.round(forest, course, total, (taken := taken + 1) == rounds)
    return forest, taken


def predicted(forest, x):
    return forest.routes().values(forest.bins.codes(torch.tensor(x, dtype=torch.float32))).sum(1).numpy()
