"""Whose each row is: found unasked, and never on both sides of a split."""

import numpy as np
import pytest
from support.data_files import table, write_csv

from unskew.census.stages import local_schema
from unskew.data.holdout import hold_back
from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.dp import units
from unskew.dp.noise import Secret
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.init.starter import starter_job
from unskew.simulation.deal import deal
from unskew.simulation.write import write_split

RNG = np.random.default_rng(0)
WHO = RNG.permutation(np.repeat(np.arange(200), 3))
VISITS = {"lab": RNG.normal(size=600).round(3), "y": WHO % 2}
LONG = RNG.choice(np.arange(1_000_000, 9_999_999, 7), 600, replace=False)


def job_of(source, data=None, **sections):
    return Job.from_table({"data": {"source": str(source), "label": "y"} | (data or {})} | sections)


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("patient_id", [f"P{n}" for n in WHO]),
        ("USUBJID", [f"01-701-{n}" for n in WHO]),
        ("patient_nbr", WHO),
        ("Subject", WHO),
        ("id", WHO),
        ("record_id", WHO),
        ("Kennung", [f"HX{n:05}" for n in WHO]),
        ("Fall", LONG[WHO]),
        ("ref", [f"{n:06}" for n in WHO]),
    ],
)
@pytest.mark.parametrize("ignored", [False, True])
def test_an_id_that_repeats_is_the_group_and_no_input(tmp_path, name, ids, ignored):
    spec = DataSpec(ignore=[name] * ignored)
    raw = table(tmp_path, "t", spec, **{name: ids}, **VISITS)
    kept, held = hold_back(raw, 0.2, 0, "holdout")
    assert len(held) > 90 and not set(kept.column(name)) & set(held.column(name))
    assert [column.name for column in local_schema(kept, spec).columns] == ["lab"]


@pytest.mark.parametrize(
    "cells",
    [
        {"hospital_id": WHO % 30},
        {"admission_type_id": WHO % 12},
        {"icd10": [f"I{n % 90}.{n % 7}" for n in WHO]},
        {"index": np.arange(600) % 200},
        {"subject": np.array(["maths", "art", "law"])[WHO % 3]},
        {"PID": WHO % 2},
        {"patient_id": np.arange(600), "doctor_id": WHO % 40},
        {"patient_id": [*range(590), *["NA"] * 10]},
    ],
)
def test_what_many_people_share_is_no_person(tmp_path, cells):
    assert table(tmp_path, "t", **cells, **VISITS).groups() is None


def test_stays_within_patients_leave_no_doubt_and_other_ids_do(tmp_path):
    stays = 2 * WHO + (np.arange(600) % 2)
    assert table(tmp_path, "t", hadm_id=stays, subject_id=WHO, **VISITS).person == "subject_id"
    cells = {"doctor_id": np.arange(600) % 40, "patient_id": WHO, **VISITS}
    with pytest.raises(InputError, match=r"patient_id, doctor_id repeat.*data\.group"):
        table(tmp_path, "t", **cells)
    assert table(tmp_path, "t", DataSpec(group=False), **cells).groups() is None
    assert (
        '\ngroup = "patient_id"'
        in starter_job([str(tmp_path / "t.csv")], tmp_path, label="y", columns=None).text
    )


def test_the_unit_of_privacy_is_never_guessed(tmp_path):
    source = write_csv(tmp_path / "t.csv", {"patient_id": WHO, **VISITS})
    sent = Job.from_wire(job_of(source, privacy={"epsilon": 2}).to_wire())
    raw = read_data(source, sent.data)
    kept, held = units.split(raw, 0.2, Secret(bytes(32)))
    assert len(held) > 60 and not set(kept.column("patient_id")) & set(held.column("patient_id"))
    assert sent.guarantee.unit == "row"
    with pytest.raises(InputError, match=r"needs data\.group"):
        job_of(source, privacy={"epsilon": 2, "unit": "group"})
    by_cells = write_csv(tmp_path / "t.csv", {"Kennung": [f"HX{n:05}" for n in WHO], **VISITS})
    assert read_data(by_cells, sent.data).groups() is None, "one row could then move all the others"


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("ref", LONG, "id"),
        ("ref", LONG // 10, "id"),
        ("ref", np.sort(RNG.lognormal(25, 0.3, 600).astype(int))[RNG.permutation(600)], "id"),
        ("x", RNG.lognormal(13, 0.5, 600).astype(int), "number"),
        ("x", RNG.normal(3e7, 4e6, 600).astype(int), "number"),
        ("x", LONG // 1000 * 1000, "number"),
        ("price", LONG, "number"),
    ],
)
def test_long_whole_numbers_are_ids_unless_they_look_like_amounts(tmp_path, name, values, role):
    assert table(tmp_path, "t", **VISITS, **{name: values}).roles[name] == role


@pytest.mark.parametrize(
    "simulation",
    [
        {"split": "iid"},
        {"split": "dirichlet", "alpha": 0.3},
        {"split": "shards", "label_noise": 0.1},
        {"split": "classes", "classes_per_site": 1},
    ],
)
def test_a_simulation_deals_people_and_not_rows(tmp_path, simulation):
    source = write_csv(tmp_path / "t.csv", {"patient_id": WHO, **VISITS})
    job = job_of(source, simulation={"sites": 4} | simulation)
    dealt = deal(job)
    parts = [set(raw.column("patient_id")) for raw in (*dealt.sites.values(), dealt.test) if raw]
    assert 190 < sum(map(len, parts)) == len(set().union(*parts))
    write_split(job, tmp_path / "out")
    assert Job.load(tmp_path / "out/job.toml").data.group == "patient_id"


def test_a_patient_of_two_hospitals_is_not_scored_by_one_and_learnt_by_the_other(tmp_path):
    source = write_csv(tmp_path / "t.csv", {"patient_id": WHO, "clinic": np.arange(600) % 3, **VISITS})
    dealt = deal(job_of(source, simulation={"split": "column", "by": "clinic"}))
    learnt = {who for raw in dealt.sites.values() for who in raw.column("patient_id")}
    assert (
        dealt.job.data.holdout == 0 and len(dealt.test) and not learnt & set(dealt.test.column("patient_id"))
    )


def test_a_test_file_may_not_hold_the_same_patients(tmp_path):
    source = write_csv(tmp_path / "t.csv", {"patient_id": WHO, **VISITS})
    test = write_csv(
        tmp_path / "test.csv", {"patient_id": [7, 8, 900], "lab": [0.1, 0.2, 0.3], "y": [1, 0, 1]}
    )
    with pytest.raises(InputError, match="2 people are in both"):
        deal(job_of(source, {"test": str(test)}))


def test_arrays_have_groups_or_data_group_is_refused(tmp_path):
    arrays = {"x": VISITS["lab"][:, None], "y": VISITS["y"]}
    np.savez(tmp_path / "plain.npz", **arrays)
    for source in (tmp_path / "plain.npz", "digits"):
        with pytest.raises(InputError, match="doesn't say whose each row is"):
            read_data(source, DataSpec(group="patient_id"))
    np.savez(tmp_path / "t.npz", **arrays, groups=WHO.astype(str))
    for spec in (DataSpec(), DataSpec(group="patient_id")):
        raw = read_data(tmp_path / "t.npz", spec)
        kept, held = hold_back(raw, 0.2, 0, "holdout")
        assert raw.people().max() == 199 and not set(kept.groups()) & set(held.groups())
        assert read_data(held.save(tmp_path, "held"), spec).groups().tolist() == held.groups().tolist()
