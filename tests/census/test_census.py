import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.data_files import everything, table, write_csv

from unskew.census.stages import STAGES, conclude, local_schema, plain_schema, schema_without_census, survey
from unskew.data.arrays import from_arrays
from unskew.data.read import read_data
from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.data.tables.review import review
from unskew.errors import BadMessage, InputError, RunError
from unskew.secagg.survey import plain_tally

SPEC = DataSpec()


def tallies_of(sites, spec=SPEC):
    tallies = {}
    for stage in STAGES:
        tallies[stage] = plain_tally(
            {str(i): survey(stage, raw, spec, tallies) for i, raw in enumerate(sites)}
        )
    return tallies


@pytest.fixture
def clinics(tmp_path):
    return [
        table(tmp_path, "a", age=[20, 30, "", 40], ward=["A", "A", "B", "B"], y=["1.0", "1.0", "2.0", "2.0"]),
        table(tmp_path, "b", y=[10, 10, 2, 2], WARD=["a", "a ", "C", "C"], AGE=[50, 60, 70, 80]),
        table(tmp_path, "c", age=[10, 90], ward=["A", "A"], y=[" 1", "1"]),
    ]


def test_sites_with_different_classes_and_spellings_share_one_schema(clinics):
    schema = plain_schema(clinics, SPEC)
    assert (schema.classes, schema.counts) == (("1", "2", "10"), (4, 4, 2))
    age, ward = schema.columns
    assert (age.name, age.mean, age.flag_missing) == ("age", 50, True)
    assert age.std == pytest.approx(np.std([10, 20, 30, 40, 50, 60, 70, 80, 90]))
    assert ward.categories == ("A", "B", "C")
    first, second = (schema.encode(site) for site in clinics[:2])
    torch.testing.assert_close(
        everything(first)[1:3], torch.tensor([[-20 / age.std, 0, 1, 0, 0], [0, 1, 0, 1, 0]])
    )
    assert everything(second)[0].tolist() == [0, 0, 1, 0, 0]
    assert (first.y.tolist(), second.y.tolist()) == ([0, 0, 1, 1], [2, 2, 1, 1])
    assert plain_schema(clinics[::-1], SPEC) == schema


@pytest.mark.parametrize(("mean", "spread"), [(50, 10), (1e9, 1), (1.7e12, 1e3), (0, 1e-6)])
def test_moments_survive_any_offset(mean, spread):
    x = np.random.default_rng(0).normal(mean, spread, (300, 2))
    x[::7, 1] = np.nan
    sites = [from_arrays("site", part, np.arange(100) % 2, SPEC) for part in np.split(x, 3)]
    schema = plain_schema(sites, SPEC)
    np.testing.assert_allclose(schema.std, np.nanstd(x - mean, axis=0), rtol=1e-6)
    expected = np.nan_to_num((x - mean - np.nanmean(x - mean, axis=0)) / np.nanstd(x - mean, axis=0))
    np.testing.assert_allclose(everything(schema.encode(sites[0])), expected[:100], atol=1e-5)


def test_names_ids_dates_and_notes_never_leave_a_site(tmp_path):
    def site(name, rows):
        return table(
            tmp_path,
            name,
            serial=range(rows),
            contact=[f"Secret {name}{n}" for n in range(rows)],
            PatientName=[f"Secret {name}{n % 2}" for n in range(rows)],
            seen=[f"2024-01-{1 + n % 2:02}" for n in range(rows)],
            story=[f"Secret: came in with a bad cough on day {n % 2}" for n in range(rows)],
            age=[30 + n % 7 for n in range(rows)],
            y=[n * 2 // rows for n in range(rows)],
        )

    for sizes in ((40, 40, 4), (40, 4, 4)):
        tallies = tallies_of([site(name, rows) for name, rows in zip("abc", sizes, strict=True)])
        assert set(tallies["totals"].vocabulary) == {"class:0", "class:1"}
        assert "Secret" not in str(tallies["layout"].vocabulary)
    schema = conclude(tallies_of([site("a", 40), site("b", 40), site("c", 4)]), SPEC, blind=False)
    assert [column.name for column in schema.columns] == ["age"]
    tiny = tallies_of([site(name, 4) for name in "abc"])
    assert "Secret" not in str(tiny["totals"].vocabulary)


@pytest.mark.parametrize("flaw", ["", "n/a", "#REF!", "about 7"])
@pytest.mark.parametrize("name", ["case", "Sample Number"])
def test_row_numbers_with_a_flaw_cannot_give_away_the_labels_of_a_sorted_file(tmp_path, name, flaw):
    numbers = [flaw if n == 7 else n for n in range(40)]
    site = table(tmp_path, "a", age=[30 + n % 7 for n in range(40)], **{name: numbers}, y=[0] * 20 + [1] * 20)
    assert [column.name for column in local_schema(site, SPEC).columns] == ["age"]


def test_a_header_in_full_width_characters_names_the_same_column(tmp_path):
    sites = [table(tmp_path, "a", **{name: [1, 5]}, y=[0, 1]) for name in ("mass (g)", "mass （g）")]
    assert [column.mean for column in plain_schema(sites, SPEC).columns] == [3]


def test_an_outvoted_site_still_keeps_its_names(tmp_path):
    sites = [table(tmp_path, name, seen_by=["nurse", "doctor"] * 15, y=[0, 1] * 15) for name in "ab"]
    sites.append(table(tmp_path, "c", seen_by=[f"Dr {n}" for n in range(30)], y=[0, 1] * 15))
    assert plain_schema(sites, SPEC).columns[0].categories == ("doctor", "nurse")


def test_the_job_can_overrule_a_guess(tmp_path):
    spec = DataSpec(numeric=["day"], categorical=["store_id"])
    site = table(tmp_path, "a", spec, day=range(30), store_id=[7, 8, "9.0"] * 10, y=[0, 1] * 15)
    day, store = local_schema(site, spec).columns
    assert (day.mean, store.categories) == (14.5, ("7", "8", "9"))


def test_one_odd_site_is_told_and_changes_nothing(tmp_path, clinics):
    expected = plain_schema(clinics, SPEC)
    odd_ones = {
        "lacks the column age.*It has years": {"years": [1, 2] * 500, "ward": ["A"] * 1000, "y": [1] * 1000},
        "'age' should hold numbers.*'old' in line 2": {
            "age": ["old"] * 1000,
            "ward": "A" * 1000,
            "y": [1] * 1000,
        },
        "with the label 'class'": {"age": [1, 2], "ward": "AA", "class": [1, 2]},
    }
    for message, columns in odd_ones.items():
        odd = table(tmp_path, "odd", **columns)
        everyone = {str(index): survey("layout", raw, SPEC, {}) for index, raw in enumerate([*clinics, odd])}
        tallies = {"layout": plain_tally(everyone)}
        with pytest.raises(InputError, match=message) as caught:
            survey("totals", odd, SPEC, tallies)
        assert "old" not in caught.value.public
        tallies["totals"] = plain_tally({raw.name: survey("totals", raw, SPEC, tallies) for raw in clinics})
        assert conclude(tallies, SPEC, blind=False).columns == expected.columns


def test_a_misspelt_column_in_the_job_is_an_error(tmp_path):
    spec = DataSpec(ignore=["duraton"])
    with pytest.raises(InputError, match=r"data\.ignore names the column 'duraton'.*'duration'"):
        local_schema(table(tmp_path, "a", spec, duration=[1, 2], y=[0, 1]), spec)


def test_a_single_class_is_refused_unless_others_are_listed(tmp_path):
    site = table(tmp_path, "a", x=[1, 2], y=["b", "b"])
    with pytest.raises(InputError, match="nothing to learn"):
        local_schema(site, SPEC)
    spec = DataSpec(classes=["c", "B", "a"])
    tallies = tallies_of([site], spec)
    schema = conclude(tallies, spec, blind=False)
    assert (schema.classes, schema.counts, tallies["totals"].vocabulary) == (("c", "B", "a"), (0, 2, 0), ())
    with pytest.raises(InputError, match="has the label b"):
        local_schema(site, DataSpec(classes=["x", "y"]))


@pytest.mark.parametrize(
    ("total", "value"),
    [("count", -1), ("count", 2**60), ("squares", 0), ("values", -9), ("values", 11), ("votes", 4)],
)
def test_impossible_totals_stop_the_run(clinics, total, value):
    tallies = tallies_of(clinics)
    moments = len(tallies["totals"].vocabulary)
    stage = "layout" if total == "votes" else "totals"
    totals = list(tallies[stage].totals)
    totals[{"values": moments, "squares": moments + 2}.get(total, 0)] = value
    tallies[stage] = replace(tallies[stage], totals=tuple(totals))
    with pytest.raises(RunError, match="census is spoilt"):
        conclude(tallies, SPEC, blind=False)


def test_a_blind_schema_names_nothing(tmp_path):
    site = table(tmp_path, "a", ward=["north", "south"] * 4, y=["flu", "Flu", "cold", "gout"] * 2)
    schema = conclude(tallies_of([site]), SPEC, blind=True)
    blind = Schema.from_json(schema.blinded().to_json())
    assert blind.is_blind and list(blind.classes) == sorted(blind.classes)
    assert dict(zip(schema.classes, blind.counts, strict=True)) == {"Flu": 4, "cold": 2, "gout": 2}
    assert not any(word in blind.to_json().lower() for word in ("flu", "gout", "ward", "north"))
    with pytest.raises(InputError, match="site's folder"):
        blind.encode(site)


@pytest.mark.parametrize(
    "change",
    [
        {"format": 2},
        {"counts": [1]},
        {"counts": [-1, 1, 1]},
        {"input_shape": [9]},
        {"classes": "aAb"},
        {"evil": 1},
    ],
    ids=str,
)
def test_a_malformed_schema_is_a_bad_message(clinics, change):
    schema = plain_schema(clinics, SPEC)
    assert Schema.from_json(schema.to_json()) == schema
    with pytest.raises(BadMessage, match="upgrade" if "format" in change else "malformed") as caught:
        Schema.from_json(json.dumps(json.loads(schema.to_json()) | change))
    assert "evil" not in str(caught.value)


def test_a_later_run_adopts_the_earlier_preprocessing(clinics):
    earlier, later = plain_schema(clinics, SPEC), local_schema(clinics[1], SPEC)
    adopted = later.adopt(earlier)
    assert (adopted.classes, adopted.counts, adopted.columns) == (earlier.classes, (0, 2, 2), earlier.columns)
    with pytest.raises(InputError, match="earlier run has no class 1"):
        earlier.adopt(later)


def test_an_unseen_category_is_encoded_as_none_and_reported(tmp_path, clinics):
    schema = plain_schema(clinics, SPEC)
    new = read_data(write_csv(tmp_path / "new.csv", {"Ward": "Zb", "age": [50, 50]}), SPEC, labelled=False)
    samples = schema.encode(new)
    assert (everything(samples).tolist(), samples.y.tolist()) == ([[0] * 5, [0, 0, 0, 1, 0]], [-1, -1])
    [warning] = review(schema, new)
    assert "'ward' has 1 row with a category that the model does not know" in warning


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({}, None),
        ({"height": np.linspace(1.5, 1.9, 40)}, "another unit"),
        ({"height": np.linspace(1500, 1900, 40)}, "another unit"),
        ({"height": [0] * 40}, "always 0"),
        ({"height": ["tall", *range(151, 190)]}, "'tall' in line 2"),
        ({"sex": [0, 1] * 20}, "coded alike"),
        ({"sex": ["F.", "M"] + ["F", "M"] * 19}, "both 'F.' and 'F'"),
        ({"y": ["0", "1"] * 20}, "no other site has any of the labels"),
        ({"y": ["well."] + ["ill", "well", "well"] * 13}, "a slip for 'well'"),
        ({"extra": [1, 2] * 20}, "most sites lack it: extra"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_site_is_warned_of_what_sets_it_apart(tmp_path, change, warning):
    usual = {"sex": ["F", "M"] * 20, "height": np.linspace(150, 190, 40), "y": ["ill", "well"] * 20}
    sites = [table(tmp_path, name, **usual) for name in "abc"] + [table(tmp_path, "odd", **usual | change)]
    found = review(plain_schema(sites, SPEC), sites[-1])
    assert [warning in line for line in found] == [True] * bool(warning)


def test_only_pixels_with_listed_classes_skip_the_census(tmp_path):
    spec = DataSpec(classes=[0, 1])
    pixels = from_arrays("site", np.full((2, 5, 5), 255, np.uint8), [0, 1], spec)
    schema = schema_without_census(pixels, spec)
    assert schema.counts is None and 1.9 < everything(schema.encode(pixels)).mean() < 2.1
    assert schema_without_census(pixels, SPEC) is None
    assert schema_without_census(table(tmp_path, "a", x=[1, 2], y=[0, 1]), spec) is None


def test_pixels_are_scaled_alike_whether_or_not_a_method_takes_the_census():
    spec, rng = DataSpec(classes=[0, 1]), np.random.default_rng(0)
    a, b, dark = (
        from_arrays("site", rng.integers(0, top, (4, 5, 5), np.uint8), [0, 1] * 2, spec)
        for top in (99, 256, 9)
    )
    counted, skipped = plain_schema([a, b], spec), schema_without_census(a, spec)
    assert (counted.mean, counted.std, counted.counts) == (skipped.mean, skipped.std, (4, 4))

    assert schema_without_census(dark, spec) is None  # so every method takes the census
    assert plain_schema([a, dark], spec).mean == pytest.approx([np.mean([a.x, dark.x])])
    assert plain_schema([a, b], SPEC).mean == pytest.approx([np.mean([a.x, b.x])])


def test_measurements_with_units_are_not_taken_for_ids(tmp_path):
    site = table(tmp_path, "a", weight=[f"{50 + n} kg" for n in range(30)], y=[0, 1] * 15)
    assert [column.unit for column in local_schema(site, SPEC).columns if column.name == "weight"] == ["kg"]
