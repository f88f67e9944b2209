import gzip

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from support.data_files import write_csv

from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.errors import InputError

PLAIN = """\
weight,city,income,outcome
70.5,Zürich,1200,ill
-3.25,São Paulo,15000,well
,Zürich,900,ill
81,Málaga,2500000,décédé
"""
SEMICOLONS = PLAIN.replace(",", ";")
GERMAN = SEMICOLONS.replace(".", ",")
HEADER, _, BODY = PLAIN.partition("\n")
SPEC = DataSpec(label="outcome")


def read(tmp_path, content, spec=SPEC, **options):
    path = tmp_path / "site.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_data(path, spec, **options)


def assert_plain(table):
    np.testing.assert_array_equal(table.numbers("weight"), [70.5, -3.25, np.nan, 81])
    assert table.numbers("income").tolist() == [1200, 15000, 900, 2500000]
    assert table.value_counts("city") == {"Zürich": 2, "São Paulo": 1, "Málaga": 1}
    assert table.labels.tolist() == ["ill", "well", "ill", "décédé"]


SAVED_AS = {
    "plain": PLAIN,
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "utf-16 with no mark": PLAIN.encode("utf-16-le"),
    "utf-16 with the high byte first": PLAIN.encode("utf-16-be"),
    "windows with commas": PLAIN.encode("cp1252"),
    "padded with zeros": PLAIN + "\0" * 3,
    "end-of-file mark": PLAIN + "\x1a",
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": PLAIN.replace("\n", "\r"),
    "gzip": gzip.compress(PLAIN.encode()),
    "bars": PLAIN.replace(",", "|"),
    "stated separator": "sep=;\n" + SEMICOLONS,
    "thousands points": GERMAN.replace("1200", "1.200").replace("15000", "15.000"),
    "thousands spaces": GERMAN.replace("2500000", "2\u00a0500\u00a0000"),
    "thousands commas": PLAIN.replace("1200", '"$1,200"').replace("2500000", '"2,500,000"'),
    "accountant's minus": PLAIN.replace("-3.25", "(3.25)"),
    "typographer's minus": PLAIN.replace("-3.25", "−3.25"),
    "full-width digits": PLAIN.replace("81", "８１"),
    "spaces and quotes": PLAIN.replace(",", ", ").replace("Málaga", '"Málaga"'),
    "title": "Clinic export,,,\nMade by,Ann,,\n,,,\n" + PLAIN,
    "comments": "# from the clinic, in May\n\n" + PLAIN,
    "empty rows": PLAIN.replace("well\n", "well\n\n,,,\n   \n") + "\n\n",
    "separator at the end": PLAIN.replace("\n", ",\n"),
    "separator at the end of rows only": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "header again": PLAIN.replace("well\n", f"well\n{HEADER}\n"),
    "footer": PLAIN + "\nSource: the clinic\n",
    "header in capitals": f"{HEADER.upper().replace(',', ' ,')}\n{BODY}",
    "question mark": PLAIN.replace("\n,Z", "\n?,Z"),
    "dash": PLAIN.replace("\n,Z", "\n-,Z"),
    "label spelt twice": PLAIN.replace("900,ill", "900, ILL "),
    "tab in a quoted name": SEMICOLONS.replace("city", '"city\t"'),
    "comma in a quoted name": SEMICOLONS.replace("\n", ";x\n").replace("outcome;x", 'outcome;"note,"'),
    "json lines": pl.read_csv(PLAIN.encode()).write_ndjson(),
    "json lines from windows": pl.read_csv(PLAIN.encode())
    .write_ndjson()
    .replace("\n", "\r\n\r\n")
    .encode("utf-8-sig"),
    "json records": pl.read_csv(PLAIN.encode()).write_json(),
    "row names from R": f"{HEADER}\n" + "".join(f"{n},{row}\n" for n, row in enumerate(BODY.splitlines())),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, way):
    assert_plain(read(tmp_path, SAVED_AS[way]))


def test_another_alphabet_is_found_or_can_be_named(tmp_path):
    text = "возраст;город;исход\n" + "31;Москва;здоров\n47;Санкт-Петербург;болен\n" * 10
    for spec in (DataSpec(label="исход"), DataSpec(label="исход", encoding="cp1251")):
        assert read(tmp_path, text.encode("cp1251"), spec).class_counts() == {"болен": 10, "здоров": 10}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("words", [("£12", "m²"), ("Größe", "Köln"), ("año", "niño"), ("très", "Noël")])
def test_a_table_of_two_rows_keeps_its_letters(tmp_path, encoding, words):
    text = "weight;outcome\n70;{}\n81;{}\n".format(*words)
    for spec in (SPEC, DataSpec(label="outcome", encoding="windows-1252"))[: 1 + (encoding != "utf-16-le")]:
        assert tuple(read(tmp_path, text.encode(encoding), spec).labels) == words


def test_a_file_with_no_header_is_read_with_or_without_its_label(tmp_path):
    spec = DataSpec(columns=["outcome", "weight", "age"], label="outcome")
    assert read(tmp_path, "ill,?,30\nwell,2.5,40\n", spec).labels.tolist() == ["ill", "well"]
    for text in (
        "ill,?,30\nwell,2.5,40\n",
        "?,30\n2.5,40\n",
        "age,weight\n30,\n40,2.5\n",
        "?  30\n 2.5 40\n",
    ):
        assert read(tmp_path, text, spec, labelled=False).numbers("age").tolist() == [30, 40]
    assert len(read(tmp_path, "2.5,40", spec, labelled=False)) == 1
    with pytest.raises(InputError, match=r"2 columns, but data\.columns names 3"):
        read(tmp_path, "?,30\n2.5,40\n", spec)


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("1,2,a\n3,4,b\n5,6,a\n7,8,b\n", ["column 1", "column 2", "column 3"], 4),
        ("x,s,e\nb,s,p\nx,y,e\nb,y,p\n", ["column 1", "column 2", "column 3"], 4),
        ("1,,,a\n3,4,5,b\n5,6,7,a\n7,8,9,b\n", ["column 1", "column 2", "column 3", "column 4"], 4),
        ("cap,skin,kind\nx,s,e\nb,s,p\nx,y,e\nb,y,p\n", ["cap", "skin", "kind"], 4),
        ("0,1,2,3\n.5,.1,.2,1\n.3,.1,.7,0\n.5,.4,.2,1\n.3,.4,.7,0\n", ["0", "1", "2", "3"], 4),
        ("age,2020,kind\n1,2,a\n3,4,b\n5,6,a\n7,8,b\n", ["age", "2020", "kind"], 4),
    ],
)
def test_a_header_is_told_from_a_first_row(tmp_path, text, names, rows):
    table = read(tmp_path, text, DataSpec())
    assert (table.names, len(table), table.label) == (names, rows, names[-1])


def test_a_workbook_keeps_every_digit_and_finds_its_sheet(tmp_path):
    path = tmp_path / "site.xlsx"
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet("About").write_row(0, 0, ["Made by", "Ann"])
        sheet = book.add_worksheet("Rows")
        sheet.write(1, 0, "Clinic export")
        for at, row in enumerate([["dose", "age", "outcome"], [1.234e-12, "n/a", 1], [1 / 3, 40, 2]], 3):
            sheet.write_row(at, 1, row)
        sheet.write_row(6, 1, [2, 50])
    table = read_data(path, SPEC)
    assert table.numbers("dose").tolist() == pytest.approx([1.234e-12, 1 / 3], rel=1e-15, abs=0)
    np.testing.assert_array_equal(table.numbers("age"), [np.nan, 40])
    assert (table.labels.tolist(), table.lines.tolist()) == (["1", "2"], [5, 6])
    with pytest.raises(InputError, match=r"no sheet 'rowz'.*Rows"):
        read_data(path, DataSpec(sheet="rowz"))


def test_parquet_reads_as_its_csv_does(tmp_path):
    pl.read_csv(PLAIN.encode()).with_columns(tags=[1, 2]).write_parquet(tmp_path / "site.parquet")
    assert_plain(read_data(tmp_path / "site.parquet", SPEC))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;outcome\n1,234;x\n2,500;y\n", r"line 2, column 'a'.*'1,234'.*data\.decimal"),
        (PLAIN.replace("São Paulo", "Paulo, São"), "line 3: there are 5 cells, but 4 columns"),
        (PLAIN.replace("São", '"São'), "line 3: a quote is opened"),
        (PLAIN.replace("city", "Weight"), "more than one column named weight"),
        (PLAIN.replace("outcome", "outcomes"), "did you mean 'outcomes'"),
        ("a,outcome\n1,\n2,?\n", "label column 'outcome' is empty"),
        (",".join(f"c{n}" for n in range(10_001)) + "\n", "limit is 10,000"),
        (
            "a,outcome\n" + "".join(f"1,{n}.5\n" for n in range(10_001)),
            r"10,001 different values.*data\.task",
        ),
        (b"PK\x03\x04 cut short", "damaged"),
        (b"PAR1 cut short PAR1", "damaged"),
        ('{"a": 1, "outcome": "x"}\n{"a": 2, "outc', "damaged"),
        (bytes(range(256)) * 8, "not a text file"),
        ("", "is empty"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path, content)
    assert str(tmp_path) not in caught.value.public


def test_a_header_alone_is_reported_without_the_path(tmp_path):
    for ending in ("", "\n", "\n\n,,,\n"):
        with pytest.raises(InputError, match="has a header but no rows") as caught:
            read(tmp_path, HEADER + ending)
        assert caught.value.public == "its data has no rows"


def test_the_decimal_key_settles_what_the_file_cannot(tmp_path):
    for mark, value in ((",", 1.234), (".", 1234)):
        table = read(tmp_path, "a;outcome\n1,234;x\n", DataSpec(label="outcome", decimal=mark))
        assert table.numbers("a").tolist() == [value]


def test_no_row_goes_without_a_word(tmp_path, caplog):
    text = PLAIN.replace("900,ill", "900,NA") + "60,Lyon\nTotal,,2517100,\n"
    assert len(read(tmp_path, text)) == 3
    assert "left out 2 of the rows for having no label (line 4, 6)" in caplog.text
    assert "fewer than 4 cells in line 6" in caplog.text
    assert "skipped line 7, a note or total" in caplog.text
    assert len(read(tmp_path, text, labelled=False)) == 5
    assert "NA" in read(tmp_path, text, DataSpec(label="outcome", classes=["NA", "ill"])).labels


def test_lines_are_counted_through_a_cell_with_line_breaks(tmp_path):
    table = read(tmp_path, 'a,note,outcome\n1,"two\nlines",x\n2,,x\n3,,y\noops,,y\n')
    assert table.strays("a") == "'oops' in line 6"


def test_the_label_is_guessed_only_when_it_is_plain(tmp_path):
    columns = {"Class": "abab", "kind": "xxyy", "size": [1.5, 2.5, 3.5, 4.5]}
    assert read_data(write_csv(tmp_path / "a.csv", columns), DataSpec()).label == "Class"
    del columns["Class"]
    with pytest.raises(InputError, match=r"Set data\.label, to one of kind"):
        read_data(write_csv(tmp_path / "a.csv", columns), DataSpec())


def test_relabel_and_missing_match_any_spelling(tmp_path):
    spec = DataSpec(relabel={"0": "no", "*": "yes"}, missing={"CHOL": [0, "not done"]})
    table = read(tmp_path, "chol,y\n0.0,0.0\n200,3\nNot done,0\n", spec)
    assert table.labels.tolist() == ["no", "yes", "no"]
    np.testing.assert_array_equal(table.numbers("chol"), [np.nan, 200, np.nan])


def test_a_saved_table_reads_back_the_same_and_runs_no_formula(tmp_path):
    text = "code;=size;note;y\n007;1.234,5;=1+1;0\n008;1,250;-x;1\n009;-2;@a;1\n"
    spec = DataSpec(relabel={"0": "1", "1": "=0"})
    table = read(tmp_path, text, spec).take([1, 2, 0])
    path = table.save(tmp_path, "copy")
    assert path.read_text().splitlines()[::3] == ["code,'=size,note,y", "007,1234.5,'=1+1,1"]
    copy = read_data(path, table.saved_spec(spec))
    assert copy.digest() == table.digest() != table.take([0, 2, 1]).digest()
    assert (copy.labels.tolist(), copy.numbers("=size").tolist()) == (["=0", "=0", "1"], [1.25, -2, 1234.5])


def test_a_mark_borrowed_from_other_columns_is_announced(tmp_path, caplog):
    table = read(tmp_path, "a;b;outcome\n7,5;38,533;x\n")
    assert table.numbers("b").tolist() == [38.533]
    assert "line 2, column 'b': '38,533' is read with a decimal comma" in caplog.text
    assert "column 'a'" not in caplog.text


@pytest.mark.parametrize(
    ("encoding", "towns"),
    [("cp1250", ("Łódź", "Białystok")), ("cp1250", ("Říčany", "Brno")), ("cp1251", ("Омск", "Москва"))],
)
def test_an_encoding_that_could_be_another_is_not_guessed(tmp_path, encoding, towns):
    text = "town;outcome\n" + "{};ill\n{};well\n".format(*towns) * 10
    with pytest.raises(InputError, match=r"set data\.encoding"):
        read(tmp_path, text.encode(encoding))
    table = read(tmp_path, text.encode(encoding), DataSpec(label="outcome", encoding=encoding))
    assert set(table.value_counts("town")) == set(towns)


def test_the_last_column_is_not_the_label_if_another_could_be(tmp_path):
    text = "age,relapse,sex\n" + "".join(f"{20 + n},{n % 3 == 0},{'FM'[n % 2]}\n" for n in range(60))
    with pytest.raises(InputError, match=r"Set data\.label, to one of sex, relapse"):
        read(tmp_path, text, DataSpec())


def test_a_line_that_may_have_lost_a_middle_cell_is_refused(tmp_path):
    rows = ["outcome,age,weight,height", "ill,70,80,", "ill,81,175", *["well,50,70,180"] * 9]
    with pytest.raises(InputError, match="lacks a cell in line 3"):
        read(tmp_path, "\n".join(rows))
    assert len(read(tmp_path, "\n".join(rows).replace("80,\n", "80\n"))) == 11
