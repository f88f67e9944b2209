"""Under the guard no one person shows in a sum of scores, and the scores stay close to the truth."""

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from support.censuses import clinics, job_of

import unskew
from unskew.census.guarded.figures import Blur, People
from unskew.data.samples import Dense, Samples
from unskew.data.targets.multi_label import Flags
from unskew.data.targets.regression import Quantity
from unskew.data.targets.survival import EventTime
from unskew.queries.refit import RefitTrials
from unskew.queries.scores import Scores, TrialLosses
from unskew.queries.study import CalibrationTrials
from unskew.secagg.secret import Secret
from unskew.sums.share import Share
from unskew.tasks.classification import MARGINS, Classification
from unskew.tasks.covered import cover_of
from unskew.tasks.multi_label import MultiLabel
from unskew.tasks.regression import Regression
from unskew.tasks.survival import Survival, c_index

BINARY = Classification(["no", "yes"])


def summed(task, outputs, targets, sites=3, guard=True, people=None):
    """The total that the server opens. The model passes its inputs on."""
    total = 0
    for site, rows in enumerate(np.array_split(np.arange(len(targets)), sites)):
        samples = Samples(Dense(torch.tensor(outputs[rows]).float()), torch.tensor(targets[rows]))
        blur = Blur(Secret(bytes([site]) * 32), People(people), sites)
        model = torch.nn.Identity()
        total += cover_of(task).tallies(model, samples, blur)[0] if guard else task.tally(model, samples)
    return total


def scores(task, *rows, **keys):
    return task.scores(cover_of(task).restored(summed(task, *rows, **keys)))


def patients(rows, rate=0.4, seed=0):
    rng = np.random.default_rng(seed)
    y = (rng.random(rows) < rate) * 1
    return np.column_stack([np.zeros(rows), rng.normal(1.2 * y - 0.6)]), y


@pytest.mark.parametrize(("rows", "rate", "sites", "within"), [(90, 0.4, 3, 0.025), (600, 0.05, 10, 0.04)])
def test_accuracy_and_loss_are_exact_and_the_auc_is_close(rows, rate, sites, within):
    misses = []
    for seed in range(6):
        logits, y = patients(rows, rate, seed)
        found, exact = (
            scores(BINARY, logits, y, sites=sites),
            BINARY.scores(summed(BINARY, logits, y, 1, False)),
        )
        for key in "accuracy", "loss", "brier", "rows":
            assert found[key] == pytest.approx(exact[key], abs=1e-5)
        assert np.sum(found["confusion"]) == rows
        misses.append(found["auc"] - roc_auc_score(y, logits[:, 1]))
    assert np.sqrt(np.mean(np.square(misses))) < within


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("visits", [1, 6])
def test_a_patient_whose_risk_stands_apart_cannot_be_found_in_the_histogram(guard, visits):
    logits, y = patients(300)
    logits[:visits, 1], y[:visits] = -9.0, 1
    total = summed(BINARY, logits, y, 1, guard, np.arange(300) // visits)
    tally = cover_of(BINARY).restored(total) if guard else total
    positives = tally[: BINARY.routine_length][-MARGINS.count :]
    assert (positives[np.abs(MARGINS.centres + 9) < 0.5].sum() > 0.2 * visits) != guard


def test_the_one_patient_of_a_class_cannot_be_read_from_the_matrix():
    task, (logits, y), hits = Classification(list("abc")), patients(100), []
    logits, y[0] = np.column_stack([logits, np.full(100, -9.0)]), 2
    for site in range(40):
        samples = Samples(Dense(torch.tensor(logits).float()), torch.tensor(y))
        sent = cover_of(task).tallies(
            torch.nn.Identity(), samples, Blur(Secret(bytes([site]) * 32), People(None), 2)
        )
        hits.append(task.scores(cover_of(task).restored(sent[0]))["confusion"][2])
    assert sum(task.scores(summed(task, logits, y, 1, False))["confusion"][2]) == 1
    assert np.mean([sum(row) == 1 for row in hits]) < 0.6


def test_regression_keeps_its_scores_and_no_bin_holds_one_error():
    task, rng = Regression(Quantity(mean=0, std=1)), np.random.default_rng(0)
    x = rng.normal(size=(90, 1))
    y = (x + 0.3 * rng.normal(size=(90, 1))).astype(np.float32)
    exact, covered = (summed(task, x, y, guard=guard) for guard in (False, True))
    assert task.scores(cover_of(task).restored(covered)) == task.scores(exact)
    fewest = [min(filter(None, own[28 : 28 + 48 * 16 : 16])) for own in (exact, covered)]
    assert fewest[0] == 1 and fewest[1] >= 5


@pytest.mark.parametrize(("rows", "within"), [(90, 0.03), (900, 0.01)])
def test_the_c_index_is_close(rows, within):
    target = EventTime(ends=(0.2, 0.5, 1.0, 2.0), hazards=(1.0,) * 4, events=100)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        until, lost = rng.exponential(np.exp(-(risk := rng.normal(size=rows)))), rng.uniform(0, 2, rows)
        y = target.encode(np.column_stack([np.minimum(until, lost), until <= lost]))
        found = scores(Survival(target), risk[:, None], y)
        assert found["c_index"] == pytest.approx(c_index(risk, y[:, 0], y[:, 1]), abs=within)
        assert found["events"] == y[:, 1].sum()


def test_the_micro_f1_is_exact_and_the_labels_aucs_are_close():
    task = MultiLabel(Flags(labels=tuple("abc"), positives=(50,) * 3, known=(100,) * 3))
    rng = np.random.default_rng(0)
    y = (rng.random((300, 3)) < (0.5, 0.2, 0.1)).astype(np.float32)
    found = scores(task, outputs := rng.normal(1.5 * y - 1), y)
    given = task.predictions(task.answers(torch.tensor(outputs)).numpy())
    assert found["micro_f1"] == pytest.approx(f1_score(y, given, average="micro"))
    assert found["auc"] == pytest.approx(roc_auc_score(y, outputs), abs=0.015)


def watched(monkeypatch, query):
    totals, read = [], query.read
    monkeypatch.setattr(
        query, "read", lambda self, total, context: totals.append(total) or read(self, total, context)
    )
    return totals


@pytest.mark.parametrize("guard", [True, False])
def test_in_a_run_small_sites_keep_their_scores_and_no_trial_shows_a_row(tmp_path, monkeypatch, guard):
    frames = clinics(rows=150) | {"tiny": clinics(rows=30, sites="t")["t"]}
    verdicts, trials = watched(monkeypatch, TrialLosses), watched(monkeypatch, CalibrationTrials)
    job = job_of(tmp_path, guard, {"holdout": 0.2}, model={"name": "auto"}, rounds=4)
    result = unskew.simulate(job, tmp_path / "run", data=frames, report=False)
    assert (result["site_accuracy"].get("tiny") is None) == guard and result["site_accuracy"]["a"]
    assert (min(filter(None, verdicts[0].values[:16])) >= 5) == guard
    is_convex = np.diff(trials[0].values[1:].reshape(13, -1), 2).min() > -1000
    assert is_convex != guard


def test_the_door_refuses_scores_that_nothing_covers(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(
        Scores, "share", lambda self, site: Share(np.ones(self.layout(site.context).length, int))
    )
    unskew.simulate(job_of(tmp_path, data={"holdout": 0.2}), tmp_path / "run", data=clinics(), report=False)
    assert "nothing keeps one person from showing in evaluate.scores" in caplog.text


@pytest.mark.parametrize("guard", [True, False])
def test_a_site_claims_no_class_that_few_of_its_people_have(tmp_path, monkeypatch, guard):
    from unskew.server.training.members import Members

    said, profile = {}, Members._profile
    monkeypatch.setattr(Members, "_profile", lambda self, s, c: profile(self, s, said.setdefault(s, c)))
    frames = clinics(label={"a": ["back"] * 2 + ["home"] * 198})
    method = {"name": "stratify", "loop": {"selection": "weighted"}}
    unskew.simulate(job_of(tmp_path, guard, method=method), tmp_path / "run", data=frames, report=False)
    assert (said["a"].classes, said["a"].counts[0]) == (([1], 0) if guard else ([0, 1], 2))
    assert said["b"].classes == [0, 1] and sum(said["b"].counts) == pytest.approx(200, abs=12)


@pytest.mark.parametrize("guard", [True, False])
def test_a_refits_trials_show_no_class_by_itself(tmp_path, monkeypatch, guard):
    trials = watched(monkeypatch, RefitTrials)
    job = job_of(tmp_path, guard, method={"name": "fedavg", "refit": True})
    result = unskew.simulate(job, tmp_path / "run", data=clinics(rows=400), report=False)
    assert trials[0].values.reshape(6, -1)[:, [1, -1]].any() != guard
    assert result["refit"]["after"] == pytest.approx(0.75, abs=0.1)
