"""A trained model reads a table as training did, and answers each row by itself."""

import csv
import io

import numpy as np
import pytest
import torch
import xlsxwriter
from support.saved_runs import parsed, save_run
from typer.testing import CliRunner

import unskew
from unskew.census.stages import plain_schema
from unskew.cli import build_app
from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.trained.inputs import reading_keys

GERMAN = str.maketrans(",.", ".,")


def inputs(schema, spec, path):
    """What the network would be given for each row of a file."""
    samples = schema.encode(read_data(path, reading_keys(spec, schema), labelled=False))
    return samples.take(torch.arange(len(samples)))


def write(path, rows, separator=";"):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(rows)
    path.write_text(text.getvalue(), encoding="utf-8")
    return path


def messy_column(rng, n, is_german):
    def written(form, low, high):
        cells = [form.format(value) for value in rng.uniform(low, high, n)]
        return [cell.translate(GERMAN) if is_german else cell for cell in cells]

    kinds = [
        lambda: written("{:,.0f}", 100, 9000),
        lambda: written("{:.3f}", 0, 20),
        lambda: written("{:.1f}kg", 40, 120),
        lambda: written("{:,.0f} €", 500, 5000),
        lambda: written("{:.0f}%", 0, 100),
        lambda: [rng.choice(["", "", "", "<", "> "]) + cell for cell in written("{:.3f}", 0, 9)],
        lambda: rng.choice(["1", "2", "none", "high", "low", "unknown"], n).tolist(),
        lambda: rng.choice(["Average", "Total", "Very good", "1,5"[:: 1 + (not is_german)]], n).tolist(),
        lambda: rng.choice(["<5", ">5", "None"], n).tolist(),
    ]
    cells = kinds[rng.integers(len(kinds))]()
    for row in rng.choice(n, n // 8):
        cells[row] = rng.choice(["", "", "NA", "-", "?"])
    cells[rng.integers(n)] = "see notes"
    return cells


@pytest.mark.parametrize("seed", range(24))
def test_any_subset_of_rows_gets_the_answers_of_the_whole_file(tmp_path, seed):
    rng, n = np.random.default_rng(seed), 80
    is_german, has_header = seed % 2, seed % 3
    separator = rng.choice([";", "\t", "|"] + [","] * (not is_german))
    columns = [messy_column(rng, n, is_german) for _ in range(rng.integers(1, 5))]
    rows = [list(row) for row in zip(*columns, strict=True)]
    rows[5] = [""] * len(columns)
    names = [f"c{index}" for index in range(len(columns))]
    labelled = [[*row, "ab"[at % 2]] for at, row in enumerate(rows)]
    train = write(tmp_path / "train.csv", [[*names, "y"], *labelled], separator)
    spec = DataSpec(label="y", columns=None if has_header else [*names, "y"])
    try:
        raw = read_data(train, spec)
    except InputError:  # nothing in the file shows its decimal mark
        spec = spec.model_copy(update={"decimal": ".,"[is_german]})
        raw = read_data(train, spec)
    schema = plain_schema([raw], spec)
    trained_on = schema.encode(raw).take(torch.arange(n))

    for size in (n, 1, 1, 1, 1, 2, 2, 3, 10):
        chosen = rng.permutation(n)[:size]
        body = [rows[at] if has_header else labelled[at] for at in chosen]
        new = write(tmp_path / "new.csv", [names] * bool(has_header) + body, separator)
        assert torch.equal(inputs(schema, spec, new), trained_on[chosen]), new.read_text()


@pytest.fixture(scope="module")
def german(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("german"), np.random.default_rng(0)
    rows = [
        [
            f"{pay:,.0f}".translate(GERMAN),
            f"{rng.uniform(1, 9):.1f}".translate(GERMAN),
            f"{rng.integers(40, 99)}kg",
            "high" if pay > 3000 else "low",
        ]
        for pay in rng.uniform(1000, 5000, 100)
    ]
    save_run(root, write(root / "all.csv", [["pay", "years", "weight", "label"], *rows]))
    return unskew.load(root)


def pay(model, data):
    return model.read(data).numbers("pay").tolist()


def new_file(tmp_path, *lines, header="pay;years;weight"):
    (tmp_path / "new.csv").write_text("\n".join([header, *lines, ""]), encoding="utf-8")
    return tmp_path / "new.csv"


def test_a_cell_that_reads_two_ways_follows_training_unless_the_file_shows_otherwise(
    german, tmp_path, caplog
):
    assert pay(german, new_file(tmp_path, "4.500;3;50")) == [4500]
    assert not caplog.text
    assert pay(german, new_file(tmp_path, "4.500;3.5;50")) == [4.5]
    assert "'4.500' is read with a decimal point, as the file's other cells show" in caplog.text


def test_real_numbers_have_no_decimal_mark(german, tmp_path):
    rows = [{"pay": 4.512, "years": 3, "weight": 50}, {"pay": "4.512", "years": 3, "weight": 50}]
    assert pay(german, rows[0]) + pay(german, rows[1]) == [4.512, 4512]
    with xlsxwriter.Workbook(tmp_path / "new.xlsx") as book:
        book.add_worksheet("About").write_column(0, 0, ["Made by", "Ann"])
        sheet = book.add_worksheet()
        for at, row in enumerate([list(rows[0]), list(rows[0].values())]):
            sheet.write_row(at, 0, row)
    assert pay(german, tmp_path / "new.xlsx") == [4.512]


def test_another_unit_than_trainings_is_refused(german, tmp_path):
    with pytest.raises(InputError, match=r"new\.csv: column 'weight' has the unit lb, but .* trained on kg"):
        german.predict(new_file(tmp_path, "900;3;120lb"))


def test_every_row_is_answered_and_only_other_lines_are_not(german, tmp_path, caplog):
    lines = [";;", "900;1;50", "", "about 7;2;60", ";;", "Total;3;110", "Source: the clinic", ""]
    assert german.read(new_file(tmp_path, *lines)).lines.tolist() == [2, 3, 5, 6, 7]
    assert len(german.predict(new_file(tmp_path, "about 7;2;60"))) == 1
    assert "'about 7' in line 2" in caplog.text


def test_evaluate_keeps_a_last_row_that_has_a_class(german, tmp_path):
    header = "note;pay;years;weight;label"
    assert (
        german.evaluate(new_file(tmp_path, "a;900;1;50;low", "Average;950;1;50;low", header=header))["rows"]
        == 2
    )
    assert (
        german.evaluate(new_file(tmp_path, "a;900;1;50;low", "Average;950;1;50;0,5", header=header))["rows"]
        == 1
    )


def test_where_the_sites_differed_and_the_file_shows_nothing_the_key_is_named(tmp_path):
    spec = DataSpec()
    files = [
        write(tmp_path / f"{at}.csv", [["pay", "y"], *([f"{n % 7}{mark}5", n % 2] for n in range(9))])
        for at, mark in enumerate(".,")
    ]
    schema = plain_schema([read_data(file, spec) for file in files], spec)
    with pytest.raises(InputError, match=r"data\.decimal.*--decimal"):
        inputs(schema, spec, write(tmp_path / "new.csv", [["pay"], ["4.500"]]))
    shown = inputs(schema, spec, write(tmp_path / "new.csv", [["pay"], ["4.500"], ["0,5"]]))
    assert shown[0, 0].item() == pytest.approx((4500 - schema.columns[0].mean) / schema.columns[0].std)


def test_the_commands_take_the_decimal_mark_and_keep_escape_codes_from_the_terminal(tmp_path):
    rows = [[f"{n / 8:.3f}", "low" if n < 20 else "high\x9b"] for n in range(40)]
    save_run(tmp_path, write(tmp_path / "all.csv", [["pay", "label"], *rows]))
    new = write(tmp_path / "new.csv", [["id", "pay", "label"], ["\x1b[2Jx", "1.000", "low"]])

    def output(*arguments):
        return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False).stdout

    [row] = parsed(output("predict", tmp_path, new, "--keep", "id"))
    assert (row["id"], row["prediction"]) == ("\\u001b[2Jx", "low")
    assert parsed(output("predict", tmp_path, new, "--decimal", ","))[0]["prediction"] == "high\\u009b"
    assert "\x9b" not in output("evaluate", tmp_path, new, "--decimal", ",")


def test_fractions_for_a_column_in_percent_are_refused_unless_they_could_be_right(tmp_path, caplog):
    save_run(
        tmp_path, write(tmp_path / "all.csv", [["rate", "y"], *([f"{n % 50}%", n % 2] for n in range(80))])
    )
    unskew.load(tmp_path).predict({"rate": [0.9, 0.1]})
    assert "in percent for the model" in caplog.text
    with pytest.raises(InputError, match="in percent for the model"):
        unskew.load(tmp_path).predict({"rate": [0.9, 0.1] * 10})


@pytest.mark.parametrize(
    ("name", "encoding", "header", "rows"),
    [
        ("a.csv", "cp1251", ["city,y"], ["Москва,a", "Омск,b", "Санкт-Петербург,a", "Новосибирск,b"]),
        ("a.csv", "cp932", ["city,y"], ["東京,a", "大阪,b", "さいたま,a"]),
        ("a.jsonl", "utf-8", [], ['{"p": 1, "q": 2, "y": 0}', '{"p": 2, "y": 1}', '{"q": 5, "y": 1}']),
    ],
)
def test_one_row_needs_no_others_to_show_its_encoding_or_its_keys(tmp_path, name, encoding, header, rows):
    path, spec = tmp_path / name, DataSpec(label="y")
    path.write_text("\n".join(header + rows * 10), encoding="utf-8")
    schema = plain_schema([read_data(path, spec)], spec)
    whole = inputs(schema, spec, path)
    for at, row in enumerate(rows):
        path.write_text("\n".join([*header, row]), encoding=encoding)
        assert torch.equal(inputs(schema, spec, path), whole[at : at + 1])


def test_rows_with_no_value_are_named(german, tmp_path, caplog):
    assert len(german.predict(new_file(tmp_path, "900;1;50", ";;", "900;;"))) == 3
    assert "line 3 has no value" in caplog.text
