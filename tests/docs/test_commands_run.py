"""The walk-throughs and the README run as printed, in real processes."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support.pages import ROOT, run, shell_blocks

README = ROOT / "README.md"
TABLE = ROOT / "docs" / "first-run.md"
IMAGES = ROOT / "docs" / "images.md"


def rows(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def accuracy(folder):
    return json.loads((folder / "result.json").read_text("utf-8"))["accuracy"]


def one_model(runs, names):
    return len({(runs / name / "model.safetensors").read_bytes() for name in names}) == 1


def onnx_predictions(path, feed):
    session = onnxruntime.InferenceSession(path)
    return list(session.run(["prediction"], {each.name: feed(each.name) for each in session.get_inputs()})[0])


@pytest.mark.slow
def test_the_table_walk_through(tmp_path):
    run(shell_blocks(TABLE), tmp_path)

    assert accuracy(tmp_path / "runs/server") > 0.95
    assert one_model(tmp_path / "runs", ["server", "north", "south", "west"])
    west = json.loads((tmp_path / "runs/west/result.json").read_text("utf-8"))
    assert west["gain"]["auc"]["mean"] == west["here"]["auc"] - west["alone"]["auc"]
    for site in ("north", "west"):
        page = (tmp_path / "runs" / site / "report.html").read_text("utf-8")
        assert all(words in page for words in ("gain over alone", "ROC curve", "Model card"))
    predictions, patients = rows(tmp_path / "predictions.csv"), rows(tmp_path / "new-patients.csv")
    assert list(predictions[0]) == ["patient_id", "prediction", "confidence"]
    truth = ["malignant"] * 4 + ["benign"]
    assert [row["prediction"] for row in predictions] == truth
    columns = {name: np.array([float(row[name]) for row in patients]) for name in patients[0]}
    assert onnx_predictions(tmp_path / "model.onnx", columns.get) == truth


@pytest.mark.slow
def test_the_image_walk_through(tmp_path):
    run(shell_blocks(IMAGES), tmp_path)

    assert accuracy(tmp_path / "runs/server") > 0.93
    assert one_model(tmp_path / "runs", ["server", "north", "south", "west"])
    predictions = rows(tmp_path / "predictions.csv")
    assert list(predictions[0]) == ["path", "prediction", "confidence"]
    assert sum(row["path"] == f"new/{row['prediction']}.png" for row in predictions) >= 8
    images = [np.asarray(Image.open(tmp_path / row["path"]).convert("RGB")) for row in predictions]
    pixels = np.stack(images).transpose(0, 3, 1, 2).astype(np.float32)
    exported = onnx_predictions(tmp_path / "model.onnx", {"pixels": pixels}.get)
    assert exported == [row["prediction"] for row in predictions]


@pytest.mark.slow
def test_the_readme_on_a_table_and_comparing(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    samples = shell_blocks(TABLE)[0]

    said = run(
        [samples, "mv west.csv patients.csv\n", *shell_blocks(README, "Try it on your data")], tmp_path
    )

    assert "prediction,confidence\nmalignant," in said
    for name in ("runs/first/report.html", "model.onnx", "runs/digits/report.html"):
        assert (tmp_path / name).is_file()


@pytest.mark.slow
def test_the_readme_federation(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    run(shell_blocks(README, "Run a federation"), tmp_path)

    assert accuracy(tmp_path / "runs/server") > 0.9
    assert one_model(tmp_path / "runs", ["server", "site-0", "site-1", "site-2"])


@pytest.mark.slow
def test_the_text_walk_through(tmp_path):
    run(shell_blocks(ROOT / "docs" / "text.md"), tmp_path)

    assert accuracy(tmp_path / "runs/server") > 0.9
    assert one_model(tmp_path / "runs", ["server", "north", "south", "west"])
    assert [row["prediction"] for row in rows(tmp_path / "predictions.csv")] == ["card", "loan", "app"]
    assert not list((tmp_path / "runs/north/state").glob("features-*"))
