"""Reading a job file, changing it with --set, and its written forms."""

import codecs
import tomllib
import unicodedata

import pytest

from unskew import InputError, Job
from unskew.job.reading.overrides import MAX_JOB_BYTES
from unskew.strategies.parts.optimizers import Momentum
from unskew.strategies.presets import PRESETS

TEXT = """\
passes = 2.5
[data]
source = "rows.csv"
label = "größe"
[method]
name = "wola"
tolerate = 1
[train]
lr = 0.1
"""


def load(folder, text=TEXT, *overrides):
    folder.mkdir(exist_ok=True)
    (folder / "job.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Job.load(folder / "job.toml", overrides)


def test_relative_paths_start_at_the_job_file(tmp_path):
    job = load(tmp_path, TEXT, "data.test=held/test.csv", "model.weights=q1")
    paths = [str(tmp_path / path) for path in ("rows.csv", "held/test.csv", "q1")]
    assert [job.data.source, job.data.test, job.model.weights] == paths
    assert job.with_overrides(["data.source=more.csv"]).data.source == str(tmp_path / "more.csv")


@pytest.mark.parametrize(
    ("overrides", "read", "expected"),
    [
        (["train.lr=1e-3"], lambda job: job.train.lr, 0.001),
        ([" train.lr = 2 "], lambda job: job.train.lr, 2),
        (["seed=1", "seed=2"], lambda job: job.seed, 2),
        (["rounds=7"], lambda job: (job.passes, job.rounds), (None, 7)),
        (["rounds=7", "passes=1"], lambda job: (job.passes, job.rounds), (1, None)),
        (["data.label=a=b c"], lambda job: job.data.label, "a=b c"),
        (["data.label=12"], lambda job: job.data.label, "12"),
        (['data.ignore=["a", "b"]'], lambda job: job.data.ignore, ("a", "b")),
        (['data.relabel."0.5"=no'], lambda job: job.data.relabel, {"0.5": "no"}),
        (["method=fedavg"], lambda job: (job.method.name, job.method.tolerate), ("fedavg", 0)),
        (["method=fedavg", "method.tolerate=2"], lambda job: job.method.rule.name, "trimmed-mean"),
        (['method.tolerate="0"'], lambda job: job.method.rule.name, "mean"),
        (["method.objective.target=uniform"], lambda job: job.method.objective[0].target, "uniform"),
        (["method.rule=multi-krum", "method.rule.keep=3"], lambda job: job.method.rule.keep, 3),
        (['method.pre=["clip"]', "method.pre.radius=4"], lambda job: job.method.pre[0].radius, 4),
        (['method.rule={name="multi-krum", keep=3}'], lambda job: job.method.rule.keep, 3),
        (["method.objective=[]"], lambda job: job.method.objective, ()),
        (["simulation.attack=nan"], lambda job: job.simulation.attack.name, "nan"),
    ],
)
def test_set(tmp_path, overrides, read, expected):
    assert read(load(tmp_path, TEXT, *overrides)) == expected
    assert read(load(tmp_path).with_overrides(overrides)) == expected


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        unicodedata.normalize("NFD", TEXT),
        TEXT.replace("lr = 0.1", 'lr = "0.1"  # as text').replace("tolerate = 1", 'tolerate = "1"'),
        "train.lr = 1e-1\nmethod = { tolerate = 1, name = 'wola' }\n" + TEXT.partition("[method]")[0],
    ],
    ids=["bom", "utf-16", "cp1252", "crlf", "cr", "nfd", "quoted", "reordered"],
)
def test_however_it_is_saved_it_is_the_same_job(tmp_path, saved):
    assert load(tmp_path, saved).hash == load(tmp_path).hash


def test_the_hash_is_that_of_a_fixed_text(tmp_path):
    """Sites accept a job by its hash, so a release must not change it."""
    assert load(tmp_path).hash == "ce60df87dffbaf36f4da328102e4e7e7"


def test_the_hash_ignores_what_is_the_servers_own_affair(tmp_path):
    local = ["data.source=/srv/x.csv", "model.weights=/srv/q1", "simulation.sites=4", "federation.deadline=5"]
    job = load(tmp_path / "elsewhere", TEXT, *local, "evaluate_every=3")
    assert job.hash == load(tmp_path).hash
    assert "/" not in job.to_wire()


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "passes=3",
        "train.lr=0.2",
        "method.objective.target=robust",
        "model.name=net:build",
        "data.label=other",
        "data.test=test.csv",  # the sites then keep no rows back
        "privacy.blind_server=true",
    ],
)
def test_the_hash_covers_all_that_a_site_does(tmp_path, change):
    assert load(tmp_path, TEXT, change).hash != load(tmp_path).hash


@pytest.mark.parametrize("name", PRESETS)
def test_written_forms_read_back(tmp_path, name):
    job = load(tmp_path, TEXT, f"method={name}", "simulation.attack.name=alie", "simulation.attack.z=3")
    again, wired = Job.from_table(tomllib.loads(job.to_toml())), Job.from_wire(job.to_wire())
    assert again.model_dump() == job.model_dump()
    assert (wired.hash, wired.method.model_dump(), wired.train) == (
        job.hash,
        job.method.model_dump(),
        job.train,
    )


def test_keys_that_a_yardstick_ignores_are_still_there_for_another_method(tmp_path):
    pooled = load(tmp_path, TEXT, "method.name=pooled")
    assert (pooled.method.tolerate, pooled.with_overrides(["method.name=wola"]).method.tolerate) == (0, 1)


def test_parts_may_be_given_as_objects():
    job = Job.from_table({"method": {"name": "fedavg", "optimizer": Momentum(beta=0.3)}})
    assert Job.from_wire(job.to_wire()).method.optimizer == Momentum(beta=0.3)


def test_a_servers_job_is_checked_too():
    for text in ("#" * (MAX_JOB_BYTES + 1), "passes = ", "pases = 1"):
        with pytest.raises(InputError, match="The server's job"):
            Job.from_wire(text)


def test_title_and_purpose_reach_the_sites_and_are_part_of_what_they_approve():
    job = Job.from_table({"title": "Aspirin", "purpose": "Does it help?\nWe ask."})
    seen = Job.from_wire(job.to_wire())
    assert (seen.title, seen.purpose) == (job.title, job.purpose)
    assert job.with_overrides(["purpose=Another"]).hash != job.hash
