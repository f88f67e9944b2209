"""A site's tallies of some rows, as they may leave it: under the guard, with no one person showing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from unskew.census.guarded.figures import Blur, People
from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.secagg.blind.counts import FIVE
from unskew.sums.query import Context, TrainingContext
from unskew.sums.share import Share
from unskew.tasks.covered import cover_of
from unskew.tasks.task import Task

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData

PLENTY = 3 * FIVE  # people that a sum is expected to have, so that it surely has five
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


def held_tallies(site: SiteData, task: Task, model: nn.Module, samples: Samples) -> tuple[NDArray[Any], ...]:
    """The task's and that of the job's own metrics, of the held-back rows."""
    if not site.job.is_guarded:
        return task.tallies(model, samples)
    return cover_of(task).tallies(model, samples, blur_for(site, site.held_rows))


def restored(context: Context, task: Task, total: NDArray[Any]) -> NDArray[Any]:
    return cover_of(task).restored(total) if context.job.is_guarded else total
