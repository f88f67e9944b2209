"""GLMs and Cox models against statsmodels and lifelines on the pooled rows."""

import lifelines
import numpy as np
import patsy
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support.studies import InMemory, found, patients, split

from unskew.analyses.fits.sums import NewtonStep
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


def assert_same_tests(fit, names, pooled):
    beta, covariance = np.asarray(pooled.params), np.asarray(pooled.cov_params())
    terms = np.array([ours(name).replace("=M", "").partition("=")[0] for name in names])
    for term, own in fit.tests.items():
        part = np.isin(terms, [*fit.tests]) if term == "(all)" else terms == term
        chi2 = beta[part] @ np.linalg.solve(covariance[np.ix_(part, part)], beta[part])
        assert (own.chi2, own.df) == (pytest.approx(chi2, rel=1e-6), part.sum()), term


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
    assert_same_tests(fit, pooled.params.index, pooled)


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
    own = fit.splines["spline(age)"]
    rows = PATIENTS[:42].assign(age=[*own.values, own.reference], sex="F")
    known = patsy.dmatrix(f"sex + {curve}", PATIENTS)
    design = np.asarray(patsy.dmatrix(known.design_info, rows))
    contrast = sm.OLS(PATIENTS.pressure.values, np.asarray(known)).fit().t_test(design[:-1] - design[-1])
    assert [*own.low, *own.high] == pytest.approx(contrast.conf_int().T.ravel(), abs=1e-6)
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
    assert_same_tests(fit, pooled.params.index, pooled)
    assert fit.clusters == 300


def test_cox_is_stratified_by_site_with_efrons_ties():
    analysis = {"name": "cox", "terms": TERMS, "reference": {"sex": "F"}}
    fit = found(PATIENTS, analysis=analysis, data=SURVIVAL)
    model = smf.phreg(
        f"days ~ {FORMULA}", COMPLETE, status=COMPLETE.died.values, strata=COMPLETE.site.values, ties="efron"
    )
    pooled = model.fit()
    assert_same(fit, model.exog_names, pooled.params, pooled.bse)
    assert_same_tests(fit, model.exog_names, pooled)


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


def test_the_test_of_hazards_is_the_score_test_of_an_effect_that_grows_with_time():
    frame = PATIENTS[:150].assign(site=0, days=PATIENTS.days[:150] + np.arange(150) / 150).sort_values("days")
    fit = found(frame, analysis={"name": "cox", "terms": ["age", "pressure"]}, data=SURVIVAL)
    x, beta = frame[["age", "pressure"]].to_numpy(), [own.estimate for own in fit.coefficients.values()]
    score, information, survival = np.zeros(4), np.zeros((4, 4)), 1.0
    for at in np.flatnonzero(frame.died):
        both, weights = np.hstack([x[at:], x[at:] * (1 - survival)]), np.exp(x[at:] @ beta)
        centred = both - (weights := weights / weights.sum()) @ both
        score, information = score + centred[0], information + centred.T * weights @ centred
        survival *= 1 - 1 / len(both)
    for term, part in {"age": [0, 1, 2], "pressure": [0, 1, 3], "(all)": [0, 1, 2, 3]}.items():
        chi2 = score[part] @ np.linalg.solve(information[np.ix_(part, part)], score[part])
        assert fit.proportional_hazards[term].chi2 == pytest.approx(chi2, rel=1e-5)


def test_a_site_that_lacks_a_term_is_named():
    fit = glm(PATIENTS.assign(crp=PATIENTS.crp.where(PATIENTS.site != 1)), ["age", "crp"])
    assert fit.sites == ["0", "2", "3"] and "1 has no value of crp" in fit.notes[0]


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
    pooled = smf.logit("ill ~ x + age", frame).fit(disp=0)
    assert_same(glm(frame, ["x", "age"]), pooled.params.index, pooled.params, pooled.bse)
    for alone in (frame, frame.assign(x=1 * (frame.x == "yes"))):  # whose standard error would count the one
        with pytest.raises(InputError, match="one to four people have one of the outcomes"):
            glm(alone, ["x"])


def test_sites_decline_a_step_that_puts_the_weight_on_the_oldest():
    sites = InMemory(split(PATIENTS), analysis={"name": "glm", "terms": ["age"]}, data={"label": "ill"})
    sites.conclusion()
    steep = sites.sum(sites.last(NewtonStep).model_copy(update={"beta": np.array([-250.0, 60.0])}))
    assert steep.declined == 4 and not steep.system.any()


def test_a_site_takes_no_step_without_the_tickets():
    sites = InMemory(split(PATIENTS), analysis={"name": "glm", "terms": ["age"]}, data={"label": "ill"})
    sites.conclusion()
    step = sites.last(NewtonStep)
    forged = step.limits.model_copy(update={"tickets": step.limits.tickets + 1})
    with pytest.raises(BadMessage, match="no proof"):
        sites.sum(step.model_copy(update={"limits": forged}))
