"""GLMs and Cox models against statsmodels and lifelines on the pooled rows."""

import lifelines
import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import optimize, special, stats
from sklearn.metrics import roc_auc_score
from support.studies import InMemory, found, patients, split

from unskew.analyses.fits.newton import NewtonStep
from unskew.errors import BadMessage, InputError

PATIENTS = patients()
COMPLETE = PATIENTS.dropna()
OUTCOMES = {"binomial": "ill", "gaussian": "pressure", "poisson": "visits"}
FAMILIES = {
    "binomial": sm.families.Binomial,
    "gaussian": sm.families.Gaussian,
    "poisson": sm.families.Poisson,
}
TERMS = ["age", "sex", "stage", "crp", "age:sex"]
FORMULA = "age + sex + C(stage, Treatment('II')) + crp + age:sex"
SURVIVAL = {"label": "died", "time": "days"}


def glm(frame, terms, family="binomial", validation=None, data=None, **keys):
    analysis = {"name": "glm", "family": family, "terms": terms, **keys}
    more = {"validation": validation} if validation else {}
    return found(frame, analysis=analysis, data={"label": OUTCOMES[family], **(data or {})}, **more)


def ours(name):
    for theirs, own in {
        "C(stage, Treatment('II'))": "stage",
        "[T.": "=",
        "]": "",
        "Intercept": "intercept",
    }.items():
        name = name.replace(theirs, own)
    return name


def assert_same(fit, names, estimates, errors):
    theirs = {ours(name): pair for name, *pair in zip(names, estimates, errors, strict=True)}
    assert fit.coefficients.keys() == {name for name in theirs if "C(site)" not in name} - {"intercept"} | (
        set() if fit.site_effects else {"intercept"}
    )
    for name, own in fit.coefficients.items():
        assert [own.estimate, own.se] == pytest.approx(theirs[name], abs=1e-7), name


@pytest.mark.parametrize("site_effects", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_glm_is_that_of_the_pooled_rows(family, site_effects):
    fit = glm(PATIENTS, TERMS, family, reference={"sex": "F"}, site_effects=site_effects)
    formula = f"{OUTCOMES[family]} ~ {FORMULA}" + " + C(site)" * site_effects
    pooled = smf.glm(formula, COMPLETE, family=FAMILIES[family]()).fit(tol=1e-13, use_t=family == "gaussian")

    assert_same(fit, pooled.params.index, pooled.params, pooled.bse)
    assert (fit.rows, fit.flow.left_out, fit.reference["stage"]) == (
        len(COMPLETE),
        1000 - len(COMPLETE),
        "II",
    )
    own = fit.coefficients["crp"]
    assert [own.low, own.high, own.p] == pytest.approx([*pooled.conf_int().loc["crp"], pooled.pvalues["crp"]])
    assert fit.deviance == pytest.approx(pooled.deviance)


@pytest.mark.slow
def test_how_the_rows_are_split_changes_nothing():
    by_outcome = PATIENTS.assign(site=2 * PATIENTS.ill + (PATIENTS.sex == "M"))
    one, other = (glm(frame, TERMS).coefficients for frame in (PATIENTS, by_outcome))
    assert [own.estimate for own in one.values()] == pytest.approx([own.estimate for own in other.values()])


def test_a_site_with_one_outcome_adds_nothing_beside_its_own_intercept():
    frame = PATIENTS.assign(ill=np.where(PATIENTS.site == 3, 1, PATIENTS.ill))
    pooled = smf.logit("ill ~ age + C(site)", frame[frame.site != 3]).fit(disp=0)
    assert_same(glm(frame, ["age"], site_effects=True), pooled.params.index, pooled.params, pooled.bse)


def test_a_spline_spans_the_natural_cubic_splines_of_its_knots():
    fit = glm(PATIENTS, ["spline(age)", "sex"], "gaussian", reference={"sex": "F"})
    low, *inner, high = knots = fit.knots["spline(age, 4)"]
    curve = f"cr(age, knots={inner}, lower_bound={low}, upper_bound={high}, constraints='center')"
    pooled = smf.ols(f"pressure ~ sex + {curve}", PATIENTS).fit()

    assert fit.deviance == pytest.approx(pooled.ssr)
    assert fit.coefficients["sex=M"].estimate == pytest.approx(pooled.params["sex[T.M]"])
    assert knots == pytest.approx(PATIENTS.age.quantile([0.05, 0.35, 0.65, 0.95]).tolist(), abs=1.5)


def visits_of_people():
    frame = PATIENTS.iloc[np.repeat(np.arange(300), 3)].assign(who=np.repeat(np.arange(300), 3))
    return frame.assign(age=frame.age + np.tile([0, 2, 5], 300), days=frame.days + np.linspace(0, 1, 900))


def test_several_rows_of_one_person_get_the_sandwich():
    frame = visits_of_people()
    fit = glm(frame, ["age", "sex"], data={"group": "who"}, reference={"sex": "F"})
    pooled = smf.logit("ill ~ age + sex", frame).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": frame.who}
    )
    assert_same(fit, pooled.params.index, pooled.params, pooled.bse)
    assert fit.clusters == 300


def test_cox_is_stratified_by_site_with_efrons_ties():
    analysis = {"name": "cox", "terms": TERMS, "reference": {"sex": "F"}}
    fit = found(PATIENTS, analysis=analysis, data=SURVIVAL)
    model = smf.phreg(
        f"days ~ {FORMULA}", COMPLETE, status=COMPLETE.died.values, strata=COMPLETE.site.values, ties="efron"
    )
    pooled = model.fit()
    assert_same(fit, model.exog_names, pooled.params, pooled.bse)


@pytest.mark.slow
def test_cox_has_the_robust_errors_of_lifelines():
    frame = visits_of_people()[["site", "who", "age", "days", "died"]].reset_index(drop=True)
    own = found(frame, analysis={"name": "cox", "terms": ["age"]}, data=SURVIVAL | {"group": "who"})
    pooled = lifelines.CoxPHFitter().fit(frame, "days", "died", strata="site", cluster_col="who")
    assert own.coefficients["age"].se == pytest.approx(pooled.standard_errors_["age"], rel=1e-4)


@pytest.mark.slow
def test_hazards_that_cross_are_found_and_others_are_not():
    rng = np.random.default_rng(1)
    days = 300 * np.exp(-0.03 * (PATIENTS.age - 60)) * rng.weibull(1, 1000)
    crossing = 300 * rng.weibull(np.where(PATIENTS.sex == "M", 0.6, 2.0))
    analysis = {"name": "cox", "terms": ["age", "sex"]}
    steady, crossed = (
        found(PATIENTS.assign(days=own, died=1), analysis=analysis, data=SURVIVAL).proportional_hazards
        for own in (days, crossing)
    )
    assert min(steady["age"].p, steady["sex"].p, crossed["age"].p) > 0.05 and crossed["sex"].p < 1e-9


def test_what_cannot_be_estimated_is_named_and_the_rest_is_right():
    frame = PATIENTS.assign(months=12 * PATIENTS.age, altitude=100.0 * PATIENTS.site.clip(upper=2))
    fit = found(frame, analysis={"name": "cox", "terms": ["altitude", "age", "months"]}, data=SURVIVAL)
    alone = found(frame, analysis={"name": "cox", "terms": ["age"]}, data=SURVIVAL).coefficients["age"]

    assert fit.coefficients["altitude"].estimate is fit.coefficients["months"].se is None
    assert fit.coefficients["age"].estimate == pytest.approx(alone.estimate)
    assert "altitude, months cannot be estimated" in fit.notes[0]


FIRST = np.arange(1000)


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"x": np.where((FIRST < 60) & (PATIENTS.ill == 1), "yes", "no")}, "separation. By x=yes"),
        ({"x": PATIENTS.ill * 10 + PATIENTS.age / 100}, "separation"),
        ({"x": np.where(FIRST < 4, "rare", PATIENTS.stage)}, "a level of x has fewer than five people"),
        ({"x": np.where(FIRST == 7, 81234, PATIENTS.age)}, "data.missing"),
        ({"x": np.where(FIRST == 7, 0, PATIENTS.age)}, "x is, for all but a few people, the same"),
        ({"x": (FIRST % 125).astype(str).astype(object) + "a"}, "ten rows each"),
    ],
)
def test_a_fit_that_would_be_wrong_or_show_a_person_stops(columns, words):
    levels = {"categorical": ["x"]} if np.asarray(columns["x"]).dtype.kind in "OU" else {}
    with pytest.raises(InputError, match=words):
        glm(PATIENTS.assign(**columns), ["age", "x"], data=levels)


@pytest.mark.slow
def test_one_event_in_a_large_level_is_no_separation():
    rare = (FIRST < 300) & (PATIENTS.ill == 0)
    frame = PATIENTS.assign(x=np.where(rare | (PATIENTS.ill.idxmax() == FIRST), "yes", "no"))
    pooled = smf.logit("ill ~ x", frame).fit(disp=0)
    assert_same(glm(frame, ["x"]), pooled.params.index, pooled.params, pooled.bse)


def test_sites_decline_a_step_that_puts_the_weight_on_the_oldest():
    sites = InMemory(split(PATIENTS), analysis={"name": "glm", "terms": ["age"]}, data={"label": "ill"})
    sites.conclusion()
    steep = sites.sum(sites.last(NewtonStep).model_copy(update={"beta": np.array([-250.0, 60.0])}))
    assert steep.declined == 4 and not steep.information.any()


def test_a_site_takes_no_step_without_the_tickets():
    sites = InMemory(split(PATIENTS), analysis={"name": "glm", "terms": ["age"]}, data={"label": "ill"})
    sites.conclusion()
    step = sites.last(NewtonStep)
    forged = step.limits.model_copy(update={"tickets": step.limits.tickets + 1})
    with pytest.raises(BadMessage, match="no proof"):
        sites.sum(step.model_copy(update={"limits": forged}))


def random_effects(y, v):
    def deviance(between):
        w = 1 / (v + between)
        return -np.log(w).sum() + np.log(w.sum()) + w @ (y - w @ y / w.sum()) ** 2

    between = optimize.minimize_scalar(deviance, bounds=(0, 5), options={"xatol": 1e-9}).x
    w = 1 / (v + between)
    mean = w @ y / w.sum()
    reach = stats.t.ppf(0.975, len(y) - 2) * np.sqrt(between + w @ (y - mean) ** 2 / ((len(y) - 1) * w.sum()))
    return np.array([mean, mean - reach, mean + reach])


def test_the_range_for_a_new_site_is_that_of_real_refits():
    frame = patients(6000, 2, [1 / 6] * 6)
    fit = glm(frame, ["age", "sex"], validation={"new_site": True, "subgroups": ["stage"]})
    scores = {"auc": [], "slope": [], "intercept": []}
    for site, own in frame.groupby("site"):
        eta = smf.logit("ill ~ age + sex", frame[frame.site != site]).fit(disp=0).predict(own, which="linear")
        wins = np.sign(np.subtract.outer(eta[own.ill == 1].values, eta[own.ill == 0].values)) / 2 + 0.5
        auc, variance = (
            wins.mean(),
            sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1)),
        )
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


@pytest.mark.slow
def test_scores_within_one_site_are_the_usual_ones():
    frame, wanted = PATIENTS.assign(site=0), {"subgroups": []}
    logistic = found(
        frame, analysis={"name": "glm", "terms": ["age"]}, data={"label": "ill"}, validation=wanted
    )
    cox = found(frame, analysis={"name": "cox", "terms": ["age"]}, data=SURVIVAL, validation=wanted)
    linear = glm(frame, ["age"], "gaussian", wanted)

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
