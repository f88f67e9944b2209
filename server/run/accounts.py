"""A run's accounts: bytes, round trips, seconds and rejections."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from unskew.base.text import listed, printable

log = logging.getLogger(__name__)


@dataclass
class Accounts:
    bytes_up: int = 0
    bytes_down: int = 0
    exchanges: int = 0  # round trips, of every kind
    seconds: float = 0.0
    rejected: Counter[str] = field(default_factory=Counter)
    rejected_now: dict[str, str] = field(default_factory=dict)  # in this round, with the first cause
    late_now: set[str] = field(default_factory=set)
    causes: dict[str, str] = field(default_factory=dict)  # why each site failed, since the last useful round

    @property
    def sent(self) -> int:
        return self.bytes_up + self.bytes_down

    def reject(self, site: str, reason: str) -> None:
        self.causes[site] = reason = printable(reason, 400)
        if site not in self.rejected_now:
            self.rejected_now[site] = reason
            self.rejected[site] += 1
            count = self.rejected[site]
            if count <= 3 or count & (count - 1) == 0:  # a liar in a step-wise run fails thousands of times
                log.warning(
                    "Rejected %s%s: %s.", site, f" ({count} times)" if count > 1 else "", reason.rstrip(".")
                )

    def of_round(self) -> dict[str, Any]:
        """The keys of the round's line in the metrics; none if all went well."""
        causes = dict(sorted(self.rejected_now.items()))
        keys = {"rejected": list(causes), "causes": causes, "late": sorted(self.late_now)}
        return {key: who for key, who in keys.items() if who}

    def explain(self, said: str = "") -> str:
        """Why sites failed, less what has been `said`."""
        by_cause: dict[str, list[str]] = {}
        for site, cause in sorted(self.causes.items()):
            if f"{site} was rejected: {cause}" not in said:
                by_cause.setdefault(cause, []).append(site)
        return "; ".join(
            f"{listed(sites)}: {cause.rstrip('.')}" for cause, sites in list(by_cause.items())[:5]
        )

    def totals(self) -> dict[str, Any]:
        seconds, rejected = round(self.seconds, 3), dict(self.rejected)
        return {
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
            "exchanges": self.exchanges,
            "seconds": seconds,
            "rejected": rejected,
        }

    @staticmethod
    def side_by_side(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """The totals of all, from those of each."""
        found = {key: sum(part[key] for part in parts) for key in ("bytes_up", "bytes_down", "exchanges")}
        rejected = sum((Counter(part["rejected"]) for part in parts), Counter[str]())
        return found | {"seconds": max(part["seconds"] for part in parts), "rejected": dict(rejected)}

    def restore(self, totals: dict[str, Any]) -> None:
        """Go on from these, unless it has run for a while, and further."""
        if self.seconds and totals["exchanges"] < self.exchanges:
            return
        self.bytes_up, self.bytes_down, self.seconds = (
            totals["bytes_up"],
            totals["bytes_down"],
            totals["seconds"],
        )
        self.exchanges = totals["exchanges"]
        self.rejected = Counter(totals["rejected"])
