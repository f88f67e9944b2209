"""The covers of classification, of multi-label classification and of segmentation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.census.guarded.figures import UNIT, Blur, Floats
from unskew.data.samples import Samples
from unskew.secagg.blind.counts import FIVE
from unskew.tasks.classification import CONFIDENCES, FOR_REPORT, MARGINS, Classification, routine_sections
from unskew.tasks.covered.cover import Ints, ScoreCover, apportioned, groups, histogram, parts
from unskew.tasks.multi_label import MultiLabel
from unskew.tasks.sums import WORDS, summed_by


@dataclass(frozen=True)
class ClassCover(ScoreCover):
    """The matrix's diagonal carries each class's misses. The noise adds up to nothing over the classes."""

    task: Classification

    def facts(self, outputs: Tensor, targets: Tensor) -> Tensor:
        guess = self.task.decided(outputs)
        confidence = self.task.answers(outputs).nan_to_num(0.0).gather(1, guess[:, None])[:, 0]
        return torch.stack(
            [targets.double(), outputs[:, -1] - outputs[:, 0], confidence, guess == targets], 1
        )

    def hide(self, tally: Ints, facts: Floats, blur: Blur) -> None:
        width, (labels, margins, confidence, hits) = self.task.width, facts.T
        _, support, cells, bins, _, by_confidence = parts(tally, *routine_sections(width), *FOR_REPORT)
        diagonal = cells[:: width + 1 if len(cells) > width else 1]
        misses = blur.cells("misses", support - diagonal, keeps_sum=True)
        cells[:] = blur.cells("confusions", cells) * (width > 2)
        diagonal[:], support[:] = misses, blur.cells("rows", support, keeps_sum=True)
        by_confidence[:] = 0
        for label, own in enumerate(bins.reshape(2, -1) if width == 2 else ()):
            own[:] = histogram(margins, labels == label, MARGINS.edges, blur, f"margins {label}")
        for run in groups(confidence, np.flatnonzero(labels >= 0), blur.people) if width > 2 else ():
            place = min(int(confidence[run].mean() * CONFIDENCES), CONFIDENCES - 1)
            columns = map(torch.from_numpy, (np.ones(len(run)), confidence[run], hits[run]))
            by_confidence += summed_by(torch.full((len(run),), place), CONFIDENCES, *columns).numpy()

    def restored(self, total: NDArray[Any]) -> NDArray[Any]:
        tally, width = total.astype(np.float64), self.task.width
        _, support, cells, bins = parts(tally, *routine_sections(width))
        for part in support, cells, bins:
            part /= UNIT
        diagonal = cells[:: width + 1 if len(cells) > width else 1]
        if not 0 <= (errors := diagonal.sum().round()) <= (rows := support.sum().round()):
            return np.full(len(total), -1.0)
        is_noise = (np.array(self.task.counts or FIVE) < FIVE) & (
            support < FIVE
        )  # of a class that is so rare
        support[:] = apportioned(support, rows, np.where(is_noise & ~is_noise.all(), 0, np.inf))
        misses = apportioned(diagonal, errors, support)
        for label, row in enumerate(cells.reshape(width, width) if len(cells) > width else ()):
            row[:] = apportioned(row, misses[label], np.where(np.arange(width) == label, 0, np.inf))
        diagonal[:] = support - misses
        return tally


@dataclass(frozen=True)
class LabelCover(ScoreCover):
    """The noise adds up to nothing over the labels, so the micro F1 is exact."""

    task: MultiLabel

    def facts(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.cat([outputs, targets.double()], 1)

    def hide(self, tally: Ints, facts: Floats, blur: Blur) -> None:
        (_, cells, bins), (outputs, flags) = parts(tally, *self.task.lengths), np.split(facts.T, 2)
        for kind, own in enumerate(cells.reshape(-1, 4).T):
            own[:] = blur.cells(f"labels {kind}", own, keeps_sum=self.task.width > 1)
        for line, own in enumerate(bins.reshape(2 * self.task.width, -1)):
            label, flag = divmod(line, 2)
            own[:] = histogram(
                outputs[label], flags[label] == flag, self.task.bins.edges, blur, f"line {line}"
            )

    def restored(self, total: NDArray[Any]) -> NDArray[Any]:
        _, cells, bins = parts(tally := total.astype(np.float64), *self.task.lengths)
        bins /= UNIT
        for own in cells.reshape(-1, 4).T:
            own[:] = apportioned(own / UNIT, max(round(own.sum() / UNIT), 0))
        return tally


class StructureCover(ScoreCover):
    """A structure's Dice leaves out the sites at which fewer than five people have it."""

    def tallies(self, model: nn.Module, samples: Samples, blur: Blur) -> tuple[Ints, Ints]:
        total, own = self.task.tallies(model, samples)
        structures = total[5 * WORDS :].reshape(-1, 2 * WORDS)  # a sum, and its number of scans
        structures[structures[:, WORDS] <= (FIVE - 1) * blur.people.most_rows] = 0
        return total, own
