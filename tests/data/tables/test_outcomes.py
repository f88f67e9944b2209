"""Events and labels as trials and registries code them: read rightly, or refused with the key to set."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.data_files import table, write_csv

from unskew.census.stages import local_schema, plain_schema
from unskew.data.memory import from_memory
from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.init.starter import starter_job
from unskew.trained.inputs import reading_keys

RNG = np.random.default_rng(0)
DIED = RNG.integers(0, 2, 60)
FOLLOWED = {"age": RNG.integers(40, 90, 60), "time": RNG.integers(1, 900, 60)}


def coded(no, yes):
    return [(no, yes)[event] for event in DIED]


def events(raw):
    return raw.target_values[:, 1].tolist()


def started(folder, source, **flags):
    (folder / "job.toml").write_text(
        starter_job([str(source)], folder, **{"label": None, "columns": None} | flags).text
    )
    return Job.load(folder / "job.toml").data


@pytest.mark.parametrize(
    ("name", "no", "yes"),
    [
        ("status", "Alive", "Dead"),
        ("OS_STATUS", "0:LIVING", "1:DECEASED"),
        ("censoring", "censored", "event"),
        ("died", "No", "Yes"),
    ],
)
def test_words_say_which_rows_had_the_event(tmp_path, name, no, yes):
    source = write_csv(tmp_path / "t.csv", FOLLOWED | {name: coded(no, yes)})
    assert events(read_data(source, started(tmp_path, source))) == DIED.tolist()


@pytest.mark.parametrize(
    ("name", "no", "yes", "is_usual"),
    [
        ("CNSR", 1, 0, True),
        ("status", 1, 2, True),
        ("censored", "yes", "no", False),
        ("is_alive", 1, 0, False),
        ("cens", 1, 0, False),
        ("status", 0, 2, False),
        ("died", "", 1, False),
    ],
)
def test_an_event_that_could_be_read_backwards_needs_relabel(tmp_path, name, no, yes, is_usual):
    source = write_csv(tmp_path / "t.csv", FOLLOWED | {name: coded(no, yes)})
    with pytest.raises(InputError, match=r"data\.relabel = "):
        read_data(source, DataSpec(label=name, time="time"))
    spec = started(tmp_path, source)
    assert (spec.task, bool(spec.relabel)) == ("survival", is_usual), "only a convention is written unasked"
    job = (tmp_path / "job.toml").read_text().replace("# relabel", "relabel")
    (tmp_path / "job.toml").write_text(job)
    raw = read_data(source, spec := Job.load(tmp_path / "job.toml").data)
    assert events(raw) == DIED.tolist()
    assert events(read_data(source, reading_keys(spec, local_schema(raw, spec)))) == DIED.tolist()
    assert events(read_data(raw.save(tmp_path, "saved"), raw.saved_spec(spec))) == DIED.tolist()


def test_a_trials_file_of_several_endpoints(tmp_path):
    cells = {"AGE": FOLLOWED["age"], "PARAMCD": ["OS", "PFS"] * 30, "AVAL": FOLLOWED["time"]}
    source = write_csv(tmp_path / "adtte.csv", cells | {"CNSR": np.where(DIED, 0, RNG.integers(1, 3, 60))})
    with pytest.raises(InputError, match=r"several endpoints.*data\.where"):
        read_data(source, DataSpec(label="CNSR", time="AVAL"))
    assert events(read_data(source, started(tmp_path, source))) == DIED[::2].tolist()


def test_a_portals_clinical_file(tmp_path):
    lines = [
        "#Patient Identifier\tPack years\tOverall Status\tOverall Months\tFree Status\tFree Months",
        "#Identifier of a patient\tYears smoked\tStatus\tMonths\tDisease free\tDisease free months",
        "#STRING\tNUMBER\tSTRING\tNUMBER\tSTRING\tNUMBER",
        "#1\t1\t1\t1\t1\t1",
        "PATIENT_ID\tPACK_YEARS\tOS_STATUS\tOS_MONTHS\tDFS_STATUS\tDFS_MONTHS",
    ]
    for n, state in enumerate(coded("0:LIVING", "1:DECEASED")):
        years = ("[Not Available]", n, "[Not Applicable]")[n % 3]
        lines.append(f"TCGA-{n}\t{years}\t{state}\t{n + 1.5}\t0:DiseaseFree\t{n + 0.5}")
    (tmp_path / "clinical.txt").write_text("\n".join(lines))
    raw = read_data(tmp_path / "clinical.txt", started(tmp_path, tmp_path / "clinical.txt"))
    assert events(raw) == DIED.tolist() and raw.features == ["PACK_YEARS"]
    assert np.nansum(raw.numbers("PACK_YEARS")) == sum(range(1, 60, 3))


@pytest.mark.parametrize("gap", ["[Not Available]", "not done", "'--", ".a", "UNK", "#NULL!", "Not Reported"])
def test_ways_to_say_that_a_number_is_missing(tmp_path, gap):
    raw = table(tmp_path, "t", crp=[gap, 2.5, gap, 4], y=[0, 1, 0, 1])
    np.testing.assert_equal(raw.numbers("crp"), [np.nan, 2.5, np.nan, 4])


@pytest.mark.parametrize(
    ("name", "cell", "problem"),
    [
        ("hiv", "not detected", "a result and no gap"),
        ("age", "6 months", "another unit"),
        ("w", "180 lb", "another"),
    ],
)
def test_a_cell_that_would_pass_for_a_gap_or_a_plain_number_is_refused(tmp_path, name, cell, problem):
    with pytest.raises(InputError, match=problem):
        table(tmp_path, "t", **{name: [*np.linspace(1, 90, 59).round(1), cell]}, y=DIED)


LENGTHS = [dt.timedelta(hours=hours) for hours in (6, 27, 240, 1000, 12, 48, 3)]


@pytest.mark.parametrize(
    "written",
    [
        pl.Series(LENGTHS),
        pd.Series(LENGTHS),
        LENGTHS,
        [str(length) for length in LENGTHS],
        [str(pd.Timedelta(length)) for length in LENGTHS],
        [pd.Timedelta(length).isoformat() for length in LENGTHS],
        [f"{length // dt.timedelta(hours=1)}:00:00" for length in LENGTHS],
        [f"{length.days}d {length.seconds // 3600}h" for length in LENGTHS],
    ],
)
def test_lengths_of_time_are_days(written):
    spec, days = DataSpec(label="died", time="time"), [length / dt.timedelta(days=1) for length in LENGTHS]
    raw = from_memory({"stay": written, "time": written, "died": [1] * 7}, spec, labelled=True)
    assert raw.target_values[:, 0] == pytest.approx(days) and raw.numbers("stay") == pytest.approx(days)
    alone = from_memory({"stay": written[:1]}, reading_keys(spec, local_schema(raw, spec)))
    assert alone.numbers("stay").tolist() == [0.25]


@pytest.mark.parametrize("cells", [["1.0", "", "", ""], ["x", "", "", ""], ["1", "0", "", ""]])
def test_a_blank_label_is_no_or_unknown_as_the_job_says(tmp_path, cells):
    columns, label = {"x": range(20), "edema": cells * 5, "mass": [0, 1] * 10}, ["edema", "mass"]
    with pytest.raises(InputError, match=r"'edema' is empty in 1\d rows.*data\.relabel.*data\.missing"):
        table(tmp_path, "t", DataSpec(label=label), **columns)
    absent = table(tmp_path, "t", DataSpec(label=label, relabel={"": 0}), **columns)
    assert absent.target_values[:, 0].tolist() == [1, 0, 0, 0] * 5
    unknown = table(tmp_path, "t", DataSpec(label=label, missing={"edema": [""]}), **columns)
    assert np.isnan(unknown.target_values[:, 0]).sum() == 5 * cells.count("")


def test_a_blank_class_likewise(tmp_path):
    columns = {"x": range(20), "y": ["bleed", "", "", "sepsis", ""] * 4}
    with pytest.raises(InputError, match="'y' is empty in 12 rows"):
        table(tmp_path, "t", DataSpec(label="y"), **columns)
    assert (
        table(tmp_path, "t", DataSpec(label="y", relabel={"": "none"}), **columns).class_counts()["none"]
        == 12
    )


@pytest.mark.parametrize("join", ["|".join, "; ".join, ", ".join, str])
def test_several_labels_in_one_cell(tmp_path, join):
    names, flags = ["Edema", "Mass", "Pleural Effusion"], RNG.integers(0, 2, (60, 3))
    cells = [
        join([name for name, has in zip(names, row, strict=True) if has] or ["No Finding"]) for row in flags
    ]
    source = write_csv(tmp_path / "t.csv", {"age": FOLLOWED["age"], "label": cells})
    with pytest.raises(InputError, match=r'several labels in a cell.*data\.task = "multi-label"'):
        read_data(source, DataSpec())
    raw = read_data(source, spec := started(tmp_path, source))
    assert spec.classes == tuple(names) and raw.target_values.tolist() == flags.tolist()
    assert len(read_data(source, DataSpec(task="classification")).class_counts()) == 8


def test_classes_with_commas_in_their_names_are_classes(tmp_path):
    names = ["Carcinoma, NOS", "Adenocarcinoma, NOS", "Carcinoma", "A", "B", "A+B"]
    assert len(table(tmp_path, "t", x=range(12), y=names * 2).class_counts()) == 6


def test_a_short_line_between_spaces_is_refused(tmp_path):
    (tmp_path / "t.dat").write_text("age crp y\n" + "61 1.5 0\n" * 5 + "70 1\n" + "55 2.5 1\n" * 5)
    with pytest.raises(InputError, match="nothing shows which are empty"):
        read_data(tmp_path / "t.dat", DataSpec())


@pytest.mark.parametrize("code", [999, -9, 9999.9, 888])
def test_a_code_for_unknown_is_a_gap_at_every_site_and_for_the_model(tmp_path, code):
    ages, spec = FOLLOWED["age"].tolist(), DataSpec(label="y")
    north = table(tmp_path, "north", spec, age=[code] * 3 + ages[3:], y=DIED)
    south = table(tmp_path, "south", spec, age=[code, 50], y=[0, 1])
    schema = plain_schema([north, south], spec)
    assert schema.columns[0].mean == pytest.approx(np.mean([*ages[3:], 50]))
    assert np.isnan(from_memory({"age": [code]}, reading_keys(spec, schema)).numbers("age")).all()
    assert read_data(tmp_path / "north.csv", DataSpec(numeric=["age"])).numbers("age")[0] == code
    with pytest.raises(InputError, match=r"far from its other values.*data\.missing"):
        read_data(tmp_path / "north.csv", DataSpec(label="age", task="regression"))


def test_such_a_code_does_not_slip_into_an_expression(tmp_path):
    cells = {"age": [999, *FOLLOWED["age"][1:]], "spo2": [99, *RNG.integers(90, 99, 59)], "y": DIED}
    with pytest.raises(InputError, match=r"data\.derive\.old reads 'age', which has 999"):
        table(tmp_path, "t", DataSpec(label="y", derive={"old": "age > 65"}), **cells)
    raw = table(tmp_path, "t", DataSpec(label="y", derive={"old": "NULLIF(age, 999) > 65"}), **cells)
    assert np.isnan(raw.numbers("old")[0]) and raw.numbers("spo2")[0] == 99


@pytest.mark.parametrize("name", ["creatinine", "sex"])
def test_a_model_refuses_a_file_in_another_unit_or_coding(tmp_path, name):
    cells, spec = {"creatinine": RNG.lognormal(0, 0.3, 60), "sex": coded("F", "M")}, DataSpec(label="y")
    reading = reading_keys(spec, local_schema(table(tmp_path, "t", spec, **cells, y=DIED), spec))
    other = {"creatinine": 88.4 * cells["creatinine"], "sex": coded("female", "male")}
    with pytest.raises(InputError, match=f"'{name}' .* in training.*--differs"):
        from_memory(cells | {name: other[name]}, reading)
    assert (
        len(from_memory(cells | {name: other[name]}, reading.model_copy(update={"differs": (name,)}))) == 60
    )
    assert len(from_memory({key: values[:1] for key, values in other.items()}, reading)) == 1
