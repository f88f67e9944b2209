"""Jobs for the audit, and the attacks' counts on them."""

import numpy as np
import polars as pl
from sklearn.datasets import load_breast_cancer

import unskew
from unskew.audit.attacks import ATTACKS
from unskew.audit.run import mounted

UNGUARDED = {"privacy": {"guard": False}}


def cancer(rows=569):
    x, y = load_breast_cancer(return_X_y=True)
    frame = pl.DataFrame(x, [f"x{at}" for at in range(30)], orient="row").with_columns(label=y)
    return frame[np.random.default_rng(0).permutation(len(y))[:rows]]


def dealt(frame, sites=3):
    return [frame.gather_every(sites, at) for at in range(sites)]


def job_on(folder, frames, data=(), **keys):
    """A site for each frame."""
    folder.mkdir(exist_ok=True)
    for number, frame in enumerate(frames):
        frame.write_csv(folder / f"site-{number}.csv")
    source = [f"site-{number}.csv" for number in range(len(frames))]
    return unskew.Job.from_table({"data": {"source": source, **dict(data)}, **keys}, folder)


def attacked(views, name):
    return mounted(next(attack for attack in ATTACKS if attack.name == name), views)
