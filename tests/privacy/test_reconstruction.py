"""Reading rows from what the server receives: a first-layer unit's weight gradient over its bias gradient.

A row is read if, in some round, such a ratio lies within a tenth of the way to that row's nearest other row.
"""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer
from support.wiretap import Wiretap, opened

import unskew
from unskew.client.training.worker import Worker
from unskew.protos.requests import Kind
from unskew.queries import Step


@pytest.fixture(params=["digits", "table"])
def job(request, tmp_path):
    if request.param == "digits":
        return {"data": {"source": "digits"}, "simulation": {"sites": 10, "classes_per_site": 1}}
    x, y = load_breast_cancer(return_X_y=True)
    header = ",".join([*(f"x{i}" for i in range(x.shape[1])), "label"])
    np.savetxt(tmp_path / "t.csv", np.c_[x, y], "%g", ",", header=header, comments="")
    return {"data": {"source": str(tmp_path / "t.csv")}, "simulation": {"sites": 4, "alpha": 1.0}}


def share_read(job, tmp_path, monkeypatch, **keys):
    workers, start, tap = [], Worker.__init__, Wiretap(monkeypatch)
    monkeypatch.setattr(Worker, "__init__", lambda self, *args: (start(self, *args), workers.append(self))[0])
    unskew.simulate(unskew.Job.from_table(job | keys), tmp_path / "run", device="cpu", report=False)
    rows = torch.cat([w.samples.take(torch.arange(len(w.samples))).flatten(1) for w in workers])
    shapes = workers[0].model.shapes
    seen = [reply.tensors["delta"] for _, _, reply in tap.of(Kind.GRADIENT)]
    seen += [reply.tensors["delta"] for _, _, reply in tap.of(Step.kind) if "delta" in reply.tensors]
    for form, parts, pad in tap.masked_steps(shapes):
        seen += [opened(form, parts.values(), pad), *(opened(form, [part]) for part in parts.values())]
    assert len(seen) > 100
    (units, width), read = shapes[0], torch.zeros(len(rows), dtype=torch.bool)
    near = torch.cdist(rows, rows).fill_diagonal_(torch.inf).amin(1) / 10
    for vector in map(torch.as_tensor, seen):
        weights, bias = vector[: units * width].view(units, width), vector[units * width :][:units]
        guesses = (weights / bias[:, None])[bias != 0].float().clamp(-1e6, 1e6)
        read |= (torch.cdist(guesses, rows) < near).any(0)
    return float(read.float().mean())


def test_small_steps_give_most_rows_away(job, tmp_path, monkeypatch):
    assert share_read(job, tmp_path, monkeypatch, method="minibatch", passes=3) > 0.5


def test_the_default_gives_under_one_row_in_a_hundred_away(job, tmp_path, monkeypatch):
    assert share_read(job, tmp_path, monkeypatch) < 0.01


def test_it_is_the_masks_that_keep_them(job, tmp_path, monkeypatch):
    keys = {"method": "summed", "privacy": {"secure_aggregation": False}, "train": {"compression": "none"}}
    assert share_read(job, tmp_path, monkeypatch, **keys) > 0.01
