"""Each branch of a job's expressions holds nobody or five people, over the federation."""

import numpy as np
import pytest
from support.data_files import write_csv

import unskew
from unskew.data.read import read_data
from unskew.errors import InputError, UnskewError
from unskew.job import Job
from unskew.queries.branches import branches_of
from unskew.server.run import census

INCOME = 48_213.0


@pytest.fixture
def job(tmp_path):
    """Each of three sites has two people of 95, and north has one of 87, with six visits."""
    rng, files = np.random.default_rng(0), []
    for name in ("north", "south", "east"):
        ages = [*rng.integers(30, 80, 60), 95, 95, *[87] * 6 * (name == "north")]
        cells = {
            "patient_id": np.minimum(np.arange(len(ages)), 62),
            "age": ages,
            "income": [INCOME if age == 87 else round(rng.normal(30_000, 5_000)) for age in ages],
            "ecog": ["" if (name, at) == ("east", 0) else at % 3 for at in range(len(ages))],
            "y": np.arange(len(ages)) % 2,
        }
        files.append(str(write_csv(tmp_path / f"{name}.csv", cells)))
    data = {"source": files, "label": "y", "holdout": 0.0}
    return lambda **keys: Job.from_table({"rounds": 1, "model": {"name": "linear"}, "data": data | keys})


def people_by_branch(job):
    counts = np.zeros(len(branches_of(job)), int)
    for source in job.data.source:
        raw = read_data(source, job.data)
        counts += [len(set(raw.people()[taken])) for taken in raw.branches().values()]
    return counts


@pytest.mark.parametrize(
    "expression",
    [
        "CASE WHEN age = 87 THEN income ELSE 0 END",
        "CASE WHEN age <> 87 THEN income END",
        "CASE WHEN age > 80 THEN CASE WHEN age < 90 THEN income ELSE 0 END ELSE 0 END",
        "age + (age = 87) * income",
        "age + (age > 80) * (age < 90) * income",
        "age + income * (1 - SIGN(ABS(age - 87)))",
        "income + 0 / (age - 87)",
        "COALESCE(ecog, income)",
        "NULLIF(age, 87)",
        "LEAST(income, 48000)",
    ],
)
def test_each_way_to_treat_one_person_apart_is_a_branch(job, expression):
    assert 1 in people_by_branch(job(derive={"new": expression}))


@pytest.mark.parametrize(
    "keys",
    [
        {
            "derive": {
                "poor": "CASE WHEN ecog >= 1 THEN 1 WHEN ecog < 1 THEN 0 END",
                "z": "(age - 87) * income",
            }
        },
        {"where": "ecog IS NOT NULL"},
        {"derive": {"old": "age = 87"}, "where": "age <> 87"},
    ],
)
def test_a_gap_or_a_person_outside_the_cohort_is_no_branch(job, keys):
    assert not set(people_by_branch(job(**keys))) & {1, 2, 3, 4}


def test_six_people_over_three_sites_are_enough(job, tmp_path):
    unskew.simulate(job(derive={"old": "age > 90"}, use=["old", "income"]), tmp_path / "run", report=False)
    assert [column.name for column in unskew.load(tmp_path / "run").schema.columns] == ["income", "old"]


def test_one_person_with_six_rows_stops_the_job_before_the_census(job, tmp_path, monkeypatch):
    monkeypatch.setattr("unskew.census.stages.survey", lambda *_: pytest.fail("the census began"))
    with pytest.raises(InputError, match=r"one to four people.*data\.derive\.new: WHEN age = 87"):
        unskew.simulate(
            job(derive={"new": "CASE WHEN age = 87 THEN income ELSE 0 END"}), tmp_path / "run", report=False
        )


@pytest.mark.parametrize("cheat", ["skips the count", "makes up tickets"])
def test_the_sites_hold_a_server_to_it(job, tmp_path, monkeypatch, cheat):
    if cheat == "skips the count":
        monkeypatch.setattr(census, "counts_branches", lambda job: False)
    else:
        read = census.Branches.read
        monkeypatch.setattr(census.Branches, "read", lambda *given: np.maximum(read(*given), 1))
    with pytest.raises(UnskewError, match="branch"):
        unskew.simulate(job(derive={"new": "(age = 87) * income"}), tmp_path / "run", report=False)
