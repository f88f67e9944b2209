"""The two kinds of report, from real runs, and in a real browser."""

import json
import shutil
import sys

import pytest
from support.headless_browser import CHROMIUM, browser
from support.small_jobs import CLASSES, small_job

import unskew
from unskew.comparison import compare
from unskew.errors import InputError
from unskew.job import Job
from unskew.reports.page import write_report
from unskew.reports.record import RunRecord

SITE = "<script>site()</script>"
CHART_TEXTS = "[...document.querySelectorAll('svg text')].map(text => text.textContent)"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job.load(small_job(tmp_path_factory.mktemp("job")), ["method.name=fedwcm"])


@pytest.fixture(scope="module")
def run(job):
    unskew.simulate(job, job.folder / "run")
    return job.folder / "run"


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


@pytest.fixture(scope="module")
def comparison(job):
    compare(job, "fedavg,fedwcm", job.folder / "comparison", seeds=2, yardsticks=["pooled"], jobs=1)
    return job.folder / "comparison"


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    with browser(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


def test_the_browser_would_notice_an_error_and_a_request(chromium, tmp_path):
    (tmp_path / "bad.html").write_text("<script>missing()</script><img src='absent.png'>")
    visit = chromium.open(tmp_path / "bad.html")
    assert visit.requests == [(tmp_path / "absent.png").as_uri()]
    assert "missing" in str(visit.complaints)


@pytest.mark.parametrize("kind", ["run", "comparison"])
def test_a_page_opens_offline_and_shows_names_as_text(chromium, kind, request, tmp_path):
    folder = shutil.copytree(request.getfixturevalue(kind), tmp_path / "<i>folder")
    for path in [*folder.rglob("*.json"), *folder.rglob("*.jsonl")]:  # a simulation tidies its sites' names
        path.write_text(path.read_text().replace("site-1", SITE))
    visit = chromium.open(write_report(folder))
    assert (visit.requests, visit.complaints) == ([], [])
    assert chromium.value("document.querySelectorAll('script').length") == 0
    assert {*CLASSES, SITE} <= set(chromium.value(CHART_TEXTS))
    assert "<i>folder" in chromium.value("document.querySelector('header').innerText")
    assert chromium.value("document.documentElement.scrollWidth <= innerWidth")
    ids = chromium.value("[...document.querySelectorAll('[id]')].map(element => element.id)")
    assert len(ids) == len(set(ids))


def test_charts_follow_light_dark_and_print(chromium, run):
    chromium.open(run / "report.html")

    def ink(*media):
        chromium.emulate(*media)
        return chromium.value("getComputedStyle(document.querySelector('svg text')).fill")

    assert ink("dark", "print") == ink("light") != ink("dark")


def test_a_runs_page_has_every_part_and_comes_before_the_result(run):
    page, result = (run / "report.html").read_text(), json.loads((run / "result.json").read_text())
    assert f"is right on {result['accuracy']:.1%} of" in page
    parts = [
        "against rounds",
        "against bytes",
        "Recall",
        "Confusion matrix",
        "Who holds what",
        "Who took part",
    ]
    for part in [*parts, "α", "s weight", "What was disclosed", "[simulation]"]:
        assert part in page
    assert (run / "report.html").stat().st_mtime_ns <= (run / "result.json").stat().st_mtime_ns


def test_a_comparisons_page_opens_with_its_verdict(comparison):
    verdict = json.loads((comparison / "compare.json").read_text())["verdict"]
    assert f'<p class="outcome">{verdict}' in (comparison / "report.html").read_text()


def test_a_run_that_goes_on_is_reported_up_to_its_last_whole_line(copy):
    (copy / "result.json").unlink()
    first = (copy / "metrics.jsonl").read_text().splitlines()[0]
    (copy / "metrics.jsonl").write_text(f"{first}\n{first[:20]}")
    assert "It has made 1 round, 50% of its budget" in write_report(copy).read_text()
    (copy / "metrics.jsonl").unlink()
    (copy / "run.json").write_text(json.dumps({"format": 1, "mode": "serve"}))
    assert "No round has finished yet" in write_report(copy).read_text()


def test_many_rounds_stay_small_and_one_rejection_is_not_lost(copy):
    line = json.loads((copy / "metrics.jsonl").read_text().splitlines()[0])
    trouble = {"rejected": ["site-2"], "causes": {"site-2": "its delta is not finite"}}
    with (copy / "metrics.jsonl").open("w") as file:
        for number in range(1, 20_001):
            own = {"round": number, "bytes_up": 1000 * number, "accuracy": number * 7919 % 1000 / 1000}
            print(json.dumps(line | own | (trouble if number == 12_345 else {})), file=file)
    page = write_report(copy).read_text()
    assert len(page) < 150_000
    assert "Replies were rejected from site-2 (1 round)" in page
    assert "its delta is not finite" in page
    record = RunRecord.read(copy)
    assert (record.scored[-1]["round"], record.tally("sites")["site-0"]) == (20_000, 20_000)


def test_a_blind_runs_page_names_no_class_and_no_holdings(job, tmp_path):
    unskew.simulate(job.with_overrides(["privacy.blind_server=true"]), tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "Recall" in page
    for secret in ("x()", "a_{", "東京", "Who holds what"):
        assert secret not in page


def test_a_page_that_cannot_be_made_does_not_fail_the_run(job, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    unskew.simulate(job, tmp_path)
    assert (tmp_path / "result.json").exists()
    assert not (tmp_path / "report.html").exists()


def test_what_is_no_run_or_is_damaged_or_newer_is_bad_input(copy, tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        write_report(tmp_path)
    (copy / "metrics.jsonl").write_text("[1]\n")
    with pytest.raises(InputError, match="damaged"):
        write_report(copy)
    (copy / "result.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="newer"):
        write_report(copy)
