"""Analyses as jobs: their keys, their folders, and what a fit's folder can do."""

import json
import xml.etree.ElementTree as xml

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support.studies import InMemory, patients, split

import unskew
from unskew.analyses.terms import parse_terms, title
from unskew.errors import InputError
from unskew.job.init.from_description import described_job
from unskew.queries import disclosures
from unskew.reports.analysis.folder import write_conclusion
from unskew.reports.page import write_report
from unskew.sums.query import Context
from unskew.trained.local import save_local

PATIENTS = patients()
COMPLETE = PATIENTS.dropna()
SURVIVAL = {"label": "died", "time": "days"}
GLM = {"name": "glm", "terms": ["age"]}


def test_the_language_of_terms():
    terms = parse_terms(("b:a", " a * b", "spline( wt loss ,5)", "`x (mg)`:spline(a)", "A"))
    assert [*map(title, terms)] == ["a", "b", "spline(wt loss)", "b:a", "x (mg):spline(a)"]
    assert [factor.knots for term in terms for factor in term] == [0, 0, 5, 0, 0, 0, 4]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"analysis": GLM | {"terms": ["__import__('os').system('id')"]}}, "is not a term"),
        ({"analysis": GLM | {"terms": ["age:age"]}}, "twice"),
        ({"analysis": GLM | {"terms": ["ill"]}}, "is the outcome"),
        ({"analysis": GLM | {"by": "sex"}}, "glm has no `by`"),
        ({"analysis": GLM | {"name": "cox"}}, "cox needs data.time"),
        ({"analysis": GLM, "privacy": {"epsilon": 3}}, "glm is exact, so privacy.epsilon"),
        ({"analysis": GLM, "rounds": 3}, "remove rounds"),
        ({"analysis": GLM, "method": {"name": "fedavg"}}, r"remove \[method\]"),
    ],
)
def test_a_mistake_in_the_job_is_named(keys, words):
    with pytest.raises(InputError, match=words):
        unskew.Job.from_table({"data": {"label": "ill"}, **keys})


def test_explain_tells_of_just_this_analysis():
    fit, table = (
        disclosures.page(unskew.Job.from_table({"data": {"label": "ill"}, "analysis": own}))
        for own in (GLM, {"name": "describe"})
    )
    assert "information matrix" in fit and "information matrix" not in table and "quartiles" in table
    assert not any(word in fit + table for word in ("gradient", "held-back", "updates", "passes"))


def test_a_simulated_fit_from_its_census_to_its_files(tmp_path):
    frame = PATIENTS.replace({"stage": {"I": "=1+1<script>"}})
    analysis = {"name": "glm", "terms": ["age*sex", "stage", "crp"], "reference": {"sex": "F"}}
    job = unskew.Job.from_table({"analysis": analysis, "data": {"label": "ill"}})
    result = unskew.simulate(job, tmp_path, data=split(frame))
    pooled = smf.logit("ill ~ age * sex + stage + crp", frame.dropna()).fit(disp=0, tol=1e-12)

    own = result["coefficients"]["age:sex=M"]
    assert [own["estimate"], own["se"]] == pytest.approx(
        [pooled.params["age:sex[T.M]"], pooled.bse["age:sex[T.M]"]], abs=1e-8
    )
    assert result["exchanges"] <= 25 and result == json.loads((tmp_path / "result.json").read_text())
    assert unskew.simulate(job, tmp_path, data=split(frame)) == result
    assert unskew.load(tmp_path).predict_proba(frame.dropna())[:, 1] == pytest.approx(
        pooled.predict(), abs=1e-6
    )
    holed = frame.assign(stage=frame.stage.mask(frame.index % 9 == 0))
    lacking = holed[["age", "sex", "stage", "crp"]].isna().any(axis=1)
    assert np.isnan(unskew.load(tmp_path).predict_proba(holed)[:, 1]).tolist() == lacking.tolist()
    assert unskew.load(tmp_path).evaluate(holed)["rows"] == (~lacking & holed.ill.notna()).sum()
    table = pd.read_csv(tmp_path / "coefficients.csv", index_col="term", float_precision="round_trip")
    assert table.estimate["crp"] == result["coefficients"]["crp"]["estimate"]
    assert "<script>" not in (tmp_path / "report.html").read_text()
    assert "stage==1+1<script>" in "".join(xml.parse(tmp_path / "forest.svg").getroot().itertext())


@pytest.mark.slow
def test_init_starts_a_job_from_a_description(tmp_path):
    frames = split(PATIENTS[["site", "age", "sex", "crp", "days", "died"]])
    frames["3"] = frames["3"].drop(columns="crp")
    unskew.simulate(
        unskew.Job.from_table({"analysis": {"name": "describe", "by": "sex"}}), tmp_path, data=frames
    )
    (tmp_path / "next.toml").write_text(
        described_job(tmp_path / "result.json", label="DIED", task=None, time="days").text
    )

    data = unskew.Job.load(tmp_path / "next.toml").data
    assert (data.task, data.label, data.time, data.use) == ("survival", "died", "days", ("age", "sex"))
    page = write_report(tmp_path).read_text()
    assert f"F (n = {(PATIENTS.sex == 'F').sum()})" in page and "absent at 3" in page


def saved(folder, frame, **keys):
    sites = InMemory(split(frame), **keys)
    write_conclusion(folder, sites.conclusion(), Context(unskew.Job.from_table(keys), sites.study.schema))
    return unskew.load(folder)


def test_a_fit_with_a_spline_predicts_and_exports(tmp_path):
    analysis = {"name": "glm", "family": "poisson", "terms": ["spline(age)", "sex*stage"]}
    model = saved(tmp_path, PATIENTS, analysis=analysis, data={"label": "visits"})
    low, *inner, high = (
        InMemory(split(PATIENTS), analysis=analysis, data={"label": "visits"})
        .conclusion()
        .finding.knots["spline(age, 4)"]
    )
    curve = f"cr(age, knots={inner}, lower_bound={low}, upper_bound={high}, constraints='center')"
    expected = (
        smf.glm(f"visits ~ sex * stage + {curve}", PATIENTS, family=sm.families.Poisson()).fit().predict()
    )
    assert model.predict(PATIENTS) == pytest.approx(expected, rel=1e-5)
    assert model.evaluate(PATIENTS)["rmse"] == pytest.approx(
        np.sqrt(np.mean((PATIENTS.visits - expected) ** 2)), rel=1e-4
    )


@pytest.mark.slow
def test_a_fit_exports(tmp_path):
    analysis = {"name": "cox", "terms": ["spline(age)", "sex*stage"]}
    model = saved(tmp_path, PATIENTS, analysis=analysis, data=SURVIVAL)
    model.export(tmp_path / "model.onnx")
    inputs = {
        "age": PATIENTS.age.to_numpy(),
        **{name: PATIENTS[name].to_numpy(object) for name in ("sex", "stage")},
    }
    (risk,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["risk"], inputs)
    assert risk == pytest.approx(model.predict(PATIENTS), rel=1e-4)


@pytest.mark.slow
def test_an_exported_fit_gives_no_answer_for_a_row_with_a_gap(tmp_path):
    frame = PATIENTS.assign(often=np.where(PATIENTS.visits > PATIENTS.visits.median(), "yes", "no"))
    analysis = {"name": "glm", "family": "binomial", "terms": ["age", "sex"]}
    model = saved(tmp_path, frame, analysis=analysis, data={"label": "often"})
    model.export(tmp_path / "model.onnx")
    rows = {"age": np.array([60, np.nan, 60]), "sex": np.array([*frame.sex[:2], ""], object)}
    said, chances = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, rows)
    assert said.tolist() == model.predict(rows).tolist() and said.tolist()[1:] == ["", ""]
    assert chances == pytest.approx(model.predict_proba(rows), rel=1e-4, nan_ok=True)


def localised(folder, rows):
    model = unskew.load(folder)
    raw = unskew.trained.inputs.read_input(rows, model.reading, (), labelled=True)
    save_local(folder, model.schema, model.module, [model.schema.encode(raw)])
    return unskew.load(folder, local=True)


def test_each_site_gets_risks_at_its_own_rate(tmp_path):
    frame = patients(2500, 1, [0.2] * 5)
    model = saved(tmp_path, frame, analysis=GLM | {"site_effects": True}, data={"label": "ill"})
    assert model.predict_proba(frame)[:, 1].mean() == pytest.approx(frame.ill.mean(), abs=0.005)
    with pytest.raises(InputError, match="folder of a site"):
        unskew.load(tmp_path, local=True)
    pooled = smf.logit("ill ~ age + C(site)", frame).fit(disp=0)
    for _, rows in frame.groupby("site"):
        assert localised(tmp_path, rows).predict_proba(rows)[:, 1] == pytest.approx(
            pooled.predict(rows), abs=1e-5
        )


def test_a_recalibration_is_kept_only_where_it_is_better(tmp_path):
    model = saved(tmp_path, PATIENTS, analysis=GLM, data={"label": "ill"})
    assert localised(tmp_path, PATIENTS).schema == model.schema
    rows = PATIENTS[PATIENTS.site == 2]
    assert localised(tmp_path, rows).predict_proba(rows)[:, 1].mean() == pytest.approx(
        rows.ill.mean(), abs=1e-6
    )


@pytest.mark.slow
def test_a_site_gets_its_own_baseline_hazard(tmp_path):
    frame = patients(6000, 1, [1 / 3] * 3)
    saved(tmp_path, frame, analysis={"name": "cox", "terms": ["age", "sex", "stage"]}, data=SURVIVAL)
    for _, rows in frame.groupby("site"):
        observed = sm.SurvfuncRight(rows.days, rows.died)
        by_a_year = observed.surv_prob[observed.surv_times <= 364][-1]
        assert localised(tmp_path, rows).predict_survival(rows, [364]).mean() == pytest.approx(
            by_a_year, abs=0.02
        )
