"""An operator's calls to a standing server. Nothing here imports torch, so `status` answers at once."""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from unskew.base.files import make_folder, move_file
from unskew.base.folders import RESULT, claimed
from unskew.base.text import printable
from unskew.client.transport.diagnosis import examine
from unskew.client.transport.route import Route
from unskew.errors import BadMessage, InputError, RunError
from unskew.kits.kit import Kit
from unskew.protos import standing_pb2 as pb
from unskew.protos.channel import BAD_INPUT, OPERATORS, REFUSED
from unskew.protos.parcels import is_id, pieces, unpack, whole_id
from unskew.protos.status import ServerStatus

MARK = "fetched.json"
SECONDS = 60.0  # for a call that carries no files


class Remote:
    """InputError if the server refuses, and RunError for what may pass by itself."""

    def __init__(self, kit: Kit, server: str, proxy: str | None = None) -> None:
        self._kit, self._route = kit, Route.choose(server, proxy)

    def submit(self, submission: pb.Submission, files: Mapping[str, Path]) -> str:
        unreadable: list[OSError] = []

        def outgoing() -> Iterator[bytes]:
            yield pb.Piece(submission=submission).SerializeToString()
            try:
                yield from (piece.SerializeToString() for piece in pieces(files))
            except OSError as error:  # on gRPC's thread
                unreadable.append(error)

        try:
            with self._channel(" The job may be queued all the same: see `unskew status`.") as channel:
                return _job_id(channel.stream_unary(f"/{OPERATORS}/Submit")(outgoing()))
        finally:
            if unreadable:
                raise unreadable[0]

    def status(self, id_: str = "") -> ServerStatus:
        with self._channel() as channel:
            raw = channel.unary_unary(f"/{OPERATORS}/Status")(_named(id_), timeout=SECONDS)
            report: ServerStatus = json.loads(pb.Report.FromString(raw).json)
            return report

    def cancel(self, id_: str) -> None:
        with self._channel() as channel:
            channel.unary_unary(f"/{OPERATORS}/Cancel")(_named(id_), timeout=SECONDS)

    def resume(self, id_: str) -> str:
        """Have a failed job go on where it stopped, at no new charge to any site. Returns its whole id."""
        with self._channel() as channel:
            raw = channel.unary_unary(f"/{OPERATORS}/Resume")(_named(id_), timeout=SECONDS)
            return _job_id(raw)

    def whole_id(self, name: str) -> str:
        """Of the job with this id or number."""
        if is_id(name) and not name.isdigit():
            return name
        return whole_id(name, filter(is_id, (job["id"] for job in self.status(name or " ")["jobs"])))

    def fetch(self, id_: str, out: Path) -> None:
        """Into a folder that is empty, or holds this job from before. Its result comes last."""
        with claimed(out, MARK, {"job": id_}, ["job"], lambda: [".partial"]) as mark:
            if mark["job"] != id_:
                raise InputError(f"{out} holds the job {printable(str(mark['job']))}. Choose another --out.")
            shutil.rmtree(partial := out / ".partial", ignore_errors=True)
            make_folder(partial)
            try:
                with self._channel() as channel:
                    arriving = channel.unary_stream(f"/{OPERATORS}/Fetch")(_named(id_))
                    unpack(map(pb.Piece.FromString, arriving), partial, math.inf)
                for path in sorted(partial.rglob("*"), key=lambda path: path.name == RESULT):
                    if path.is_file():
                        move_file(path, out / path.relative_to(partial))
            finally:
                shutil.rmtree(partial, ignore_errors=True)

    @contextmanager
    def _channel(self, if_cut: str = "") -> Iterator[Any]:
        try:
            with self._route.channel(self._kit) as channel:
                yield channel
        except grpc.RpcError as error:
            raise self._explained(error, if_cut) from None
        except (ValueError, DecodeError) as error:
            raise RunError(f"The server's answer cannot be used: {printable(str(error))}.") from None

    def _explained(self, error: grpc.RpcError, if_cut: str) -> InputError | RunError:
        code, details = error.code(), printable(error.details() or "", 1500)
        if code == BAD_INPUT:
            return InputError(details)
        if code == REFUSED:
            return InputError(f"The server at {self._route} refused this kit: {details}.")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return InputError(f"The server at {self._route} runs one job only. Start it with `serve --stay`.")
        if code == grpc.StatusCode.ABORTED:
            return RunError(details)
        examine(self._route, self._kit)
        return RunError(f"The call to {self._route} failed ({details}).{if_cut}")


def _job_id(raw: bytes) -> str:
    if not is_id(id_ := pb.JobId.FromString(raw).id):
        raise BadMessage("it is no job's id")
    return id_


def _named(id_: str) -> bytes:
    return pb.JobId(id=printable(id_)).SerializeToString()
