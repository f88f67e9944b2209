from urllib.error import URLError

import pytest
import torch
import torchvision
from safetensors.torch import save_file
from support.saved_runs import CLINIC, clinic_rows, save_run, write_rows

from unskew.census.stages import local_schema
from unskew.data.read import read_data
from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.models.build import build_model
from unskew.models.spec import ModelSpec
from unskew.trained.warm_start import load_start, starting_schema

PHOTOS = Schema(kind="image", classes=("a", "b"), input_shape=(3, 32, 32), mean=(99,) * 3, std=(50,) * 3)
SMALL = "shufflenet_v2_x0_5"


def started(weights, shape=(4,), n_classes=3, name="mlp"):
    spec = ModelSpec(name=name, weights=str(weights))
    model = build_model(spec, shape, n_classes, 1)
    load_start(model, spec)
    return model


@pytest.fixture
def state():
    return build_model(ModelSpec(), (4,), 3, 0).state_dict()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """torch's cache, empty, on a machine with no network."""

    def offline(*_, **__):
        raise URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    return tmp_path / "hub/checkpoints"


def test_next_quarter_starts_from_the_earlier_weights_and_preprocessing(tmp_path):
    rows = clinic_rows()
    earlier, samples = save_run(tmp_path / "q1", write_rows(tmp_path / "q1.csv", rows), CLINIC, steps=2)
    data = DataSpec(**CLINIC)
    raw = read_data(write_rows(tmp_path / "q2.csv", rows[:30]), data)
    schema = starting_schema(ModelSpec(weights=str(tmp_path / "q1")), local_schema(raw, data))
    assert schema.counts == (20, 10)
    first = torch.arange(30)
    model = started(tmp_path / "q1", schema.input_shape, 2)
    assert torch.equal(model(schema.encode(raw).take(first)), earlier(samples.take(first)))
    with pytest.raises(InputError, match=r'set model\.name = "mlp"'):
        started(tmp_path / "q1", schema.input_shape, 2, name="linear")


def test_a_file_that_fits_is_loaded_whole_in_the_models_dtype(tmp_path, state, caplog):
    save_file({name: tensor.double() for name, tensor in state.items()}, tmp_path / "w.safetensors")
    torch.testing.assert_close(started(tmp_path / "w.safetensors").state_dict(), state, rtol=0, atol=0)
    assert not caplog.text


@pytest.mark.parametrize("kept", [6, 4], ids=["another width", "no head"])
def test_a_head_for_other_classes_stays_fresh_and_says_so(tmp_path, state, caplog, kept):
    save_file(dict(list(state.items())[:kept]), tmp_path / "w.safetensors")
    model = started(tmp_path / "w.safetensors", n_classes=5)
    assert torch.equal(model[3].weight, state["3.weight"])
    assert torch.equal(model[5].weight, build_model(ModelSpec(), (4,), 5, 1)[5].weight)
    assert "starts fresh" in caplog.text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"1.weight": torch.zeros(200, 9)}, r"1.weight has shape \[200, 9\] where the model has \[200, 4\]"),
        ({"5.weight": torch.zeros(3, 100)}, "5.weight has shape"),
        ({"3.bias": None}, "it lacks 3.bias"),
        ({"5.bias": None}, "it lacks 5.bias"),
        ({"extra": torch.zeros(1)}, "the model has no extra"),
        ({"3.bias": torch.full((200,), torch.nan)}, "NaN in 3.bias"),
    ],
)
def test_any_other_mismatch_is_an_error(tmp_path, state, changes, words):
    save_file({k: v for k, v in (state | changes).items() if v is not None}, tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=words):
        started(tmp_path / "w.safetensors")


def test_a_pickle_or_a_missing_path_is_refused(tmp_path, state):
    torch.save(state, tmp_path / "w.pth")
    with pytest.raises(InputError, match="convert it first"):
        started(tmp_path / "w.pth")
    with pytest.raises(InputError, match="does not exist"):
        started(tmp_path / "absent")


def test_pretrained_weights_say_offline_where_to_put_the_file_and_then_use_it(cache):
    file = cache / torchvision.models.get_model_weights(SMALL).DEFAULT.url.rpartition("/")[2]
    with pytest.raises(InputError, match="safetensors") as caught:
        started("pretrained", (3, 32, 32), name=SMALL)
    assert str(file) in str(caught.value)
    file.write_bytes(b"half a download")
    with pytest.raises(InputError, match="is damaged"):
        started("pretrained", (3, 32, 32), name=SMALL)
    stock = torchvision.models.get_model(SMALL)
    torch.save(stock.state_dict(), file)
    assert torch.equal(started("pretrained", (3, 32, 32), name=SMALL).conv1[0].weight, stock.conv1[0].weight)


def test_published_weights_get_imagenets_scaling_and_a_runs_own_file_does_not(tmp_path):
    file = tmp_path / "model.safetensors"
    file.touch()
    for weights in ("pretrained", str(file)):
        schema = starting_schema(ModelSpec(name="resnet18", weights=weights), PHOTOS)
        assert schema.mean == pytest.approx((123.675, 116.28, 103.53))
        assert schema.std == pytest.approx((58.395, 57.12, 57.375))
    (tmp_path / "model.json").touch()
    assert starting_schema(ModelSpec(name="resnet18", weights=str(file)), PHOTOS) == PHOTOS


def test_batch_norm_weights_start_a_group_norm_model_but_cannot_be_frozen_in_it(tmp_path, caplog):
    stock = torchvision.models.get_model(SMALL, num_classes=3)
    save_file(stock.state_dict(), tmp_path / "w.safetensors")
    spec = ModelSpec(name=SMALL, norm="group", weights=str(tmp_path / "w.safetensors"))
    load_start(model := build_model(spec, (3, 32, 32), 3, 1), spec)
    assert model.conv1[0].weight.equal(stock.conv1[0].weight) and "trained with BatchNorm" in caplog.text
    with pytest.raises(InputError, match=r"Remove model\.norm"):
        load_start(model, spec.model_copy(update={"freeze": "backbone"}))
