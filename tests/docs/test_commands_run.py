"""The guide and the README run as printed, in real processes."""

import csv
import json
import re
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support.pages import GUIDE, ROOT, run, shell_blocks, steps

README = ROOT / "README.md"
PAGE = {page.stem: page for page in GUIDE}

pytestmark = pytest.mark.slow


def rows(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def result(folder):
    return json.loads((folder / "result.json").read_text("utf-8"))


def accuracy(folder):
    return result(folder)["accuracy"]


def one_model(runs, names):
    return len({(runs / name / "model.safetensors").read_bytes() for name in names}) == 1


def onnx_predictions(path, feed):
    session = onnxruntime.InferenceSession(path)
    return list(session.run(["prediction"], {each.name: feed(each.name) for each in session.get_inputs()})[0])


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


def test_a_first_run_and_using_its_model(tmp_path):
    run(steps(PAGE["first-run"]), tmp_path)

    assert accuracy(tmp_path / "runs/server") > 0.95
    assert one_model(tmp_path / "runs", ["server", "north", "south", "west"])
    west = json.loads((tmp_path / "runs/west/result.json").read_text("utf-8"))
    assert west["gain"]["auc"]["mean"] == west["here"]["auc"] - west["alone"]["auc"]
    for site in ("north", "west"):
        page = (tmp_path / "runs" / site / "report.html").read_text("utf-8")
        assert all(words in page for words in ("gain over alone", "ROC curve", "Model card"))
    predictions, patients = rows(tmp_path / "predictions.csv"), rows(tmp_path / "new-patients.csv")
    assert ",".join(predictions[0]).removeprefix("patient_id,prediction,") in (
        "confidence",
        "p_malignant,threshold",
    )
    truth = ["malignant"] * 4 + ["benign"]
    assert [row["prediction"] for row in predictions] == truth
    columns = {name: np.array([float(row[name]) for row in patients]) for name in patients[0]}
    assert onnx_predictions(tmp_path / "model.onnx", columns.get) == truth

    said = run(steps(PAGE["predict"]), tmp_path)

    assert "p_malignant" in rows(tmp_path / "predictions.csv")[0]
    assert said.count(str(np.array(truth))) == 2  # from Python, and from the exported file
    fields = (ROOT / "docs/reference/outputs.md").read_text("utf-8")
    assert [key for key in result(tmp_path / "runs/server") if f"`{key}`" not in fields] == []


def test_folders_of_images(tmp_path):
    run(steps(PAGE["images"])[:-1], tmp_path)

    assert accuracy(tmp_path / "runs/digits") > 0.9
    predictions = rows(tmp_path / "predictions.csv")
    assert list(predictions[0]) == ["path", "prediction", "confidence"]
    assert sum(row["path"] == f"new/{row['prediction']}.png" for row in predictions) >= 8
    images = [np.asarray(Image.open(tmp_path / row["path"]).convert("RGB")) for row in predictions]
    pixels = np.stack(images).transpose(0, 3, 1, 2).astype(np.float32)
    exported = onnx_predictions(tmp_path / "model.onnx", {"pixels": pixels}.get)
    assert exported == [row["prediction"] for row in predictions]


def test_a_study(tmp_path):
    run(steps(PAGE["study"]), tmp_path)

    table, fit, cox = (result(tmp_path / "runs" / name) for name in ("table", "fit", "cox"))
    assert table["groups"]["all"]["columns"]["age"]["mean"] == pytest.approx(48.518, abs=0.001)
    assert fit["coefficients"]["bp"]["low"] > 0 and fit["new_site"]["auc"]["low"] > 0.7
    assert cox["coefficients"]["bmi"]["low"] < 1 / 26 < cox["coefficients"]["bmi"]["high"]
    assert len(rows(tmp_path / "predictions.csv")) == 442


def test_tables(tmp_path):
    run(steps(PAGE["tables"]), tmp_path)

    assert result(tmp_path / "runs/diabetes")["r2"] > 0.3
    assert result(tmp_path / "runs/cohort")["auc"] > 0.7


def test_a_sites_data_file(tmp_path):
    run(steps(PAGE["site-data"]), tmp_path)

    columns = json.loads((tmp_path / "runs/trial/model.json").read_text("utf-8"))["schema"]["columns"]
    named = {column["name"]: column for column in columns}
    assert named["cholesterol"]["mean"] == pytest.approx(4.9, abs=0.2)
    assert {"age", "sex"} <= named.keys()


def test_a_network_dataset_and_loss_of_ones_own(tmp_path):
    run(steps(PAGE["own-model"])[:-1], tmp_path)

    assert accuracy(tmp_path / "runs/own") > 0.9


def test_text(tmp_path):
    run(steps(PAGE["text"]), tmp_path, 1200)

    assert [row["prediction"] for row in rows(tmp_path / "predictions.csv")] == ["card", "loan", "app"]
    (answer,) = rows(tmp_path / "found.csv")
    assert "our team" in "".join(answer.values())


def test_what_is_protected_and_an_audit(clone):
    said = run([*steps(PAGE["privacy"]), *steps(PAGE["audit"])], clone)

    assert said.count("Job hash") == 2
    assert json.loads((clone / "audit/audit.json").read_text("utf-8"))["verdict"] == "none"


def test_comparing(clone):
    run(steps(PAGE["compare"]), clone, 1200)

    assert json.loads((clone / "runs/digits/compare.json").read_text("utf-8"))["seeds"] == [0, 1, 2]
    assert accuracy(clone / "runs/attacked") > 0.5
    assert len({path.read_bytes() for path in clone.glob("runs/mine/**/code/mine.py")}) == 1


def test_flower(clone):
    said = run(steps(PAGE["flower"]), clone)

    stock, ours = (float(found) for found in re.findall(r"accuracy ([\d.]+)%", said))
    assert stock < 60 < 85 < ours
    plain, stratified = map(float, re.findall(r"^0\.\d{4}$", said, re.MULTILINE))
    assert min(plain, stratified) >= 0.93


def test_the_readme_on_a_table(tmp_path):
    samples = shell_blocks(PAGE["first-run"])[0]

    said = run(
        [samples, "mv west.csv patients.csv\n", *shell_blocks(README, "Try it on your data")], tmp_path
    )

    assert re.search(r"prediction,(confidence|p_malignant,threshold)\nmalignant,", said)
    assert (tmp_path / "runs/first/report.html").is_file() and (tmp_path / "model.onnx").is_file()


def test_the_readme_federation(clone):
    run(shell_blocks(README, "Run a federation"), clone)

    assert accuracy(clone / "runs/server") > 0.9
    assert one_model(clone / "runs", ["server", "site-0", "site-1", "site-2"])
