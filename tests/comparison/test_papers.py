"""The commands at the head of the papers' jobs, which are too long to run here."""

import re
import shlex
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from unskew import Job
from unskew.comparison.design import Design
from unskew.comparison.entries import entries_of
from unskew.models.build import build_model
from unskew.strategies.auto import misfits
from unskew.strategies.parts.cross_layer import pairs

PAPERS = Path(__file__).parents[2] / "examples" / "papers"
JOBS = sorted(PAPERS.glob("*-cifar10.toml"))
REMEDIES = ("objective=focal", "objective=locally-balanced", "curriculum=balanced-sampler")


def design(path):
    words = shlex.split(" ".join(re.findall(r"^#   +(.*?)\\?$", path.read_text(), re.MULTILINE)))
    assert words[:3] == ["unskew", "compare", f"examples/papers/{path.name}"]
    methods = [value for flag, value in pairwise(words) if flag == "--methods"]
    return Design.of(Job.load(path), entries_of(methods, ["pooled"]), 1, None)


def network(job):
    return build_model(job.model, (3, 32, 32), 10, 0, allow=[job.model.name], folder=job.folder)


@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.stem)
def test_every_entry_takes_the_job_and_auto_keeps_its_large_steps(path):
    found = design(path)
    assert not [note for note in found.notes if "refuses" in note]
    for job in found.jobs.values():
        assert not list(misfits(job.method, job.train))
    assert network(found.job)(torch.zeros(2, 3, 32, 32)).shape == (2, 10)


@pytest.mark.parametrize(
    ("method", "baseline"),
    [
        *(("fedbss", name) for name in ("inco", "fedcda")),
        *(("fedwcm", name) for name in ("feddyn", "balancefl", "fedgrab")),
        *(("fedwcm", f"fedcm:{remedy}") for remedy in REMEDIES),
        ("stratify", "fedtan"),
    ],
)
def test_a_baseline_is_compared_with_the_method_whose_paper_names_it(method, baseline):
    rivals = (design(path).entries for path in JOBS if baseline in path.read_text())
    assert any({method, baseline} <= {name for e in own for name in (e.method, e.label)} for own in rivals)


def test_inco_finds_layers_to_pair_in_its_job():
    model = network(Job.load(PAPERS / "inco-cifar10.toml"))
    assert len(list(pairs({name: tuple(p.shape) for name, p in model.named_parameters()}))) == 2
