"""The operators' service: submit, status, cancel, resume and fetch, for operators' kits alone."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from unskew import __version__
from unskew.base.folders import FORMAT
from unskew.base.text import listed, natural_key, printable
from unskew.base.wording import size
from unskew.errors import BadMessage, InputError
from unskew.job.guard import check_new
from unskew.job.settle import check_cohort
from unskew.kits.certificates import identify
from unskew.protos import standing_pb2 as pb
from unskew.protos.channel import BAD_INPUT, REFUSED
from unskew.protos.parcels import pieces, unpack, whole_id
from unskew.protos.status import SiteStatus
from unskew.server.standing.audit import OperatorLog
from unskew.server.standing.lineup import invited
from unskew.server.standing.queue import QueuedJob, now
from unskew.server.standing.runner import Runner
from unskew.server.standing.work import Work
from unskew.server.transport.hub import certificate_of, peer_of, refuse

log = logging.getLogger(__name__)

MOST_QUEUED = 1000
STATUS_BYTES = 2 << 20  # some thousands of jobs
_UNRESUMABLE = {
    "done": "it is done",
    "cancelled": "it was cancelled",
    "failed": "the server no longer has what it came with. Submit it again",
}


class _NotAdmitted(Exception):
    pass


class _Caller:
    """Who is asking. Its certificate is checked again for each piece, so a revocation stops a transfer."""

    def __init__(self, runner: Runner, context: grpc.ServicerContext) -> None:
        self._kit, self._certificate = runner.hub.kit, certificate_of(context)
        self.address, self.name = peer_of(context), ""
        with suppress(BadMessage):
            self.name = identify(self._certificate, self._kit.ca_pem).name

    def check(self) -> None:
        try:
            self._kit.admit(self._certificate, "operator")
        except BadMessage as error:
            raise _NotAdmitted(str(error)) from None

    def checking(self, moving: Iterator[pb.Piece]) -> Iterator[pb.Piece]:
        for piece in moving:
            self.check()
            yield piece


class OperatorService:
    def __init__(self, runner: Runner, audit: OperatorLog) -> None:
        self._runner, self._queue, self._audit = runner, runner.queue, audit

    def methods(self) -> dict[str, grpc.RpcMethodHandler[Any, Any]]:
        return {
            "Submit": grpc.stream_unary_rpc_method_handler(self._submit),
            "Status": grpc.unary_unary_rpc_method_handler(self._status),
            "Cancel": grpc.unary_unary_rpc_method_handler(self._cancel),
            "Resume": grpc.unary_unary_rpc_method_handler(self._resume),
            "Fetch": grpc.unary_stream_rpc_method_handler(self._fetch),
        }

    @contextmanager
    def _serving(self, action: str, context: grpc.ServicerContext) -> Iterator[_Caller]:
        caller, code = _Caller(self._runner, context), BAD_INPUT
        try:
            caller.check()
            yield caller
            return
        except _NotAdmitted as error:
            code, reason = REFUSED, str(error)
        except InputError as error:
            reason = str(error)
        except (BadMessage, DecodeError) as error:
            reason = f"The server cannot take the request: {error}."
        except OSError as error:
            code, reason = grpc.StatusCode.ABORTED, f"The server's disk failed: {error.strerror}."
        reason = printable(reason, 1500)
        self._audit.record_once(caller.name, caller.address, action, refused=reason)
        refuse(context, f"to {action} for {printable(caller.name) or 'a stranger'}", reason, code)

    def _named(self, raw: bytes) -> QueuedJob:
        """An id is only ever looked up. Paths are made from the record's own."""
        id_ = whole_id(pb.JobId.FromString(raw).id, (record.id for record in self._queue.all()))
        if id_ not in self._queue:
            raise InputError(f"There is no job '{printable(id_, 60)}'. `unskew status` lists the jobs.")
        return self._queue[id_]

    def _submit(self, stream: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        with self._serving("submit", context) as caller, self._queue.staging() as inputs:
            arriving = caller.checking(map(pb.Piece.FromString, stream))
            asked = next(arriving, pb.Piece()).submission
            self._check_submission(asked)
            unpack(arriving, inputs, asked.size)
            record = QueuedJob(id="", operator=caller.name, submitted=now(), job=asked.job)
            record = record.model_copy(update=_terms(asked))
            work = self._runner.allowance.work(record, inputs)
            self._check_sites(record, work)
            record = record.model_copy(update={"title": work.title[:200], "hashes": work.hashes})
            with self._queue.adding(record, inputs) as record:
                details = {"job": record.id, "hashes": record.hashes, "bytes": asked.size}
                self._audit.record(caller.name, caller.address, "submit", **details)
            log.info("%s submitted job %s: %s.", caller.name, record.id, printable(record.title))
        self._runner.agenda.announce()
        return pb.JobId(id=record.id).SerializeToString()

    def _check_submission(self, asked: pb.Submission) -> None:
        if asked.version.split(".")[:2] != __version__.split(".")[:2]:
            raise InputError(f"The server runs unskew {__version__}. Install that version to submit a job.")
        if asked.size > (most := self._runner.allowance.upload * 10**6):
            raise InputError(
                f"The job's files take {size(asked.size)}, and the server takes {size(most)} with a job. Its"
                " operator can raise --max-upload, or keep the files there under --allow-path."
            )
        if len(self._queue.unfinished()) >= MOST_QUEUED:
            raise InputError(f"The queue holds {MOST_QUEUED:,} jobs already. Wait, or cancel some.")

    def _check_sites(self, record: QueuedJob, work: Work) -> None:
        known = invited(record.model_copy(update={"only": ()}), self._runner.hub)
        if not known:
            raise InputError("The server knows of no site yet. Provision some, and let them join.")
        if unknown := sorted(set(record.only) - known):
            raise InputError(
                f"--sites: {listed(unknown)} is not among the sites, {listed(sorted(known), 30)}."
            )
        for job in work.runs.values():
            if (job.federation.sites or 0) > (count := len(record.only or known)):
                raise InputError(
                    f"federation.sites = {job.federation.sites} is more than the {count} sites; lower it."
                )
            check_new(job)
            check_cohort(job, job.federation.sites or count)

    def _status(self, raw: bytes, context: grpc.ServicerContext) -> bytes:
        with self._serving("status", context) as caller:
            records = [self._named(raw)] if pb.JobId.FromString(raw).id else self._queue.all()
            self._audit.record_once(caller.name, caller.address, "status")
            jobs = self._described(records)
        report = {"format": FORMAT, "sites": self._sites(), "jobs": jobs}
        return pb.Report(json=json.dumps(report)).SerializeToString()

    def _described(self, records: list[QueuedJob]) -> list[Mapping[str, Any]]:
        """All that have not ended, and as many of the latest others as fit in one answer."""
        jobs, room = [], STATUS_BYTES
        for record in reversed(records):
            if room > 0 or record.ending is None:
                jobs.append(self._runner.describe(record))
                room -= len(json.dumps(jobs[-1]))
        return jobs[::-1]

    def _sites(self) -> list[SiteStatus]:
        hub, active = self._runner.hub, self._runner.active
        joined = set(active.grid.names().values()) if active and active.grid else set()
        here = (hub.board.present() | joined) - hub.kit.revoked()
        return [
            {"name": name, "connected": name in here, "job": active.id if active and name in joined else None}
            for name in sorted(here.union(hub.kit.sites()), key=natural_key)
        ]

    def _cancel(self, raw: bytes, context: grpc.ServicerContext) -> bytes:
        with self._serving("cancel", context) as caller:
            if (record := self._named(raw)).ending in (None, "failed"):
                self._audit.record_anyway(caller.name, caller.address, "cancel", job=record.id)
                self._queue.cancel(record.id, f"{caller.name} cancelled it.")
            if (ending := self._queue[record.id].ending) != "cancelled":
                raise InputError(f"Job {record.id} has ended already ({ending}).")
        active = self._runner.active
        if active is None or active.id != record.id:  # or the runner does, when it stops
            self._queue.tidy(record.id)
        self._runner.agenda.announce()
        return b""

    def _resume(self, raw: bytes, context: grpc.ServicerContext) -> bytes:
        """A job that has not ended is left as it is, so a call that was cut can be made again."""
        with self._serving("resume", context) as caller:
            if (record := self._named(raw)).ending is not None:
                if not record.is_resumable:
                    raise InputError(f"Job {record.id} cannot be resumed: {_UNRESUMABLE[record.ending]}.")
                self._audit.record(caller.name, caller.address, "resume", job=record.id)
                self._queue.resume(record.id)
                log.info("%s resumed job %s.", caller.name, record.id)
        self._runner.agenda.announce()
        return pb.JobId(id=record.id).SerializeToString()

    def _fetch(self, raw: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        with self._serving("fetch", context) as caller:
            if (record := self._named(raw)).ending != "done":
                state = self._runner.describe(record)["state"]
                raise InputError(
                    f"Job {record.id} has no result: its state is {state}. {record.reason}".strip()
                )
            if not (files := _results(self._runner.out / record.id)):
                raise InputError(f"The folder of job {record.id} has been removed from the server.")
            self._audit.record_anyway(caller.name, caller.address, "fetch", job=record.id)
            for piece in caller.checking(pieces(files)):
                yield piece.SerializeToString()


def _terms(asked: pb.Submission) -> dict[str, Any]:
    terms = {"methods": tuple(asked.methods), "only": tuple(sorted(set(asked.sites)))}
    return terms | {"seeds": asked.seeds or 1, "evaluate": asked.evaluate}


def _results(folder: Path) -> dict[str, Path]:
    """The job's own files, but for its checkpoints. No link is followed."""
    real, found = folder.resolve(), {}
    for path in sorted(folder.rglob("*")):
        names = path.relative_to(folder).parts
        is_kept_back = "checkpoint" in names or any(name.startswith(".") for name in names)
        if not is_kept_back and path.is_file() and path.resolve() == real.joinpath(*names):
            found["/".join(names)] = path
    return found
