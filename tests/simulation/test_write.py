import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from unskew.census.stages import local_schema
from unskew.data.read import read_data, read_test
from unskew.errors import InputError
from unskew.job import Job
from unskew.simulation.deal import deal
from unskew.simulation.holdings import holdings_table
from unskew.simulation.write import write_split

DIGITS = {"source": "digits"}


@pytest.fixture
def job(tmp_path):
    rows = [
        f"{i % 3};{i * 7 % 11},5;{'?' if i % 9 == 0 else 'ä, b'[i % 2 :]};{i % 5};{i % 4}" for i in range(90)
    ]
    (tmp_path / "old.data").write_text("\n".join(rows), encoding="cp1252")
    for index in range(12):
        (tmp_path / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 7), (index * 20, 9, 0)).save(
            tmp_path / "photos" / "ab"[index % 2] / f"{index}.png"
        )
    return lambda data=DIGITS, **keys: Job.from_table(
        {"data": data, "simulation": {"sites": 3}} | keys, tmp_path
    )


TABLE = {
    "source": "old.data",
    "columns": ["ward", "dose", "note", "code", "stage"],
    "label": "stage",
    "encoding": "cp1252",
    "decimal": ",",
    "relabel": {"0": "1", "*": "0"},
    "missing": {"code": [0]},
}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("data", "simulation"),
    [
        (DIGITS, {"sites": 5, "classes_per_site": 2}),
        (DIGITS, {"sites": 3, "split": "rotations", "feature_noise": 0.1, "label_noise": 0.2}),
        (DIGITS | {"relabel": {"0": "1", "*": "0"}}, {"sites": 3, "attackers": 1, "attack": "label-flip"}),
        (TABLE, {"by": "ward"}),
        (TABLE | {"ignore": ["ward"]}, {"by": "ward", "label_noise": 0.3}),
        ({"source": "photos", "image_size": 8}, {"sites": 2}),
    ],
)
def test_a_site_reads_back_exactly_what_it_has_in_the_simulation(job, tmp_path, data, simulation):
    dealt = deal(job(data, simulation=simulation))
    files = write_split(job(data, simulation=simulation), tmp_path / "out")
    served = Job.load(tmp_path / "out" / "job.toml")
    at_site = Job.from_wire(served.to_wire()).data

    assert list(files) == list(dealt.sites)
    assert at_site.holdout == Job.from_wire(dealt.job.to_wire()).data.holdout
    pairs = [(dealt.sites[name], read_data(file, at_site)) for name, file in files.items()]
    pairs += [] if dealt.test is None else [(dealt.test, read_test(served.data))]
    for simulated, read in pairs:
        assert list(read.labels) == list(simulated.labels)
        assert list(read.fingerprints()) == list(simulated.fingerprints())  # they choose the holdout
        ours, theirs = (
            local_schema(raw, spec.model_copy(update={"classes": dealt.classes})).encode(raw)
            for raw, spec in ((simulated, dealt.job.data), (read, at_site))
        )
        rows = ours.y.argsort()
        np.testing.assert_array_equal(theirs.take(rows), ours.take(rows))


def test_the_served_job_has_the_users_keys_and_model(job, tmp_path):
    (tmp_path / "net.py").write_text("from layers import build\n")
    (tmp_path / "layers.py").write_text("def build(shape, classes): ...\n")
    keys = {"rounds": 7, "method": {"name": "fedavgm"}, "model": {"name": "net:build"}}
    write_split(job(**keys, federation={"deadline": 9}), tmp_path / "out")

    served = tomllib.loads((tmp_path / "out" / "job.toml").read_text())
    assert served == keys | {"data": {"test": "test.npz"}, "federation": {"deadline": 9, "sites": 3}}
    assert {"net.py", "layers.py"} < contents(tmp_path / "out").keys()


def test_a_blind_server_gets_no_test_set(job, tmp_path):
    write_split(job(privacy={"blind_server": True}), tmp_path / "out")
    assert Job.load(tmp_path / "out" / "job.toml").data.test is None
    assert "test.npz" not in contents(tmp_path / "out")


def test_repeating_is_fine_and_another_split_needs_force(job, tmp_path):
    out = tmp_path / "out"
    write_split(job(), out)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    write_split(job(), out)
    with pytest.raises(InputError, match=r"site-2\.npz.*--force"):
        write_split(job(simulation={"sites": 2}), out)
    assert contents(out) == before

    write_split(job(simulation={"sites": 2}), out, force=True)
    assert contents(out).keys() == before.keys() - {"site-2.npz"}


def test_not_even_force_replaces_the_jobs_own_files(job, tmp_path):
    (tmp_path / "job.toml").write_text('data.source = "digits"\n')
    with pytest.raises(InputError, match=r"its own input, job\.toml"):
        write_split(Job.load(tmp_path / "job.toml"), tmp_path, force=True)
    assert not list(tmp_path.glob("site-*"))


def test_an_out_that_is_a_file_or_a_newer_split_is_refused(job, tmp_path):
    with pytest.raises(InputError, match="another --out"):
        write_split(job(), tmp_path / "old.data")
    (tmp_path / "photos" / "split.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="newer"):
        write_split(job(), tmp_path / "photos", force=True)


@pytest.mark.parametrize("sites", [3, 100])
@pytest.mark.parametrize("classes", [2, 100])
def test_who_holds_what_fits_one_screen(sites, classes):
    holdings = {f"site-{s}": {f"kind {c}": 1000 + c for c in range(classes)} for s in range(sites)}
    headers, rows = holdings_table(holdings, {f"site-{sites - 1}"}, width=80)
    assert len(rows) <= 24
    assert sum(max(map(len, column)) + 3 for column in zip(headers, *rows, strict=True)) <= 80
    assert rows[-2][0] == f"site-{sites - 1} (attacker)"
    assert rows[-1][1] == f"{(sites - 1) * sum(range(1000, 1000 + classes)):,}"
    assert rows[0][2:] == ["1,000", "1,001"] if classes == 2 else rows[0][3].startswith("kind 99: 1,099")


@pytest.mark.slow
def test_the_command(tmp_path):
    (tmp_path / "job.toml").write_text('data.source = "digits"\nsimulation.classes_per_site = 2\n')

    def split(sites):
        command = [Path(sys.executable).with_name("unskew"), "split", "job.toml", "--out", "out", "--set"]
        return subprocess.run(
            [*command, f"simulation.sites={sites}"], cwd=tmp_path, capture_output=True, text=True
        )

    refused = split(4)
    assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1)
    assert "4 honest sites × 2 each = 8" in refused.stderr
    assert not (tmp_path / "out").exists()

    done = split(5)
    assert (done.returncode, done.stdout) == (0, "")
    held = json.loads((tmp_path / "out" / "split.json").read_text())["holdings"]["site-4"]
    with np.load(tmp_path / "out" / "site-4.npz") as file:
        assert len(file["x"]) == len(file["y"]) == sum(held.values())
    line = next(line for line in done.stderr.splitlines() if line.split()[:1] == ["site-4"])
    assert line.split()[2:] == [str(count or "·") for count in held.values()]
