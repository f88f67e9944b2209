"""A run keeps the edition that it began with, and a job's identity outlasts new keys."""

import json
import shutil
from pathlib import Path

import pytest
from support.releases import ROOT, STORED, read_json, weights

from unskew import InputError, Job, simulate
from unskew.base.settings import Settings
from unskew.job.release import NEWEST, RELEASED, newer_than_release
from unskew.job.sections import Privacy
from unskew.strategies.parts.optimizers import Optimizer

UNFINISHED = read_json(STORED / "unfinished.json")


class LaterPrivacy(Privacy):
    secure_aggregation: bool | None = None
    later: float = 1.0


class LaterSection(Settings):
    size: int = 1


class LaterJob(Job):
    privacy: LaterPrivacy = LaterPrivacy()
    later: LaterSection = LaterSection()


class LaterOptimizer(Optimizer):
    later: float = 1.0


class Interrupted(Exception):
    pass


def interrupt(line):
    raise Interrupted


def identity(table, kind=Job, edition=NEWEST):
    return kind.from_table(table).under(edition).fingerprint(set())


def test_the_frozen_keys_are_those_of_the_release(release, tmp_path):
    assert json.loads(release.run(tmp_path, "keys.py")) == read_json(ROOT / "src/unskew/job/release.json")


def test_a_later_key_counts_only_away_from_its_default():
    def fedavg(**keys):
        return {"method": {"name": "fedavg", "optimizer": LaterOptimizer(**keys)}}

    for idle in ({}, {"privacy": {"later": 1}}, {"later": {"size": 1}}):
        assert identity(idle, LaterJob) == identity({})
    assert identity(fedavg()) == identity(fedavg(later=1)) == identity({"method": "fedavg"})
    changed = [{}, {"privacy": {"later": 2}}, {"later": {"size": 2}}, fedavg(), fedavg(later=2)]
    assert len({identity(table, LaterJob) for table in changed}) == len(changed)


@pytest.mark.parametrize("kind", [Job, LaterJob])
def test_unmasked_by_request_is_another_job_only_for_the_new_auto(kind):
    off = {"privacy": {"secure_aggregation": False}}
    assert identity(off, kind) != identity({}, kind) == identity(off, kind, RELEASED)
    assert identity(off | {"method": "fedavg"}, kind) == identity({"method": "fedavg"}, kind)


def test_an_old_site_can_run_every_old_job_but_the_new_auto():
    for line in (STORED / "identities.jsonl").read_text().splitlines():
        job = Job.from_table(json.loads(line)["job"])
        assert job.needs_newer() == ("the method auto" if job.method.name == "auto" else "")
        assert not job.under(RELEASED).needs_newer()


@pytest.mark.parametrize(
    ("wire", "method", "named"),
    [
        ({"later": {"size": 1}}, {}, "later"),
        ({"privacy": {"epsilon": 3}}, {}, "privacy.epsilon"),
        ({"method": {"name": "summed"}}, {}, 'method.name = "summed"'),
        ({"data": {"label": ["a", "b"]}}, {}, 'data.label = ["a", "b"]'),
        ({"data": {"augment": ["flip", "blur"]}}, {}, 'data.augment = ["flip", "blur"]'),
        ({"model": {"name": "trees"}}, {}, 'model.name = "trees"'),
        ({"model": {"name": "timm:resnet18"}}, {}, 'model.name = "timm:resnet18"'),
        ({"model": {"name": "resnet18", "norm": "group"}}, {}, "model.norm for this model"),
        ({"privacy": {"secure_aggregation": True}}, {"name": "stratify"}, "masking this loop"),
        ({}, {"optimizer": LaterOptimizer(later=2)}, "method.optimizer.sgd.later"),
        ({}, {"optimizer": LaterOptimizer(name="later")}, "method.optimizer.later"),
    ],
)
def test_what_an_old_site_lacks_is_named(wire, method, named):
    method = Job.from_table({"method": {"name": "fedavg"} | method}).method
    assert list(newer_than_release({"model": {}} | wire, method)) == [named]


@pytest.mark.parametrize(
    "method",
    [
        *("inco", "fedcda", "feddyn", "balancefl", "fedgrab", "fedtan"),
        *({"name": "fedcm", "objective": name} for name in ("focal", "locally-balanced")),
        {"name": "fedcm", "curriculum": "balanced-sampler"},
        {"name": "fedavg", "corrections": "shared-norm"},
        {"name": "wola", "objective": {"absent": "ignore"}},
    ],
    ids=str,
)
def test_an_old_site_is_kept_from_the_later_baselines(method):
    assert Job.from_table({"method": method}).needs_newer()


def test_an_old_run_is_found_in_its_default_folder_and_its_job_repeats_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = Path("runs", f"auto-{read_json(STORED / 'unfinished/auto/run.json')['identity'][:8]}")
    shutil.copytree(STORED / "unfinished" / "auto", old)
    with pytest.raises(Interrupted):
        simulate(Job.from_table(UNFINISHED["auto"]), watch=interrupt)
    simulate(Job.from_table(UNFINISHED["auto"]), report=False)
    assert list(Path("runs").iterdir()) == [old] and read_json(old / "model.json")["rules"] == 1
    assert Job.load(old / "job.toml", ["seed=1"]).edition == RELEASED
    simulate(Job.load(old / "job.toml"), "again", report=False)
    simulate(Job.from_table(UNFINISHED["auto"]).under(RELEASED), "unbroken", report=False)
    assert weights(Path("again")) == weights(Path("unbroken"))


def test_an_old_folder_whose_run_never_started_gets_the_newest_edition(work):
    shutil.rmtree((run := work / "unfinished" / "scaffold") / "checkpoint")
    simulate(Job.from_table(UNFINISHED["scaffold"]), run, report=False)
    assert read_json(run / "run.json")["edition"] == vars(NEWEST)


@pytest.mark.parametrize(
    ("spoil", "refusal"),
    [
        (lambda mark: mark["settled"]["train"].update(clip=3.0), "would not train as the run"),
        (lambda mark: mark["settled"]["method"]["loop"].update(name="relay"), "would not train as the run"),
        (lambda mark: mark["edition"].update(auto=NEWEST.auto + 1), "Upgrade unskew"),
    ],
)
def test_a_run_that_another_version_settled_otherwise_is_not_resumed(tmp_path, spoil, refusal):
    job = Job.from_table({"passes": 1, "data": {"source": "digits"}, "simulation": {"sites": 3}})
    with pytest.raises(Interrupted):
        simulate(job, tmp_path, watch=interrupt)
    spoil(mark := read_json(tmp_path / "run.json"))
    (tmp_path / "run.json").write_text(json.dumps(mark))
    with pytest.raises(InputError, match=refusal):
        simulate(job, tmp_path)
    assert read_json(tmp_path / "run.json")["settled"] == mark["settled"]


def test_the_release_does_not_resume_a_new_run(release, work):
    with pytest.raises(Interrupted):
        simulate(job := Job.from_table(UNFINISHED["scaffold"]), work / "new", watch=interrupt)
    (work / "new.toml").write_text(job.to_toml())
    resuming = release.start(work, "simulate", "new.toml", "--out=new")
    assert resuming.wait() == 2 and "written by a newer unskew" in resuming.log


def test_a_seed_added_to_an_old_comparison_trains_as_the_release_would(current, release, work):
    flags = ["--methods=fedavg,auto", "--seeds=2", "--no-pooled", "--no-alone", "--jobs=1"]
    said = current.run(work, "compare", "comparison/job.toml", *flags, "--out=comparison")
    found, stored = (read_json(home / "comparison" / "compare.json") for home in (work, STORED))
    assert "unskew 0.1 began this comparison" in said and "0.1 began" in found["notes"][-1]
    for key in ("runs", "accuracy", "seconds"):
        assert found["methods"]["auto"][key][:1] == stored["methods"]["auto"][key]
    added = work / "comparison" / found["methods"]["auto"]["runs"][1]
    release.run(work, "simulate", "comparison/job.toml", "--set=seed=1", "--out=expected")
    assert weights(added) == weights(work / "expected")
    assert read_json(added / "run.json")["edition"] == vars(RELEASED)
