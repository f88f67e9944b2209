"""Calibration: the fit by itself, and what a run makes of it."""

import itertools
import json

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from support.task_tables import job_for, table_for
from support.wiretap import Wiretap

import unskew
from unskew import InputError, Job
from unskew.client.door import Door
from unskew.client.guards.consent import Explained
from unskew.data.samples import Dense, Samples
from unskew.errors import BadMessage
from unskew.protos.requests import Kind
from unskew.queries import (
    CalibrationTrials,
    ReportSums,
    Scores,
    disclosures,
)
from unskew.tasks import calibration
from unskew.tasks.classification import Classification
from unskew.tasks.task import all_outputs


def fit(outputs, y, source="validation"):
    task = Classification(list("abcd")[: outputs.shape[1]], np.bincount(y).tolist())
    samples = Samples(Dense(torch.from_numpy(outputs)), torch.from_numpy(y))
    return calibration.fitted(task, calibration.trials(task, torch.nn.Identity(), samples), source)


def drawn(logits, rng):
    return (logits + rng.gumbel(size=logits.shape)).argmax(1)


def test_two_classes_get_platts_scale_and_shift():
    rng = np.random.default_rng(0)
    outputs = np.outer(rng.normal(0, 3, 3000), (0, 1))
    y = drawn(0.4 * outputs + (0, -2.2), rng)
    found, platt = fit(outputs, y), LogisticRegression(C=1e9).fit(outputs[:, 1:], y)
    assert found.scale == pytest.approx(platt.coef_.item(), rel=0.02)
    assert found.shift == pytest.approx((0, platt.intercept_.item()), abs=0.03)


def test_many_classes_get_a_temperature_but_none_that_sharpens_on_training_rows():
    rng = np.random.default_rng(0)
    y = drawn(logits := rng.normal(0, 2, (3000, 4)), rng)
    assert fit(3 * logits, y).scale == pytest.approx(1 / 3, rel=0.08)
    assert fit(logits / 2, y).scale == pytest.approx(2, rel=0.08)
    assert fit(logits / 2, y, "training").scale == 1


def test_a_model_that_is_calibrated_is_left_alone():
    rng = np.random.default_rng(0)
    y = drawn(logits := rng.normal(0, 1, (400, 2)), rng)
    assert (found := fit(logits, y)).scale == 1 and not any(found.shift)
    assert fit(5 * logits[:20], y[:20]) is None


def simulated(folder, **sections):
    job = Job.from_table(job_for("classification", folder, 3000, **sections))
    return unskew.simulate(job, folder / "run", report=False), unskew.load(folder / "run"), job


@pytest.fixture(scope="module")
def lifted(tmp_path_factory):
    return simulated(tmp_path_factory.mktemp("lifted"))[:2]


def test_risks_hold_on_new_rows_and_the_lift_is_in_the_threshold(lifted):
    (result, model), new = lifted, table_for("classification", 20_000, seed=1)
    risks, sick = model.predict_proba(new)[:, 1], (new["sick"] == "yes").to_numpy()
    assert risks.mean() == pytest.approx(sick.mean(), rel=0.1) and sick.mean() < 0.15
    assert model.evaluate(new)["brier"] == pytest.approx(np.mean((risks - sick) ** 2))
    raw = all_outputs(model.module, model.schema.encode(model.read(new)), 2)
    assert raw.softmax(1)[:, 1].mean() > 1.8 * sick.mean()
    flagged = model.predict(new) == "yes"
    assert (flagged == raw.argmax(1).numpy()).all() and (flagged == (risks >= result["threshold"])).all()
    assert result["threshold"] < 0.3


def test_the_users_threshold_holds_in_predict_evaluate_and_export(lifted, tmp_path):
    model, new = lifted[1].with_threshold(0.4), table_for("classification", 500, seed=1)
    flagged = lifted[1].predict_proba(new)[:, 1] >= 0.4
    assert ((model.predict(new) == "yes") == flagged).all()
    scores = model.evaluate(new)
    assert np.sum(scores["confusion"], 0)[1] == flagged.sum() > 0 and scores["threshold"] == 0.4
    model.export(tmp_path / "model.onnx")
    feed = {name: new[name].to_numpy() for name in ("age", "ward", "noise")}
    assert (
        (onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)[0] == "yes") == flagged
    ).all()
    for wrong in (0, 1, float("nan")):
        with pytest.raises(InputError, match="above 0 and below 1"):
            model.with_threshold(wrong)


def test_the_servers_test_set_has_no_part_in_it(tmp_path):
    found = []
    for seed in (1, 2):
        (folder := tmp_path / str(seed)).mkdir()
        table_for("classification", 300, seed).write_csv(folder / "test.csv")
        found.append(
            simulated(folder, data={"test": str(folder / "test.csv")}, rounds=3)[1].schema.calibration
        )
    assert found[0] == found[1] and found[0].fitted_on == "training"


def test_its_sums_are_declared_and_leave_a_site_only_under_masks(tmp_path, monkeypatch):
    tap, own, passed = Wiretap(monkeypatch), {}, Door._passed

    def kept(door, request, share, peers):
        own[door, getattr(request, "purpose", None)] = values = passed(door, request, share, peers)
        return values

    monkeypatch.setattr(Door, "_passed", kept)
    page = disclosures.page(simulated(tmp_path, rounds=3)[2])
    assert "to calibrate the final model" in page and "shuffled in turn" in page
    closing = [
        vector for (_, purpose), vector in own.items() if purpose in ("calibration/final", "report/final")
    ]
    sent = b"".join(blob for *_, reply in tap.messages for blob in reply.blobs.values())
    assert len(closing) == 6 and not any(vector[:4].tobytes() in sent for vector in closing)


def test_if_one_site_declines_there_is_no_sum_and_only_the_lift_is_undone(tmp_path, monkeypatch):
    def declining(guard, request):
        if isinstance(request, CalibrationTrials | ReportSums) and next(turns) % 3 == 0:
            raise BadMessage("it declines")

    turns = itertools.count()
    monkeypatch.setattr(Explained, "admit", declining)
    tap = Wiretap(monkeypatch)
    result, model, _ = simulated(tmp_path, rounds=3)
    assert not any(b"/final" in request.blobs["body"] for _, request, _ in tap.of(Kind.SUM))
    assert model.schema.calibration.fitted_on is None and result["threshold"] < 0.3
    assert not json.loads((tmp_path / "run" / "study.json").read_text())["tables"]


def test_liars_have_no_sum_to_bend(tmp_path, monkeypatch):
    tap = Wiretap(monkeypatch)
    simulated(tmp_path, method={"tolerate": 1}, simulation={"sites": 5}, rounds=3)
    assert tap.of(Scores.kind) and not tap.of(CalibrationTrials.kind)


@pytest.mark.parametrize(
    ("held", "worth", "chosen"), [((7, 5), 0.8, (8, 4)), ((7, 5), 0.01, (7, 4)), ((2, 5), 0.8, (2, 5))]
)
def test_training_rows_steady_the_held_back_ones_unless_those_refute_them(held, worth, chosen):
    def losses(rows, scale, shift):
        grid = (np.arange(13)[:, None] - scale) ** 2 + (np.arange(9) - shift) ** 2
        return np.append(rows, 10**6 * rows // 300 * grid)

    both = calibration.joined(losses(300, *held), losses(1200, 8, 4), worth)
    assert divmod(both[1:].argmin(), 9) == chosen
