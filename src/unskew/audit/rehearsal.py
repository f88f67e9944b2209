"""Running a job as real sites would, with a witness at each: once, again, and without one person."""

from __future__ import annotations

import functools
import logging
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unskew.audit.planted import with_secret
from unskew.audit.recording import Losses, Recording, first_visits
from unskew.audit.viewpoint import Neighbour
from unskew.audit.witness import Recorder, Witness
from unskew.base.rng import seed_for, stream
from unskew.client.training.rows import Rows
from unskew.data.holdout import content_keys
from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.errors import InputError, RunError
from unskew.job import Job
from unskew.reports.page import leave_report
from unskew.server.run.folder import run_folder
from unskew.server.serve import analysis_of, check_deployable, run_job
from unskew.simulation.deal import Dealt, deal
from unskew.simulation.run import Simulation
from unskew.simulation.site_folders import seeded_secret
from unskew.tasks.structured.generation import Generation
from unskew.tasks.task import outputs_in_batches

log = logging.getLogger(__name__)

_HOLDOUT = 0.2  # for the control, where the job keeps no rows back
_MOST_OTHERS = 5000
_MOST_ASKED = 200  # prompts of each site
_ROOM = 2**30  # bytes, for one run's vectors
_LEFT_OUT = 8  # people, each in a run of its own


class _SeenEnough(Exception):
    pass


def as_deployed(job: Job) -> Job:
    """With honest sites, and with rows that none of them trains on."""
    check_deployable(job)
    keys = ["simulation.attackers=0"] * bool(job.simulation.attackers)
    if not (job.has_test or job.data.holdout):
        log.info("The job keeps no rows back, so the audit does: they show what chance achieves.")
        keys.append(f"data.holdout={_HOLDOUT}")
    return job.with_overrides(keys) if keys else job


@dataclass(frozen=True)
class Rehearsal:
    """Every run has the same sites, with the same rows and secrets, as jobs on a real federation do."""

    job: Job
    dealt: Dealt
    device: str

    @classmethod
    def of(cls, job: Job, device: str) -> Rehearsal:
        return cls(job := as_deployed(job), deal(job), device)

    @functools.cached_property
    def _rows(self) -> dict[str, Rows]:
        rows = {site: Rows.of(raw, self.dealt.job) for site, raw in self.dealt.sites.items()}
        return with_secret(rows, self.job) if self.job.data.text else rows

    @functools.cached_property
    def run(self) -> Recording:
        return self._recorded(self.job.seed, self._rows, _ROOM)

    def rerun(self, number: int) -> Recording:
        log.info("Run %d, with another seed.", number + 1)
        with quietly():
            return self._recorded(seed_for(self.job.seed, "rerun", number) % 2**31, self._rows, _ROOM // 4)

    def neighbours(self, effort: float) -> Callable[[], Sequence[Neighbour]]:
        """They are run when they are first asked for."""
        count = max(2, round(_LEFT_OUT * math.sqrt(effort)))
        return functools.cache(lambda: [found for at in range(count) if (found := self._neighbour(at))])

    def _neighbour(self, number: int) -> Neighbour | None:
        """None if the job does not run without that person, such as the last of a class."""
        trace = self.run.traces[0]
        site = sorted(trace.sites)[number % len(trace.sites)]
        keys, own = content_keys(trace.sites[site].raw), self._rows[site]
        person = stream(self.job.seed, "left out", number).choice(keys)
        rest = replace(own, train=own.train.take(content_keys(own.train) != person))
        with quietly(), suppress(InputError, RunError):
            run = self._recorded(self.job.seed, self._rows | {site: rest}, _ROOM, rounds=1)
            return Neighbour(
                run, site, torch.from_numpy(np.flatnonzero(keys == person)) + trace.places[site].start
            )
        return None

    def _recorded(
        self, seed: int, rows: Mapping[str, Rows], room: int, rounds: float = math.inf
    ) -> Recording:
        job = self.dealt.job.model_copy(update={"seed": seed})
        stage = Simulation.dealt_to(replace(self.dealt, job=job), self.device, role=Witness)
        recorder = Recorder(self._test(), room)
        for name, site in stage.sites.items():
            assert isinstance(site, Witness)
            site.recorder, site.secret = recorder, seeded_secret(self.job, name)
            site.given(rows[name])
            recorder.sites[name] = site
        result, files = _played(stage, recorder, rounds)
        sites = recorder.sites
        texts: dict[str | None, bytes] = {name: site.readable() for name, site in sites.items() if result}
        texts[None] = b"\n".join([*files, *(text.encode() for site in sites.values() for text in site.said)])
        trained = {name: site.rows for name, site in sites.items()}
        traces, losses = list(recorder.traces.values()), dict(_losses(recorder))
        return Recording(job, trained, recorder.unseen(), traces, texts, result.get("privacy", {}), losses)

    def _test(self) -> RawData | None:
        if (test := self.dealt.test) is None:
            return None
        return test.take(np.sort(stream(self.job.seed, "others").permutation(len(test))[:_MOST_OTHERS]))


def _played(stage: Simulation, recorder: Recorder, rounds: float) -> tuple[dict[str, Any], list[bytes]]:
    """The result, and the files of the server's folder. Neither, if it is cut short after some `rounds`."""

    def check() -> None:
        if recorder.round > rounds:
            raise _SeenEnough

    env = replace(stage.env, publish=leave_report) if rounds == math.inf else stage.env
    with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]):
        try:
            with run_folder(Path(scratch, "run"), stage.job, "simulate") as folder:
                result = run_job(
                    stage.job, env, folder, lambda run: analysis_of(run).carry_out(lambda line: None), check
                )
        except _SeenEnough:
            return {}, []
        except RunError as error:
            raise next((site.mistake for site in stage.sites.values() if site.mistake), error) from None
        return result, [path.read_bytes() for path in Path(scratch).rglob("*") if path.is_file()]


def _losses(recorder: Recorder) -> Iterator[tuple[str | None, Losses]]:
    """Of the final model, on one row of each person whom a site trained on, and then on the others."""
    if not (ended := [site for site in recorder.sites.values() if site.finished]):
        return
    site, trace = ended[0], recorder.trace_at(ended[0])
    assert site.finished is not None
    module, loss = site.module(site.finished), site.briefing.task.training_loss()

    def on(samples: Samples, kept: Tensor | slice = slice(None)) -> Losses:
        losses = [loss.rows(z, y) for _, z, y in outputs_in_batches(module, samples, loss.outputs)]
        classes, task = samples.y if trace.schema.classes else torch.zeros(len(samples)), site.briefing.task
        said = task.predicted(module, samples) if isinstance(task, Generation) else iter(())
        return Losses(torch.cat(losses).double()[kept], classes[kept], tuple(islice(said, _MOST_ASKED)))

    for name, own in trace.sites.items():
        if len(own.samples):
            yield name, on(own.samples, torch.from_numpy(first_visits(own.raw)))
    yield None, on(trace.others)


@contextmanager
def quietly() -> Iterator[None]:
    """A further run would only say again what the first has said."""
    logger = logging.getLogger("unskew")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
