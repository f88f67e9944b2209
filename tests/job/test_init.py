import re

import numpy as np
import pytest
from support.data_files import image_folder, write_csv

from unskew.census.stages import plain_schema
from unskew.cli.init import command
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


def test_a_small_image_folder_gets_a_cnn_and_few_sites(tmp_path):
    command([str(image_folder(tmp_path / "pets", {"cat": (9, 9, 9), "dog": (99, 9, 9)}))], out=tmp_path)
    schema, sites = schema_of(tmp_path / "job.toml")
    assert (Job.load(tmp_path / "job.toml").model.name, schema.classes, len(sites)) == (
        "cnn",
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
