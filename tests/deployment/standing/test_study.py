"""A study at three standing sites, whose files differ in format, names and units, by commands alone."""

import io
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
import statsmodels.formula.api as smf
import tomli_w
from support.studies import patients

import unskew

pytestmark = pytest.mark.slow

PATIENTS = patients(900, sites=[1 / 3] * 3).drop(columns=["pressure", "visits"])
PATIENTS.loc[17, "stage"] = None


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
        (folder / f"site-{number}.toml").write_text(tomli_w.dumps({"patients": own}), "utf-8")


def test_from_nothing_to_a_validated_model(standing, tmp_path):
    rig, names = standing(), [f"site-{number}" for number in range(3)]
    site_files(tmp_path)
    rig.stand()

    def join(name):
        return rig.join(
            name, "--stay", "--policy", rig.policy(name), "--data", f"{name}.toml", "--report", plain=True
        )

    def submit(approved=False, **keys):
        (tmp_path / "study.toml").write_text(tomli_w.dumps(keys))
        id_ = rig.submit(job=tmp_path / "study.toml")
        for name in names * approved:
            rig.when(id_, lambda job, name=name: "approve" in job["waits_for"].get(name, ""))
            rig.run("approve", id_, "--out", name)
        return id_

    def fetched(id_):
        rig.ended(id_)
        rig.succeed(rig.operate("fetch", id_, "--out", f"fetched/{id_}"))
        assert "Flow of patients" in (tmp_path / "fetched" / id_ / "report.html").read_text()
        return rig.result(f"fetched/{id_}")

    sites = [join(name) for name in names]
    table = fetched(first := submit(analysis={"name": "describe", "by": "sex"}))
    assert table["groups"]["F"]["columns"]["crp"]["mean"] == pytest.approx(
        PATIENTS.crp[PATIENTS.sex == "F"].mean()
    )
    assert table["inventory"]["site-1"]["age"] == "number"
    assert '"age",' in rig.run("init", f"fetched/{first}", "--label", "ill", "--out", "-")

    survival = {"label": "died", "time": "days"}
    assert fetched(submit(analysis={"name": "cox", "terms": ["age"]}, data=survival))["rows"] == 900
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
    fit = fetched(last := submit(analysis=analysis, data={"label": "ill"}, validation={"new_site": True}))
    assert fit["new_site"]["auc"]["sites"] == 3 and "intercept" not in fit["coefficients"]
    north = pd.read_csv(tmp_path / "north.csv")
    local = pd.read_csv(io.StringIO(rig.run("predict", f"site-0/{last}", "north.csv", "--local", "--proba")))
    assert local.iloc[:, -1][north.crp.notna()].mean() == pytest.approx(
        north.dropna(subset="crp").ill.mean(), abs=1e-4
    )
    assert (tmp_path / "site-0" / last / "report.html").exists()

    rig.ended(
        trained := submit(data={"label": "ill", "use": ["age", "sex"]}, model={"name": "linear"}, rounds=30)
    )
    for name, (_, rows) in zip(names, PATIENTS.groupby("site"), strict=True):
        risks = unskew.load(tmp_path / name / trained, local=True).predict_proba(rows)[:, 1]
        assert risks.mean() == pytest.approx(rows.ill.mean(), abs=1.96 * rows.ill.sem())

    sites[0].stop()
    pd.concat([north, north[:1].assign(age=41.0)]).to_csv(tmp_path / "north.csv", index=False)
    join(names[0])
    assert "one to four" in rig.ended(submit(analysis={"name": "describe"}), "failed")["reason"]
    assert fetched(submit(approved=True, analysis={"name": "describe", "overlap": True}))["rows"] == 901
