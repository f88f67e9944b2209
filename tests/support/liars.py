"""Scripts for puppets that lie or are broken."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from flwr.app import Array, ArrayRecord, Error, MetricRecord, RecordDict

from unskew.protos.payload import Payload
from unskew.protos.requests import UNBRIEFED, Kind

SECRET = "patient Jane Doe"


def _delta(change):
    return lambda reply: Payload(reply.values, reply.tensors | {"delta": change(reply.tensors["delta"])})


def _value(**values):
    return lambda reply: Payload(reply.values | values, reply.tensors)


def _record(**records):
    return lambda reply: RecordDict({**reply.to_records(), **records})


def _raise(reply):
    raise ValueError(SECRET)


_JUNK = ArrayRecord({"delta": Array("float32", (650,), "numpy.ndarray", b"\x80junk" * 50)})

# Each with what the server says of it.
BAD_UPDATES = {
    "nan": (_delta(lambda d: d * torch.nan), "not finite"),
    "inf": (_delta(lambda d: d.index_fill(0, torch.tensor([7]), torch.inf)), "not finite"),
    "wrong size": (_delta(lambda d: d[:-1]), "[649]"),
    "junk bytes": (_record(tensors=_JUNK), ""),
    "would broadcast": (_delta(lambda d: d[:1]), "[1]"),
    "reshaped": (_delta(lambda d: d.view(2, -1)), "[2, 325]"),
    "float64": (_delta(lambda d: d.double()), "float64"),
    "10^15 samples": (_value(samples=10**15), "sample count"),
    "negative samples": (_value(samples=-5), "sample count"),
    "no samples": (_value(samples=0), "sample count"),
    "nan samples": (_value(samples=float("nan")), "not a finite number"),
    "10^9 steps": (_value(steps=10**9), "step count"),
    "old round": (lambda reply: _value(round=reply.values["round"] - 1)(reply), "its round"),
    "extra metric": (_record(metrics=MetricRecord({"extra": 1.0})), "not expected"),
    "renamed tensor": (lambda reply: Payload(reply.values, {"w": reply.tensors["delta"]}), "no delta"),
    "empty": (lambda reply: Payload(), "its round"),
    "oversized": (_delta(lambda d: torch.zeros(2_000_000)), "the limit is"),
    "raises": (_raise, "ValueError"),
    "forged log line": (lambda reply: Error(2, "x\nRejected site-0: \x1b[2J"), "x\\nRejected"),
    "always forgets": (lambda reply: Error(UNBRIEFED, "forgot"), "forgot"),
}


def each_bad_update(kind, request, answer):
    """The next lie in each round."""
    if kind is not Kind.EPOCHS:
        return answer()
    lie, _ = list(BAD_UPDATES.values())[request.values["round"] - 1]
    return lie(answer())


@dataclass
class Bad:
    name: str

    def __call__(self, kind, request, answer):
        return BAD_UPDATES[self.name][0](answer())


@dataclass
class Claims:
    """Changes values, and blobs, of the honest reply."""

    values: dict
    body: bytes | None = None

    def __call__(self, kind, request, answer):
        reply = answer()
        return Payload(reply.values | self.values, reply.tensors, {"body": self.body} if self.body else {})


def far_off(kind, request, answer):
    return _delta(lambda d: d + 1e6)(answer())


def recording(kind, request, answer):
    """Honest, and keeps a copy of all that goes up."""
    reply = answer()
    with Path("uploads").open("ab") as file:
        file.write(b"".join([json.dumps(reply.values, ensure_ascii=False).encode(), *reply.blobs.values()]))
        file.write(b"".join(tensor.numpy().tobytes() for tensor in reply.tensors.values()))
    return reply
