import json

import numpy as np
import onnxruntime
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from onnx import TensorProto, helper
from PIL import Image
from support.saved_runs import CLINIC, save_run, write_rows
from typer.testing import CliRunner

import unskew
from unskew.cli import build_app
from unskew.data.names import class_key
from unskew.data.schema import CategoryColumn, Schema
from unskew.errors import InputError
from unskew.trained.graph import OPSET, preprocessing


def exported(model, path):
    model.export(path)
    return onnxruntime.InferenceSession(path)


def feed(session, rows):
    return {
        column.name: np.array([str(row[column.name]) for row in rows], dtype=object)
        if column.type == "tensor(string)"
        else np.array([np.nan if row[column.name] == "" else row[column.name] for row in rows], dtype=float)
        for column in session.get_inputs()
    }


def test_onnx_runtime_agrees_with_predict_on_raw_columns(clinic, tmp_path):
    path = tmp_path / "new" / "clinic.onnx"
    CliRunner().invoke(build_app(), ["export", str(clinic.run), "--out", str(path)], catch_exceptions=False)
    session, model = onnxruntime.InferenceSession(path), unskew.load(clinic.run)
    odd = [{"ward": "Roof"}, {"ward": ""}, {"ward": " north  WING"}, {"ward": "aXb (c)"}, {"ward": "SÜD"}]
    odd += [{"grade": "2.0"}, {"grade": 9}, {"age": ""}, {"chol": 0}]
    # At this age the model is unsure, so that every other column shows in its probabilities.
    rows = [{**clinic.rows[1], "age": 53, **change} for change in odd] + clinic.rows
    expected = model.predict_proba(write_rows(tmp_path / "odd.csv", rows))
    assert len(np.unique(expected[: len(odd), 0].round(4))) > 4
    for count in (1, 2, len(rows)):
        names, probabilities = session.run(["prediction", "probabilities"], feed(session, rows[:count]))
        np.testing.assert_allclose(probabilities, expected[:count], atol=1e-5)
        assert names.tolist() == model.likeliest(expected[:count]).tolist()
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["well", "ill"]
    assert b"site-packages" not in path.read_bytes()


@pytest.mark.parametrize(
    "name",
    [
        "cnn",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("scattering", "resnet18", "convnext_tiny")),
    ],
)
def test_onnx_runtime_agrees_with_predict_on_pixels(pictures, tmp_path, name):
    keys = {"name": name, "norm": "group"} if name == "cnn" else {"name": name, "freeze": "backbone"}
    save_run(tmp_path, pictures.folder, {"image_size": 12}, keys, steps=1)
    model = unskew.load(tmp_path)
    paths = sorted(pictures.folder.glob("*/*.png"))
    resized = [Image.open(path).resize((12, 12), Image.Resampling.BILINEAR) for path in paths]
    pixels = np.array(resized, dtype=np.float32).transpose(0, 3, 1, 2)
    _, probabilities = exported(model, tmp_path / "model.onnx").run(None, {"pixels": pixels})
    np.testing.assert_allclose(probabilities, model.predict_proba(paths), atol=1e-4)


def test_a_column_may_bear_the_name_of_an_output_or_of_a_weight(clinic, tmp_path):
    rows = [{"prediction": r["age"], "1.weight": r["seen"], "label": r["outcome"]} for r in clinic.rows]
    save_run(tmp_path, write_rows(tmp_path / "clash.csv", rows), model={"name": "linear"})
    session = exported(unskew.load(tmp_path), tmp_path / "model.onnx")
    assert session.run(["prediction_"], feed(session, rows))[0].tolist() == [row["label"] for row in rows]


def test_vectors_with_gaps_go_through_a_bf16_model(tmp_path):
    x = np.random.default_rng(0).normal(1e9, 2, (40, 3))
    y = x[:, 0] > 1e9
    x[::5, 1] = np.nan
    np.savez(tmp_path / "data.npz", x=x, y=y)
    (tmp_path / "net.py").write_text(
        "import torch\ndef build(s, n): return torch.nn.Linear(s[0], n).bfloat16()"
    )
    save_run(tmp_path / "run", tmp_path / "data.npz", model={"name": "net:build"}, code=tmp_path)
    model = unskew.load(tmp_path / "run", allow=["net:build"])
    _, probabilities = exported(model, tmp_path / "model.onnx").run(None, {"x": x})
    np.testing.assert_allclose(probabilities, model.predict_proba(x), atol=0.02)


def test_a_model_that_branches_on_its_data_is_refused_and_leaves_no_file(clinic, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x if x.sum() > 0 else -x)\n"
        "def build(shape, n): return Net(shape[0], n)\n"
    )
    save_run(tmp_path / "run", clinic.file, CLINIC, {"name": "net:build"}, tmp_path, steps=0)
    with pytest.raises(InputError, match="can't be written as ONNX"):
        unskew.load(tmp_path / "run", allow=["net:build"]).export(tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


CATEGORIES = ("0", "1", "-1", "1.5", "0.5", "0.125", "1,000", "007", "10", "Straße", "É t", "a+", "=x")


@pytest.fixture(scope="module")
def one_hot():
    column = CategoryColumn(name="c", categories=CATEGORIES)
    schema = Schema(kind="table", classes=("a", "b"), input_shape=(len(CATEGORIES),), columns=(column,))
    piece = preprocessing(schema, "out")
    out = helper.make_tensor_value_info("out", TensorProto.FLOAT, None)
    graph = helper.make_graph(piece.nodes, "one-hot", piece.inputs, [out])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString())


NUMERALS = st.from_regex(r" ?[+-]?(0|1|10|007|)([.,](5|125|)0{0,4})? ?", fullmatch=True)


@given(st.lists(NUMERALS, min_size=40, max_size=40))
@example(
    ["STRASSE", "straße", "e\u0301\u00a0 T", "\ufeffÉ T\n", "Ét", "A+", "aa", "'=x", "'-1", "1,000", "?"]
)
def test_the_graph_matches_the_same_spellings_as_training_did(one_hot, texts):
    (found,) = one_hot.run(None, {"c": np.array(texts, dtype=object)})
    assert found.tolist() == [[class_key(text) == class_key(name) for name in CATEGORIES] for text in texts]
