"""Refitting a survival model's baseline hazard, together with the scale of its output.

Training takes the federation's hazard for the baseline. That falls as the frail die, whereas each row's own
does not, so the model learns hazard ratios that are too near 1. Cox's model with the output as its one
covariate sets both right, and Newton's method finds it from a few sums for each interval of time.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from unskew.base.rng import stream
from unskew.census.guarded.figures import UNIT, Blur, Floats, People
from unskew.data.schema import Calibration
from unskew.data.targets.survival import EventTime
from unskew.queries.scores import OfModel
from unskew.queries.scoring import blur_for, covered
from unskew.queries.study import calibrated
from unskew.secagg.blind.counts import FIVE
from unskew.secagg.roster import SumFailed
from unskew.sums.layouts import Reals
from unskew.sums.query import Context, Total
from unskew.sums.share import Share
from unskew.tasks import task_of
from unskew.tasks.study import thinned
from unskew.tasks.survival import MOST_EXPECTED, HazardLoss, Survival
from unskew.tasks.task import all_outputs

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData
    from unskew.job.prospect import Prospect

STEPS = 4
ALONE = 20  # people behind sums that no mask hides, under the guard

_EVENTS = 20  # in an interval, so that five people are behind each, and noise is small beside them
_LEAST_RISE = 1e-3  # of the cumulative hazard, for an interval's sums to tell anything
_WORTH = 0.5  # of the usual noise, as in the census
_SCALES = 0.25, 4.0


def knots(target: EventTime) -> Floats:
    """The ends of the intervals. The first is the moment 0, at which times in whole units have events."""
    stride = math.ceil(len(target.ends) / max(1, target.events // _EVENTS))
    return np.array([0.0, *target.ends[::-stride][::-1]])


def _rises(task: Survival) -> Floats:
    return np.diff(task.expected(knots(task.target)), prepend=0.0).clip(min=_LEAST_RISE)


class RiskSums(NamedTuple):
    events: Floats  # [intervals]
    expected: Floats  # [3, intervals]: the events expected, times the output's powers from 0 to 2
    overall: Floats  # the events' outputs; training's slope, and times the output; its curvature, likewise

    @classmethod
    def of(cls, task: Survival, outputs: Tensor, y: Tensor, blur: Blur | None) -> RiskSums:
        raw = outputs.nan_to_num(0.0).clamp(-20, 20)
        risks, (times, ended) = task.answers(raw)[:, 0].numpy(), y[:, :2].double().numpy().T
        passed = _passed(task, risks, times, ended == 1)
        # A row is followed only until so many events are expected of it, so that no one row rules a sum.
        running = (risks[:, None] * _rises(task) * passed).cumsum(1)
        expected = np.diff(running.clip(max=MOST_EXPECTED), prepend=0.0)
        counts = (ended == 1) & (running[:, -1] <= MOST_EXPECTED) & (times <= task.target.ends[-1])
        events = np.bincount((passed[counts, 1:] > 0).sum(1), minlength=passed.shape[1]).astype(np.float64)
        powers, loss = raw.numpy().T ** np.arange(3)[:, None], HazardLoss()
        trained = (powers[:2] @ own[:, 0].numpy() for own in (loss.slope(raw, y, 1), loss.curvature(raw, y)))
        sums = cls(events, powers @ expected, np.concatenate([[powers[1] @ counts], *trained]))
        return sums._blurred(blur, expected.max(0, initial=0.0).clip(max=1)) if blur else sums

    def _blurred(self, blur: Blur, largest: Floats) -> RiskSums:
        exact = np.concatenate([self.events, self.expected[0], self.overall])
        worth = _WORTH * np.concatenate([np.ones_like(largest), largest, np.ones_like(self.overall)])
        noisy = np.array(blur.counts("baseline", exact, worth)) / UNIT
        events, expected, overall = np.split(noisy, [len(largest), 2 * len(largest)])
        return RiskSums(events, self.expected * expected / self.expected[0].clip(min=1e-12), overall)

    @classmethod
    def withstanding(cls, liars: int, sites: Sequence[RiskSums]) -> RiskSums:
        """The total, with the `liars` highest and lowest of each figure drawn in to the next.

        The figures are what a site saw beyond what was expected, which is nothing at any honest site once the
        fit is right, whatever its rows are like.
        """
        cut = min(liars, (len(sites) - 1) // 2)

        def total(figures: Iterable[Floats]) -> Floats:
            ranked = np.sort(np.stack(list(figures)), 0)
            return np.asarray(ranked.clip(ranked[cut], ranked[-1 - cut]).sum(0))

        expected, overall = total(own.expected for own in sites), total(own.overall for own in sites)
        expected[0] = expected[0].clip(min=0) + 0.5  # an interval that only a liar may have stays as it is
        overall[0] = total(own.overall[:1] - own.expected[1].sum() for own in sites)[0] + expected[1].sum()
        return cls(expected[0] + total(own.events - own.expected[0] for own in sites), expected, overall)

    def refitted(self, task: Survival, *, rescales: bool, weights: float = math.inf) -> Calibration:
        """One step on from the task's calibration, under which these were summed.

        A model can have learnt no more noise than it has `weights`.
        """
        events = np.append(self.events[0], self.events[1:].clip(min=0.5))
        if events[0] < FIVE:
            events[:2] = 0, max(0.5, events[:2].sum())
        expected = self.expected[0].clip(min=1e-6)
        means = (self.expected[1] / expected).clip(-20, 20)
        variances = (self.expected[2] / expected - means**2).clip(0, 25)
        scale = task.calibration.scale if task.calibration else 1.0
        slope, information = self.overall[0] - events @ means, events @ variances + 1
        best, cautious = (
            scale + np.clip(own / information, -0.5, 0.5)
            for own in (slope, slope - min(self._forgone, weights))
        )
        step = float(np.clip(min(best, max(cautious, 1.0)), *_SCALES)) - scale if rescales else 0.0
        factors = events / expected / np.exp(step * means + step**2 * variances / 2)
        rises = _rises(task) * np.append(factors[0], factors[1:].clip(0.02, 20))
        baseline = np.interp((0, *task.target.ends), knots(task.target), rises.clip(max=1e3).cumsum())
        return Calibration(
            scale=round(scale + step, 6),
            shift=(0.0,),
            fitted_on="training",
            baseline=tuple(float(f"{hazard:.6g}") for hazard in baseline),
        )

    @property
    def _forgone(self) -> float:
        """What training left to gain by a larger scale. It stopped short so as not to learn noise."""
        slope, by_output, curvature, curved_output = self.overall[1:]
        return float(slope * curved_output / max(curvature, 1.0) - by_output)


def _passed(task: Survival, risks: Floats, times: Floats, ended: NDArray[np.bool_]) -> Floats:
    """[n, intervals]: how much of each a row was at risk for.

    An event that is written to a whole unit happened somewhere in the unit that ends then. Its place there
    is drawn as the model has it, so the curve is right at each whole unit, however many events are tied.
    """
    is_tied = len(np.unique(times[ended])) < ended.sum()
    unit = np.diff(np.union1d(times[ended] if is_tied else times, 0)).min(
        initial=max(times.max(initial=0), 0)
    )
    before = np.where(times > 0, task.expected((times - unit).clip(min=0)), 0.0)
    rise = (risks * (task.expected(times) - before)).clip(1e-9, 50)
    part = np.where(ended, -np.log1p(stream(0, "ties").random(len(times)) * np.expm1(-rise)) / rise, 1.0)
    edges, within = knots(task.target), times - unit * (1 - part)
    later = ((within[:, None] - edges[:-1]) / np.diff(edges)).clip(0, 1)
    return np.column_stack([np.where(times > 0, 1.0, part), later])


def _until_few_are_left(y: Tensor, few: int) -> Tensor:
    """Follow-up ends for all at that moment, so that no interval is one person's."""
    last = y[:, 0].sort().values[-few:][0]
    return torch.column_stack([y[:, 0].clamp(max=last), y[:, 1] * (y[:, 0] <= last), y[:, 2:]])


class BaselineSums(OfModel[RiskSums]):
    kind = "evaluate.baseline"
    reveals: ClassVar[str] = (
        "to refit a survival model's baseline: the training rows' pooled events and risks in up to 21"
        " intervals of time"
    )

    step: Annotated[int, Field(ge=0, le=STEPS)]
    calibration: str | None = None

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return run.job.data.task_name == "survival" and bool(run.methods)

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        has_liars = any(method.has_liars for method in run.methods)
        return [
            cls.reveals.replace("the training rows' pooled", "each site's own") if has_liars else cls.reveals
        ]

    def is_masked(self, context: Context) -> bool:
        return not context.training.plan.method.has_liars

    @property
    def purpose(self) -> str:
        return f"{self.name()}-{self.step}/final"

    def _task(self, context: Context) -> Survival:
        task = task_of(calibrated(context.training, self.calibration))
        assert isinstance(task, Survival)
        return task

    def layout(self, context: Context) -> Reals:
        return Reals(4 * len(knots(self._task(context).target)) + 5)

    def share(self, site: SiteData) -> Share:
        briefing, rows, samples = site.briefing, site.fitting[0], site.worker.samples
        wanted = 50_000 if briefing.schema.columns and not briefing.schema.files else 4000
        samples = samples.only(thinned(len(samples), wanted / briefing.plan.facts.rows))
        outputs, y, people = all_outputs(self.module(site), samples, 1), samples.y.cpu(), People.of(rows)
        blur = blur_for(site, rows, 1 if (is_bare := not self.is_masked(briefing)) else None)
        y = _until_few_are_left(y, FIVE * people.most_rows) if is_bare else y
        sums = RiskSums.of(self._task(briefing), outputs, y, blur if site.job.is_guarded else None)
        is_told = not (is_bare and site.job.is_guarded) or people.total(len(rows)) >= ALONE
        return covered(site, np.concatenate([part.ravel() for part in sums]) * is_told, rows, 1.0)

    def read(self, total: Total, context: Context) -> RiskSums:
        by_interval = total.values[:-5].reshape(4, -1)
        if abs(total.values).max() > 1e4 * context.training.plan.facts.rows:
            raise SumFailed(self.purpose, "the total is impossible, and the masks hide whose part is wrong")
        return RiskSums(by_interval[0], by_interval[1:], total.values[-5:])
