"""What a standing server's unfinished jobs ask for: the offers to the sites, and whose turn it is."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from pathlib import Path

from unskew.base.folders import RESULT
from unskew.base.text import printable
from unskew.errors import RunError, UnskewError
from unskew.protos.parcels import folder_of
from unskew.protos.standing_pb2 import Offer, Roster
from unskew.server.standing.lineup import Lineup, invited
from unskew.server.standing.queue import Queue, QueuedJob
from unskew.server.standing.work import MOST_RUNS, Permissions, Work
from unskew.server.transport.hub import Hub


class Agenda:
    """Safe across threads."""

    def __init__(self, hub: Hub, queue: Queue, permissions: Permissions, out: Path) -> None:
        self.news = threading.Event()
        self._hub, self._queue, self._permissions, self._out = hub, queue, permissions, out
        self._works: dict[str, Work | UnskewError] = {}
        self._lineups: dict[str, Lineup] = {}  # of each offered job's next run, by the job's id
        self._revoked: frozenset[str] = frozenset()
        self._lock = threading.RLock()

    def announce(self) -> None:
        """Bring the offers to the sites up to date with the queue."""
        with self._lock:
            records, self._revoked = self._queue.unfinished(), self._hub.kit.revoked()
            self._works = {r.id: self._works.get(r.id) or self._checked(r) for r in records}
            offers: list[Offer] = []
            lineups = {}
            for record in records:
                work = self._works[record.id]
                if (
                    len(offers) < MOST_RUNS
                    and isinstance(work, Work)
                    and (run := self._next_run(record, work))
                ):
                    lineups[record.id] = run
                    offers += self._offers(record, work, run)
            self._lineups = lineups
            self._hub.board.post(offers)
        self.news.set()

    def work(self, id_: str) -> Work | UnskewError | None:
        """None if the job has ended."""
        return self._works.get(id_)

    def lineup(self, id_: str) -> Lineup | None:
        """None if the job has no run left, or is too far back to be offered."""
        return self._lineups.get(id_)

    def settle(self, lineup: Lineup) -> None:
        if lineup.settle() or self._hub.kit.revoked() != self._revoked:
            self.announce()

    def next_job(self) -> str | None:
        """The first that can go on, or can be ended. If all wait, the first, which one-job sites can join."""
        with self._lock:
            ids = [record.id for record in self._queue.unfinished() if record.id in self._works]
            return next(filter(self._can_go_on, ids), next(iter(ids), None))

    def _can_go_on(self, id_: str) -> bool:
        if (lineup := self._lineups.get(id_)) is None:
            work = self._works.get(id_)
            return not (isinstance(work, Work) and self._open_runs(self._queue[id_], work))
        try:
            self.settle(lineup)
        except RunError:
            return True
        return lineup.is_ready() or lineup.is_whole_again()

    def _checked(self, record: QueuedJob) -> Work | UnskewError:
        try:
            return self._permissions.work(record, self._queue.inputs(record.id))
        except UnskewError as error:
            return error.with_traceback(None)
        except Exception as error:  # or this job would keep the server from starting
            return RunError(f"It cannot be read back: {type(error).__name__}: {printable(str(error))}")

    def _next_run(self, record: QueuedJob, work: Work) -> Lineup | None:
        for name, key in self._open_runs(record, work).items():
            if (known := self._lineups.get(record.id)) and known.key == key:
                return known
            return Lineup(self._hub, self._queue, record.id, key, work.runs[name])
        return None

    def _offers(self, record: QueuedJob, work: Work, lineup: Lineup) -> Iterator[Offer]:
        earlier = sorted(
            {other.sites for other in self._queue.all() if other.summed and other.id != record.id}
        )
        for name, key in self._open_runs(record, work).items():
            job = work.runs[name]
            is_settled = record.sites or job.federation.sites is None
            sites = sorted(invited(record, self._hub)) if is_settled else []
            yield Offer(
                key=key,
                job=work.wires[name],
                model=work.model,
                operator=record.operator,
                sites=lineup.sites if key == lineup.key and lineup.sites else sites,
                attempt=record.attempt,
                earlier=[Roster(sites=sites) for sites in earlier],
                revoked=sorted(self._revoked),
                may_lose_sites=job.shows_differences and not job.waits_for_all,
            )

    def _open_runs(self, record: QueuedJob, work: Work) -> dict[str, str]:
        """The keys of those that have not ended, by name."""
        keys = {name: f"{record.id}.{name}".rstrip(".") for name in work.runs}
        ended = {key for key in keys.values() if (folder_of(self._out, key) / RESULT).exists()}
        return {name: key for name, key in keys.items() if key not in ended and key not in record.errors}
