"""Stock Flower code over our Grids, and our records through Flower's own serialisation."""

import pickle

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.serverapp.strategy import FedAvg, FedMedian
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents, validate_object_content
from support.federation import app_of

from unskew.errors import InputError, Stopped
from unskew.protos.arrays import DTYPES, to_array, to_tensor
from unskew.protos.codec import decode, encode
from unskew.protos.messages import APP_RAISED, node_id, request
from unskew.protos.payload import Payload
from unskew.server.transport.local_grid import LocalGrid


def stock_app(step, examples):
    """Adds `step` to the model by changing the request's records in place."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        arrays, config = message.content["arrays"], message.content["config"]
        config["seen"].append(step)
        assert config["seen"] == [0, step]
        arrays["w"].data = Array(arrays["w"].numpy() + step).data
        metrics = MetricRecord({"num-examples": examples})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    return app


@pytest.fixture(params=["local", "grpc"])
def grid_of(request):
    if request.param == "local":
        return LocalGrid
    federation = request.getfixturevalue("federation")

    def connect(apps):
        for name, app in apps.items():
            federation.join(name, app)
        return federation.grid

    return connect


@pytest.mark.parametrize("array", [Array, to_array])
@pytest.mark.parametrize(("strategy", "gain"), [(FedAvg, (1 + 2 + 2 * 9) / 4), (FedMedian, 2)])
def test_stock_strategies_run_and_sites_do_not_disturb_each_other(grid_of, strategy, gain, array):
    grid = grid_of({"a": stock_app(1, 10), "b": stock_app(2, 10), "c": stock_app(9, 20)})
    start = ArrayRecord()
    start["w"] = array(weights := torch.zeros(3))
    result = strategy(fraction_evaluate=0).start(grid, start, 2, train_config=ConfigRecord({"seen": [0]}))
    assert result.arrays["w"].numpy().tolist() == [2 * gain] * 3
    assert weights.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (KeyError("Jane Doe"), "KeyError"),
        (InputError("row of Jane Doe"), "InputError"),
        (InputError("row of Jane Doe", public="a row is unreadable"), "a row is unreadable"),
    ],
)
def test_an_exception_stays_at_the_site(grid_of, error, reason, caplog):
    def fail(payload):
        raise error

    (reply,) = grid_of({"a": app_of(fail)}).send_and_receive([request(RecordDict(), node_id("a"), "train")])
    assert reply.error.code == APP_RAISED
    assert reply.error.reason.startswith(reason)
    assert "Jane" not in reply.error.reason
    assert "Jane Doe" in caplog.text


def test_a_stop_signal_is_not_taken_for_a_site_s_error():
    def stop(payload):
        raise Stopped("SIGTERM")

    with pytest.raises(Stopped):
        LocalGrid({"a": app_of(stop)}).send_and_receive([request(RecordDict(), node_id("a"), "train")])


def test_a_local_site_runs_when_pulled_and_shares_tensors():
    seen, weights = [], torch.ones(4)
    grid = LocalGrid(
        {name: app_of(lambda payload, name=name: seen.append(name) or payload) for name in "abc"}
    )
    content = Payload(tensors={"w": weights}).to_records()
    a, b, c = grid.push_messages(request(content, node_id(name), "train") for name in "abc")
    (reply,) = grid.pull_messages([b])
    grid.withdraw([a])
    assert [r.metadata.reply_to_message_id for r in grid.pull_messages([a, b, c])] == [c]
    assert seen == ["b", "c"]
    assert reply.metadata.src_node_id == node_id("b")
    assert Payload.from_records(reply.content).tensors["w"].data_ptr() == weights.data_ptr()


def through_objects(records):
    """The way Flower's runtime moves a message."""
    contents = {id_: each.deflate() for id_, each in get_all_nested_objects(records).items()}
    for content in contents.values():
        validate_object_content(content)
    return inflate_object_from_contents(records.object_id, contents)


def through_our_codec(records):
    body = encode(records)
    return decode(memoryview(bytearray().join(body.pieces())), len(body.manifest))


@pytest.mark.parametrize(
    "carry",
    [
        through_objects,
        lambda records: recorddict_from_proto(recorddict_to_proto(records)),
        lambda records: pickle.loads(pickle.dumps(records)),  # Flower's Ray simulation
        through_our_codec,
        lambda records: through_our_codec(through_objects(records)),
    ],
)
def test_a_payload_arrives_whole(carry):
    grid = torch.arange(24.0).reshape(2, 3, 4)
    tensors = {name: grid.to(dtype) for name, dtype in DTYPES.items()} | {
        "0-d": torch.tensor(7),
        "0-d bf16": torch.tensor(1.5, dtype=torch.bfloat16),
        "empty": torch.empty(0, 3),
        "empty bf16": torch.empty(2, 0, dtype=torch.bfloat16),
        "transposed": grid.permute(2, 1, 0),
        "strided": grid[0, :1, 0],
        "expanded": torch.tensor(2.0).expand(3),
        "parameter": torch.nn.Parameter(torch.ones(2)),
    }
    sent = Payload({"n": 2**70, "é": [0.1, None, {"x": True}]}, tensors, {"key": b"\0\xff", "none": b""})
    received = Payload.from_records(carry(sent.to_records()))
    assert (received.values, received.blobs) == (sent.values, sent.blobs)
    assert list(received.tensors) == list(tensors)
    for name, tensor in tensors.items():
        assert received.tensors[name].dtype == tensor.dtype
        assert received.tensors[name].shape == tensor.shape
        assert received.tensors[name].tolist() == tensor.tolist()


def test_our_arrays_are_stock_arrays_to_stock_code():
    tensor = torch.arange(6.0).reshape(2, 3)
    assert to_array(tensor) == Array(tensor)
    to_array(tensor).numpy()[:] = -1
    assert tensor.min() == 0
    fortran = np.asfortranarray(np.arange(24).reshape(2, 3, 4))
    assert to_tensor(Array(fortran)).tolist() == fortran.tolist()
