"""Whole runs that start from an earlier run's folder, and what their reports say."""

import json

import pytest
from support.private_runs import staged
from support.task_tables import job_for

import unskew
from unskew import Job
from unskew.client.alone import beside_alone
from unskew.client.join import JoinedSite
from unskew.errors import InputError
from unskew.protos.requests import Finish
from unskew.reports import site_page
from unskew.reports.findings import Findings
from unskew.reports.model_card import model_card

NARROW = """
from torch import nn
def net(shape, width):
    return nn.Sequential(nn.Linear(shape[0], 3), nn.Tanh(), nn.Linear(3, width))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    (folder / "narrow.py").write_text(NARROW)
    for out, name in (("first", "narrow:net"), ("line", "linear")):
        job = Job.from_table(job_for("regression", folder, model={"name": name}), folder)
        unskew.simulate(job, folder / out, report=False)
    return folder


def going_on(home, earlier="line", name="linear", freeze="none", **sections):
    model = {"name": name, "weights": earlier, "freeze": freeze}
    return Job.from_table(job_for("regression", home, model=model, **sections), home)


@pytest.mark.parametrize("data", [{}, {"test": "rows.csv"}], ids=["at the sites", "at the server"])
def test_behind_a_frozen_backbone_it_is_still_columns_that_are_shuffled(home, tmp_path, monkeypatch, data):
    def rises(out):
        job = going_on(home, "first", "narrow:net", "backbone", data=data, privacy={"guard": False})
        unskew.simulate(job, out, report=False)
        return json.loads((out / "study.json").read_text())["importance"]

    on_features = rises(tmp_path / "features")
    monkeypatch.setattr("unskew.models.features._ends_in", lambda *_: False)  # so the whole model runs
    assert on_features == pytest.approx(rises(tmp_path / "whole"), abs=1e-3)
    assert max(on_features, key=on_features.get) == "age"


@pytest.mark.parametrize("data", [{"ignore": ["Ward"]}, {"group": "ward"}])
def test_leaving_out_a_column_of_the_earlier_run_is_refused_at_once(home, tmp_path, data):
    with pytest.raises(InputError, match=f"uses the column .*ward.*, which data.{min(data)} leaves out"):
        unskew.simulate(going_on(home, data=data), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_no_party_credits_epsilon_or_the_federation_with_the_starting_weights(home, tmp_path, caplog):
    with staged(going_on(home, rows=3000, rounds=2, privacy={"epsilon": 8.0})) as scene:
        scene.run.train(lambda line: None)
        result, site = scene.run.finish(), scene.sites[scene.heard[0][0]]
    assert "privacy.epsilon does not cover the starting weights" in caplog.text
    card = model_card(Findings.read(home / "run"), result, 3)
    assert "ε does not cover the starting weights or their preprocessing" in card["Privacy"][-1]

    site.__class__, site._out = JoinedSite, tmp_path  # so that it leaves a folder
    site.finish(next(request for _, request, _ in scene.heard if isinstance(request, Finish)))
    own = json.loads((tmp_path / "result.json").read_text())
    (tmp_path / "result.json").write_text(json.dumps(own | beside_alone(site, site.final, own["here"])))
    page = site_page.content(tmp_path)
    assert page["card"]["Privacy"] == card["Privacy"]
    assert "began from earlier weights" in page["sentences"][-1]
