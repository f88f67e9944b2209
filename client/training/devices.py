"""The processes of one site under torchrun, and the link between the first and each of the others.

The first talks to the server. Nothing is pickled, and nothing leaves the machine.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor, distributed

from unskew.errors import InputError, RunError

_PATIENCE = timedelta(days=3650)  # a site may wait that long for a job; a dead process is noticed at once
_NOTE = "note"


class Note(BaseModel):
    """What goes with some tensors. The first process sends the first four kinds, and the others the rest."""

    kind: Literal["work", "total", "drop", "stop", "sums", "gradient", "failed"]
    state: str = ""  # the folder in which the site keeps its run
    trial: str | None = None
    round: int = 0
    prior: list[float] | None = None
    slices: int = 0
    error: str = ""
    public: str | None = None


@dataclass(frozen=True)
class Peer:
    rank: int

    def send(self, note: Note, **tensors: Tensor) -> None:
        text = torch.frombuffer(bytearray(note.model_dump_json(), "utf-8"), dtype=torch.uint8)
        content = safetensors.torch.save(
            {name: t.cpu().contiguous() for name, t in tensors.items()} | {_NOTE: text}
        )
        with self._alive():
            distributed.send(torch.tensor([len(content)]), self.rank)
            distributed.send(torch.frombuffer(bytearray(content), dtype=torch.uint8), self.rank)

    def receive(self) -> tuple[Note, dict[str, Tensor]]:
        with self._alive():
            distributed.recv(length := torch.zeros(1, dtype=torch.long), self.rank)
            distributed.recv(content := torch.empty(int(length), dtype=torch.uint8), self.rank)
        tensors = safetensors.torch.load(content.numpy().tobytes())
        return Note.model_validate_json(tensors.pop(_NOTE).numpy().tobytes()), tensors

    @contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            raise DeviceLost(
                f"Process {self.rank} of this site has ended. The same command resumes."
            ) from None


class DeviceLost(BaseException):
    """Ends the site without a reply, so that the request is still open when it is restarted."""


assistants: list[Peer] = []  # at the first process, the others


def own_rank() -> int:
    return int(os.environ["LOCAL_RANK"]) if _processes() > 1 else 0


def own_device(name: str) -> str:
    """Each process takes the GPU of its number."""
    if _processes() == 1 or not (name.startswith("cuda") or (name == "auto" and torch.cuda.is_available())):
        return name
    if ":" in name:
        raise InputError("Each process has its own GPU; choose them with CUDA_VISIBLE_DEVICES, not --device.")
    return f"cuda:{own_rank()}"


@contextmanager
def together() -> Iterator[None]:
    """Links the processes, if torchrun has started several."""
    if (count := _processes()) == 1:
        yield
        return
    if int(os.environ["WORLD_SIZE"]) != count:
        raise InputError("A site's processes share one machine; give torchrun --nnodes 1.")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", timeout=_PATIENCE)
    assistants[:] = [] if own_rank() else map(Peer, range(1, count))
    try:
        yield
        for peer in assistants:  # after a failure, torchrun ends them
            with suppress(DeviceLost):
                peer.send(Note(kind="stop"))
    except DeviceLost as lost:
        raise RunError(str(lost)) from None
    finally:
        assistants.clear()


def _processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if distributed.is_torchelastic_launched() else 1
