"""Fuzz all that a peer's bytes pass through, from a frame to a Payload: only BadMessage may come out.

pip install atheris
python tests/fuzz/fuzz_codec.py CORPUS_FOLDER -max_total_time=300
"""

import sys
from pathlib import Path

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, MetricRecord, RecordDict

from unskew.errors import BadMessage
from unskew.protos.codec import decode, encode
from unskew.protos.frames import Arrival, frames, parse_frame
from unskew.protos.payload import Payload


def seeds():
    tensors = {
        "w": torch.ones(2, 2),
        "h": torch.ones(1).bfloat16(),
        "b": torch.tensor(True),
        "e": torch.ones(0),
    }
    contents = [
        Payload({"loss": 0.5, "n": [1, None]}, tensors, {"key": b"abc"}).to_records(),
        RecordDict({"tensors": ArrayRecord({"w": Array(np.ones((2, 3), order="F"))})}),
        RecordDict({"m": MetricRecord({"a": -1, "b": [0.5]}), "c": ConfigRecord({"t": ["x"], "f": False})}),
        Error(2, "KeyError"),
    ]
    return [next(frames(encode(content), "id")) for content in contents]


def receive(raw):
    try:
        frame = parse_frame(raw)
        # The size is taken from the data, or few mutations would get past it.
        frame.header.size = len(frame.data)
        arrival = Arrival(frame.header)
        arrival.add(frame.data)
        content = decode(arrival.view(), arrival.manifest_size)
        if isinstance(content, RecordDict):
            once = b"".join(encode(content).pieces())
            again = decode(memoryview(bytearray(once)), len(encode(content).manifest))
            assert b"".join(encode(again).pieces()) == once
            Payload.from_records(content)
    except BadMessage:
        pass


def main():
    import atheris

    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)
    for name in ("arrays", "codec", "frames", "payload"):
        module = sys.modules[f"unskew.protos.{name}"]
        members = [*vars(module).values()]
        members += [method for each in members if isinstance(each, type) for method in vars(each).values()]
        for member in members:
            function = getattr(member, "__func__", member)
            if getattr(getattr(function, "__code__", None), "co_filename", None) == module.__file__:
                atheris.instrument_func(function)
    atheris.Setup(sys.argv, receive)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
