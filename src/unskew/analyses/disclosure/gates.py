"""Whether enough people stand behind each of some figures, asked blindly (see `secagg.blind.thresholds`).

The server shows a gate's tickets with its next request, and a site gives an exact figure only for the cells
whose tickets are right.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from unskew.analyses.statistic import IntField, Sites, Statistic
from unskew.analyses.study import ENOUGH, LEAST, CohortRows, Ints, Mask, StudyContext
from unskew.errors import BadMessage
from unskew.secagg.blind.thresholds import Range as Range
from unskew.secagg.blind.thresholds import Thresholds

FEW: Range = (1, LEAST - 1)
UNDER_FIVE: Range = (0, LEAST - 1)
UNDER_TWENTY: Range = (0, ENOUGH - 1)


class Gate(Statistic[Ints]):
    """Cells, each with a range that its count must not be in. The total gives a ticket for each, or 0."""

    reveals = "whether enough people stand behind each figure, as a yes or no that hides their number"
    is_whole = True

    def barred(self, study: StudyContext) -> Sequence[Range]:
        raise NotImplementedError

    def counts(self, cohort: CohortRows) -> Sequence[int] | Ints:
        """This site's people in each cell."""
        raise NotImplementedError

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return (self._thresholds(study).length,)

    def values(self, cohort: CohortRows) -> Ints:
        seat, thresholds = cohort.seat, self._thresholds(cohort.study)
        place = seat.roster.index(seat.name)
        return thresholds.share(self.counts(cohort), seat.shared(self.digest), place, len(seat.roster))

    def meaning(self, total: Ints, study: StudyContext) -> Ints:
        return self._thresholds(study).tickets(total)

    def true_tickets(self, cohort: CohortRows) -> Ints:
        return self._thresholds(cohort.study).true_tickets(cohort.seat.shared(self.digest))

    def _thresholds(self, study: StudyContext) -> Thresholds:
        """Without the guard, only 0 is ever barred."""
        return Thresholds.barring([(low, high * study.guarded) for low, high in self.barred(study)])


G = TypeVar("G", bound=Gate)


class Passed(BaseModel, Generic[G]):
    """A gate that was asked, with the tickets that came of it."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)

    gate: G
    tickets: IntField

    @property
    def cells(self) -> Mask:
        """Which have passed, on the server's word."""
        return np.asarray(self.tickets != 0)

    def checked(self, cohort: CohortRows) -> Mask:
        """The same, at a site."""
        true = cohort.kept(("tickets", self.gate.digest), lambda: self.gate.true_tickets(cohort))
        if self.tickets.shape != true.shape or (self.tickets != true)[self.cells].any():
            raise BadMessage("the server has no proof that enough people stand behind a figure")
        return self.cells


def ask(sites: Sites, gate: G) -> Passed[G]:
    passed: type[Passed[G]] = Passed.__class_getitem__(type(gate))  # type: ignore[assignment]
    return passed(gate=gate, tickets=sites.sum(gate))


def require(passed: Mask | np.bool_ | bool) -> None:
    if not np.all(passed):
        raise BadMessage("the server asked for a figure that too few people stand behind")


def nobody(sites: int) -> Range:
    """For a cell that must be empty. Each site counts 1 if it has anybody there."""
    return 1, sites
