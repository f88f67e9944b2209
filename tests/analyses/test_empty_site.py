"""A site with nobody in the cohort stays in the analysis, so that it neither shows that nor forgets."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from support.studies import found, patients, split

import unskew
from unskew.errors import InputError

PATIENTS = patients(400, sites=(0.4, 0.3, 0.2, 0.1))
PATIENTS.loc[PATIENTS.site == 3, "age"] = np.resize([20, 20, 9, 11, 12, 13, 14, 15, 16, 17], 400)[
    : (PATIENTS.site == 3).sum()
]
ADULTS = PATIENTS[PATIENTS.age > 25]
SURVIVAL = {"label": "died", "time": "days"}


def simulated(folder, analysis, where="age > 25", **data):
    job = unskew.Job.from_table({"data": {"where": where, **data}, "analysis": analysis})
    return unskew.simulate(job, folder, data=split(PATIENTS), report=False)


@pytest.mark.slow
def test_a_fit_is_the_pooled_one_and_the_server_cannot_tell_who_had_nobody(tmp_path, caplog):
    result = simulated(tmp_path, {"name": "glm", "terms": ["age"]}, label="ill")
    assert len(result["sites"]) == 4 and "left out" not in caplog.text and not result["notes"]
    assert result["flow"]["outside"] == len(PATIENTS) - len(ADULTS)
    pooled = smf.logit("ill ~ age", ADULTS).fit(disp=False).params["age"]
    assert result["coefficients"]["age"]["estimate"] == pytest.approx(pooled)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("analysis", "data"),
    [
        ({"name": "describe"}, {}),
        ({"name": "describe", "by": "sex"}, {}),
        ({"name": "kaplan-meier", "by": "stage"}, SURVIVAL),
        ({"name": "cox", "terms": ["age", "stage"]}, SURVIVAL),
        (
            {"name": "glm", "terms": ["spline(age)", "sex", "crp"]},
            {"label": "pressure", "task": "regression"},
        ),
        ({"name": "glm", "terms": ["age"], "site_effects": True}, {"label": "ill"}),
    ],
)
def test_every_analysis_takes_its_zeros(tmp_path, analysis, data):
    flow = simulated(tmp_path, analysis, **data)["flow"]
    assert (flow["outside"], flow["eligible"]) == (len(PATIENTS) - len(ADULTS), len(ADULTS))


def test_its_few_people_of_an_earlier_cohort_cannot_be_subtracted():
    frame, memory = PATIENTS.drop(PATIENTS.index[PATIENTS.age == 20][2:]), {}
    found(frame, memory, analysis={"name": "describe"}, data={"where": "age > 18"})
    with pytest.raises(InputError, match="one to four"):
        found(frame, memory, analysis={"name": "describe"}, data={"where": "age > 25"})


def test_a_cohort_of_nobody_at_all_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no row meets data\.where"):
        simulated(tmp_path, {"name": "describe"}, "age > 200")
