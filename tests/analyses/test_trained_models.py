"""[validation] of networks and trees, against scikit-learn, statsmodels, lifelines and real refits."""

import signal

import lifelines
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import special
from sklearn.metrics import r2_score, roc_auc_score
from support.lab import assert_same
from support.studies import delong, found, patients
from support.tree_jobs import job_for, simulated

import unskew
from unskew.client.policy import Policy, Refusal
from unskew.errors import InputError, Stopped
from unskew.job import Job
from unskew.server.training import validation
from unskew.simulation.processes import simulate_processes

TRAIN, TEST = patients(2400, 1, [1 / 4] * 4), patients(1500, 2, [1 / 4] * 4).drop(columns="site")
ILL, NEW_SITE = {"label": "ill", "use": ["age", "sex"]}, {"new_site": True}


def job_of(folder, train=TRAIN, test=None, model="linear", data=ILL, rounds=20, **keys):
    def plain(frame):
        return pl.DataFrame(frame.to_dict("list"), strict=False).fill_nan(None)

    sites = [plain(own.drop(columns="site")) for _, own in train.groupby("site")]
    return job_for(folder, sites, None if test is None else plain(test), model, data, rounds=rounds, **keys)


def ends(interval):
    return [interval[key] for key in ("estimate", "low", "high")]


def test_on_a_test_set_the_figures_are_the_usual_ones(tmp_path):
    job = job_of(tmp_path, test=TEST, rounds=5, validation={"subgroups": ["sex", "stage=III"]})
    run = simulated(job)
    risk, scores = unskew.load(run.folder).predict_proba(TEST)[:, 1], run.result["performance"]
    eta = special.logit(risk.astype(float))
    slope = sm.Logit(TEST.ill.values, sm.add_constant(eta)).fit(disp=0)
    level = sm.GLM(TEST.ill.values, np.ones(len(eta)), sm.families.Binomial(), offset=eta).fit()
    auc, variance = delong(eta, TEST.ill.values)

    assert run.result["validated_on"] == "test"
    assert ends(scores["score"]) == pytest.approx(auc + np.array([0, -1.96, 1.96]) * variance**0.5, abs=0.003)
    assert ends(scores["slope"]) == pytest.approx([slope.params[1], *slope.conf_int()[1]], abs=0.002)
    assert ends(scores["intercept"]) == pytest.approx([level.params[0], *level.conf_int()[0]], abs=0.002)
    assert scores["observed_over_expected"]["estimate"] == pytest.approx(TEST.ill.sum() / risk.sum(), 1e-4)
    late = (TEST.stage == "III").values
    assert run.result["subgroups"]["stage"]["III"]["score"]["estimate"] == pytest.approx(
        roc_auc_score(TEST.ill[late], risk[late]), abs=0.003
    )
    assert set(run.result["subgroups"]["sex"]) == {"F", "M"} and run.result["decision_curve"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"privacy": {"epsilon": 3}, "validation": {}}, "privacy.epsilon cannot cover them"),
        ({"method": {"name": "fedavg"}, "validation": NEW_SITE}, "validation.new_site leaves a site out"),
    ],
)
def test_what_cannot_be_validated_is_refused_by_name(keys, said):
    with pytest.raises(InputError, match=said):
        Job.from_table(keys)


def test_a_site_is_left_out_only_with_its_operators_consent(tmp_path):
    job = Job.from_table({"validation": NEW_SITE | {"subgroups": ["zip=1"]}})
    with pytest.raises(InputError, match=r"validation\.new_site.*--accept"):
        Policy().admit(job.to_wire())
    Policy(accept=job.hash).admit(job.to_wire())
    (tmp_path / "policy.toml").write_text('never = "zip"')
    with pytest.raises(Refusal, match=r"validation\.subgroups"):
        Policy(accept=job.hash).under(tmp_path / "policy.toml", None).admit(job.to_wire())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", "trees"])
def test_held_back_rows_give_the_interval_of_the_usual_score(tmp_path, model):
    job = job_of(tmp_path, model=model, data=ILL | {"holdout": 0.4}, validation={"subgroups": ["age"]})
    unskew.simulate(job, tmp_path / "run", device="cpu", report=True)
    result = unskew.simulate(job, tmp_path / "run", device="cpu")
    scores, page = result["performance"], (tmp_path / "run" / "report.html").read_text()

    assert result["validated_on"] == "held-back" and scores["about_rows"] == pytest.approx(960, abs=60)
    assert scores["score"]["low"] < result["auc"] < scores["score"]["high"] + 0.03  # sites differ in age
    assert len(result["subgroups"]["age"]) == 2 and "Decision curve" in page


@pytest.mark.slow
def test_a_new_site_gets_what_real_refits_give_it(tmp_path):
    run = simulated(job_of(tmp_path, rounds=40, validation=NEW_SITE))
    plain = simulated(job_of(tmp_path, rounds=40), "plain")
    fit = found(
        TRAIN, analysis={"name": "glm", "terms": ILL["use"]}, data={"label": "ill"}, validation=NEW_SITE
    )

    assert run.result["validated_on"] == "left-out" and run.result["performance"]["about_rows"] > 2380
    for name, near in (("auc", 0.01), ("intercept", 0.1), ("slope", 0.15)):
        assert ends(run.result["new_site"][name]) == pytest.approx(
            ends(dict(fit.new_site[name])), abs=near * 2
        )
    assert run.result["rounds"] == plain.result["rounds"]
    risks = [unskew.load(own.folder).predict_proba(TEST)[:, 1] for own in (run, plain)]
    assert risks[0] == pytest.approx(risks[1], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linear", "auto"])
def test_a_site_that_is_left_out_teaches_nothing(tmp_path, model):
    """At the largest site the marker has the opposite meaning, so a model without it gets it wrong."""
    frame = patients(1800, 3, [0.7, 0.15, 0.15])
    noise = np.random.default_rng(0).normal(size=len(frame))
    frame["marker"] = (np.where(frame.site == 0, -2, 2) * (frame.ill - 0.5) + noise).round(2)
    data = {"label": "ill", "use": ["marker", "sex"], "differs": ["ill", "marker"]}
    run = simulated(job_of(tmp_path, frame, model=model, data=data, rounds=10, validation=NEW_SITE))
    assert run.result["performance"]["score"]["estimate"] < 0.2


@pytest.mark.slow
def test_stopped_without_a_site_it_goes_on_from_there(tmp_path, monkeypatch):
    job, folds, train = job_of(tmp_path, rounds=8, validation=NEW_SITE), [], validation._predict
    whole = simulated(job, "whole")

    def stopping(fold, calibration):
        folds.append(fold.federation.context.without)
        if len(folds) == 2:
            signal.raise_signal(signal.SIGINT)
        train(fold, calibration)

    monkeypatch.setattr(validation, "_predict", stopping)
    with pytest.raises(Stopped):
        simulated(job)
    resumed = simulated(job)
    assert ends(resumed.result["new_site"]["auc"]) == pytest.approx(
        ends(whole.result["new_site"]["auc"]), abs=0.01
    )
    assert_same(resumed.weights, whole.weights, 0)


@pytest.mark.slow
def test_numbers_times_and_many_classes(tmp_path):
    def run_of(name, **data):
        job = job_of(tmp_path / name, test=TEST, data=ILL | data, validation={})
        run = simulated(job)
        return run.result, unskew.load(run.folder)

    result, model = run_of("numbers", label="pressure", task="regression")
    said = np.ravel(model.predict(TEST))
    assert result["performance"]["score"]["estimate"] == pytest.approx(
        r2_score(TEST.pressure, said), abs=0.01
    )
    assert result["performance"]["slope"]["estimate"] == pytest.approx(
        np.polyfit(said, TEST.pressure, 1)[0], abs=0.002
    )
    assert result["performance"]["intercept"]["estimate"] == pytest.approx(
        (TEST.pressure - said).mean(), abs=0.01
    )
    result, model = run_of("times", label="died", time="days")
    c_index = lifelines.utils.concordance_index(TEST.days, -np.ravel(model.predict(TEST)), TEST.died)
    assert result["performance"]["score"]["estimate"] == pytest.approx(c_index, abs=0.003)
    assert result["performance"]["observed_over_expected"]["estimate"] == pytest.approx(1, abs=0.1)
    result, _ = run_of("classes", label="stage")
    assert result["performance"]["score"]["estimate"] == pytest.approx(result["accuracy"], abs=0.001)


@pytest.mark.slow
def test_at_five_sites_with_different_rates_the_local_mean_risk_is_within_the_interval(tmp_path):
    frame = patients(3000, 4, [1 / 5] * 5)
    simulate_processes(job_of(tmp_path, frame, rounds=12), tmp_path / "run", device="cpu")
    rates = frame.groupby("site").ill.mean()
    assert rates.max() - rates.min() > 0.4
    for site, rows in frame.groupby("site"):
        local = unskew.load(tmp_path / "run" / "sites" / f"site-{site}", local=True)
        assert local.predict_proba(rows)[:, 1].mean() == pytest.approx(rates[site], abs=1.96 * rows.ill.sem())
