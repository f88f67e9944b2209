"""The codec and Payload against what a broken or hostile peer could send."""

import io
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fuzzing import finds_nothing

from unskew.errors import BadMessage
from unskew.protos import transport_pb2 as pb
from unskew.protos.arrays import to_tensor
from unskew.protos.channel import CHUNK, WHOLE
from unskew.protos.codec import MOST_ITEMS, decode, encode
from unskew.protos.frames import Arrival, frames
from unskew.protos.payload import Payload

FUZZER = Path(__file__).parents[1] / "fuzz" / "fuzz_codec.py"
fuzzer = runpy.run_path(str(FUZZER))

NUMBERS = [st.integers(-(2**63), 2**64 - 1), st.floats(allow_nan=False)]


def records_of(kind, scalars):
    return st.dictionaries(st.text(), st.one_of(*scalars, *map(st.lists, scalars)), max_size=4).map(kind)


def carried(content):
    """Through frames, as the protobuf library reads them."""
    parsed = [pb.Frame.FromString(raw) for raw in frames(encode(content), "id")]
    arrival = Arrival(parsed[0].header)
    for frame in parsed:
        assert len(frame.data) <= WHOLE
        arrival.add(frame.data)
    assert arrival.complete
    return decode(arrival.view(), arrival.manifest_size)


@given(
    records_of(MetricRecord, NUMBERS),
    records_of(ConfigRecord, [*NUMBERS, st.booleans(), st.text(), st.binary()]),
)
def test_stock_records_keep_their_values_and_types(metrics, config):
    content = RecordDict({"m": metrics, "c": config, "a": ArrayRecord([np.arange(3)])})
    assert repr(carried(content)) == repr(content)


@pytest.mark.parametrize("size", [WHOLE - 65, WHOLE - 64, WHOLE - 63, 6 * CHUNK - 64, 6 * CHUNK + 1])
def test_bodies_that_end_near_a_chunk_s_edge(size):
    tensor = torch.arange(size).to(torch.uint8)
    received = Payload.from_records(carried(Payload(tensors={"w": tensor}).to_records())).tensors["w"]
    assert torch.equal(received, tensor)
    assert received.data_ptr() % 64 == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_tensor_on_a_gpu_arrives_on_the_cpu():
    tensors = {"w": torch.randn(700, 900).T, "0-d": torch.tensor(1.0).bfloat16(), "empty": torch.ones(0)}
    sent = Payload(tensors={name: tensor.cuda() for name, tensor in tensors.items()})
    torch.testing.assert_close(Payload.from_records(carried(sent.to_records())).tensors, tensors)


def array_item(dtype, shape, size):
    return pb.Item(name="w", array=pb.Array(dtype=dtype, shape=shape, size=size))


@pytest.mark.parametrize(
    ("items", "data", "cause"),
    [
        ([array_item("float32", [2], 4)], b"1234", "does not match its shape"),
        ([array_item("float32", [2**40], 2**42)], b"1234", "shorter than its manifest"),
        ([array_item("float32", [1], 4)], b"12345", "longer than its manifest"),
        ([array_item("float32", [0, 2**63], 0)], b"", "impossible shape"),
        ([array_item("float32", [1] * 100, 4)], b"1234", "impossible shape"),
        ([array_item("object", [1], 8)], b"12345678", "unknown dtype"),
        ([array_item("bool", [1], 1)], b"\2", "other than 0 and 1"),
        ([array_item("int8", [0], 0)] * 2, b"", "comes twice"),
        ([pb.Item(scalar=pb.Scalar(real=1))], b"", "wrong type"),
        ([pb.Item(scalar=pb.Scalar(text_size=1))], b"\xff", "not UTF-8"),
        ([pb.Item()], b"", "missing"),
        ([pb.Item()] * MOST_ITEMS, b"", "too many"),
    ],
)
def test_a_manifest_is_checked_against_its_bytes(items, data, cause):
    manifest = pb.Manifest(records=[pb.Record(kind=pb.Record.ARRAY, items=items)]).SerializeToString()
    with pytest.raises(BadMessage, match=cause):
        decode(memoryview(manifest + bytes(-len(manifest) % 64) + data), len(manifest))


def npy(array):
    np.save(file := io.BytesIO(), array, allow_pickle=True)
    return file.getvalue()


@pytest.mark.parametrize(
    ("dtype", "shape", "data"),
    [
        ("float64", (4,), npy(np.ones(1))),
        ("float64", (4,), npy(np.ones((2, 2)))),
        ("float32", (2,), npy(np.ones(2, np.int32))),
        ("float64", (4,), npy(np.ones(4))[:-1]),
        ("float64", (4,), npy(np.ones(4, ">f8"))),
        ("float64", (4,), npy(np.ones(4)).replace(b"(4,)", b"((4,")),
        ("float64", (4,), b"junk"),
        ("object", (1,), npy(np.array([{}]))),
    ],
)
def test_a_stock_array_is_checked_against_its_bytes(dtype, shape, data):
    with pytest.raises(BadMessage):
        to_tensor(Array(dtype, shape, "numpy.ndarray", data))


@pytest.mark.parametrize(
    "records",
    [
        *(
            {"values": ConfigRecord({"json": text})}
            for text in (
                "[]",
                "{",
                '{"a":NaN}',
                '{"a":1e999}',
                "[" * 10**5,
                '{"a":' + "9" * 5000 + "}",
                b"{}",
            )
        ),
        {"values": ConfigRecord({"json": "{}", "extra": 1})},
        {"tensors": ConfigRecord({"w": 1})},
        {"blobs": ConfigRecord({"key": "text"})},
        {"metrics": MetricRecord({"extra": 1})},
    ],
)
def test_a_payload_takes_nothing_unexpected(records):
    with pytest.raises(BadMessage):
        Payload.from_records(RecordDict(records))


def test_a_payload_s_size_is_its_content():
    assert Payload({"n": 1}, {"w": torch.ones(5).half()}, {"b": b"abc"}).nbytes == len('{"n":1}') + 10 + 3


@settings(max_examples=300)
@given(
    st.sampled_from(fuzzer["seeds"]()),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=3),
)
def test_a_damaged_frame_raises_nothing_but_bad_message(frame, changes):
    damaged = bytearray(frame)
    for position, byte in changes:
        damaged[position % len(frame)] = byte
    fuzzer["receive"](bytes(damaged))


@pytest.mark.slow
def test_a_short_fuzzing_run_finds_nothing(tmp_path):
    finds_nothing(FUZZER, tmp_path, 100_000, tmp_path / "corpus")
