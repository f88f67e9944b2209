"""Parts named as module:Class: when their code runs, what they compute, and what the guard makes of them."""

import json
import shutil
from pathlib import Path

import pytest
from support.lab import Lab, assert_same, distance

from unskew import InputError, Job
from unskew.client.policy import Policy
from unskew.comparison.pool import Trial
from unskew.queries import disclosures
from unskew.strategies import Optimizer

slow = pytest.mark.slow
HEAVY_BALL = {"name": "momentum", "nesterov": False, "beta": 0.7}


@pytest.fixture
def lab(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "support" / "own_parts.py", tmp_path / "mine.py")
    return Lab(tmp_path)


def fedavg(**parts):
    return {"name": "fedavg", **parts}


@pytest.mark.parametrize(
    ("own", "built_in", "rate"),
    [
        (
            fedavg(
                optimizer={"name": "mine:HeavyBall", "beta": 0.7},
                corrections="mine:Pull",
                weighting="mine:Sized",
                curriculum="mine:Everything",
            ),
            fedavg(optimizer=HEAVY_BALL, corrections={"name": "proximal", "mu": 0.5}),
            1,
        ),
        pytest.param(
            fedavg(rule="mine:Middle", tolerate=1), fedavg(rule="median", tolerate=1), 1, marks=slow
        ),
        pytest.param(fedavg(pre="mine:Blend", rule="median"), fedavg(weighting="uniform"), 1, marks=slow),
        pytest.param(fedavg(objective="mine:Doubled"), fedavg(), 2, marks=slow),
    ],
)
def test_it_trains_as_its_built_in_twin(lab, own, built_in, rate):
    train = {"clip": 0.0, "weight_decay": 0.0}
    found = lab.run(own, train=train | {"lr": 0.05})
    assert_same(found.weights, lab.run(built_in, train=train | {"lr": 0.05 * rate}).weights)


@slow
def test_a_loop_may_bring_rounds_of_its_own(lab):
    assert [len(line["sites"]) for line in lab.run(fedavg(loop="mine:TwoSites")).metrics] == [2, 2, 2]


@slow
def test_it_works_under_auto_and_its_run_folder_repeats_the_run(lab):
    first = lab.run({"name": "auto", "objective": "mine:Doubled"})
    (lab.folder / "mine.py").unlink()
    assert_same(lab.simulate(Job.load(first.folder / "job.toml")).weights, first.weights)
    assert (
        json.loads((first.folder / "run.json").read_text())["plan"]["method"]["objective"][0]["factor"] == 2
    )


def test_reading_a_job_runs_nothing_and_a_site_needs_allow(lab):
    job, policy = lab.job(fedavg(weighting="mine:Sized")), Policy(folder=lab.folder, unguarded=True)
    page = disclosures.page(job)
    assert "your copy of mine:Sized, only with --allow" in page and "explain --allow mine:Sized" in page
    with pytest.raises(InputError, match="--allow mine:Sized"):
        policy.admit(job.to_wire())
    assert not (lab.folder / "imported").exists()
    admitted = Policy(allow=("mine:Sized",), folder=lab.folder, unguarded=True).admit(job.to_wire())
    assert "the phase of the moon" in disclosures.page(admitted) and admitted.hash == job.hash


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"optimizer": "mine:Pull"}, "must be a subclass of unskew.strategies.Optimizer"),
        ({"optimizer": "mine.py:HeavyBall"}, "not of the form module:Class"),
        ({"optimizer": "yours:HeavyBall"}, "has no module yours"),
        ({"optimizer": {"name": "mine:HeavyBall", "betta": 1}}, "did you mean 'beta'"),
        ({"optimizer": type("Unnamed", (Optimizer,), {"__module__": "mine"})()}, "module:Class"),
        ({"corrections": "mine:Misspelt"}, "directions would never be called"),
        ({"rule": "mine:Unfinished"}, "must define __call__"),
        ({"name": "stratify", "corrections": "mine:Pull"}, "has no local steps to correct"),
        ({"loop": "mine:Reference"}, "must extend a loop whose requests sites answer"),
    ],
)
def test_a_mistake_is_named(lab, parts, message):
    with pytest.raises(InputError, match=message):
        lab.job(fedavg(**parts)).with_plug_ins()


@slow
@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"corrections": "mine:Returns"}, "must change `grad` in place"),
        ({"rule": "mine:Scalar"}, r"mine:Scalar: its __call__ must return a tensor of shape \[\d+\]"),
        ({"optimizer": "mine:Selfish"}, "keep its memory in state.vector"),
    ],
)
def test_a_wrong_result_stops_the_run(lab, parts, message):
    with pytest.raises(InputError, match=message):
        lab.run(fedavg(**parts))


def test_an_edit_makes_it_another_job(lab):
    job = lab.job(fedavg(optimizer="mine:HeavyBall"))
    before = Trial(job, "").folder
    assert Trial(job.with_plug_ins(), "").folder == before
    (lab.folder / "mine.py").write_text((lab.folder / "mine.py").read_text().replace("0.5", "0.6"))
    assert Trial(job, "").folder != before


@pytest.mark.parametrize(
    ("method", "privacy", "message"),
    [
        (fedavg(loop="mine:TwoSites"), {}, "The guard cannot make fedavg safe"),
        (fedavg(objective="mine:Unmeasured"), {}, "must return a plain Loss"),
        ({"name": "summed", "objective": "mine:Doubled"}, {"epsilon": 3.0}, "cannot cover mine:Doubled"),
    ],
)
def test_what_the_guard_cannot_cover_is_refused(lab, method, privacy, message):
    with pytest.raises(InputError, match=message):
        lab.run(method, privacy={"guard": True} | privacy)


@slow
@pytest.mark.parametrize(
    "parts", [{"corrections": "mine:Loud"}, {"objective": {"name": "mine:Doubled", "factor": 1024}}]
)
def test_a_part_that_magnifies_the_gradient_gets_as_much_more_noise(lab, parts):
    def noise(method, lr):
        train = {"lr": lr, "clip": 0.0, "weight_decay": 0.0}
        runs = (lab.run(method, rounds=1, train=train, privacy={"guard": guard}) for guard in (True, False))
        return distance(*(run.weights for run in runs))

    assert 0.5 < noise(fedavg(**parts), 0.05 / 1024) / noise(fedavg(), 0.05) < 2
