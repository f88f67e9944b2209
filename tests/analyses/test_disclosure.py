"""What a site remembers of earlier analyses."""

import numpy as np
import pandas as pd
import pytest
from support.studies import InMemory, found, patients, split

from unskew.analyses.disclosure.overlap import clear
from unskew.analyses.fits.sums import NewtonStep
from unskew.analyses.run import analyse
from unskew.errors import BadMessage, InputError

PATIENTS = patients(400).assign(grade=lambda frame: np.where(np.arange(400) == 17, np.nan, frame.visits))
TABLE = {"name": "describe"}
SURVIVAL = {"label": "died", "time": "days"}


def age_sum(table):
    return table.groups["all"].rows * table.groups["all"].columns["age"].mean


@pytest.mark.parametrize(
    "later",
    [
        PATIENTS[1:],
        PATIENTS[4:],
        pd.concat([PATIENTS, PATIENTS[:1]]),
        PATIENTS.assign(age=PATIENTS.age + (np.arange(400) < 4)),
    ],
)
def test_a_cohort_that_differs_by_a_few_is_refused_unless_the_job_says_so(later):
    memory = {}
    first = found(PATIENTS, memory, analysis=TABLE)
    with pytest.raises(InputError, match=r"one to four.*analysis\.overlap = true.*approve"):
        found(later, memory, analysis=TABLE)
    second = found(later, memory, analysis=TABLE | {"overlap": True})
    assert age_sum(first) - age_sum(second) == pytest.approx(PATIENTS.age.sum() - later.age.sum(), abs=1e-6)


@pytest.mark.slow
def test_the_difference_counts_people_over_the_federation():
    memory = {}
    found(PATIENTS, memory, analysis=TABLE)
    one_or_two_each = PATIENTS.drop([*PATIENTS.groupby("site").head(1).index, PATIENTS.index[-1]])
    assert found(one_or_two_each.sample(frac=1, random_state=0), memory, analysis=TABLE).rows == 395

    visits, memory = PATIENTS.assign(who=PATIENTS.site * 1000 + PATIENTS.groupby("site").cumcount() // 8), {}
    found(visits, memory, analysis=TABLE, data={"group": "who"})
    with pytest.raises(InputError, match="one to four"):
        found(visits[visits.who != 0], memory, analysis=TABLE, data={"group": "who"})


def test_two_derived_columns_cannot_set_one_person_apart():
    def doses(*limits, memory=None, frame=PATIENTS, **keys):
        derive = {f"dose{at}": f"CASE WHEN pressure > {at} THEN age ELSE 0 END" for at in limits}
        table = found(frame, memory, analysis=TABLE | keys, data={"derive": derive, "use": [*derive]})
        return [table.rows * own.mean for own in table.groups["all"].columns.values()]

    frame = PATIENTS.assign(pressure=np.arange(400) * 7 % 400)
    assert np.subtract(*doses(199, 200, frame=frame, overlap=True)) == pytest.approx(frame.age[200])
    with pytest.raises(InputError, match="a condition in data"):
        doses(199, 200, frame=frame)
    doses(199, memory=(memory := {}), frame=frame)
    with pytest.raises(InputError, match="a condition in data"):
        doses(200, memory=memory, frame=frame)
    data = {"label": "ill", "derive": {"high": "CASE WHEN pressure > 199 THEN 1 ELSE 0 END"}}
    assert found(frame, memory, analysis={"name": "glm", "terms": ["high", "grade"]}, data=data).flow.thinned


def test_a_table_a_crude_fit_and_an_adjusted_one_run_in_turn():
    memory, frame = {}, PATIENTS.assign(died=np.where(np.arange(400) == 3, np.nan, PATIENTS.died))
    assert found(frame, memory, analysis=TABLE | {"by": "sex"}).rows == 400
    crude, adjusted = (
        found(frame, memory, analysis={"name": "cox", "terms": terms}, data=SURVIVAL)
        for terms in (["age"], ["age", "grade"])
    )
    assert (crude.rows, adjusted.rows, adjusted.flow.left_out, adjusted.flow.eligible) == (
        399,
        398,
        None,
        None,
    )
    assert found(frame, memory, analysis=TABLE).rows == 400


def test_a_gap_does_not_let_the_server_subtract_two_fits():
    def opened(memory):
        """The rows and the sum of their squared outcomes, from each fit's first step."""
        for terms in (["age"], ["age", "grade"]):
            analysis = {"name": "glm", "family": "gaussian", "terms": terms}
            sites = InMemory(split(PATIENTS), memory, analysis=analysis, data={"label": "pressure"})
            rows = sites.conclusion().finding.rows
            first = next(query for query, _ in sites.opened if isinstance(query, NewtonStep))
            yield np.array([rows, sites.sum(first).deviance * sites.study.schema.target.std**2])

    squared = (PATIENTS.pressure[17] - PATIENTS.pressure.mean()) ** 2
    assert np.subtract(*opened(None)) == pytest.approx([1, squared])  # at sites that forget
    assert 5 <= np.subtract(*opened({}))[0] < 30


def test_a_site_answers_nothing_until_all_its_earlier_analyses_were_compared():
    memory = {}
    found(PATIENTS, memory, analysis=TABLE)
    sites = InMemory(split(PATIENTS[1:]), memory, analysis=TABLE)
    assert clear(sites, []).cells[2:].all()
    with pytest.raises(BadMessage, match="earlier ones"):
        analyse(sites, {})
