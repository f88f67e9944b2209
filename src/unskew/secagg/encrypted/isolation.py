"""Adding ciphertexts in a child process, because native code parses what remote sites sent.

Run as a module, this is the child. It reads Ciphertexts messages and answers each with one frame.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from unskew.errors import BadMessage, RunError
from unskew.protos.census_pb2 import Ciphertexts
from unskew.secagg.encrypted.ckks import Adder

_PATIENCE = 300  # seconds; the largest contribution takes about one


class ChildAdder:
    """An `Adder` whose crash or hang is a BadMessage about the contribution that it was adding."""

    def __init__(self, parameters: bytes) -> None:
        self._parameters = parameters
        self._child: subprocess.Popen[bytes] | None = None

    def add(self, blocks: Sequence[bytes]) -> None:
        if self._child is None:
            self._start()
        verdict = self._call(Ciphertexts(blocks=blocks).SerializeToString())
        if verdict is None:
            raise BadMessage("its ciphertext crashed the process that adds them")
        if verdict:
            raise BadMessage(verdict.decode())

    def total(self) -> list[bytes]:
        total = self._call(b"")
        if total is None:
            raise RunError("The process that adds ciphertexts was ended. Run the same command to resume.")
        return list(Ciphertexts.FromString(total).blocks)

    def close(self) -> None:
        if self._child is not None:
            with suppress(BrokenPipeError), self._child:
                self._child.kill()
            self._child = None

    def _start(self) -> None:
        # -P keeps the working folder off the import path; a session of its own keeps Ctrl-C from it.
        command = [sys.executable, "-P", "-m", __name__]
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        if self._call(self._parameters) is None:
            raise RunError(f"The process that adds ciphertexts did not start: {' '.join(command)}")

    def _call(self, request: bytes) -> bytes | None:
        child = self._child
        assert child and child.stdin and child.stdout
        watchdog = threading.Timer(_PATIENCE, child.kill)
        watchdog.start()
        try:
            _write(child.stdin, request)
            reply = _read(child.stdout)
        except OSError:
            reply = None
        finally:
            watchdog.cancel()
        if reply is None:
            self.close()
        return reply


def _write(pipe: IO[bytes], frame: bytes) -> None:
    pipe.write(len(frame).to_bytes(4, "big"))
    pipe.write(frame)
    pipe.flush()


def _read(pipe: IO[bytes]) -> bytes | None:
    header = pipe.read(4)
    size = int.from_bytes(header, "big")
    frame = pipe.read(size)
    return frame if len(header) == 4 and len(frame) == size else None


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Until the pipe closes, as it does when the server is killed. An empty request asks for the total."""
    if (parameters := _read(requests)) is None:
        return
    adder = Adder(parameters)
    _write(replies, b"")
    while (request := _read(requests)) is not None:
        reply = b""
        try:
            if request:
                adder.add(Ciphertexts.FromString(request).blocks)
            else:
                reply = Ciphertexts(blocks=adder.total()).SerializeToString()
        except BadMessage as error:
            reply = str(error).encode()
        _write(replies, reply)


if __name__ == "__main__":
    with suppress(BrokenPipeError), os.fdopen(os.dup(1), "wb") as channel:
        os.dup2(2, 1)  # TenSEAL prints its warnings to standard output
        _serve(sys.stdin.buffer, channel)
