"""Who takes part in a run of the queue, and for whom it waits, going by what the sites say to its offer."""

from __future__ import annotations

import time
from collections.abc import Mapping

from unskew.base.text import listed
from unskew.errors import RunError
from unskew.job import Job
from unskew.protos.standing_pb2 import Stance
from unskew.server.run.exchange import QUIET_SECONDS, RETURN_SECONDS
from unskew.server.standing.queue import Queue, QueuedJob
from unskew.server.transport.grpc_grid import HubGrid
from unskew.server.transport.hub import Hub

_AGREED = (Stance.AGREES, Stance.STALLED)
_AWAITING = (Stance.UNAPPROVED, Stance.HELD_UP)


def invited(record: QueuedJob, hub: Hub) -> set[str]:
    """A site that is here counts, though the server's list may not have it yet."""
    everyone = record.sites or record.only or {*hub.kit.sites(), *hub.board.present()}
    return set(everyone) - hub.kit.revoked()


class Lineup:
    """It lasts until the run ends, and has a `grid` while the run has the hub. Any thread may read it."""

    def __init__(self, hub: Hub, queue: Queue, id_: str, key: str, job: Job) -> None:
        self.id, self.key, self.job = id_, key, job
        self.grid: HubGrid | None = None
        self.sites: tuple[str, ...] = queue[id_].sites  # empty while that is open
        self._hub, self._queue = hub, queue
        self._next_attempt = 0.0

    @property
    def has_started(self) -> bool:
        return self._queue[self.id].running == self.key

    @property
    def needed(self) -> int:
        """How many of its sites a run that has started cannot do without."""
        terms = self.job.federation
        least = terms.quorum or terms.sites or len(self.sites) - self.job.method.tolerate
        return min(least, len(set(self.sites) - self._hub.kit.revoked()))

    def settle(self) -> bool:
        """Choose the sites, until the run starts. Returns whether they changed; raises if they refuse."""
        if self.has_started:
            gone = {site: why for site, why in self._refusals().items() if site in self.sites}
            if gone and len(set(self.sites) - self.barred()) < self.needed:
                raise _refused(gone)
            return False
        before, self.sites = self.sites, self._chosen()
        stances = self._stances()
        if objectors := [site for site in self._exposed() if site in stances and stances[site].objects]:
            raise RunError(
                f"Leaving out {listed(objectors)} would show its totals, and its operator has refused that."
                " Include it, or set privacy.epsilon."
            )
        return self.sites != before

    def _chosen(self) -> tuple[str, ...]:
        """All who are invited; or with `federation.sites`, those who are willing, once they are enough."""
        record, stances = self._queue[self.id], self._stances()
        joined, refusals = self._joined(), self._refusals()
        asked = invited(record, self._hub) | (set() if record.sites or record.only else joined)
        least = None if record.sites else self.job.federation.sites
        if not asked:
            raise RunError("No site is left: all are revoked.")
        if refusals.keys() & asked and len(asked - refusals.keys()) < (least or len(asked)):
            raise _refused({site: why for site, why in refusals.items() if site in asked})
        if least is None:
            return tuple(sorted(asked))
        if (asked & self._hub.board.present()) - stances.keys():  # they are about to answer
            return ()
        willing = {site for site, said in stances.items() if said.verdict in (*_AGREED, Stance.HELD_UP)}
        willing = asked & (willing | (joined - stances.keys()))
        able = willing if len(willing) >= least else asked - refusals.keys()
        return tuple(sorted(able)) if len(able) >= least else ()

    def is_ready(self) -> bool:
        """Whether the run would go on if it had the hub."""
        stances, sites = self._stances(), set(self.sites) - self.barred()
        agreed = {site for site, said in stances.items() if said.verdict in _AGREED}
        here = sites & (agreed | (self._joined() - stances.keys()))
        enough = len(here) >= (self.needed if self.has_started else len(sites))
        return bool(self.sites) and enough and not self.awaits_approval()

    def awaits_approval(self) -> bool:
        return any(site in self.sites and said.verdict in _AWAITING for site, said in self._stances().items())

    def is_held_up(self) -> bool:
        held = (*_AWAITING, Stance.STALLED)
        return any(site in self.sites and said.verdict in held for site, said in self._stances().items())

    def has_visitors(self) -> bool:
        """Whether a one-job site has joined. It would follow the hub into another job."""
        return bool(self._joined() - self._hub.board.present())

    def is_whole_again(self) -> bool:
        """Whether the run waits for leave to go on without sites that have since come back."""
        stances = self._stances()
        rosters = (each.now for site in self.sites if site in stances for each in stances[site].exposures)
        lacking = {site for roster in rosters for site in self.sites if site not in roster} - self.barred()
        is_due = self.has_started and bool(lacking) and time.monotonic() >= self._next_attempt
        return is_due and all(site in stances and self._is_back(site, stances[site]) for site in lacking)

    def _is_back(self, site: str, said: Stance) -> bool:
        is_silent = self.grid is not None and self.grid.pace_of(site)[1] > 0
        return said.verdict in _AWAITING or (said.verdict == Stance.AGREES and not is_silent)

    def attempt_again(self) -> None:
        """The sites then drop the rosters that they were holding out against."""
        self._queue.update(self.id, attempt=self._queue[self.id].attempt + 1)
        self._next_attempt = time.monotonic() + RETURN_SECONDS  # a site may be here and yet fail every time

    def awaited(self) -> dict[str, str]:
        """The sites for which the run waits, and why."""
        stances, present, why = self._stances(), self._hub.board.present(), {}
        for site in set(self.sites or invited(self._queue[self.id], self._hub)) - self.barred():
            if reason := self._holds_up(site, stances.get(site), is_present=site in present):
                why[site] = reason
        for site in self._exposed():
            if site not in present:
                why[site] = "leaving it out would show its totals, and it is not connected to be asked"
            elif not (site in stances and stances[site].consents):
                why[site] = "leaving it out would show its totals, and its operator has yet to consent"
        return dict(sorted(why.items()))

    def _holds_up(self, site: str, said: Stance | None, *, is_present: bool) -> str:
        if said is not None and said.verdict != Stance.AGREES:
            return said.reason or "it gave no reason"
        if (grid := self.grid) is None or site not in grid.names().values():
            return "it is not connected" if not is_present else "it is about to join" if grid else ""
        if not self.has_started and is_present and (not said or tuple(said.sites) != self.sites):
            return "it is about to join"
        owed = grid.pace_of(site)[1]
        return f"it has been at work on a request for {owed:,.0f} s" if owed > QUIET_SECONDS else ""

    def _exposed(self) -> list[str]:
        """The sites that take no part, and whose consent those that do are waiting for."""
        stances = [said for site, said in self._stances().items() if site in self.sites]
        current = (each for said in stances if tuple(said.sites) == self.sites for each in said.exposures)
        absent = {site for each in current for site in each.earlier}.difference(self.sites)
        return sorted(absent.intersection({*self._hub.kit.sites(), *self._hub.board.present()}))

    def barred(self) -> frozenset[str]:
        """The sites that nobody waits for."""
        return self._hub.kit.revoked().union(self._refusals())

    def _refusals(self) -> dict[str, str]:
        return {site: said.reason for site, said in self._stances().items() if said.verdict == Stance.REFUSES}

    def _stances(self) -> dict[str, Stance]:
        said, attempt = self._hub.board.stances(self.key), self._queue[self.id].attempt
        return {site: stance for site, stance in said.items() if stance.attempt == attempt}

    def _joined(self) -> set[str]:
        return set(grid.names().values()) if (grid := self.grid) else set()


def _refused(refusals: Mapping[str, str]) -> RunError:
    by_reason: dict[str, list[str]] = {}
    for site, reason in sorted(refusals.items()):
        by_reason.setdefault(reason.rstrip("."), []).append(site)
    causes = (f"{listed(sites)} will not take part: {why}" for why, sites in list(by_reason.items())[:5])
    return RunError("; ".join(causes) + ".")
