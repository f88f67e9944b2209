"""Decimal marks, units, limits and codes: how a site's file is read, and what the sites agree on."""

import bz2
import json
import lzma
import tomllib
import zipfile

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from support.data_files import table

from unskew.census.stages import local_schema, plain_schema, survey
from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.data.tables.review import review
from unskew.errors import InputError

SPEC = DataSpec(label="y")
VERBATIM = DataSpec(label="y", verbatim=True)
NAN = np.nan


def site(tmp_path, cells, spec=SPEC, name="site", separator=";"):
    path = tmp_path / f"{name}.csv"
    rows = [("x", "n", "y"), *((cell, n % 3, "ab"[n % 2]) for n, cell in enumerate(cells))]
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows), encoding="utf-8")
    return read_data(path, spec)


def workbook(path, cells, number_format=None):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["x", "y"])
        sheet.write_column(1, 0, cells, book.add_format({"num_format": number_format or "General"}))
        sheet.write_column(1, 1, ["ab"[n % 2] for n in range(len(cells))])
    return path


@pytest.mark.parametrize(
    ("cells", "numbers", "unit"),
    [
        (["52kg", "60 kg", "7.5 KG", "", "81"], [52, 60, 7.5, NAN, 81], "kg"),
        (["36,6°C", "-1,5 °C"], [36.6, -1.5], "°c"),
        (["5 mg/dL", "1.5e2mg/dl", "n/a"], [5, 150, NAN], "mg/dl"),
        (["24.5 kg/m2", "31kg/m2"], [24.5, 31], "kg/m2"),
        (["1.200,50 €", "(3,25 €)", "EUR 7"], [1200.5, -3.25, 7], "€"),
        (["CHF 1'200", "CHF -5.50"], [1200, -5.5], "chf"),
        (["90%", "12,5 %"], [90, 12.5], "%"),
        (["<0.5", "1.25", ">1000", "≤ 2", ">=7", "<-3"], [0.5, 1.25, 1000, 2, 7, -3], None),
        (["< 0,5 µg", "3 μg"], [0.5, 3], "μg"),
        (["1 year", "2,5 years"], [1, 2.5], "year"),
        (["4,5 10^9/L", "11 x10^9/l"], [4.5, 11], "10^9/l"),
        (["120 mm Hg", "80mmHg"], [120, 80], "mmhg"),
        (["61 mL/min/1.73m2", ">90 mL/min/1.73m2"], [61, 90], "ml/min/1.73m2"),
        (["89", "90+", "–3", "٤٢", '="007"'], [89, 90, -3, 42, 7], None),
        (["980", "2.400", "1.200.000"], [980, 2400, 1_200_000], None),
    ],
)
def test_a_number_is_read_whatever_stands_around_it(tmp_path, cells, numbers, unit):
    read = site(tmp_path, cells)
    np.testing.assert_array_equal(read.numbers("x"), numbers)
    assert read.convention("x").unit == unit
    copy = read_data(read.save(tmp_path, "copy"), read.saved_spec(SPEC))
    assert (copy.digest(), copy.convention("x").unit) == (read.digest(), unit)


@pytest.mark.parametrize(
    "cells",
    [
        ["10mg", "20mg", "none"],
        ["<5", ">5"],
        ["1st", "2nd", "3rd"],
        ["<=50K", ">50K"],
        ["<18", "18-65", ">65"],
    ],
)
def test_a_few_values_with_units_or_limits_stay_categories(tmp_path, cells):
    column = local_schema(site(tmp_path, cells * 20), SPEC).columns[1]
    assert set(column.categories) == set(cells)


def test_several_units_in_one_column_are_named(tmp_path):
    for units in (["kg", "lb"], ["$", "€"]):
        mixed = site(tmp_path, [f"{50 + n}{units[n % 2]}" for n in range(60)])
        with pytest.raises(InputError, match=r"several units: \S+, \S+, as in") as caught:
            local_schema(mixed, SPEC)
        assert all(unit in str(caught.value) and unit not in caught.value.public for unit in units)


def test_a_site_in_another_unit_is_told_before_it_adds_to_the_totals(tmp_path):
    units = {"a": "kg", "b": " KG", "c": "", "d": "lb"}
    sites = [site(tmp_path, [f"{50 + n % 17}{u}" for n in range(30)], name=name) for name, u in units.items()]
    assert plain_schema(sites[:3], SPEC).columns[1].unit == "kg"
    with pytest.raises(InputError, match=r"d\.csv: column 'x' has the unit lb, but the federation's is kg"):
        plain_schema(sites, SPEC)


def test_limits_get_one_warning_however_many_sites_share_the_file(tmp_path):
    whole = site(tmp_path, ["<0.5", "oops", ">9", *(f"{n % 11}.25" for n in range(57))])
    parts = [whole.take(np.arange(start, 60, 4)) for start in range(4)]
    schema = plain_schema(parts, SPEC)
    limits, strays = (warning for part in parts for warning in review(schema, part))
    assert "read at their limit, in x (2)" in limits and "'oops' in line 3" in strays


def test_a_limit_that_the_job_calls_missing_is_a_gap(tmp_path):
    read = site(tmp_path, ["<0.5", "1", ">9"], DataSpec(label="y", missing={"x": ["<0.5"]}))
    np.testing.assert_array_equal(read.numbers("x"), [NAN, 1, 9])


def test_points_that_may_separate_thousands_are_not_guessed(tmp_path):
    with pytest.raises(InputError, match=r"line 3, column 'x': the point in '2\.400'.*data\.decimal"):
        site(tmp_path, ["980", "2.400"])
    assert site(tmp_path, ["980", "2.400"], DataSpec(label="y", decimal=",")).numbers("x")[1] == 2400
    assert site(tmp_path, ["980", "2.400"], separator=",").numbers("x")[1] == 2.4
    assert site(tmp_path, ["2.400"] * 2500 + ["0.5"]).numbers("x")[0] == 2.4


@pytest.mark.parametrize(("number_format", "scale"), [("0%", 100), ("0.000%", 100), ('0.0"%"', 1), (None, 1)])
def test_a_workbooks_cell_is_read_as_it_is_shown(tmp_path, number_format, scale):
    path = workbook(tmp_path / "a.xlsx", [0.9, 0.02412, -0.07], number_format)
    assert read_data(path, SPEC).numbers("x") == pytest.approx(scale * np.array([0.9, 0.02412, -0.07]))
    assert read_data(path, VERBATIM).numbers("x").tolist() == [0.9, 0.02412, -0.07]


def test_a_workbooks_numbers_have_no_decimal_mark_but_its_text_has(tmp_path):
    path = workbook(tmp_path / "a.xlsx", [2.412, "2.412", "1,5"])
    assert read_data(path, DataSpec(label="y", decimal=",")).numbers("x").tolist() == [2.412, 2412, 1.5]


def test_codes_that_are_one_number_are_named(tmp_path):
    codes = ["250.1", "250.10", "401.9"] * 20
    for spec in (SPEC, DataSpec(label="y", categorical=["code"])):
        with pytest.raises(InputError, match=r"labels 250\.1 and 250\.10.*data\.relabel"):
            table(tmp_path, "icd", spec, code=codes, y=codes)
        with pytest.raises(InputError, match=r"'code' has 250\.1 and 250\.10") as stop:
            table(tmp_path, "icd", spec, code=codes, y=[0, 1] * 30)
    remedy = tomllib.loads(str(stop.value).partition("set data.")[2].partition(";")[0])
    assert (
        len(
            table(tmp_path, "icd", DataSpec(label="y", **remedy), code=codes, y=[0, 1] * 30).value_counts(
                "code"
            )
        )
        == 3
    )
    assert len(set(table(tmp_path, "icd", SPEC, dose=codes, y=[0, 1] * 30).numbers("dose"))) == 2
    apart = DataSpec(label="y", relabel={"250.1": "D250.1", "250.10": "D250.10"})
    assert len(table(tmp_path, "icd", apart, dose=codes, y=codes).class_counts()) == 3


@pytest.mark.parametrize("form", ["{:.2f}", "${:,.0f}", "{:.0f}00"])
def test_a_label_of_measurements_is_pointed_to_the_task(tmp_path, form):
    prices = [form.format(price) for price in np.random.default_rng(0).uniform(1000, 9000, 200)]
    with pytest.raises(InputError, match=r"data\.task"):
        table(tmp_path, "houses", SPEC, size=range(200), y=prices)


def test_many_numbered_classes_are_only_warned_of(tmp_path):
    read = table(tmp_path, "birds", SPEC, size=np.arange(600) % 7, y=np.arange(600) % 100)
    [warning] = review(local_schema(read, SPEC), read)
    assert "data.task" in warning


def test_the_sites_marks_reach_the_schema_only_as_sums(tmp_path):
    german, english = (site(tmp_path, [f"{n}{m}5" for n in (3, 1, 4)], name=f"s{ord(m)}") for m in ",.")
    assert survey("layout", german, SPEC, {}).words == survey("layout", english, SPEC, {}).words
    for sites, mark in (([german] * 2, ","), ([english], "."), ([german, german, english], "both")):
        schema = plain_schema(sites, SPEC)
        assert schema.columns[1].decimal == mark
        assert "decimal" not in schema.blinded().to_json()


def test_verbatim_takes_units_and_limits_for_words(tmp_path):
    cells = ["980", "2.400", "<0.5", *(f"{n % 9}" for n in range(40)), "7kg"]
    read = site(tmp_path, cells, VERBATIM)
    np.testing.assert_array_equal(read.numbers("x")[[0, 1, 2, -1]], [980, 2.4, NAN, NAN])


def test_going_on_from_a_run_keeps_its_scaling_and_takes_the_new_sites_conventions(tmp_path):
    def schema(form, spec=SPEC):
        return local_schema(site(tmp_path, [form.format(n % 17) for n in range(40)], spec), spec)

    earlier = schema("{},5kg")
    adopted = schema("1{}.5kg").adopt(earlier).columns[1]
    assert (adopted.mean, adopted.decimal) == (earlier.columns[1].mean, ".")
    with pytest.raises(InputError, match="in kg, and the sites have it in lb"):
        schema("{}lb").adopt(earlier)


def test_columns_that_disagree_settle_no_others_decimal_mark(tmp_path):
    (tmp_path / "a.csv").write_text("a;b;x;y\n1,5;0.25;3.750;p\n2,5;0.5;3.450;q\n")
    with pytest.raises(InputError, match=r"the point in '3\.750'"):
        read_data(tmp_path / "a.csv", SPEC)


@pytest.mark.parametrize(("first", "rows"), [("kg,cm,-", 9), ("-,-,-", 9), ("-,-,a", 10), ("<5,>9,c", 10)])
def test_a_row_of_units_is_no_class_of_its_own(tmp_path, caplog, first, rows):
    (tmp_path / "a.csv").write_text(
        f"w,h,y\n{first}\n" + "".join(f"{n},{n * n},{'ab'[n % 2]}\n" for n in range(9))
    )
    assert len(read_data(tmp_path / "a.csv", SPEC)) == rows
    assert ("skipped line 2, a row of units" in caplog.text) == (rows == 9)
    assert len(read_data(tmp_path / "a.csv", VERBATIM)) == 10


def test_one_table_in_every_container(tmp_path):
    frame = pl.DataFrame({"lab.x": [1.5, None, 3.0], "note": ["NaN b", "c", "d"], "y": ["a", "b", "a"]})
    text, rows = frame.write_csv().encode(), frame.fill_null(NAN).to_dicts()
    nested = [{"lab": {"x": row["lab.x"]}, "note": row["note"], "y": row["y"]} for row in rows]
    files = {
        "a.csv": text,
        "a.csv.bz2": bz2.compress(text),
        "a.csv.xz": lzma.compress(text),
        "a.feather": frame.write_ipc(None).getvalue(),
        "nested.jsonl": "\r".join(map(json.dumps, nested)).encode(),
        "wrapped.json": json.dumps({"count": 3, "data": rows}, indent=1).encode(),
        "columns.json": json.dumps(frame.to_dict(as_series=False)).encode(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("export/a.csv", text)
        archive.writestr("__MACOSX/._a.csv", "")
    assert len({read_data(tmp_path / name, SPEC).digest() for name in [*files, "a.zip"]}) == 1
    for name in ("a.csv.bz2", "a.csv.xz", "a.zip", "wrapped.json"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
        with pytest.raises(InputError, match="is damaged"):
            read_data(tmp_path / name, SPEC)
