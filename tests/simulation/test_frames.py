"""`simulate` takes a job file's path, and data frames in the place of files."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import unskew
from unskew import InputError

JOB = 'rounds = 3\nmethod = "fedavg"\nmodel.name = "linear"\ndata.label = "ill"\ndata.dates = ["seen"]\n'


def patients(seed, n=60):
    rng = np.random.default_rng(seed)
    age = rng.uniform(20, 90, n).round(3)
    frame = pd.DataFrame(
        {
            "age": age,
            "visits": pd.array([None if row % 9 == 0 else row % 5 for row in range(n)], dtype="Int64"),
            "ward": pd.Categorical(rng.choice(["east", "west", "north", None], n)),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 9000, n), "h"),
            "ill": age > 55,
        },
        index=rng.permutation(n),
    )
    frame.loc[3, "seen"] = pd.NaT
    return frame


def weights(job, out, **keys):
    unskew.simulate(job, out, report=False, **keys)
    return (out / "model.safetensors").read_bytes()


def test_frames_by_site_train_as_their_files_do(tmp_path):
    frames = {name: patients(seed) for seed, name in enumerate(["north", "st.mary", "west"])}
    for name, frame in frames.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    (job := tmp_path / "job.toml").write_text(JOB + f"data.source = {[f'{name}.csv' for name in frames]}")
    expected = weights(str(job), tmp_path / "files")
    assert weights(job, tmp_path / "pandas", data=frames) == expected
    typed = {name: pl.read_csv(tmp_path / f"{name}.csv", try_parse_dates=True) for name in frames}
    assert weights(job, tmp_path / "polars", data=typed) == expected
    assert list(json.loads((tmp_path / "pandas" / "run.json").read_text())["holdings"]) == list(frames)


def test_one_frame_is_dealt_out_and_other_rows_are_another_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (job := tmp_path / "job.toml").write_text(JOB + 'simulation.by = "ward"')
    for seed in (0, 0, 1):
        unskew.simulate(job, data=patients(seed).dropna(subset="ward"), report=False)
    first, _ = (tmp_path / "runs").iterdir()
    assert sorted(json.loads((first / "run.json").read_text())["holdings"]) == ["east", "north", "west"]
    with pytest.raises(InputError, match="holds another job"):
        unskew.simulate(job, first, data=patients(2))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("patients.csv", "data frame for data=.*type str"),
        ({}, "no columns"),
        ({"a": patients(0), "b": np.zeros((3, 2))}, "for the site 'b'"),
        ({"a": patients(0), "b": patients(1).drop(columns="ill")}, "the data frame of b has no such column"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "one name"),
    ],
)
def test_what_is_no_usable_frame_is_named(tmp_path, data, message):
    (tmp_path / "job.toml").write_text(JOB)
    with pytest.raises(InputError, match=message):
        unskew.simulate(tmp_path / "job.toml", tmp_path / "run", data=data)
