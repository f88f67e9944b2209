import json
import shutil

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file
from support.saved_runs import CLINIC, save_run, write_rows
from torch import nn

import unskew
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.models.spec import ModelSpec
from unskew.tasks import task_of
from unskew.trained.model import save_model

TIED_BF16 = """
import torch
from torch import nn
from sizes import WIDTH

def build(shape, n_classes):
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    layers = nn.Linear(shape[0], WIDTH), nn.BatchNorm1d(WIDTH), first, second, nn.Linear(WIDTH, n_classes)
    return nn.Sequential(*layers).to(torch.bfloat16)
"""


def test_the_loaded_model_is_the_one_that_was_trained(clinic):
    model = unskew.load(str(clinic.run))
    expected = clinic.network(clinic.samples.take(torch.arange(120))).softmax(1).detach()
    assert model.classes == ("well", "ill")
    np.testing.assert_allclose(model.predict_proba(clinic.file), expected, atol=1e-6)
    assert model.predict(clinic.file).tolist() == [row["outcome"] for row in clinic.rows]


def test_the_weights_file_is_a_state_dict_that_plain_torch_loads(clinic):
    width = json.loads((clinic.run / "model.json").read_text())["schema"]["input_shape"][0]
    layers = nn.Linear(width, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 2)
    plain = nn.Sequential(nn.Flatten(), *layers)
    plain.load_state_dict(load_file(clinic.run / "model.safetensors"))
    assert torch.equal(plain[5].weight, clinic.network[5].weight)


def test_frames_and_dicts_give_what_the_file_gives(clinic):
    model = unskew.load(clinic.run)
    frame = pl.read_csv(clinic.file)
    expected = model.predict_proba(clinic.file)
    reordered = frame.drop("outcome", "id").select(pl.all().name.to_uppercase())[:, ::-1]
    for data in (frame, reordered, frame.to_dict(as_series=False), clinic.rows):
        np.testing.assert_array_equal(model.predict_proba(data), expected)
    np.testing.assert_allclose(model.predict_proba(clinic.rows[7]), expected[7:8], atol=1e-6)


def test_labels_come_from_the_data_or_beside_it(clinic):
    model = unskew.load(clinic.run)
    frame = pl.read_csv(clinic.file)
    assert model.evaluate(frame)["confusion"] == [[80, 0], [0, 40]]
    assert model.evaluate(frame.drop("outcome"), ["ILL"] * 120)["recall"] == {"ill": pytest.approx(1 / 3)}
    with pytest.raises(InputError, match="120 rows but 2 labels"):
        model.evaluate(frame, ["ill", "well"])
    with pytest.raises(InputError, match="has the label cured"):
        model.evaluate(frame, ["cured"] * 120)


def test_raw_labels_and_labels_already_renamed_score_alike(clinic, tmp_path):
    codes = [
        {**row, "outcome": 0 if row["outcome"] == "well" else 1 + i % 2} for i, row in enumerate(clinic.rows)
    ]
    coded = write_rows(tmp_path / "coded.csv", codes)
    save_run(tmp_path / "run", coded, {**CLINIC, "relabel": {"0": "well", "*": "ill"}})
    model = unskew.load(tmp_path / "run")
    assert (
        model.evaluate(coded)["confusion"] == model.evaluate(clinic.file)["confusion"] == [[80, 0], [0, 40]]
    )


def test_a_table_model_refuses_data_without_its_columns(clinic):
    model = unskew.load(clinic.run)
    with pytest.raises(InputError, match="lacks the column age"):
        model.predict(pl.read_csv(clinic.file).drop("age"))
    with pytest.raises(InputError, match="named columns"):
        model.predict(np.zeros((2, 5)))


def test_an_image_model_takes_folders_files_and_arrays(pictures):
    model = unskew.load(pictures.run)
    assert model.evaluate(pictures.folder)["accuracy"] == 1
    assert model.predict([pictures.folder / "red/0.png", pictures.folder / "blue/0.png"]).tolist() == [
        "red",
        "blue",
    ]
    blue = np.full((1, 12, 12, 3), (45, 45, 195), dtype=np.uint8)
    assert (
        model.predict(blue).tolist()
        == model.predict(torch.tensor(blue).permute(0, 3, 1, 2)).tolist()
        == ["blue"]
    )
    with pytest.raises(InputError, match="without labels"):
        model.evaluate(blue)


def test_scoring_changes_neither_the_statistics_nor_the_mode(pictures):
    model = unskew.load(pictures.run)
    network = model.module.train()
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    task_of(model.schema).tally(network, model.schema.encode(model.read(pictures.folder)))
    torch.testing.assert_close(dict(network.state_dict()), before, rtol=0, atol=0)
    assert all(layer.training for layer in network.modules())
    assert torch.is_grad_enabled()


def test_a_broken_model_predicts_nothing_rather_than_the_first_class(clinic, caplog):
    model = unskew.load(clinic.run)
    model.module[5].bias.data[0] = float("nan")
    assert set(model.predict(clinic.file)) == {""}
    assert "not finite for 120" in caplog.text


def test_a_factory_with_tied_bf16_weights_comes_back_whole_from_the_folder_alone(clinic, tmp_path):
    code = tmp_path / "job"
    code.mkdir()
    (code / "net.py").write_text(TIED_BF16)
    (code / "sizes.py").write_text("WIDTH = 8")
    trained, _ = save_run(tmp_path / "run", clinic.file, CLINIC, {"name": "net:build"}, code, steps=3)
    shutil.rmtree(code)
    with pytest.raises(InputError, match="--allow net:build"):
        unskew.load(tmp_path / "run")
    loaded = unskew.load(tmp_path / "run", allow=["net:build"])
    assert loaded.module[2].weight is loaded.module[3].weight
    for state in (loaded.module.state_dict(), load_file(tmp_path / "run/model.safetensors")):
        torch.testing.assert_close(dict(state), dict(trained.state_dict()), rtol=0, atol=0)
    assert loaded.evaluate(clinic.file)["rows"] == 120
    (tmp_path / "run/code/sizes.py").write_text("WIDTH = 9")
    with pytest.raises(InputError, match="does not fit the model net:build"):
        unskew.load(tmp_path / "run", allow=["net:build"])


def test_a_blind_servers_folder_names_nothing_and_points_to_a_sites(clinic, tmp_path):
    schema = unskew.load(clinic.run).schema.blinded()
    save_model(tmp_path, clinic.network, ModelSpec(), schema, DataSpec(**CLINIC))
    assert not any(word in (tmp_path / "model.json").read_text() for word in ("well", "Wing", "chol"))
    with pytest.raises(InputError, match="a site's folder"):
        unskew.load(tmp_path)


def test_the_folder_holds_no_path_of_the_machine_that_made_it(clinic, tmp_path):
    save_run(
        tmp_path, clinic.file, {**CLINIC, "source": str(clinic.file)}, {"weights": str(clinic.run)}, steps=0
    )
    assert clinic.file.parent.name not in (tmp_path / "model.json").read_text()


def edit_card(folder, **changes):
    card = json.loads((folder / "model.json").read_text()) | changes
    (folder / "model.json").write_text(json.dumps({key: v for key, v in card.items() if v is not None}))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (shutil.rmtree, "There is no run folder"),
        (lambda run: (run / "model.json").unlink(), "no finished model"),
        (lambda run: (run / "model.json").rename(run / "compare.json"), "give one of its runs"),
        (lambda run: (run / "model.safetensors").unlink(), "copy the whole run folder"),
        (lambda run: flip_a_bit(run / "model.safetensors"), "checksum"),
        (lambda run: (run / "model.json").write_text('{"format": 1, "mod'), "not JSON"),
        (lambda run: (run / "model.json").write_text("[]"), "no format number"),
        (lambda run: edit_card(run, format=99), "Upgrade unskew"),
        (lambda run: edit_card(run, schema=None), "lacks 'schema'"),
        (lambda run: edit_card(run, schema={"kind": 3}), "damaged"),
        (lambda run: edit_card(run, model=7), "damaged"),
        (lambda run: edit_card(run, model={"name": "linear"}), "does not fit"),
    ],
)
def test_a_folder_that_cannot_be_used_says_why(clinic, tmp_path, harm, words):
    run = shutil.copytree(clinic.run, tmp_path / "run")
    harm(run)
    with pytest.raises(InputError, match=words):
        unskew.load(run)
