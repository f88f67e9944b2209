"""How a model does on rows that it has not learnt."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.base.wording import joined
from unskew.dp.charges import CHARGES
from unskew.dp.units import one_row_each
from unskew.job.models import tries_models
from unskew.job.tasks import disclosed_by
from unskew.queries.scoring import (
    PLENTY,
    blur_for,
    covered,
    expected_people,
    held_part,
    held_tallies,
    jittered,
    restored,
)
from unskew.secagg.roster import SumFailed
from unskew.strategies.rounds.boosting import trivial_outputs
from unskew.sums.layouts import Reals, Whole
from unskew.sums.query import Context, Query, Total, digest
from unskew.sums.share import Share
from unskew.tasks import task_of, verdict
from unskew.tasks.own import METRIC_WORDS, metric_scores
from unskew.tasks.task import outputs_in_batches

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData
    from unskew.job.prospect import Prospect

T = TypeVar("T")


class OfModel(Query[T], Generic[T]):
    params: Tensor
    buffers: Tensor

    def module(self, site: SiteData) -> nn.Module:
        return site.briefing.model.write(self.params, self.buffers)


class HeldBack(OfModel[dict[str, Any]]):
    mark: str  # the round, or "final"

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return run.job.holds_back and bool(run.methods)

    @property
    def purpose(self) -> str:
        return f"{self.name()}/{self.mark}"


class Scores(HeldBack):
    """Only over all the census's sites: two confusion matrices would give a missing site's classes away."""

    kind = "evaluate.scores"

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        yield disclosed_by(run.job.data.task_name, guarded=run.job.is_guarded).scores
        if metrics := run.job.model.metrics:
            yield f"their pooled {joined(list(metrics))}, as the job's own code computes it"

    def layout(self, context: Context) -> Whole:
        task = context.training.task
        return Whole(task.routine_length + task.own.tally_length)

    def share(self, site: SiteData) -> Share:
        model = jittered(site, self.module(site), site.held, self.mark)
        tally, own = held_tallies(site, task := site.briefing.task, model, site.held)
        return covered(
            site, np.append(tally[: task.routine_length], own), site.held_rows, held_part(site.briefing)
        )

    def read(self, total: Total, context: Context) -> dict[str, Any]:
        usual, own = np.split(total.values, [(task := context.training.task).routine_length])
        if np.append(usual := restored(context, task, usual), own).min() < 0:
            raise SumFailed(self.purpose, "a count is negative, and the masks hide whose")
        return task.scores(usual) | task.own.scores(own) | {"scored_on": "the sites' held-back rows"}


class Hits(HeldBack):
    """One score, which is all that may be summed while some sites are missing."""

    kind = "evaluate.hits"

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        return []  # a part of the scores

    def layout(self, context: Context) -> Whole:
        return Whole(2)

    def share(self, site: SiteData) -> Share:
        task = site.briefing.task
        model = jittered(site, self.module(site), site.held, self.mark)
        return covered(site, task.short_tally(task.tally(model, site.held)), site.held_rows)

    def read(self, total: Total, context: Context) -> dict[str, Any]:
        task, sites = context.training.task, context.training.plan.facts.sites
        if (found := task.short_scores(total.values)) is None:
            raise SumFailed(self.purpose, "the total is impossible, and the masks hide whose part is wrong")
        lacking = "by class" if task.name == "classification" else "in detail"
        where = f"the held-back rows of {len(total.sites)} of {sites} sites, so with no scores {lacking}"
        return task.unscored() | found | {"scored_on": where}


class NoisyScores(HeldBack):
    kind, reveals, per_unit = "evaluate.noisy_scores", CHARGES["scores"].what, True

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return super().is_asked(run) and run.job.guarantee is not None

    @classmethod
    def charge(cls) -> str:
        return "scores"

    def bound(self, context: Context) -> float:
        return 1.0

    def terms(self) -> bytes:
        """The same model gets the same answer, under any mark."""
        return digest([self.params, self.buffers]).hex().encode()

    def layout(self, context: Context) -> Reals:
        return Reals(context.training.task.bounded_tally().length)

    def share(self, site: SiteData) -> Share:
        held, bounded, releases = site.held, site.briefing.task.bounded_tally(), site.releases
        rows = site.held_rows
        chosen = one_row_each(rows, releases.guarantee.unit, releases.secret.branch("held"))
        counts = torch.zeros(len(held), dtype=torch.bool).index_fill_(0, torch.from_numpy(chosen), True)
        tally = np.zeros(bounded.length)
        for some, logits, y in outputs_in_batches(self.module(site), held):
            tally += bounded.tally(logits[counts[some]], y[counts[some]])
        return Share(tally)

    def read(self, total: Total, context: Context) -> dict[str, Any]:
        task = context.training.task
        if not (found := task.bounded_tally().scores(total.values, total.noise)):
            return task.unscored() | {"scored_on": "nothing: too few held-back rows for the noise"}
        return task.unscored() | found | {"scored_on": "the sites' held-back rows, with noise"}


class TrialLosses(OfModel[Total]):
    """How one of the models that `auto` tries does on the validation rows."""

    kind = "evaluate.verdict"
    reveals: ClassVar[str] = (
        "for the model auto: all this for each model it tries, and its loss on 16 sets of validation rows"
        " (up to eight times a model)"
    )

    model: str

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return tries_models(run.job)

    @property
    def purpose(self) -> str:
        return f"verdict/{self.model}"

    def layout(self, context: Context) -> Whole:
        return Whole(verdict.LENGTH)

    def share(self, site: SiteData) -> Share:
        rows, plan, schema = site.usable(site.rows.train), site.briefing.plan, site.briefing.schema
        validation = verdict.validation_split(rows, site.job.data.validation, site.job.seed)[1]
        loss, start = site.worker.loss_for(None), trivial_outputs(plan, schema)
        sums = verdict.verdict_sums(self.module(site), loss, start, schema, rows, validation)
        part = site.job.data.validation / (1 - site.job.data.validation)  # a trial's rows lack them
        if site.job.is_guarded:
            count = int(expected_people(site, part) // PLENTY)
            sums = verdict.folded(sums, count, blur_for(site, rows), start)
        return covered(site, sums, validation, part)

    def read(self, total: Total, context: Context) -> Total:
        return total


class ValidationScores(Query[tuple[dict[str, Any], NDArray[Any]]]):
    """Of a finished model on all the rows, from the tally that each site has kept. It is a job of its own."""

    kind = "evaluate.validation"

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return False

    def layout(self, context: Context) -> Whole:
        return Whole(task_of(context.schema).tally_length + METRIC_WORDS * len(context.job.model.metrics))

    def share(self, site: SiteData) -> Share:
        return replace(site.held_for(self.purpose), covered=True)

    def read(self, total: Total, context: Context) -> tuple[dict[str, Any], NDArray[Any]]:
        """The scores, and the task's tally."""
        usual, own = np.split(total.values, [(task := task_of(context.schema)).tally_length])
        tally = restored(context, task, usual)
        return task.scores(tally) | metric_scores(context.job.model.metrics, own), tally
