"""Noticing a site for which the others wait in every round."""

from __future__ import annotations

import logging
import statistics
from collections import defaultdict

from unskew.base.text import printable

log = logging.getLogger(__name__)

TIMES_SLOWER = 2.0  # than the median of the others
LEAST_ROUNDS = 2  # in a row; a site's first may be spent warming up
LEAST_SECONDS = 3.0  # lost to it in those rounds


class Stragglers:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)  # of this round
        self._streaks: dict[str, tuple[int, float, float]] = {}  # rounds, its seconds, and the others'
        self._named: set[str] = set()

    def note(self, site: str, seconds: float) -> None:
        self._seconds[site] += seconds

    def end_round(self) -> None:
        seconds, self._seconds = self._seconds, defaultdict(float)
        if len(seconds) < 2:
            return
        usual = statistics.median(sorted(seconds.values())[:-1])
        for site, own in seconds.items():
            rounds, its, others = self._streaks.pop(site, (0, 0.0, 0.0))
            if own > TIMES_SLOWER * usual and site not in self._named:
                self._judge(site, rounds + 1, its + own, others + usual)

    def _judge(self, site: str, rounds: int, its: float, others: float) -> None:
        self._streaks[site] = rounds, its, others
        if rounds >= LEAST_ROUNDS and its - others >= LEAST_SECONDS:
            self._named.add(site)
            log.info(
                "%s is slow, and holds up the others: it takes %.2f s a round, and they take %.2f s. To go on"
                " without it, restart with federation.quorum and a shorter federation.deadline.",
                *(printable(site), its / rounds, others / rounds),
            )
