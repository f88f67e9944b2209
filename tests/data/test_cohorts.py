"""`data.derive`, `where` and `use`: what they give, and what they may not do."""

import random
import sqlite3

import numpy as np
import polars as pl
import pytest
import torch
from support.data_files import table, write_csv
from support.saved_runs import save_run

import unskew
from unskew.client.policy import Policy, Rules
from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.job import Job
from unskew.simulation.deal import deal
from unskew.simulation.write import write_split

ROWS = 60


@pytest.fixture
def cells():
    draw = random.Random(0)

    def some(values):
        return [None if draw.random() < 0.15 else draw.choice(values) for _ in range(ROWS)]

    return {
        "a": some([-2.0, 0.0, 1.0, 2.5, 4.0]),
        "b": some([0.0, 1.0, 3.0, 7.0]),
        "s": some(["i21.0", "i25", "e11", "it's", "c\\"]),
        "y": [0, 1] * (ROWS // 2),
    }


def derived(folder, expression, keys=None, **cells):
    rows = len(next(iter(cells.values())))
    spec = DataSpec(label="y", derive={"new": expression}, **keys or {})
    return table(folder, "t", spec, **{"y": [0] * rows} | cells).stored.text["new"].to_list()


def job_of(source, **keys):
    return Job.from_table({"data": {"source": str(source), "label": "y"} | keys.pop("data", {})} | keys)


@pytest.mark.parametrize(
    "expression",
    [
        "a + b * 2 - -a",
        "(a + 1) / b",
        "a > b",
        "NOT (a <= 1 AND b <> 3) OR s = 'e11'",
        "a NOT BETWEEN 0 AND 2.5",
        "b IN (1, 7)",
        "s NOT IN ('i25', 'it''s', 'c\\')",
        "s LIKE 'I2%'",
        "s NOT LIKE '%\\'",
        "a IS NULL",
        "(a > 1) IS NOT TRUE",
        "a IS DISTINCT FROM b + 0",
        "CASE WHEN a < 0 THEN b WHEN a < 2 THEN 10 END",
        "CASE s WHEN 'i25' THEN 'heart' WHEN 'e11' THEN 'sugar' ELSE s END",
        "COALESCE(a, b, 9)",
        "NULLIF(b, 7)",
        "ABS(a) + ROUND(b / 3.0, 1) + CAST(a AS INT)",
        "UPPER(SUBSTR(s, 1, 2)) || '-' || LENGTH(s)",
        "(a > 0) + (b > 0) + (s = 'e11')",
    ],
)
def test_an_expression_gives_what_a_database_gives(tmp_path, cells, expression):
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE t (a REAL, b REAL, s TEXT, y)")
    database.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", zip(*cells.values(), strict=True))
    expected = [value for (value,) in database.execute(f"SELECT {expression} FROM t")]
    assert derived(tmp_path, expression, **cells) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("expression", "cells", "expected"),
    [
        ("Weight / 2", {"weight": ["1,5", "[Not Available]", "52 kg", "1.234,5"]}, [0.75, None, 26, 617.25]),
        ("sex = 'F'", {"sex": ["f", " F ", "M", "NA"]}, [1, 1, 0, None]),
        ("smoker AND n = '1'", {"smoker": ["Yes", "no", "TRUE"], "n": ["1.0", "1", "2"]}, [1, 0, 0]),
        ("LN(x) > 0", {"x": [-1, 0, 5]}, [None, None, 1]),
        ("GREATEST(LOG10(x), POWER(x, 0), SQRT(0))", {"x": [1000, 1]}, [3, 1]),
        (
            "out - seen",
            {"seen": ["31/01/2024", "01/02/2024"], "out": ["2024-03-01", "1900-01-01"]},
            [30, None],
        ),
        ("out - seen", {"seen": [20240131, 20240201], "out": [20240301, 20240202]}, [30, 1]),
        ("seen >= '2024-02-01'", {"seen": ["31 Jan 2024", "1 Feb 2024"]}, [0, 1]),
        ("EXTRACT(YEAR FROM seen + 1)", {"seen": ["2023-12-31", "2023-12-30"]}, [2024, 2023]),
        ('"ph.ecog" + 1', {"ph.ecog": [0, 2]}, [1, 3]),
    ],
)
def test_cells_are_read_as_everywhere_else(tmp_path, expression, cells, expected):
    assert derived(tmp_path, expression, **cells) == pytest.approx(expected)


def test_words_where_numbers_are_needed_stop_the_job(tmp_path):
    with pytest.raises(InputError, match=r"line 2: data.derive.new needs numbers in 'sex', which has F, M"):
        derived(tmp_path, "sex = 1", sex=["F", "M"] * 3)
    with pytest.raises(InputError, match=r"data.derive.new names 'agee'.*did you mean 'age'"):
        derived(tmp_path, "agee + 1", age=[1, 2])


@pytest.mark.parametrize(
    "expression",
    [
        "a - AVG(a)",
        "SUM(a) OVER ()",
        "COUNT(*)",
        "ROW_NUMBER() OVER () = 7",
        "LAG(a) OVER (ORDER BY b)",
        "MAX(a)",
        "FIRST(a)",
        "(SELECT 1)",
        "a IN (SELECT x FROM read_csv('absent.csv'))",
        "EXISTS (SELECT 1)",
        "a = ANY(b)",
        "read_csv('absent.csv')",
        "RANDOM() < 0.5",
        "NOW()",
        "CURRENT_DATE",
        "COLUMNS('^a')",
        "*",
        "UNNEST([1, 2])",
        "COALESCE(DISTINCT a, b)",
        "LEFT(s, a)",
        "a; DROP TABLE t",
        "a FROM t",
        "",
        "(" * 3000 + "a" + ")" * 3000,
    ],
    ids=lambda text: text[:40],
)
def test_only_what_sees_one_row_is_allowed_and_polars_never_parses_the_rest(expression, monkeypatch):
    monkeypatch.delattr(pl, "sql_expr")
    for keys in ({"derive": {"new": expression}}, {"where": expression}):
        with pytest.raises(InputError, match=r"data\.(derive|where): "):
            Job.from_table({"data": keys})


def test_forbidden_words_are_fine_as_text_and_as_names(tmp_path):
    cells = {"count": [1, 2], "sum(a)": ["select", "x"]}
    assert derived(tmp_path, "count + (\"sum(a)\" = 'SELECT') /* AVG(a) */", **cells) == [2, 2]


def test_the_order_of_the_keys_does_not_matter_since_a_site_gets_them_sorted(tmp_path):
    source = write_csv(tmp_path / "t.csv", {"z": [1, 2], "y": [0, 1]})
    job = job_of(source, data={"derive": {"z": "z * 10", "m": "z + 1", "a": "m * 2"}})
    raw = read_data(source, Job.from_wire(job.to_wire()).data)
    assert raw.numbers("a").tolist() == [22, 42]
    with pytest.raises(InputError, match="derived from each other"):
        job_of(source, data={"derive": {"a": "b", "b": "a"}})


def test_a_cohort_with_a_derived_outcome(tmp_path):
    cells = {"code": [1, 2, 3, 4, 9, None] * 5, "age": range(60, 0, -2), "sex": list("FM") * 15}
    keys = {"label": "poor", "derive": {"poor": "CASE WHEN code <= 2 THEN 1 ELSE 0 END"}}
    raw = table(tmp_path, "t", DataSpec(**keys, where="code BETWEEN 1 AND 4"), **cells)
    assert raw.labels.tolist() == list("1100") * 5
    assert raw.features == ["age", "sex"], "what the outcome is derived from gives it away"
    assert raw.dropped() == {"outside the cohort": 10}
    assert sum(raw.take(range(at, 20, 3)).dropped()["outside the cohort"] for at in range(3)) == 10
    whole = table(tmp_path, "t", DataSpec(label="sex", use=["AGE"]), **cells)
    assert whole.features == ["age"]
    assert raw.row_keys().tolist() == whole.row_keys()[np.arange(30) % 6 < 4].tolist()
    with pytest.raises(InputError, match=r"data.use names 'height'"):
        table(tmp_path, "t", DataSpec(label="sex", use=["height"]), **cells)


@pytest.mark.parametrize(
    ("name", "values", "keys"),
    [
        ("patient_id", range(40), {}),
        ("patient_id", range(40), {"numeric": ["patient_id"]}),
        ("patient_id", range(40), {"ignore": ["patient_id"]}),
        ("ref", [f"K{7919 * n % 1000:03}" for n in range(40)], {}),
        ("ref", [4_000_000_000 + 104_729 * n**2 for n in range(40)], {}),
        ("who", list("ab") * 20, {"group": "who"}),
        ("comments", ["rang her son", "no answer"] * 20, {}),
    ],
)
def test_an_expression_may_not_read_an_id(tmp_path, name, values, keys):
    for cohort in ({"where": f"{name} <> '7'"}, {"derive": {"a": name, "b": "a"}}):
        with pytest.raises(InputError, match="may not read an ID"):
            table(tmp_path, "t", DataSpec(**keys, **cohort), **{name: values}, x=[1, 3] * 20, y=[0, 1] * 20)


def test_many_codes_are_no_id(tmp_path):
    codes = [f"I{n % 70:02}.{n % 2}" for n in range(280)]
    assert sum(derived(tmp_path, "LEFT(icd, 3) = 'I21'", icd=codes)) == 4


def test_under_epsilon_no_row_changes_how_another_is_read(tmp_path):
    def doubled(cells):
        source = write_csv(tmp_path / "t.csv", {"x": cells, "y": [0] * len(cells)})
        job = job_of(source, data={"derive": {"new": "2 * x"}}, privacy={"epsilon": 1})
        return read_data(source, job.data).stored.text["new"].to_list()

    assert doubled(["1.500"]) == [3]
    assert doubled(["1.500", "1.234,5", "word", "word"])[0] == 3


def test_predict_derives_what_the_model_needs_and_answers_every_row(tmp_path):
    kilos = np.random.default_rng(0).uniform(50, 130, 80).round()
    source = write_csv(tmp_path / "t.csv", {"kg": kilos, "m": [1.5, 2.0] * 40, "code": 1 + (kilos > 90)})
    keys = {"derive": {"bmi": "kg / (m * m)", "kg": "kg / 10", "y": "code = 2"}, "where": "m < 1.8"}
    network, samples = save_run(tmp_path / "run", source, {"label": "y", "use": ["bmi", "kg"], **keys})
    model = unskew.load(tmp_path / "run")
    answers = model.predict_proba({"kg": kilos, "m": [1.5, 2.0] * 40})
    trained_on = network(samples.take(torch.arange(40))).softmax(1).detach().numpy()
    assert answers[::2] == pytest.approx(trained_on, abs=1e-5)
    assert model.evaluate(source)["rows"] == 40
    with pytest.raises(InputError, match=r"new name in data\.derive"):
        model.export(tmp_path / "model.onnx")


def test_a_written_split_is_read_as_the_same_cohort(tmp_path, cells):
    keys = {"derive": {"a": "a * 2", "y": "y + (b > 1)"}, "where": "a < 8", "relabel": {"2": "0", "0": "2"}}
    job = job_of(write_csv(tmp_path / "t.csv", cells), data=keys, simulation={"sites": 2})
    files, served = write_split(job, tmp_path / "out"), Job.load(tmp_path / "out/job.toml")
    for name, raw in deal(job).sites.items():
        assert read_data(files[name], served.data).digest() == raw.digest()


def test_a_site_runs_expressions_only_with_its_operators_word(tmp_path):
    job = job_of("t.csv", data={"where": "age > 65"})
    with pytest.raises(InputError, match=f"--accept {job.hash}"):
        Policy(rules=Rules(approve=False)).admit(job.to_wire())
    assert Policy(accept=job.hash).admit(job.to_wire()).data.where
    assert Policy(rules=Rules(approve=False), asks=True).doubt(job), "a standing site waits for approval"


@pytest.mark.parametrize(
    "keys",
    [{"where": "ZIP > 1", "ignore": ["zip"]}, {"derive": {"a": "zip"}, "use": ["a"]}, {"use": ["zip"]}],
)
def test_never_covers_what_a_cohort_reads(keys):
    job = job_of("t.csv", data=keys)
    with pytest.raises(InputError, match="rule `never`"):
        Policy(accept=job.hash, rules=Rules(never=["zip"])).admit(job.to_wire())


def test_a_column_outside_use_needs_no_ignoring(tmp_path):
    source = write_csv(tmp_path / "t.csv", {"zip": [1, 2], "age": [3, 4], "y": [0, 1]})
    policy, job = Policy(rules=Rules(never=["zip"])), job_of(source, data={"use": ["age"]})
    policy.check_data(job, read_data(source, job.data))
    with pytest.raises(InputError, match="would use zip"):
        policy.check_data(job_of(source), read_data(source, job_of(source).data))


def test_a_cohort_of_arrays_is_refused(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.zeros((4, 2)), y=[0, 1, 0, 1])
    with pytest.raises(InputError, match=r"data\.where is for tables"):
        read_data(tmp_path / "t.npz", DataSpec(where="x > 1"))
