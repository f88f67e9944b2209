"""A site's data file, and the sources that it can name."""

import datetime as dt
import gzip
import sqlite3

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest

from unskew.client.policy import Policy, Rules
from unskew.data.read import check_source, read_data
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.job import Job

SPEC = DataSpec(label="y")
GERMAN = "Kreatinin;Geschlecht;Alter;y\n88,4;weiblich;70;1\n176,8;männlich;12;0\n44,2;k.A.;55;0\n"
STROKE = """
[stroke]
source = "export.csv"
encoding = "cp1252"
rename = { Kreatinin = "creatinine", Geschlecht = "sex" }
recode = { sex = { weiblich = "F", "männlich" = "M", "*" = "" } }
derive = { creatinine = "creatinine / 88.4" }
"""


def data_file(folder, text):
    (folder / "export.csv").write_text(GERMAN, "cp1252")
    (folder / "site.toml").write_text(text, "utf-8")
    return folder / "site.toml"


def test_a_data_set_is_renamed_then_recoded_then_converted(tmp_path):
    raw = read_data(data_file(tmp_path, STROKE), SPEC)
    assert raw.numbers("creatinine") == pytest.approx([1, 2, 0.5])
    assert raw.column("sex").tolist() == ["F", "M", ""]
    cohort = DataSpec(label="y", where="creatinine >= 1 AND sex = 'M'")
    assert read_data(tmp_path / "site.toml", cohort).numbers("Alter").tolist() == [12]


def test_a_job_chooses_among_several_data_sets(tmp_path):
    path = data_file(tmp_path, STROKE + '[adults]\nsource = "export.csv"\nwhere = "Alter >= 18"')
    assert len(read_data(path, DataSpec(label="y", dataset="Adults"))) == 2
    with pytest.raises(InputError, match=r"stroke, adults. Choose one with data\.dataset"):
        read_data(path, SPEC)
    with pytest.raises(InputError, match=r"but .* has stroke, adults") as refusal:
        read_data(path, DataSpec(dataset="heart"))
    assert "stroke" not in refusal.value.public


def test_never_holds_under_the_name_that_the_source_has(tmp_path):
    raw, job = read_data(data_file(tmp_path, STROKE), SPEC), Job.from_table({"data": {"label": "y"}})
    with pytest.raises(InputError, match="would use sex"):
        Policy(rules=Rules(never=["Geschlecht"])).check_data(job, raw)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('[a]\nsource = "postgresql://me:hunter2@db/ehr', "not valid TOML"),
        ('source = "postgresql://me:hunter2@db/ehr"', "not a site's data file"),
        ('[a]\nsource = ["postgresql://me:hunter2@db/ehr"]', "source: "),
        ('[a]\nsource = "mysql://me:hunter2@db/ehr"', "should be a file, a folder, or like postgresql"),
        ('[a]\nsource = "host=db password=hunter2"', "should be a file, a folder, or like postgresql"),
        ('[a]\nsource = "export.csv"\npassword = "hunter2"', "unknown key 'password'"),
        ('[a]\nsource = "absent.csv"', "no file or folder"),
        ('[a]\nsource = "export.csv"\nderive = { a = "SUM(b)" }', "is not allowed"),
        ('[a]\nsource = "export.csv"\ntime_zone = "Mars"', "unknown time zone"),
    ],
)
def test_a_mistake_is_named_before_any_job_and_shows_no_password(tmp_path, text, problem):
    with pytest.raises(InputError, match=problem) as refusal:
        check_source(str(data_file(tmp_path, text)))
    assert "hunter2" not in str(refusal.value)


def test_an_address_is_kept_out_of_jobs_and_commands():
    address = "postgresql://me:hunter2@db/ehr"
    for attempt in (
        lambda: Job.from_table({"data": {"source": [address]}}),
        lambda: Job.from_table({"data": {"test": address}}),
        lambda: check_source(address),
        lambda: read_data(address, SPEC),
    ):
        with pytest.raises(InputError, match="belongs in a site's data file") as refusal:
            attempt()
        assert "hunter2" not in str(refusal.value)


@pytest.fixture
def sqlite(tmp_path):
    with sqlite3.connect(tmp_path / "ehr #1.db") as database:
        database.execute("CREATE TABLE labs (crp, y)")
        database.executemany("INSERT INTO labs VALUES (?, ?)", [(1.125, 0), ("<0,5", 1), (None, 0), (7, 1)])
    return lambda query: data_file(tmp_path, f'[a]\nsource = "ehr #1.db"\nquery = "{query}"')


def test_sqlite_by_a_query_or_by_its_only_table(tmp_path, sqlite):
    assert read_data(sqlite("SELECT * FROM labs WHERE y"), SPEC).numbers("crp").tolist() == [0.5, 7]
    np.testing.assert_equal(read_data(tmp_path / "ehr #1.db", SPEC).numbers("crp"), [1.125, 0.5, np.nan, 7])


@pytest.mark.parametrize(
    "query", ["DELETE FROM labs RETURNING *", "SELECT 1; DROP TABLE labs", "VACUUM INTO 'copy'", "SELECT nil"]
)
def test_sqlite_is_only_read(tmp_path, sqlite, query, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="the database says"):
        read_data(sqlite(query), SPEC)
    assert len(read_data(tmp_path / "ehr #1.db", SPEC)) == 4 and not (tmp_path / "copy").exists()


TRIAL = {
    "sex": [1.0, 2.0, 2.0, 9.0, 1.0],
    "age": [61.0, 999.0, 70.0, 55.0, 90.0],
    "seen": [dt.date(2024, 1, day) for day in range(1, 6)],
    "y": [0.0, 1.0, 0.0, 1.0, 1.0],
}
LABELS = {"sex": {1: "männlich", 2: "weiblich", 9: "Refused"}, "age": {999: "Not asked", 90: "90 or older"}}


@pytest.mark.parametrize("suffix", ["dta", "sav", "sav.gz"])
def test_value_labels_name_categories_and_leave_amounts_alone(tmp_path, suffix):
    path = tmp_path / f"trial.{suffix}"
    write = pyreadstat.write_dta if suffix == "dta" else pyreadstat.write_sav
    write(pd.DataFrame(TRIAL), path, variable_value_labels=LABELS)
    if suffix.endswith("gz"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    raw = read_data(path, DataSpec(label="y", dates=["seen"]))
    assert raw.column("sex").tolist() == ["männlich", "weiblich", "weiblich", "Refused", "männlich"]
    np.testing.assert_equal(raw.numbers("age"), [61, np.nan, 70, 55, 90])
    assert raw.numbers("seen (weekday)").tolist() == [0, 1, 2, 3, 4]
    coded = data_file(tmp_path, f'[a]\nsource = "{path.name}"\ncodes = ["sex"]')
    np.testing.assert_equal(read_data(coded, SPEC).numbers("sex"), [1, 2, 2, np.nan, 1])


def test_declared_missing_codes_are_gaps(tmp_path):
    frame = pd.DataFrame({"crp": [1.5, -8.0, 98.0, 4.0], "y": [0, 1, 0, 1]})
    pyreadstat.write_sav(frame, tmp_path / "t.sav", missing_ranges={"crp": [{"lo": -9, "hi": -7}, 98]})
    lettered = frame.assign(crp=pd.Series([1.5, "a", "b", 4.0], dtype=object))
    pyreadstat.write_dta(lettered, tmp_path / "t.dta", missing_user_values={"crp": ["a", "b"]})
    pyreadstat.write_xport(frame.assign(crp=[1.5, None, None, 4.0]), tmp_path / "t.xpt")
    for name in ("t.sav", "t.dta", "t.xpt"):
        np.testing.assert_equal(read_data(tmp_path / name, SPEC).numbers("crp"), [1.5, np.nan, np.nan, 4])


def test_a_stata_file_from_another_writer(tmp_path):
    frame = pd.DataFrame({"dose": np.float32([0.1, 0.2]), "y": pd.Categorical(["ill", "well"])})
    frame.to_stata(tmp_path / "t.dta", write_index=False)
    raw = read_data(tmp_path / "t.dta", SPEC)
    assert raw.numbers("dose").tolist() == [0.1, 0.2] and raw.labels.tolist() == ["ill", "well"]
    (tmp_path / "t.dta").write_bytes((tmp_path / "t.dta").read_bytes()[:200])
    with pytest.raises(InputError, match="is damaged"):
        read_data(tmp_path / "t.dta", SPEC)


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    frame = pl.DataFrame({"year": [2023, 2024, 2024], "crp": [1.5, 2.0, 3.0], "y": [0, 1, 0]})
    for (year,), part in frame.group_by("year"):
        (tmp_path / f"year={year}").mkdir()
        crp = pl.col("crp").cast(pl.Int32 if year == 2024 else pl.Float64)
        part.select("y", crp).write_parquet(tmp_path / f"year={year}/part-0.parquet")
    (tmp_path / "_SUCCESS").touch()
    raw = read_data(tmp_path, SPEC)
    assert (raw.numbers("crp").tolist(), raw.numbers("year").tolist()) == ([1.5, 2, 3], [2023, 2024, 2024])
    frame.rename({"crp": "sodium"}).write_parquet(tmp_path / "labs.parquet")
    with pytest.raises(InputError, match="differ in the columns crp, sodium"):
        read_data(tmp_path, SPEC)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(InputError, match="deleted rows"):
        read_data(tmp_path, SPEC)
