"""A run folder that is damaged, reached by another path, or not what its job began with."""

import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.lab import assert_same, images

import unskew
from unskew import InputError, Job
from unskew.base import repeats
from unskew.cli import _Lines
from unskew.comparison.folder import comparison_folder
from unskew.comparison.pool import Trial
from unskew.server.run import checkpoint
from unskew.strategies.state import State


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


SPOILINGS = [flip_a_bit, lambda file: os.truncate(file, file.stat().st_size // 2), Path.unlink]


@pytest.mark.parametrize("spoil", SPOILINGS)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(lab, caplog, spoil):
    unbroken = lab.simulate(job := lab.job("scaffold", rounds=5))
    lab.stopped(job, out := lab.out(), after=2)
    spoil(out / "checkpoint" / checkpoint.LATEST)
    resumed = lab.simulate(job, out)
    assert "going back to the checkpoint before it" in caplog.text
    assert_same(resumed.weights, unbroken.weights, 0)
    assert [line["round"] for line in resumed.metrics] == [1, 2, 3, 4, 5]
    assert not (out / "checkpoint" / checkpoint.PREVIOUS).exists()


def test_no_changed_byte_of_a_checkpoint_changes_what_is_loaded(tmp_path):
    state = State(torch.arange(3.0), torch.zeros(0), 7, 70, {"momentum": torch.ones(3)}, {"lr": 0.5})
    checkpoint.save(tmp_path, checkpoint.Checkpoint(state, {"sites": 3}, 12))
    whole, expected = (file := tmp_path / checkpoint.LATEST).read_bytes(), checkpoint.load(tmp_path)
    for at in range(len(whole)):
        file.write_bytes(spoilt := whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        try:
            assert repr(checkpoint.load(tmp_path)) == repr(expected)
        except InputError as error:
            assert "is damaged" in str(error) and file.read_bytes() == spoilt


def test_a_damaged_spare_is_reported_too(lab, caplog):
    lab.stopped(job := lab.job(), out := lab.out(), after=2)
    flip_a_bit(out / "checkpoint" / checkpoint.PREVIOUS)
    lab.simulate(job, out)
    assert "previous.safetensors is damaged, but is not needed" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "rounds"), [(lambda text: text[:-9], [1, 3]), (lambda text: b"\0" * 9 + text[9:], [2, 3])]
)
def test_damaged_metrics_lose_only_their_own_lines(lab, caplog, spoil, rounds):
    lab.stopped(job := lab.job(), out := lab.out(), after=2)
    (out / "metrics.jsonl").write_bytes(spoil((out / "metrics.jsonl").read_bytes()))
    assert [line["round"] for line in lab.simulate(job, out).metrics] == rounds
    assert "metrics.jsonl is damaged" in caplog.text


@pytest.mark.parametrize(
    ("name", "keys"), [("result.json", ["recall", "accuracy", "seconds"]), ("run.json", ["id", "identity"])]
)
def test_a_record_that_lacks_a_key_is_named(lab, name, keys):
    ran = lab.run()
    whole = json.loads((ran.folder / name).read_text())
    for key in keys:
        (ran.folder / name).write_text(json.dumps({k: v for k, v in whole.items() if k != key}))
        with pytest.raises(InputError, match=f"{name} is damaged: it lacks.* {key}"):
            lab.simulate(ran.job, ran.folder)


def test_a_deleted_result_is_written_again_without_training(lab):
    ran, heard = lab.run(), []
    (ran.folder / "result.json").unlink()
    assert lab.simulate(ran.job, ran.folder, watch=heard.append).result["loss"] == ran.result["loss"]
    assert not heard


def project(home, seed=0):
    home.mkdir(parents=True, exist_ok=True)
    x, y = images((9, 9, 9), seed)
    np.savez(home / "all.npz", x=x, y=y)
    (home / "job.toml").write_text(
        'rounds = 3\nmethod = "fedavg"\ndata = {source = "all.npz", classes = ["0", "1", "2"]}\n'
        'model.name = "linear"\nsimulation.sites = 3\n'
    )
    return Job.load(home / "job.toml")


def other_ways(home):
    (home / "inner").mkdir()
    yield home / "inner" / ".."
    (home.parent / "link").symlink_to(home)
    yield home.parent / "link"
    yield home.rename(home.with_name("moved"))


def test_the_same_job_is_known_by_any_path(lab):
    lab.stopped(project(home := lab.folder / "project"), out := lab.out(), after=1)
    heard = []
    for way in other_ways(home):
        lab.simulate(Job.load(way / "job.toml"), out, watch=lambda line: heard.append(line["round"]))
    assert heard == [2, 3]


def test_so_is_its_default_folder_and_its_comparison(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unskew.simulate(first := project(home := tmp_path / "project"), report=False)
    with comparison_folder(out := tmp_path / "compared", first):
        (out / Trial(first, "").folder / "checkpoint").mkdir(parents=True)
    for way in other_ways(home):
        with comparison_folder(out, job := Job.load(way / "job.toml")) as mark:
            assert (out / Trial(job, "", mark=mark).folder).exists()
        if way.name != "moved":
            unskew.simulate(job, report=False)
    assert len(list(Path("runs").iterdir())) == 1


def test_a_namesake_with_other_rows_is_not_taken_for_the_finished_run(lab):
    ran = lab.simulate(project(lab.folder / "old"))
    with pytest.raises(InputError, match="holds another job"):
        lab.simulate(new := project(lab.folder / "new", seed=1), ran.folder)
    shutil.rmtree(lab.folder / "old")
    with pytest.raises(InputError, match="data has changed"):
        lab.simulate(new, ran.folder)


def test_a_changed_test_set_is_not_resumed(lab):
    lab.stopped(job := lab.job(), out := lab.out(), after=1)
    np.savez(job.data.test, **dict(zip("xy", images((5, 5, 5), 99), strict=True)))
    with pytest.raises(InputError, match="data has changed"):
        lab.simulate(job, out)


@pytest.mark.parametrize(
    ("old", "new", "said"), [("bias=True", "bias=False", "size"), ("0.5", "0.25", "frozen")]
)
def test_a_model_that_was_edited_is_not_resumed(lab, old, new, said):
    code = (
        "from torch import nn\ndef build(shape, n):\n"
        "    body = nn.Linear(64, 4, bias=False).requires_grad_(False)\n"
        "    body.weight.fill_(0.5)\n"
        "    return nn.Sequential(nn.Flatten(), body, nn.Linear(4, n, bias=True))\n"
    )
    (file := lab.folder / f"edited_{said}.py").write_text(code)
    lab.stopped(job := lab.job(model={"name": f"{file.stem}:build"}), out := lab.out(), after=1)
    file.write_text(code.replace(old, new))
    with pytest.raises(InputError, match=f"The model's {said}"):
        lab.simulate(job, out)


@pytest.mark.parametrize("keys", [{"data": {"source": "absent.npz"}}, {"model": {"name": "nets:absent"}}])
def test_a_refused_run_leaves_all_as_it_was(lab, keys):
    job = lab.job(**keys)
    (empty := lab.folder / "empty").mkdir()
    for out in (empty, lab.folder / "new" / "run"):
        with pytest.raises(InputError, match="absent"):
            lab.simulate(job, out)
    assert not any(empty.iterdir()) and not (lab.folder / "new").exists()


def test_a_warning_shows_once_in_each_job_and_an_event_each_time(capsys):
    lines, event = _Lines(), ("unskew.client.transport.connection", "lost")
    for _ in range(2):
        repeats.forget()
        for name, text in [("unskew.data", "a"), ("unskew.data", "b"), event] * 2:
            lines.emit(logging.makeLogRecord({"name": name, "msg": text, "levelno": logging.WARNING}))
    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()] == [
        "a",
        "b",
        "lost",
        "lost",
    ] * 2
