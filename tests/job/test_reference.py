"""What the manual and `explain` say is derived from the code, and stays so."""

import re
from pathlib import Path

import pytest

from unskew import Job
from unskew.job import reference
from unskew.job.job import SECTIONS
from unskew.queries import disclosures
from unskew.strategies.presets import PRESETS

DOCS = Path(__file__).parents[2] / "docs/reference"


def doc(name):
    return (DOCS / name).read_text("utf-8")


def test_every_key_has_a_description():
    parts = [part for slot in reference.PARTS.values() for part in slot.members.values()]
    for table in (Job, *SECTIONS.values(), *parts):
        described = {key for key, _, _ in reference.keys(table)}
        assert table.model_fields.keys() - described <= {"name", *SECTIONS}, table


def test_every_method_and_part_has_a_page():
    assert [name for name in reference.names() if not reference.about(name)] == []


def test_the_manual_covers_every_preset():
    assert [name for name in PRESETS if f"`{name}`" not in doc("methods.md")] == []


@pytest.mark.parametrize(
    ("said", "job", "quieter"),
    [
        ("rarity score", {"method": "fedwcm"}, {"method": "fedcm"}),
        ("mean loss", {"method": "fedcda"}, {"method": "feddyn"}),
        ("classes that it lacks", {"method": "fedgrab"}, {"method": "balancefl"}),
        ("with BatchNorm, each site's mean", {"method": "fedtan"}, {"method": "fedavg"}),
        ("which classes", {"method": "strata"}, {"method": "wola"}),
        ("least_share", {"method": "strata"}, "loop.least_share=0"),
        ("very few samples", {"method": "wola"}, {"method": "fedavg"}),
        ("number of training rows", {"method": "fedavg"}, {"method": "wola"}),
        (
            "runs out",
            {"method": {"name": "stratify", "loop": {"when_spent": "leave"}}},
            "loop.when_spent=cycle",
        ),
        (
            "in clear",
            {"method": {"name": "wola", "objective": {"target": "robust"}}},
            "objective.target=global",
        ),
        ("pooled moments", {"method": {"name": "fedavg", "refit": True}}, "refit=false"),
        (
            "each site's updates",
            {"method": "fedavg", "privacy": {"secure_aggregation": False}},
            {"privacy": {}},
        ),
        ("columns' names", {"method": "fedavg"}, {"privacy": {"blind_server": True}}),
    ],
)
def test_explain_names_a_disclosure_only_when_the_job_makes_it(said, job, quieter):
    loud = Job.from_table(job)
    quiet = (
        Job.from_table(job | quieter)
        if isinstance(quieter, dict)
        else loud.with_overrides([f"method.{quieter}"])
    )
    assert said in disclosures.page(loud)
    assert said not in re.sub("Keys set: .*", "", disclosures.page(quiet))
    assert f"--accept {loud.hash}" in disclosures.page(loud)


@pytest.mark.parametrize("masked", [False, True])
def test_the_page_of_a_two_site_job_is_true_for_two_sites(masked):
    job = Job.from_table({"privacy": {} if masked else {"secure_aggregation": False}})
    five, two = (disclosures.page(job.with_overrides([f"federation.sites={n}"])) for n in (5, 2))
    assert ("no single update" in five) == masked and "the other subtracts" not in five
    assert "the other subtracts" in two
    assert ("no single update" in two) == masked != ("each site's updates" in two)
    assert "no single update" not in disclosures.page(job, sites=1)
