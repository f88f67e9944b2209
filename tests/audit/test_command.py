"""`unskew audit`: its files, and its page."""

import json

import polars as pl
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support.audits import UNGUARDED, cancer, dealt, job_on
from support.headless_browser import CHROMIUM, browser
from typer.testing import CliRunner

from unskew.audit.run import audit
from unskew.cli import build_app
from unskew.errors import InputError
from unskew.reports.page import write_report

RARE = "ring Ms Quillfeather"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    frame = cancer(60).with_columns(note=pl.Series(["none", "pollen"] * 29 + [RARE, "none"]))
    keys = {"title": "<b>Trial</b>", "rounds": 4, **UNGUARDED}
    job = job_on(folder, dealt(frame), {"holdout": 0.0, "categorical": ["note"]}, **keys)
    (folder / "job.toml").write_text(job.to_toml())
    words = ["audit", folder / "job.toml", "--out", folder / "out", "--effort", 0.03, "--keep-view"]
    done = CliRunner().invoke(build_app(), list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0 and "gives people's data away" in done.stderr
    return folder / "out"


def test_each_attack_has_its_counts_or_the_reason_why_not(out):
    found = json.loads((out / "audit.json").read_text())
    assert found["rows"] + found["others"] == 60 and found["others"] > 5 and found["verdict"] == "leaks"
    matching = found["attacks"]["gradient_matching"]
    assert matching["rebuilt"] > matching["rows"] / 2 and matching["by_chance"] == 0
    assert "histograms" in found["not_tried"].keys() - found["attacks"].keys()


def test_neither_file_holds_a_cell(out):
    for name in ("audit.json", "report.html"):
        text = (out / name).read_text("utf-8").lower()
        assert not any(cell in text for cell in ("quillfeather", "pollen", *map(str, cancer(60)["x3"])))
    assert not out.stat().st_mode & 0o077


def test_the_view_has_each_rounds_model_and_the_mean_gradient_of_its_rows(out):
    with safe_open(out / "view.safetensors", "pt") as file:
        view, shapes = (
            load_file(out / "view.safetensors"),
            json.loads(file.metadata()["shapes"]),
        )
    assert view["models"].shape == view["sums"].shape and len(view["sums"]) == 4
    model, outputs = view["models"][2].requires_grad_(), view["rows"]
    pieces = model.split([torch.Size(shape).numel() for shape in shapes])
    for at in (0, 2, 4):
        outputs = (outputs.relu() if at else outputs) @ pieces[at].view(shapes[at]).T + pieces[at + 1]
    (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(outputs, view["labels"]), model)
    torch.testing.assert_close(view["sums"][2], gradient, atol=1e-5, rtol=1e-3)
    assert view["others"].shape[1] == view["rows"].shape[1]


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_leads_with_the_worst_and_says_what_it_is_not(out, tmp_path):
    with browser(tmp_path) as chromium:
        visit = chromium.open(write_report(out, tmp_path / "again.html"))
        text = chromium.value("document.body.innerText")
    assert not visit.requests and not visit.complaints
    assert text.startswith("Privacy audit of <b>Trial</b>") and "gives people's data away" in text[:100]
    assert "Only privacy.epsilon is a proof" in text and "Not tried" in text


def test_what_cannot_be_audited_is_refused_and_leaves_nothing(tmp_path):
    job, out = job_on(tmp_path, dealt(cancer(60))), tmp_path / "out"
    with pytest.raises(InputError, match="--effort"):
        audit(job, out, effort=0)
    with pytest.raises(InputError, match="reference"):
        audit(job.with_overrides(["method.name=pooled"]), out)
    with pytest.raises(InputError, match="holds other files"):
        audit(job, tmp_path)
    assert not out.exists()
