"""A site's tallies of some rows, as they may leave it: under the guard, with no one person showing."""

from __future__ import annotations

import hashlib
import json
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.census.guarded.figures import Blur, People
from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.job.settle import MOST_SCORES
from unskew.job.tasks import DISCLOSED
from unskew.models.checks.first_run import INPUT, placement
from unskew.secagg.blind.counts import FIVE
from unskew.secagg.secret import Secret
from unskew.sums.query import Context, TrainingContext
from unskew.sums.share import Share
from unskew.tasks.covered import cover_of
from unskew.tasks.task import Task

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData

PLENTY = 3 * FIVE  # people that a sum is expected to have, so that it surely has five
SOLVABLE = 50  # people; fewer could be solved for from the last scores of all the jobs that a site allows
TOO_FEW = (
    f"the sites hold back too few people for a score, which takes {FIVE} at a site or {PLENTY} in all. Raise"
    " data.holdout, or give data.test"
)


def blur_for(site: SiteData, rows: RawData, sites: int | None = None) -> Blur:
    """The noise is shared out among so many `sites`; by default among all that the census counted."""
    sites = sites or site.briefing.plan.facts.sites
    return Blur(site.noise_secret.branch(f"scores {len(rows)}"), People.of(rows), sites)


def expected_people(site: SiteData, part: float) -> float:
    """In a `part` of all sites' training rows, if their people have as many rows each as here."""
    own = site.rows.train
    return part * site.briefing.plan.facts.rows * People.of(own).total(len(own)) / len(own)


def held_part(context: Context) -> float:
    """Held-back rows for each training row."""
    return context.job.data.holdout / (1 - context.job.data.holdout)


def expects_too_few(context: TrainingContext) -> bool:
    """Whether the held-back rows will hardly be scored, even if each is another person."""
    facts, job = context.plan.facts, context.job
    held = held_part(context) * facts.rows
    return job.is_guarded and not job.guarantee and held < min(PLENTY, FIVE * facts.sites)


def covered(site: SiteData, values: NDArray[Any], rows: RawData, part: float = 0.0) -> Share:
    """Fewer than five people's `rows` go only into a sum that has plenty of others: a `part` of all rows."""
    if not site.job.is_guarded:
        return Share(values)
    is_hidden = People.of(rows).total(len(rows)) >= FIVE or (part and expected_people(site, part) >= PLENTY)
    return Share(values if is_hidden else np.zeros_like(values), covered=True)


def jittered(site: SiteData, model: nn.Module, held: Samples, mark: str = "final") -> nn.Module:
    """With noise on its outputs, about one person's worth in a sum over the held-back rows.

    Exact sums under many models are equations that can be solved for the rows. The last model's stay exact.
    """
    if not (level := _jitter(site, mark)):
        return model
    task = site.briefing.task
    error = math.sqrt(2 * task.score(model, held)["loss"]) if task.name == "regression" else None
    noisy = nn.Sequential(model, _Jitter(site.noise_secret, level, error))
    setattr(noisy, INPUT, placement(model)[1])
    return noisy


class _Jitter(nn.Module):
    """In proportion to a regression's `error`, or else to each row's outputs."""

    def __init__(self, secret: Secret, level: float, error: float | None) -> None:
        super().__init__()
        self._secret, self._level, self._error = secret, level, error

    def forward(self, outputs: Tensor) -> Tensor:
        drawn_for = hashlib.sha256(outputs.cpu().float().numpy().tobytes()).hexdigest()
        noise = torch.from_numpy(self._secret.normal(f"outputs {drawn_for}", outputs.numel())).float()
        size = self._error or outputs.square().mean(-1, keepdim=True).sqrt().clamp(min=1)
        return outputs + self._level * size * noise.reshape(outputs.shape).to(outputs)


def _jitter(site: SiteData, mark: str) -> float:
    """It grows where the same people are scored more often. Other tasks have one sum, of far wider rows."""
    job, rows = site.job, site.held_rows
    if job.guarantee or not (job.is_guarded and DISCLOSED[job.data.task_name].report and len(rows)):
        return 0.0
    people = max(People.of(rows).total(len(rows)), expected_people(site, held_part(site.briefing)))
    jobs = site.scored.times if people < SOLVABLE else 1
    if mark in ("final", str(site.briefing.plan.round_count())):
        return math.sqrt((jobs - 1) / people)
    if mark not in (marks := json.loads(site.store.get("marks", b"[]"))):
        site.store["marks"] = json.dumps(marks := [*marks, mark]).encode()
    return math.sqrt(jobs / people) * max(1.0, int(marks.index(mark)) / MOST_SCORES)


def held_tallies(site: SiteData, task: Task, model: nn.Module, samples: Samples) -> tuple[NDArray[Any], ...]:
    """The task's and that of the job's own metrics, of the held-back rows."""
    if not site.job.is_guarded:
        return task.tallies(model, samples)
    return cover_of(task).tallies(model, samples, blur_for(site, site.held_rows))


def restored(context: Context, task: Task, total: NDArray[Any]) -> NDArray[Any]:
    return cover_of(task).restored(total) if context.job.is_guarded else total
