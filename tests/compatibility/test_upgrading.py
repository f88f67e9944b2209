"""A run keeps its plan, its defaults and its identity, whatever a later version would choose."""

import itertools
import json
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import xlsxwriter
from PIL import Image
from support.releases import SITES, STORED, Deployment, read_json, until, weights

import unskew
from unskew import InputError, Job, simulate
from unskew.base.settings import Settings
from unskew.base.store import FolderStore
from unskew.client.training.plans import plan_for
from unskew.job.sections import Privacy
from unskew.job.settle import settle
from unskew.migrations import identities, stores
from unskew.strategies.parts.loops import Summed
from unskew.strategies.state import Facts

slow = pytest.mark.slow
DIGITS = {"rounds": 4, "data": {"source": "digits"}, "model": {"name": "linear"}, "simulation": {"sites": 3}}
BLIND = "privacy.blind_server=true"
FACTS = Facts(3, 3000, 2, (1500, 1500), 50)


class LaterPrivacy(Privacy):
    later: float = 1.0


class LaterSection(Settings):
    size: int = 1


class LaterJob(Job):
    privacy: LaterPrivacy = LaterPrivacy()
    later_section: LaterSection = LaterSection()


class Killed(Exception):
    pass


def kill(line):
    raise Killed


def test_a_releases_jobs_keep_their_hashes_and_find_their_folders(number):
    mark = {"released_auto": {"0.1": 1, "0.2": 2}[number]}
    for line in map(json.loads, (STORED / number / "identities.jsonl").read_text().splitlines()):
        job = LaterJob.from_table(line["job"])
        run = identities.fingerprint(job, mark, {"federation", "evaluate_every"}, mode="simulate")
        cell = identities.fingerprint(job, mark, {"federation"})
        assert {"job": line["job"], "hash": job.hash, "run": run, "cell": cell} == line


def test_a_later_key_counts_only_away_from_its_default():
    def identity(table, kind=LaterJob):
        return kind.from_table(table).fingerprint(())

    assert LaterJob.from_table({}).hash == Job.from_table({}).hash
    for idle in ({}, {"seed": 0}, {"privacy": {"later": 1}}, {"later_section": {"size": 1}}):
        assert identity(idle) == identity({}, Job)
    changed = [{}, {"privacy": {"later": 2}}, {"later_section": {"size": 2}}, {"train": {"lr": 0.05}}]
    changed += [{"method": {"refit": False}}, *({"simulation": {"attack": name}} for name in ("nan", "inf"))]
    assert len(set(map(identity, changed))) == len(changed)


def test_a_runs_defaults_yield_to_the_job_and_are_in_no_hash():
    job = Job.from_table({"data": {"image_bits": 16}})
    kept = job.with_defaults({"data.verbatim": True, "data.image_bits": 8, "federation.quorum": 2})
    for each in (kept, kept.with_overrides([])):
        assert (each.data.verbatim, each.data.image_bits, each.federation.quorum) == (True, 16, 2)
        assert (each.hash, each.fingerprint(())) == (job.hash, job.fingerprint(()))
    assert not job.data.verbatim


def test_a_run_keeps_its_plan_when_auto_changes(tmp_path, monkeypatch):
    job = Job.from_table(DIGITS)
    simulate(job, tmp_path / "unbroken", report=False)
    with pytest.raises(Killed):
        simulate(job, tmp_path / "broken", watch=kill)
    monkeypatch.setattr(Summed, "defaults", lambda loop, facts: {"schedule": "constant"})
    for name in ("broken", "later"):
        simulate(job, tmp_path / name, report=False)
    assert weights(tmp_path / "broken") == weights(tmp_path / "unbroken") != weights(tmp_path / "later")


def planned(table, store, told):
    brief = {"facts": FACTS.to_json()}
    return plan_for(Job.from_table(table), brief, store, told, follows_server=False)


def terms(table):
    return settle(Job.from_table(table), FACTS).terms


def test_a_site_keeps_its_plan_and_a_new_one_takes_none_from_the_server(monkeypatch):
    begun = planned({}, store := {}, terms({})).terms
    monkeypatch.setattr(Summed, "defaults", lambda loop, facts: {"schedule": "constant"})
    assert planned({}, store, None).terms == begun != terms({})
    with pytest.raises(InputError, match="whose folder shows that run"):
        planned({}, {}, begun)


@pytest.mark.parametrize(
    ("edition", "table", "told", "is_taken"),
    [
        (2, {}, {"rounds": 7}, True),
        (1, {}, {"train": {"lr": 0.1}}, True),
        (2, {}, {"privacy": {"secure_aggregation": False}}, False),  # that has no masks
        (1, {"privacy": {"secure_aggregation": True}}, {"privacy": {"secure_aggregation": False}}, False),
        (2, {"train": {"clip": 1.0}}, {}, False),
        (2, {"method": "fedavg"}, {"method": "fedprox"}, False),
        (2, {"privacy": {"epsilon": 3}}, {}, False),
    ],
)
def test_an_upgraded_site_takes_the_servers_word_only_for_what_auto_chose(edition, table, told, is_taken):
    store = {stores.UNPLANNED: json.dumps({"model": None, "trial": False, "auto": edition}).encode()}
    if is_taken:
        assert planned(table, store, terms(told)).terms == terms(told) != terms(table)
    else:
        with pytest.raises(InputError, match="does not train as this version"):
            planned(table, store, terms(told))


class DyingStore(FolderStore):
    """It is killed just before, or just after, one of its writes."""

    def __init__(self, folder, moment):
        super().__init__(folder)
        self._left = moment

    def __setitem__(self, key, value):
        for act in (lambda: FolderStore.__setitem__(self, key, value), lambda: None):
            if (left := self._left) == 0:
                raise Killed
            self._left = left - 1
            act()


def test_a_sites_migration_can_be_killed_at_any_write(tmp_path, number):
    def upgraded(folder):
        stores.upgrade_site(store := FolderStore(folder), folder)
        return {path.name: path.read_bytes() for path in folder.iterdir()}, dict(store)

    stored = STORED / number / "site" / "state"
    files, values = upgraded(shutil.copytree(stored, tmp_path / "whole"))
    assert values.keys() == {path.stem for path in stored.iterdir()} | {"format", stores.UNPLANNED}
    for moment in itertools.count():
        folder = shutil.copytree(stored, tmp_path / str(moment))
        try:
            stores.upgrade_site(DyingStore(folder, moment), folder)
        except Killed:
            assert upgraded(folder) == (files, values)
        else:
            break
    assert moment >= 8


def test_a_releases_run_is_found_in_its_default_folder_and_no_other_job_takes_it(work, monkeypatch):
    monkeypatch.chdir(work)
    table, mark = read_json(work / "unfinished.json")["auto"], read_json(work / "unfinished/auto/run.json")
    old = shutil.copytree(work / "unfinished" / "auto", Path("runs", f"auto-{mark['identity'][:8]}"))
    with pytest.raises(InputError, match="holds another job"):
        simulate(Job.from_table(table | {"seed": 1}), old)
    assert read_json(old / "run.json") == mark
    with pytest.raises(Killed):
        simulate(Job.from_table(table), watch=kill)
    simulate(Job.from_table(table), report=False)
    assert list(Path("runs").iterdir()) == [old] and read_json(old / "run.json")["id"] == mark["id"]


@pytest.mark.parametrize(
    ("number", "keys"),
    [
        ("0.2", ["rounds=60"]),
        pytest.param("0.1", ["rounds=120"], marks=slow),
        pytest.param(
            "0.1", ["rounds=60", "method.name=fedavg", "privacy.secure_aggregation=true"], marks=slow
        ),
        pytest.param("0.2", ["rounds=60", "method.name=fedavg", "federation.quorum=2"], marks=slow),
        pytest.param("0.1", ["rounds=120", BLIND], marks=slow),
        pytest.param("0.2", ["rounds=60", BLIND], marks=slow),
        pytest.param("0.2", ["rounds=30", "model.name=trees"], marks=slow),
        pytest.param("0.2", ["rounds=20", "model.name=auto"], marks=slow),
        pytest.param("0.2", ["rounds=30", "privacy.epsilon=50", "data.classes=['no','yes']"], marks=slow),
    ],
    ids=str,
)
def test_real_parties_upgrade_in_the_middle_of_a_run(current, release, work, keys):
    deployment, test = Deployment(work, release), ["data.test=east.csv"] * (BLIND not in keys)
    job = ("table.toml", "method.name=auto", *test, *keys)
    server = deployment.serve(release, *job)
    server.says("Listening")
    sites = [deployment.join(release, site) for site in SITES]
    until(lambda: any(metrics.stat().st_size for metrics in (work / "run").rglob("metrics.jsonl")))
    assert server.stop() == 130
    for site in sites:
        site.signal(signal.SIGKILL)
    for name in ("", *(f"-{site}" for site in SITES)):
        shutil.copytree(work / f"run{name}", work / f"expected{name}")
    assert "Resuming after round" in deployment.run(current, [current] * 3, *job)
    deployment.run(release, [release] * 3, *job, out="expected")
    assert weights(work / "run") == weights(work / "run-east")
    if "federation.quorum=2" not in keys:  # then a round goes by who is quickest
        assert weights(work / "run") == weights(work / "expected")


@pytest.mark.parametrize("number", [pytest.param("0.1", marks=slow), "0.2"])
def test_parties_of_two_versions_are_told_at_once_who_must_upgrade(current, release, work):
    deployment = Deployment(work, current)
    for server, site, advice in (
        (current, release, "upgrade the site"),
        (release, current, unskew.__version__),
    ):
        serving = deployment.serve(server, "table.toml", out=f"run{server is current}")
        serving.says("Listening")
        joining = deployment.join(site, "east", f"run{server is current}")
        assert joining.wait() == 2 and advice in " ".join(joining.log.split())
        assert "east joined" not in serving.log and serving.stop() == 130


def awkward_files(folder):
    with xlsxwriter.Workbook(folder / "rates.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["rate", "dose", "label"])
        sheet.write_column(1, 0, [n % 45 / 50 for n in range(90)], book.add_format({"num_format": "0%"}))
        sheet.write_column(1, 1, [f"{n % 7}mg" for n in range(90)])
        sheet.write_column(1, 2, ["ab"[n % 45 > 22] for n in range(90)])
    rows = "".join(f'{n % 9}.400;="00{n % 3}";{n % 50}%;{"ab"[n % 9 > 4]}\n' for n in range(90))
    (folder / "codes.csv").write_text("size;code;share;label\n" + rows)
    for n in range(40):
        (home := folder / "scans" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((8, 8), 2000 + 9000 * (n % 2) + 99 * n, np.uint16)).save(home / f"{n}.png")
    return ["rates.xlsx", "codes.csv", "scans"]


@pytest.mark.parametrize("number", ["0.1"])
def test_what_the_first_release_learnt_keeps_its_scale(current, release, tmp_path):
    """A workbook's 90% is 0.9, 5mg is a word, and a pixel has 8 bits: to predict, resume and go on from."""
    shared = {"rounds": 4, "method": "fedavg", "model": {"name": "linear"}, "simulation": {"sites": 3}}
    jobs = {name: shared | {"data": {"source": name, "image_size": 8}} for name in awkward_files(tmp_path)}
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    release.run(tmp_path, "train.py", "jobs.json", "whole")
    release.run(tmp_path, "train.py", "jobs.json", "resumed", 2)
    for name, table in jobs.items():
        whole, data = tmp_path / "whole" / name, tmp_path / name
        said = release.run(tmp_path, "predict", whole, name, "--proba").splitlines()
        expected = [float(line.rpartition(",")[2]) for line in said if re.search(r",[\d.e-]+$", line)]
        simulate(Job.from_table(table, tmp_path), tmp_path / "resumed" / name, report=False)
        assert weights(tmp_path / "resumed" / name) == weights(whole)
        going_on = Job.from_table(table | {"train": {"lr": 1e-9}}, tmp_path)
        simulate(going_on.with_overrides([f"model.weights={whole}"]), tmp_path / "next" / name, report=False)
        for folder in (whole, tmp_path / "resumed" / name, tmp_path / "next" / name):
            np.testing.assert_allclose(unskew.load(folder).predict_proba(data)[:, 1], expected, atol=1e-4)
