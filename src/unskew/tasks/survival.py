"""Survival: a row's hazard is a baseline, times the exponential of the model's one output.

Cox's partial likelihood couples rows across sites. With the census's hazard, which is constant within each
interval, the full likelihood is a sum over rows (the piecewise exponential model). That is the baseline in
training. `queries/baseline.py` then refits it, and it is kept with the calibration.

A tally has the summed loss, then the rows by bin of risk, bin of time and event.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.data.samples import Samples
from unskew.data.targets.survival import EventTime
from unskew.errors import InputError
from unskew.tasks.loss import RowLoss
from unskew.tasks.sums import (
    MAX_LOSS,
    WORDS,
    AsinhBins,
    Floats,
    Table,
    grouped,
    numbers,
    ratio,
    sections,
    summed,
    table,
)
from unskew.tasks.task import ExtraColumns, Graph, Output, OutputColumn, Task, all_outputs

log = logging.getLogger(__name__)

MOST_EXPECTED = 5.0  # events of one row; beyond it the loss is linear, so no row's gradient is larger
TIME_BINS = 64
RISKS = AsinhBins(96, 0.5, 10.0)

SECTIONS = (3 * WORDS, 2 * RISKS.count * TIME_BINS)
_MOST_PAIRS = 10**9  # that are compared one by one
_GROUPS = 3


class HazardLoss(RowLoss):
    """Half the Poisson deviance of a row's event, against the number of events expected by its time."""

    def rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        log_expected, event = _log_expected(outputs, y)[:, 0], y[:, 1].to(outputs)
        return _capped(log_expected) - event * (1 + log_expected)

    def slope(self, outputs: Tensor, y: Tensor, divisor: int) -> Tensor:
        return (self.curvature(outputs, y) - y[:, 1:2].to(outputs)) / divisor

    def curvature(self, outputs: Tensor, y: Tensor) -> Tensor:
        return _log_expected(outputs, y).exp().clamp(max=MOST_EXPECTED)


@dataclass(frozen=True)
class RefittedLoss(RowLoss):
    """The same under a refitted baseline. An event at a whole number fell in the unit that ends there."""

    expected: Callable[[Floats], Floats]

    def rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        times, event = y[:, 0].cpu().double().numpy(), y[:, 1].to(outputs)
        whole = self.expected(times).clip(min=1e-6)
        before = np.where(times % 1, whole, np.where(times > 0, self.expected((times - 1).clip(min=0)), 0))
        unit = outputs.new_tensor((1 - before / whole).clip(min=1e-9))  # its part of the hazard so far
        log_expected = outputs[:, 0] + outputs.new_tensor(np.log(whole))
        within = -torch.expm1(-unit * log_expected.clamp(-80, 80).exp())
        survived = _capped(log_expected + (1 - event * unit).clamp(min=1e-30).log())
        return survived - event * (1 - unit + (within / unit).log())


def _capped(log_expected: Tensor) -> Tensor:
    capped = log_expected.clamp(max=math.log(MOST_EXPECTED))
    return capped.exp() + MOST_EXPECTED * (log_expected - capped)


def _log_expected(outputs: Tensor, y: Tensor) -> Tensor:
    return outputs + y[:, 2:].clamp(min=1e-6).log().to(outputs)


@dataclass(frozen=True)
class Survival(Task):
    target: EventTime

    name = "survival"

    @property
    def width(self) -> int:
        return 1

    def loss(self) -> RowLoss:
        return RefittedLoss(self.expected) if self.calibration and self.calibration.baseline else HazardLoss()

    def expected(self, times: Floats) -> Floats:
        """The baseline's cumulative hazard. After the last interval, its hazard goes on."""
        if not (self.calibration and (baseline := self.calibration.baseline)):
            return self.target.expected(times)
        if len(baseline) != len(edges := (0.0, *self.target.ends)):
            raise InputError("The model's baseline hazard does not fit its intervals of time.")
        last = (baseline[-1] - baseline[-2]) / (edges[-1] - edges[-2])
        return np.asarray(np.interp(times, edges, baseline) + (times - edges[-1]).clip(min=0) * last)

    def shifts(self) -> tuple[Tensor, Tensor]:
        return torch.ones(1, dtype=torch.float64), torch.linspace(-3, 3, 25, dtype=torch.float64)

    @property
    def tally_length(self) -> int:
        return sum(SECTIONS)

    @property
    def _time_ends(self) -> Floats:
        """Of bins that hold about as many events each, if the intervals do."""
        places = np.linspace(0, len(self.target.ends), TIME_BINS + 1)[1:]
        return np.interp(places, np.arange(len(self.target.ends) + 1), (0, *self.target.ends))

    def time_bins(self, targets: Tensor) -> Tensor:
        return torch.from_numpy(np.searchsorted(self._time_ends[:-1], targets[:, 0].numpy()))

    def tally_batch(self, outputs: Tensor, targets: Tensor) -> NDArray[np.int64]:
        lost = ~outputs[:, 0].isfinite()
        losses = torch.where(lost, MAX_LOSS, self.loss().rows(self.calibrated(outputs), targets))
        risks = RISKS.of(torch.where(lost, 0.0, outputs[:, 0]))
        cells = (targets[:, 1].long() * RISKS.count + risks) * TIME_BINS + self.time_bins(targets)
        head = summed(torch.ones_like(losses), lost, losses.clamp(max=MAX_LOSS))
        return torch.cat([head, cells.bincount(minlength=SECTIONS[1])]).numpy()

    def scores(self, tally: NDArray[np.int64]) -> dict[str, Any]:
        head, cells = sections(tally, *SECTIONS)
        (rows, lost, loss), (censored, events) = numbers(head), cells.reshape(2, RISKS.count, TIME_BINS)
        return {
            "c_index": _binned_c_index(censored, events),
            "loss": ratio(loss, rows),
            "events": round(events.sum()),
            "rows": max(int(rows), 0),
            "non_finite": int(lost),
        }

    def score(self, model: nn.Module, samples: Samples) -> dict[str, Any]:
        """With the rows at hand, the C-index needs no bins."""
        outputs, y = all_outputs(model, samples, 1), samples.y
        found = self.scores(self.tally_batch(outputs, y))
        if found["events"] * found["rows"] <= _MOST_PAIRS:
            found["c_index"] = c_index(outputs[:, 0].nan_to_num(0.0).numpy(), *y[:, :2].numpy().T)
        return found

    def trivial(self, tally: NDArray[np.int64]) -> dict[str, float | None]:
        return {"c_index": 0.5}

    def tables(self, tally: NDArray[np.int64]) -> dict[str, Table]:
        """For each third of the rows by risk, the Kaplan-Meier curve and the model's mean curve."""
        censored, events = sections(tally, *SECTIONS)[1].reshape(2, RISKS.count, TIME_BINS)
        if not (rows := (censored + events).sum(1)).any():
            return {}
        risks = self.answers(torch.from_numpy(RISKS.centres)[:, None]).numpy()
        predicted = rows[:, None] * self.survival(risks, self._time_ends)
        groups, found = zip(*grouped(rows, _GROUPS, censored, events, predicted), strict=True), {}
        for number, (size, left, ended, expected) in enumerate(groups, 1):
            at_risk = (left + ended)[::-1].cumsum()[::-1]
            observed = (1 - ended / (at_risk - left / 2).clip(min=0.5)).cumprod()
            found[f"risk group {number}"] = table(
                time=self._time_ends, at_risk=at_risk, events=ended, observed=observed, model=expected / size
            )
        return found

    @property
    def names(self) -> dict[str, Any]:
        return {"times": self.target.ends}

    def answers(self, outputs: Tensor) -> Tensor:
        """Each row's hazard over the baseline."""
        return self.calibrated(outputs).clamp(-80, 80).exp()

    def survival(self, risks: Floats, times: Any) -> Floats:
        """For risks [n, 1], the chance [n, times] that the event has not happened by then."""
        return np.asarray(np.exp(-risks * self.expected(np.asarray(times, dtype=np.float64))))

    def columns(self, answers: NDArray[np.float64], asked: ExtraColumns) -> list[OutputColumn]:
        if max(asked.at, default=0) > self.target.ends[-1]:
            log.warning("No training row was followed beyond %g; later is a guess.", self.target.ends[-1])
        curves = zip(asked.at, self.survival(answers, asked.at).T, strict=True)
        return [
            OutputColumn("risk", answers[:, 0], ".7g"),
            *(OutputColumn(f"survival_{t:.15g}", s, ".6f") for t, s in curves),
        ]

    def tail(self, graph: Graph, outputs: str) -> list[Output]:
        risks = graph.op("Exp", self._calibrated_node(graph, outputs))
        hazards = graph.constant(-self.expected(np.array(self.target.ends)), np.float32)
        curves = graph.op("Exp", graph.op("Mul", risks, hazards))
        return [
            Output("risk", graph.op("Reshape", risks, graph.constant([-1], np.int64))),
            Output("survival", curves, shape=(len(self.target.ends),)),
        ]


def c_index(risks: Floats, times: Floats, events: Floats) -> float | None:
    """Harrell's. An event is compared with all who were followed longer, or censored at the same time."""
    order = np.lexsort((-events, times))
    risks, times, events = risks[order], times[order], events[order]
    ended = times[events == 1]
    ties = np.searchsorted(ended, ended, "right") - np.searchsorted(ended, ended)
    agreeing, pairs = 0.0, 0
    for risk, first in zip(risks[events == 1], np.searchsorted(times, ended) + ties, strict=True):
        later = risks[first:]
        agreeing += (np.count_nonzero(later < risk) + np.count_nonzero(later <= risk)) / 2
        pairs += len(later)
    return ratio(agreeing, pairs)


def _binned_c_index(censored: Floats, events: Floats) -> float | None:
    """From rows [risk, time]. A row that is censored in an event's own bin outlasts it half of the time."""
    rows = censored + events
    later = rows[:, ::-1].cumsum(1)[:, ::-1] - rows + censored / 2
    return ratio((events * (later.cumsum(0) - later / 2)).sum(), events.sum(0) @ later.sum(0))
