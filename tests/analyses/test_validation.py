"""[validation] against statsmodels, scikit-learn and lifelines, for fits."""

import lifelines
import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import optimize, special, stats
from sklearn.metrics import roc_auc_score
from support.studies import InMemory, delong, found, patients, secret, split

from unskew.analyses.study import Seat
from unskew.analyses.validation.measures import GroupSizes, Performances
from unskew.analyses.validation.of_fit import Sketch
from unskew.analyses.validation.predictions import Predictions
from unskew.analyses.validation.scheme import Scheme

PATIENTS = patients()
SURVIVAL = {"label": "died", "time": "days"}
AGE = {"name": "glm", "terms": ["age"]}


def random_effects(y, v):
    def deviance(between):
        w = 1 / (v + between)
        return -np.log(w).sum() + np.log(w.sum()) + w @ (y - w @ y / w.sum()) ** 2

    between = optimize.minimize_scalar(deviance, bounds=(0, 5), options={"xatol": 1e-9}).x
    w = 1 / (v + between)
    mean = w @ y / w.sum()
    spread = max(w @ (y - mean) ** 2 / (len(y) - 1), 1)
    reach = stats.t.ppf(0.975, len(y) - 2) * np.sqrt(between + spread / w.sum())
    return np.array([mean, mean - reach, mean + reach])


def test_the_range_for_a_new_site_is_that_of_real_refits():
    frame = patients(6000, 2, [1 / 6] * 6)
    fit = found(
        frame,
        analysis={"name": "glm", "terms": ["age", "sex"]},
        data={"label": "ill"},
        validation={"new_site": True, "subgroups": ["stage"]},
    )
    scores = {"auc": [], "slope": [], "intercept": []}
    for site, own in frame.groupby("site"):
        eta = smf.logit("ill ~ age + sex", frame[frame.site != site]).fit(disp=0).predict(own, which="linear")
        auc, variance = delong(eta.values, own.ill.values)
        slope = sm.Logit(own.ill, sm.add_constant(eta.values)).fit(disp=0)
        level = sm.GLM(own.ill, np.ones(len(own)), sm.families.Binomial(), offset=eta).fit()
        scores["auc"].append((special.logit(auc), variance / (auc * (1 - auc)) ** 2))
        scores["slope"].append((slope.params.iloc[1], slope.bse.iloc[1] ** 2))
        scores["intercept"].append((level.params.iloc[0], level.bse.iloc[0] ** 2))

    for name, own in fit.new_site.items():
        expected = random_effects(*np.array(scores[name]).T)
        assert [own.estimate, *own.range] == pytest.approx(
            special.expit(expected) if name == "auc" else expected, abs=0.01
        )
    late = frame[frame.stage == "III"]
    assert fit.subgroups["stage"]["III"].observed_over_expected.low > 1  # which the model leaves out
    assert fit.subgroups["stage"]["III"].about_rows == pytest.approx(len(late), abs=8)


def test_the_matrix_for_a_new_site_shows_nobody_the_one_person_with_two_rare_levels():
    frame = patients(600, 5, [1 / 3] * 3)
    rare = frame.index[frame.site == 0]
    frame = frame.assign(a=np.where(frame.index.isin(rare[:6]), "y", "n"), b="n")
    keys = {"data": {"label": "pressure"}, "validation": {"new_site": True}}
    entries = []
    for shift in [0, 0, *range(1, 9)]:  # the first is asked twice
        frame["b"] = np.where(frame.index.isin([rare[5], *rare[10 + shift : 15 + shift]]), "y", "n")
        sites = InMemory(split(frame), analysis=AGE | {"family": "gaussian", "terms": ["a", "b"]}, **keys)
        assert sites.conclusion().finding.new_site
        query, total = next(own for own in sites.opened if isinstance(own[0], Sketch))
        entries.append((total[1, 2], (total - query.pad(sites.cohorts["1"]))[1, 2]))
    at_the_server, at_a_site = np.array(entries).T

    assert at_the_server.std() > 1000 and at_a_site[1:].std() > 1
    assert at_a_site[0] == pytest.approx(at_a_site[1])


def test_one_more_event_cannot_be_read_from_any_sum():
    rng, names = np.random.default_rng(0), ("a", "b", "c")
    scheme, gaps = Scheme("binomial", "auc", True, 1.0, (), False, True), []

    def total(y, eta):
        columns = {"y": y, "eta": eta, "expected": special.expit(eta), "members": np.ones((len(y), 1), bool)}
        sites = [
            Predictions(
                scheme,
                Seat(name, "run", names, secret("all"), secret(name), None),
                {key: own[at::3] for key, own in columns.items()},
            )
            for at, name in enumerate(names)
        ]
        tickets = GroupSizes.tickets(sum(map(GroupSizes().values, sites)), scheme)
        return sum(map(Performances(tickets=tickets).values, sites))[:11]

    for _ in range(60):  # somebody joins, with the outcome or without
        eta = rng.normal(-2.5, 1, 601)
        y = 1.0 * (rng.random(601) < special.expit(eta))
        gaps.append([total(np.append(y[:-1], last), eta) - total(y[:-1], eta[:-1]) for last in (0, 1)])
    without, with_it = np.moveaxis(gaps, 1, 0)
    assert (np.abs(with_it.mean(0) - without.mean(0)) < 2 * without.std(0)).all()


@pytest.mark.slow
def test_scores_within_one_site_are_the_usual_ones():
    frame, wanted = PATIENTS.assign(site=0), {"subgroups": []}
    logistic = found(
        frame, analysis={"name": "glm", "terms": ["age"]}, data={"label": "ill"}, validation=wanted
    )
    cox = found(frame, analysis={"name": "cox", "terms": ["age"]}, data=SURVIVAL, validation=wanted)
    linear = found(
        frame, analysis=AGE | {"family": "gaussian"}, data={"label": "pressure"}, validation=wanted
    )

    assert logistic.performance.score.estimate == pytest.approx(
        roc_auc_score(frame.ill, frame.age), abs=0.002
    )
    c_index = lifelines.utils.concordance_index(frame.days, -frame.age, frame.died)
    assert cox.performance.score.estimate == pytest.approx(c_index, abs=0.002)
    assert linear.performance.score.estimate == pytest.approx(frame.age.corr(frame.pressure) ** 2, abs=0.002)
    risk, curve = smf.logit("ill ~ age", frame).fit(disp=0).predict(), logistic.decision_curve
    benefit = [
        np.mean((risk > t) * (frame.ill - (1 - frame.ill) * t / (1 - t))) for t in curve.thresholds[:12]
    ]
    assert curve.model[:12] == pytest.approx(benefit, abs=0.012)
