"""Recalibrating a regression's network by a curve of three numbers.

Under noise a network ranks rows well, but its outputs stay too near the mean, most of all in a long tail.
The curve is a line, or bends like an exponential. It is fitted to the mean targets of rows with like outputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import torch

from unskew.census.guarded.figures import Blur, Floats, People
from unskew.data.schema import Calibration
from unskew.queries.scores import OfModel
from unskew.queries.scoring import blur_for, covered, held_part
from unskew.secagg.blind.counts import FIVE
from unskew.secagg.roster import SumFailed
from unskew.sums.layouts import Reals
from unskew.sums.query import Context, Total
from unskew.sums.share import Share
from unskew.tasks.covered.cover import Rows
from unskew.tasks.regression import PREDICTED, bent
from unskew.tasks.study import thinned
from unskew.tasks.task import all_outputs

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData
    from unskew.job.prospect import Prospect

_BENDS = np.arange(1, 15) / 10  # in deviations of the output, either way
_MOST_GROUPS = 20  # at a site, but for the finer ones at the ends
_EVIDENCE = 8.0  # what the line, and then the bend, must take off the squared error, in rows' worth
_UNCHECKED = 0.1  # the share of it that they must take off, where no rows are held back
_FEWEST_BANDS = 4


class OutputBands(NamedTuple):
    """Sums by band of the output."""

    rows: Floats
    outputs: Floats
    targets: Floats
    squares: Floats  # of the targets, about their group's mean

    @classmethod
    def of(cls, outputs: Floats, targets: Floats, blur: Blur) -> OutputBands:
        """Each group's sums have as much noise as its usual person adds, or half of what any does."""
        sums = np.zeros((4, PREDICTED.count))
        for group in _groups(outputs, blur.people):
            pair = np.stack([outputs[group], targets[group]])
            strays = pair - pair.mean(1, keepdims=True)
            owners = group if (codes := blur.people.codes) is None else codes[group]
            each = np.stack([np.bincount(np.unique(owners, return_inverse=True)[1], own) for own in strays])
            worth = np.maximum(each.std(1), abs(each).max(1) / 2)
            noise = blur.normal("curve", pair.sum(1), 3)
            output, target = pair.sum(1) + noise[:2] * worth
            squares = strays[1] @ strays[1] * math.exp(noise[2] / 2)
            band = int(PREDICTED.of(torch.tensor(output / len(group))))
            sums[:, band] += len(group), output, target, squares
        return cls(*sums)

    def means(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Of the bands that have rows: their number, and their mean output, target and square."""
        rows, *sums = (own[self.rows >= 1] for own in self)
        return rows, sums[0] / rows, sums[1] / rows, (sums[2] / rows).clip(min=1e-12)

    def error(self, calibration: Calibration | None) -> float:
        rows, outputs, targets, squares = self.means()
        return float(rows @ ((_answers(outputs, calibration) - targets) ** 2 + squares))

    def speak_against(self, calibration: Calibration) -> bool:
        """Whether it adds more to their error than chance would."""
        rows, outputs, _, squares = self.means()
        chance = 2 * math.sqrt(rows @ ((_answers(outputs, calibration) - outputs) ** 2 * squares))
        return self.error(calibration) > self.error(None) + chance

    def curves(self) -> Iterator[Calibration]:
        rows, outputs, targets, _ = self.means()
        deviation = math.sqrt(np.cov(outputs, aweights=rows, ddof=0))
        ends = round(float(outputs.min()), 4), round(float(outputs.max()), 4)
        for rate in (np.array([0, *_BENDS, *-_BENDS]) / deviation).round(4).tolist():
            bend = (rate, *ends) if rate else None
            if abs(rate) * max(map(abs, ends)) < 30:
                curve = bent(torch.from_numpy(outputs), bend).numpy()
                scale, shift = np.polyfit(curve, targets, 1, w=np.sqrt(rows)).round(6).tolist()
                if 0.01 <= scale <= 100 and abs(shift) <= 200:
                    yield Calibration(scale=scale, shift=(shift,), bend=bend, fitted_on="training")


def _answers(outputs: Floats, calibration: Calibration | None) -> Floats:
    if calibration is None:
        return outputs
    curve = bent(torch.from_numpy(outputs), calibration.bend).numpy()
    return np.asarray(calibration.scale * curve + calibration.shift[0])


def _groups(outputs: Floats, people: People) -> Iterator[Rows]:
    """Runs of like outputs with five people or more. They double in size from either end."""
    if people.total(len(outputs)) < FIVE:
        return
    ranked, start = outputs.argsort(kind="stable"), 0
    persons = ranked if people.codes is None else people.codes[ranked]

    def has_five(some: Rows) -> bool:
        return len(np.unique(some)) >= FIVE

    while left := len(ranked) - start:
        size = max(FIVE, min(start, left // 2, len(ranked) // _MOST_GROUPS))
        while not has_five(persons[start : start + size]):
            size += 1
        size = size if has_five(persons[start + size :]) else left
        yield ranked[start : start + size]
        start += size


def fitted(training: OutputBands, held: OutputBands) -> Calibration | None:
    """The training rows choose the curve. The others find out a network that has learnt their noise."""
    if len(training.means()[0]) < _FEWEST_BANDS:
        return None
    plain = training.error(None)
    toll = _EVIDENCE * plain / training.rows.sum()

    def cost(curve: Calibration | None) -> float:
        return training.error(curve) + (toll * (1 + bool(curve.bend)) if curve else 0)

    if (best := min([None, *training.curves()], key=cost)) is None:
        return None
    is_sound = not held.speak_against(best) if held.rows.any() else cost(best) < (1 - _UNCHECKED) * plain
    return best if is_sound else None


class CurveSums(OfModel[Calibration | None]):
    kind = "evaluate.curve"
    reveals: ClassVar[str] = (
        "to calibrate a network for a number, with noise: the mean and spread of the training and the"
        " held-back rows' targets by band of its output, made of groups of five people or more"
    )

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        """A line stays one, trees' leaves are means already, and a job's own loss may not want the mean."""
        job, is_plain = run.job, any(not method.has_liars for method in run.methods)
        is_network = job.model.name not in ("linear", "trees") and not job.model.loss
        return job.data.task_name == "regression" and job.is_guarded and is_network and is_plain

    @property
    def purpose(self) -> str:
        return f"{self.name()}/final"

    def layout(self, context: Context) -> Reals:
        return Reals(2 * len(OutputBands._fields) * PREDICTED.count)

    def share(self, site: SiteData) -> Share:
        schema, sums = site.briefing.schema, list[Floats]()
        wanted = 50_000 if schema.columns and not schema.files else 4000
        parts = (
            (site.fitting[0], site.worker.samples, 1.0),
            (site.held_rows, site.held, held_part(site.briefing)),
        )
        for rows, samples, part in parts:
            some = thinned(len(rows), wanted / max(part * site.briefing.plan.facts.rows, 1)).sort().values
            outputs = all_outputs(self.module(site), samples.only(some), 1)[:, 0].nan_to_num(0.0, 0.0, 0.0)
            targets = samples.y[some, 0].double().cpu().numpy() if len(some) else np.zeros(0)
            sums += OutputBands.of(outputs.numpy(), targets, blur_for(site, rows.take(some.numpy())))
        return covered(site, np.concatenate(sums), site.fitting[0])

    def read(self, total: Total, context: Context) -> Calibration | None:
        training, held = (OutputBands(*own) for own in total.values.reshape(2, len(OutputBands._fields), -1))
        if min(training.rows.min(), held.rows.min()) < 0:
            raise SumFailed(self.purpose, "a count is negative, and the masks hide whose")
        return fitted(training, held)
