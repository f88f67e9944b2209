"""The seam: an attack is a function of one party's view."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

from unskew.audit.finding import NotTried
from unskew.audit.recording import Trace
from unskew.audit.viewpoint import Viewpoint
from unskew.reports.audit_result import Count


class RowAttack(ABC):
    """It uses the true rows only to mark its guesses, and for the help that docs/audit.md lists."""

    name: ClassVar[str]  # in audit.json
    title: ClassVar[str]
    how: ClassVar[str]  # for a reader who is no engineer
    unit: ClassVar[str] = "row"  # what it counts

    @abstractmethod
    def __call__(self, view: Viewpoint) -> Count:
        """NotTried if it does not apply."""


class OnTrace(RowAttack):
    """It is mounted on each model that the run trained, and the worst counts."""

    def __call__(self, view: Viewpoint) -> Count:
        findings, excuses = [], []
        for trace in view.run.traces:
            try:
                findings.append(self.on(trace, view))
            except NotTried as excuse:
                excuses.append(excuse)
        if not findings:
            raise excuses[-1]
        return max(findings, key=lambda finding: finding.severity)

    @abstractmethod
    def on(self, trace: Trace, view: Viewpoint) -> Count: ...
