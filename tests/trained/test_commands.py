import json
import os
import subprocess

import pytest
from support.saved_runs import UNSKEW, in_a_fresh_process, parsed, save_run, write_rows
from typer.testing import CliRunner

from unskew.cli import build_app
from unskew.errors import InputError
from unskew.trained.csv_output import cell


def output(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False).stdout


def test_predict_in_a_fresh_process_gives_a_row_for_each_and_reports_unseen_categories(clinic, tmp_path):
    rows = [{**row, "outcome": ""} for row in clinic.rows[:6]]
    rows[1] |= {"ward": "Roof", "id": "=HYPERLINK(1)"}
    rows[2] |= {"id": "-5"}
    rows[3] |= {"id": 'Zoë "Z",\nJr'}
    file = write_rows(tmp_path / "new.csv", rows)
    ascii_only = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = in_a_fresh_process("predict", clinic.run, file, "--proba", "--keep", "id", env=ascii_only)
    assert done.returncode == 0, done.stderr
    table = parsed(done.stdout)
    assert list(table[0]) == ["id", "prediction", "confidence", "p_well", "p_ill"]
    assert [row["id"] for row in table] == ["p0", "'=HYPERLINK(1)", "-5", 'Zoë "Z",\nJr', "p4", "p5"]
    assert [row["prediction"] for row in table] == ["ill", "well", "well"] * 2
    assert all(row["confidence"] == row[f"p_{row['prediction']}"] for row in table)
    assert "Roof" in done.stderr


@pytest.mark.slow
def test_a_reader_that_stops_early_causes_no_traceback(clinic):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [*UNSKEW, "predict", clinic.run, clinic.file], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_images_are_told_apart_by_their_paths(pictures):
    table = parsed(output("predict", pictures.run, pictures.folder))
    assert len(table) == 12
    assert all(row["path"].startswith(str(pictures.folder / row["prediction"])) for row in table)


def test_a_kept_column_must_exist_and_never_hides_the_prediction(clinic, tmp_path):
    file = write_rows(tmp_path / "again.csv", [{**row, "prediction": "old"} for row in clinic.rows])
    first = parsed(output("predict", clinic.run, file, "--keep", "prediction", "--keep", "outcome"))[0]
    assert (first["input_prediction"], first["outcome"], first["prediction"]) == ("old", "ill", "ill")
    with pytest.raises(InputError, match="did you mean 'ward'"):
        output("predict", clinic.run, file, "--keep", "word")


def test_evaluate_prints_json(clinic):
    scores = json.loads(output("evaluate", clinic.run, clinic.file))
    assert (scores["accuracy"], scores["balanced_accuracy"], scores["auc"]) == (1, 1, 1)
    assert (scores["recall"], scores["rows"]) == ({"ill": 1, "well": 1}, 120)


def test_a_built_in_set_is_scored_on_its_test_split(tmp_path):
    _, training = save_run(tmp_path, "digits", model={"name": "linear"})
    scores = json.loads(output("evaluate", tmp_path, "digits"))
    assert scores["rows"] == 1797 - len(training)
    assert scores["accuracy"] > 0.85


def test_export_knows_only_onnx(clinic):
    with pytest.raises(InputError, match="--format onnx"):
        output("export", clinic.run, "--format", "tflite")


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r1", "-inf", "＝1"])
def test_a_formula_becomes_text(text):
    assert cell(text).strip('"') == f"'{text}"


@pytest.mark.parametrize("text", ["-1", "-0.5", "+3", "-1e-3", "-", "+", "a=b", "Adélie", ""])
def test_numbers_and_words_are_left_alone(text):
    assert cell(text) == text


def test_a_semicolon_cannot_start_a_new_cell():
    assert cell("a;=1") == '"a;=1"'


@pytest.mark.parametrize("flag", ["--at=365", "--keep=id", "--threshold=0.2"])
def test_an_npz_file_is_refused_with_what_only_the_csv_can_hold(clinic, tmp_path, flag):
    with pytest.raises(InputError, match="cannot have --at, --keep or --threshold"):
        output("predict", clinic.run, clinic.file, "--out", tmp_path / "answers.npz", flag)
