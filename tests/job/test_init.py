import csv
import re

import numpy as np
import pytest
import xlsxwriter
from support.data_files import image_folder, write_csv

from unskew.census.stages import plain_schema
from unskew.cli.init import command
from unskew.client.training.rows import Rows
from unskew.errors import InputError
from unskew.job import Job
from unskew.simulation.deal import deal

RNG = np.random.default_rng(0)
BIRDS = {
    "Ring ID": [f"R{n}" for n in range(60)],
    "Species": ['tern "arctic"', "gull\nseed = 9"] * 30,
    "island": ["north", "south", "west"] * 20,
    'wing "mm"': RNG.normal(200, 9, 60),
    "eggs": RNG.integers(1, 5, 60),
    "Comments": ["", "seen twice", ""] * 20,
}


def schema_of(path, *overrides):
    job = Job.load(path, overrides)
    sites = deal(job).sites
    return plain_schema(list(sites.values()), job.data), sites


def test_the_job_runs_as_written_or_with_only_the_split_changed(tmp_path):
    command([str(write_csv(tmp_path / "birds.csv", BIRDS))], out=tmp_path / "jobs" / "job.toml")
    path = tmp_path / "jobs" / "job.toml"
    assert 'source = "../birds.csv"' in path.read_text()
    assert (Job.load(path).seed, set(Job.load(path).data.ignore)) == (0, {"Ring ID", "Comments"})
    schema, sites = schema_of(path)
    assert (schema.label, len(sites), len(schema.columns)) == ("Species", 10, 3)
    assert list(schema_of(path, "simulation.by=island")[1]) == ["north", "south", "west"]


def test_every_commented_key_is_a_real_one(tmp_path):
    command([str(write_csv(tmp_path / "birds.csv", BIRDS))], out=tmp_path)
    text, hints = re.subn(r"(?m)^# (?=\w+ = )", "", (tmp_path / "job.toml").read_text())
    (tmp_path / "job.toml").write_text(text)
    assert hints >= 10 and Job.load(tmp_path / "job.toml").data.categorical == ("eggs",)


def test_files_with_no_header_become_sites_with_named_columns(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.data").write_text("".join(f"{n},{n % 7 / 2},{n // 15}\n" for n in range(30)))
    paths = [str(tmp_path / f"{name}.data") for name in "ab"]
    command(paths, out=tmp_path / "guessed.toml")
    schema, sites = schema_of(tmp_path / "guessed.toml")
    assert (schema.label, [c.name for c in schema.columns], list(sites)) == (
        "column 3",
        ["column 2"],
        ["a", "b"],
    )
    command(paths, label="kind", columns="row, size, kind", out=tmp_path / "named.toml")
    assert [column.name for column in schema_of(tmp_path / "named.toml")[0].columns] == ["size"]


def test_a_small_image_folder_gets_the_model_auto_and_few_sites(tmp_path):
    command([str(image_folder(tmp_path / "pets", {"cat": (9, 9, 9), "dog": (99, 9, 9)}))], out=tmp_path)
    schema, sites = schema_of(tmp_path / "job.toml")
    assert (Job.load(tmp_path / "job.toml").model.name, schema.classes, len(sites)) == (
        "auto",
        ("cat", "dog"),
        3,
    )


def test_it_asks_for_a_label_it_cannot_guess_and_overwrites_nothing(tmp_path):
    data = write_csv(tmp_path / "a.csv", {"kind": "ab" * 5, "size": RNG.random(10)})
    with pytest.raises(InputError, match="--label, such as kind"):
        command([str(data)], out=tmp_path)
    (tmp_path / "job.toml").write_text("mine")
    with pytest.raises(InputError, match="--force"):
        command([str(data)], label="kind", out=tmp_path)
    with pytest.raises(InputError, match="the data itself"):
        command([str(data)], label="kind", out=data, force=True)
    assert (tmp_path / "job.toml").read_text() == "mine"
    command([str(data)], label="kind", out=tmp_path, force=True)
    assert Job.load(tmp_path / "job.toml").data.label == "kind"


def test_a_site_with_one_class_can_write_the_job(tmp_path, caplog):
    table = write_csv(tmp_path / "a.csv", {"size": RNG.random(10), "outcome": ["ill", "Ill "] * 5})
    for data in (table, image_folder(tmp_path / "pets", {"cat": (9, 9, 9)})):
        caplog.clear()
        command([str(data)], out=tmp_path, force=True)
        assert "sites that hold other classes" in caplog.text
        assert " rows of 1 class: " in (tmp_path / "job.toml").read_text()
        assert not Job.load(tmp_path / "job.toml").data.classes


@pytest.mark.parametrize(
    ("label", "remedy"), [("DIAGNOSE", r"did you mean 'Diagnosis'\?$"), ("x", r"gene 11 and 289 more\.$")]
)
def test_a_wrong_name_in_a_wide_table_gets_a_short_remedy(tmp_path, label, remedy):
    data = write_csv(tmp_path / "a.csv", {f"gene {n}": [0.5, 1.5] for n in range(300)} | {"Diagnosis": "ab"})
    with pytest.raises(InputError, match=remedy):
        command([str(data)], label=label, out=tmp_path)


def awkward_table(rng):
    n = int(rng.choice([6, 12, 30, 55, 70, 200]))

    def mixed(usual, other, share):
        return [other(row) if rng.random() < share else usual(row) for row in range(n)]

    share = rng.choice([0.03, 0.06, 0.25, 0.6])
    kinds = {
        "ticket": lambda: mixed(lambda r: 17000 + 7 * r, lambda r: f"PC {r}", share),
        "lab": lambda: mixed(lambda r: rng.integers(99), lambda r: rng.choice(["no tube", "<5"]), share),
        "weight": lambda: mixed(lambda r: f"{rng.integers(99)}kg", lambda r: f"{r}lb", share),
        "pay": lambda: mixed(lambda r: rng.integers(100, 999), lambda r: f"{1 + r % 9}.{r:03}", share),
        "dose": lambda: mixed(lambda r: f"{1 + r % 9},{r:03}", lambda r: "", share),
        "rare": lambda: mixed(lambda r: "", lambda r: rng.choice(["x", "y", "z"]), share),
        'say "hi"\t': lambda: mixed(lambda r: "same", lambda r: f"word {r}", share),
        "huge": lambda: mixed(lambda r: rng.integers(50), lambda r: "1e30", share),
        "seen": lambda: mixed(lambda r: f"2024-01-{1 + r % 28:02}", lambda r: r, share),
        "town": lambda: [f"town {rng.integers(n // 2)}" for _ in range(n)],
        "grade": lambda: mixed(lambda r: rng.integers(4), lambda r: rng.choice(["3a", "?", "high"]), share),
    }
    columns = {name: kinds[name]() for name in rng.choice(list(kinds), rng.integers(1, 5), replace=False)}
    if rng.random() < 0.6:
        columns["age"] = rng.integers(20, 40, n)
    return columns | {"label": [rng.choice(["a", "b", "c"]) if row > 1 else "ab"[row] for row in range(n)]}


@pytest.mark.parametrize("seed", range(30))
def test_whatever_the_table_the_job_gets_through_the_census_and_encodes_every_row(tmp_path, seed):
    rng = np.random.default_rng(seed)
    columns, data = awkward_table(rng), tmp_path / "a.csv"
    with data.open("w", newline="") as file:
        rows = [list(columns), *zip(*columns.values(), strict=True)]
        csv.writer(file, delimiter=rng.choice([",", ";", "\t"])).writerows(rows)
    try:
        command([str(data)], label="label", out=tmp_path)
    except InputError as error:
        assert "No column is left" in str(error) and "age" not in columns
        return
    dealt = deal(Job.load(tmp_path / "job.toml"))
    sites = [Rows.of(raw, dealt.job) for raw in dealt.sites.values()]
    schema = plain_schema([rows.train for rows in sites], dealt.job.data)
    encoded = [schema.encode(part) for rows in sites for part in (rows.train, rows.held)]
    assert sum(map(len, encoded)) == len(columns["label"])


def test_what_only_a_key_can_settle_is_guessed_and_announced(tmp_path, caplog):
    lines = [
        f"{['980', '2.400', '1.150'][n % 3]};{'PC ' * (n % 4 == 0)}{17000 + 7 * n};"
        f"{n % 25 or 'no tube'};{n % 2}"
        for n in range(100)
    ] + ["980;1;no tube;0"] * 5
    (tmp_path / "a.csv").write_text("\n".join(["pay;ticket;lab;label", *lines]))
    command([str(tmp_path / "a.csv")], out=tmp_path)
    data = Job.load(tmp_path / "job.toml").data
    assert (data.decimal, data.ignore, data.missing) == (",", ("ticket",), {"lab": ("no tube",)})
    assert all(f"the job sets data.{key}" in caplog.text for key in ("decimal", "ignore", "missing"))


def test_a_workbook_with_several_tables_gets_the_first(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        for name in ("May", "June"):
            sheet = book.add_worksheet(name)
            for at, row in enumerate([["size", "label"], *([n % 5, n % 2] for n in range(20))]):
                sheet.write_row(at, 0, row)
    command([str(tmp_path / "a.xlsx")], out=tmp_path)
    assert 'sheet = "May"  # the others are June' in (tmp_path / "job.toml").read_text()
