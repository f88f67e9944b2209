"""A job that comes through a browser gets no more than the files in the console's folder."""

import pytest

from unskew.console.drafts import Drafts, JobForm
from unskew.errors import InputError
from unskew.kits.provision import provision

TABLE = "x,y\n" + "1,no\n2,yes\n" * 30


@pytest.fixture
def check(tmp_path):
    (folder := tmp_path / "work").mkdir()
    for path in (tmp_path / "outside.csv", folder / "test.csv"):
        path.write_text(TABLE)
    (folder / "link.csv").symlink_to(tmp_path / "outside.csv")
    return lambda text, **form: Drafts(folder).check(JobForm(text, **form), ["a", "b", "c"])


@pytest.mark.parametrize("path", ["../outside.csv", "{tmp}/outside.csv", "link.csv", ".."])
@pytest.mark.parametrize("key", ["data.test", "model.weights"])
def test_no_file_outside_the_folder_travels(check, tmp_path, key, path):
    with pytest.raises(InputError, match=f"{key}: .* is outside the console's folder"):
        check(f"{key} = '{path.format(tmp=tmp_path)}'")


def test_nor_does_a_key_but_a_test_set_within_does(check, tmp_path):
    provision(tmp_path / "work/kits", "localhost", ["a"], operators=["ann"])
    for key in tmp_path.glob("work/kits/*/*key*"):
        with pytest.raises(InputError, match="part of a kit"):
            check(f"model.weights = '{key}'")
    assert list(check("data.test = 'test.csv'").files) == ["test/test.csv"]


def test_nor_a_key_outside_a_kit_and_no_file_that_names_others_is_read(check, tmp_path):
    (tmp_path / "work/key.pem").write_text("-----BEGIN PRIVATE KEY-----\n")
    with pytest.raises(InputError, match="is a private key"):
        check("model.weights = 'key.pem'")
    (tmp_path / "work/data.toml").write_text("source = '../outside.csv'")
    assert "names other files" in check("rounds = 1", sample="data.toml").why_no_dry_run


def test_an_error_in_the_data_shows_no_cell(check, tmp_path, caplog):
    (tmp_path / "work/odd.csv").write_text("x,y\n" + "1,2.5\n2,3.5\n" * 30 + "3,Mrs Roe\n")
    with pytest.raises(InputError) as caught:
        check("data = { test = 'odd.csv', task = 'regression', label = 'y' }")
    shown = (
        str(caught.value)
        + check("data = { task = 'regression', label = 'y' }", sample="odd.csv").why_no_dry_run
    )
    assert "Roe" not in shown and shown.count("terminal") == 2 and "Roe" in caplog.text


def test_the_dry_run_reads_nothing_outside_and_runs_no_code(check, tmp_path):
    assert "outside the console's folder" in check("rounds = 1", sample="../outside.csv").why_no_dry_run
    (tmp_path / "work/net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for keys in ("model.name = 'net:build'", "data.test = 'net:rows'", "data.source = 'net:rows'"):
        draft = check(keys, sample="" if "source" in keys else "test.csv")
        assert draft.dry_run is None and "runs no code" in draft.why_no_dry_run
    assert not (tmp_path / "ran").exists()


def test_an_analysis_needs_no_dry_run(check):
    assert check("analysis.name = 'describe'", sample="test.csv").why_no_dry_run.endswith("needs none.")
