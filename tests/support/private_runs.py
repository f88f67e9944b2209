"""Private runs among real sites in one process, stopped after the brief for a test to play the server."""

import csv
import hashlib
import json
import os
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from unskew.client.door import Door
from unskew.dp.noise import step_value
from unskew.dp.steps import StepFormat
from unskew.job import Job
from unskew.protos.census_pb2 import Contribution
from unskew.queries import ClippedStep, NoisyScores
from unskew.secagg.handshake import parse
from unskew.server.run.folder import run_folder
from unskew.server.run.run import Run
from unskew.server.training.loop import Training
from unskew.simulation.run import Simulation
from unskew.strategies.rounds.downlink import digest_of
from unskew.sums.share import Bounded

HEADER = ("age", "dose", "ward", "patient", "outcome")


def patients(count, seed):
    rng = np.random.default_rng(seed)
    ages, ill = rng.integers(20, 90, count), rng.random(count) < 0.4
    doses, wards = rng.normal(3 + 2 * ill, 1).round(2), rng.choice(["east", "west"], count)
    names = [f"p{seed}-{number // 3}" for number in range(count)]
    return list(zip(ages, doses, wards, names, np.where(ill, "ill", "well"), strict=True))


def table_job(folder, *keys, sites=3, rows=400, extra=()):
    """`extra` rows end the first site's file."""
    folder.mkdir(exist_ok=True)
    for site in range(sites):
        with (folder / f"s{site}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([HEADER, *patients(rows, site), *(extra if site == 0 else ())])
    data = {"source": [f"s{site}.csv" for site in range(sites)], "label": "outcome"}
    table = {"rounds": 6, "data": data, "model": {"name": "linear"}, "privacy": {"epsilon": 4, "delta": 1e-5}}
    return Job.from_table(table, folder).with_overrides(keys)


def array_job(folder, parts, *keys):
    """`parts` has each site's x and y. They reach a linear model unscaled, and all of them train."""
    folder.mkdir(exist_ok=True)
    for name, (x, y) in {"test": parts[0], **{f"s{i}": part for i, part in enumerate(parts)}}.items():
        np.savez(folder / f"{name}.npz", x=np.asarray(x, np.float32), y=np.asarray(y))
    data = {"source": [f"s{i}.npz" for i in range(len(parts))], "test": "test.npz", "raw": True}
    table = {"rounds": 6, "data": data | {"classes": [0, 1]}, "model": {"name": "linear"}}
    return Job.from_table(table | {"privacy": {"epsilon": 4, "delta": 1e-5}}, folder).with_overrides(keys)


@dataclass
class Staged:
    sites: dict
    run: Training = None
    heard: list = field(default_factory=list)  # (site, request, reply) of all that a site answered
    released: dict = field(default_factory=dict)  # by site and charge, the last release before its masks

    def step_request(self, round=1, params=None):
        """For a job without masks."""
        state = self.run.state
        params = state.params if params is None else params
        model = {"params": params, "digest": digest_of(params), "buffers": state.buffers}
        return ClippedStep(round=round, progress=0.0, **model)

    def gradient(self, site, round=1, params=None):
        """What the server reads in an unmasked answer, in units of the clip."""
        plan, reply = self.run.plan, self.sites[site].answer(self.step_request(round, params))
        layout = StepFormat.of(plan.budget, plan.facts.n_params, plan.facts.rows, plan.facts.sites)
        layout.form.add(total := layout.form.zeros(), parse(Contribution, reply.contribution).masked)
        return layout.values(total) * step_value(plan.budget.noise, 1)


@contextmanager
def staged(job, prepare=lambda site: None):
    stage = Simulation.of(job, "cpu")
    scene = Staged(stage.sites)
    for site in stage.sites.values():
        prepare(site)
        _tap(site, scene)
    with run_folder(job.folder / "run", stage.job, "simulate") as folder, torch.random.fork_rng():
        scene.run = Training(Run(stage.job, stage.env, folder, lambda: None))
        yield scene


def _tap(site, scene):
    answer = site.answer

    def tapped(request):
        scene.heard.append((site.name, request, reply := answer(request)))
        if site.job.guarantee and "_release" not in vars(door := site.releases):
            release = door._release

            def noted(charge, *arguments):
                scene.released[site.name, charge] = steps = release(charge, *arguments)
                return steps.copy()

            door._release = noted
        return reply

    site.answer = tapped


def note_releases():
    """In a site's process: a line for each release as it leaves the door, before masks hide it."""
    passed = Door._passed

    def noted(door, request, share, peers):
        values = passed(door, request, share, peers)
        if isinstance(share, Bounded) or isinstance(request, NoisyScores):
            site, charge = door._site.name, getattr(share, "charge", "scores")
            asked = (
                share.request(peers.identity)
                if isinstance(share, Bounded)
                else request.terms() + peers.identity
            )
            parts = b"%d" % peers.sharers + asked, repr(values.tolist()).encode()
            hashes = [hashlib.sha256(part).hexdigest() for part in parts]
            line = json.dumps([charge, *hashes, Path(f"{site}-spent.json").exists()]) + "\n"
            os.write(
                handle := os.open(f"{site}.releases", os.O_WRONLY | os.O_APPEND | os.O_CREAT), line.encode()
            )
            os.close(handle)
        return values

    Door._passed = noted
