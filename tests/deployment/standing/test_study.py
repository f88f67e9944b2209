"""A study at three standing sites, whose files differ in format, names and units, by commands alone."""

import io
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
import statsmodels.formula.api as smf
import tomli_w
from lifelines.datasets import load_lung
from rig import until
from support.studies import patients

import unskew

pytestmark = pytest.mark.slow

PATIENTS = patients(900, sites=[1 / 3] * 3).drop(columns=["pressure", "visits"])
PATIENTS.loc[17, "stage"] = None
LUNG = load_lung().dropna(subset="inst").assign(site=lambda rows: rows.inst % 3).drop(columns="inst")


def site_files(folder):
    """The data file of each site."""
    north, south, west = (rows.drop(columns="site") for _, rows in PATIENTS.groupby("site"))
    north.to_csv(folder / "north.csv", index=False)
    south = south.assign(sex=south.sex.map({"F": "weiblich", "M": "männlich"}))
    south.rename(columns={"age": "Alter"}).to_excel(folder / "south.xlsx", index=False)
    with closing(sqlite3.connect(folder / "west.sqlite")) as database:
        west.assign(crp=west.crp * 10).to_sql("cohort", database, index=False)
    sets = [
        {"source": "north.csv"},
        {
            "source": "south.xlsx",
            "rename": {"Alter": "age"},
            "recode": {"sex": {"weiblich": "F", "männlich": "M"}},
        },
        {"source": "west.sqlite", "query": "SELECT * FROM cohort", "derive": {"crp": "crp / 10"}},
    ]
    for number, own in enumerate(sets):
        LUNG[LUNG.site == number].drop(columns="site").to_csv(folder / f"lung-{number}.csv", index=False)
        both = {"patients": own, "lung": {"source": f"lung-{number}.csv"}}
        (folder / f"site-{number}.toml").write_text(tomli_w.dumps(both), "utf-8")


def test_from_nothing_to_a_validated_model(standing, tmp_path):
    rig, names = standing(), [f"site-{number}" for number in range(3)]
    site_files(tmp_path)
    server = rig.stand()

    def join(name):
        return rig.join(
            name, "--stay", "--policy", rig.policy(name), "--data", f"{name}.toml", "--report", plain=True
        )

    def submit(approved=False, **keys):
        keys["data"] = {"dataset": "patients"} | keys.get("data", {})
        (tmp_path / "study.toml").write_text(tomli_w.dumps(keys))
        id_ = rig.submit(job=tmp_path / "study.toml")
        for name in names * approved:
            rig.when(id_, lambda job, name=name: "approve" in job["waits_for"].get(name, ""))
            rig.run("approve", id_, "--out", name)
        return id_

    def fetched(id_, shown="Flow of patients"):
        rig.ended(id_)
        rig.succeed(rig.operate("fetch", id_, "--out", f"fetched/{id_}"))
        assert shown in (tmp_path / "fetched" / id_ / "report.html").read_text()
        return rig.result(f"fetched/{id_}")

    sites = [join(name) for name in names]
    table = fetched(first := submit(analysis={"name": "describe", "by": "sex"}))
    assert table["groups"]["F"]["columns"]["crp"]["mean"] == pytest.approx(
        PATIENTS.crp[PATIENTS.sex == "F"].mean()
    )
    assert table["inventory"]["site-1"]["age"] == "number"
    assert '"age",' in rig.run("init", f"fetched/{first}", "--label", "ill", "--out", "-")

    lung = {"dataset": "lung", "label": "status", "time": "time"}
    assert (
        fetched(submit(analysis={"name": "describe", "by": "sex"}, data={"dataset": "lung"}))["rows"] == 227
    )
    fetched(submit(analysis={"name": "kaplan-meier", "by": "sex"}, data=lung))
    assert fetched(submit(analysis={"name": "cox", "terms": ["age"]}, data=lung))["rows"] == 227
    adjusted = {"name": "cox", "terms": ["spline(age)", "sex", "ph.ecog"]}
    assert fetched(submit(analysis=adjusted, data=lung))["rows"] == 226

    survival = {"label": "died", "time": "days"}
    cox = fetched(submit(analysis={"name": "cox", "terms": ["age", "stage"]}, data=survival))
    rows = PATIENTS.dropna(subset="stage")
    pooled = smf.phreg(
        "days ~ age + stage", rows, status=rows.died.values, strata=rows.site.values, ties="efron"
    )
    assert (cox["rows"], cox["coefficients"]["age"]["estimate"]) == (
        899,
        pytest.approx(pooled.fit().params[-1]),
    )

    analysis = {"name": "glm", "terms": ["age", "sex", "crp"], "site_effects": True}
    wanted = {"new_site": True, "subgroups": ["sex"]}
    last = submit(analysis=analysis, data={"label": "ill"}, validation=wanted)
    ledgers = tmp_path / "site-0" / last
    until(lambda: any("query.newton" in own.read_text() for own in ledgers.glob("*.jsonl")), rig.logs)
    server.stop()
    assert not (tmp_path / "jobs" / last / "result.json").exists()
    rig.stand()
    fit = fetched(last)
    pooled = smf.logit("ill ~ age + sex + crp + C(site)", PATIENTS).fit(disp=0)
    assert fit["coefficients"]["crp"]["estimate"] == pytest.approx(pooled.params["crp"], abs=1e-6)
    assert fit["new_site"]["auc"]["sites"] == 3 and "intercept" not in fit["coefficients"]
    north = pd.read_csv(tmp_path / "north.csv")
    said = rig.run("predict", f"site-0/{last}", "north.csv", "--local", "--proba")
    local = pd.read_csv(io.StringIO(said[said.index("prediction,") :]))
    assert "have a gap in a term" in said and local.prediction.isna().equals(north.crp.isna())
    assert local.iloc[:, -1][north.crp.notna()].mean() == pytest.approx(
        north.dropna(subset="crp").ill.mean(), abs=1e-4
    )
    assert (tmp_path / "site-0" / last / "report.html").exists()

    data = {"label": "ill", "use": ["age", "sex"]}
    trained = submit(approved=True, data=data, model={"name": "linear"}, rounds=20, validation=wanted)
    assert fetched(trained, "Decision curve")["new_site"]["auc"]["sites"] == 3
    scored = fetched(rig.submit(more=("--evaluate", trained)), "Decision curve")
    until(
        lambda: not [*tmp_path.glob("*/*/state/*run-key*"), *tmp_path.glob("*/*/state/predictions*")],
        rig.logs,
    )
    risks = unskew.load(tmp_path / "fetched" / trained).predict_proba(PATIENTS)[:, 1]
    assert scored["performance"]["observed_over_expected"]["estimate"] == pytest.approx(
        PATIENTS.ill.sum() / risks.sum(), abs=0.02
    )
    for name, (_, rows) in zip(names, PATIENTS.groupby("site"), strict=True):
        risks = unskew.load(tmp_path / name / trained, local=True).predict_proba(rows)[:, 1]
        assert risks.mean() == pytest.approx(rows.ill.mean(), abs=1.96 * rows.ill.sem())

    sites[0].stop()
    pd.concat([north, north[:1].assign(age=41.0)]).to_csv(tmp_path / "north.csv", index=False)
    join(names[0])
    assert "one to four" in rig.ended(submit(analysis={"name": "describe"}), "failed")["reason"]
    assert fetched(submit(approved=True, analysis={"name": "describe", "overlap": True}))["rows"] == 901
