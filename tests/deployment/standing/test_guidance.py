"""What a standing federation refuses early, and what it tells the people who run it."""

import json
import logging
import re
import shlex
import time

import pytest
from support.puppets import SITES
from typer.testing import CliRunner

from unskew.cli import build_app
from unskew.client.policy import Policy
from unskew.client.standing.approvals import MARK, Approvals
from unskew.client.standing.review import Review
from unskew.client.standing.setup import Heartbeat, Setup
from unskew.client.transport import connection
from unskew.errors import InputError
from unskew.job import Job
from unskew.kits.provision import kits_in_memory
from unskew.protos.standing_pb2 import Offer, Stance
from unskew.server.standing import stay

slow = pytest.mark.slow
PRIVATE = '[data]\nlabel = "y"\n[privacy]\nepsilon = 3.0\n'


def with_tables(rig, job):
    (rig.data / "job.toml").write_text(job)
    for path in rig.data.glob("site-*"):
        path.unlink()
        path.with_suffix(".csv").write_text("x,y\n" + "1,no\n2,yes\n" * 50)
    return rig


def charged(rig):
    ledgers = rig.folder.glob("policies/*/spent.json")
    return sorted(path.parent.name for path in ledgers if json.loads(path.read_text())["runs"])


def one_job_site(rig, site, *flags):
    return rig.join(site, "--policy", rig.policy(site, epsilon=4.0), *flags)


def test_two_sites_pay_nothing_for_a_census_that_needs_three(standing):
    rig = with_tables(standing(), PRIVATE)
    server, sites = rig.serve("federation.sites=2"), [one_job_site(rig, site) for site in SITES[:2]]
    assert server.wait() == 1 and charged(rig) == []
    assert "--min-sites 2" in server.log and [site.wait() for site in sites] == [2, 2]


def test_nor_does_a_site_pay_whose_minimum_is_missed_once_another_has_left(standing):
    rig = with_tables(standing(4), PRIVATE)
    server = rig.serve("federation.quorum=3")
    for site, fewest in zip((*SITES, "site-3"), (3, 3, 4, 5), strict=True):
        one_job_site(rig, site, f"--min-sites={fewest}")
    assert server.wait() == 1 and charged(rig) == []


@pytest.fixture
def out(tmp_path):
    (folder := tmp_path / "our jobs").mkdir()
    (folder / MARK).touch()
    return folder


def review_of(out, rules=""):
    (file := out / "policy.toml").write_text(rules)
    (data := out / "rows.csv").write_text("age,sex,y\n" + "30,f,no\n40,m,yes\n" * 20)
    setup = Setup(site="a", server="server:1", data=str(data))
    Heartbeat(out, setup, lambda: Policy().under(file)).beat(connected=True)
    return Review(kits_in_memory("a", 0)[1]["a"], lambda: Policy().under(file), out)


def offer(*keys, key="0002-abcd", sites="abc", model=""):
    return Offer(key=key, job=Job.from_table({}).with_overrides(keys).to_wire(), sites=sites, model=model)


def approve(*words):
    ran = CliRunner().invoke(build_app(), ["approve", *map(str, words)], catch_exceptions=False)
    assert ran.exit_code == 0, ran.output
    return ran.output


def test_named_columns_wait_for_approval_under_never_and_the_logged_command_gives_it(out, caplog):
    review, named = review_of(out, 'approve = false\nnever = ["sex"]'), "data.columns=['age', 'sex', 'y']"
    offers = [offer(named, "data.ignore=sex"), offer(named, "data.label=sex", key="0003"), offer(key="0004")]
    with caplog.at_level(logging.INFO, "unskew"):
        assert [s.verdict for s in review.judge(offers)] == [Stance.UNAPPROVED, Stance.REFUSES, Stance.AGREES]
    page = approve("--out", out)
    assert re.search("WARNING: data.columns .* `never`.* age, sex, y", page) and "refuses" not in page
    approve(*shlex.split(re.search("waits for `unskew approve (.+)`", caplog.text)[1]))
    assert review.judge(offers)[0].verdict == Stance.AGREES


def test_expressions_wait_for_approval_whatever_the_policy_says(out):
    review, offers = review_of(out, "approve = false"), [offer('data.where="age > 65"')]
    assert review.judge(offers)[0].verdict == Stance.UNAPPROVED
    assert "only the rows where: age > 65" in " ".join(approve("--out", out).split())
    approve(offers[0].key, "--out", out)
    assert review.judge(offers)[0].verdict == Stance.AGREES


@pytest.mark.parametrize(
    ("rules", "keys", "refuses"),
    [
        ("", [], True),
        ("", ["data.classes=['x', 'y']", "privacy.epsilon=1"], True),
        ("min_sites = 2", [], False),
        ("", ["data.classes=['x', 'y']", "method.name=fedavg"], False),  # images then need no census
        ("min_sites = 3", ["data.classes=['x', 'y']", "method.name=fedavg"], True),
    ],
)
def test_too_few_sites_are_refused_with_the_offer(out, rules, keys, refuses):
    review = review_of(out, rules)
    (stance,) = review.judge([offer(*keys, sites="ab")])
    assert (stance.verdict == Stance.REFUSES) == refuses == ("has 2 sites" in stance.reason)
    assert review.judge([offer(*keys)])[0].verdict == Stance.UNAPPROVED


def test_a_comparison_s_pages_differ_and_its_number_approves_them_all(out):
    review = review_of(out)
    runs = [offer(key="0002-abcd.1-auto"), offer("train.lr=0.1", key="0002-abcd.2-auto")]
    review.judge([*runs, offer(key="0002-ef01")])
    page = approve("--out", out, "--details")
    assert page.count("train.lr = 0.1") == page.count("all its runs: unskew approve 0002-abcd --out '") == 1
    for name, problem in ("0002", "Several jobs"), (Approvals(out).offered()[0].hash[:-1], "No job"):
        with pytest.raises(InputError, match=problem):
            Approvals(out).named(name)
    review.judge(runs)
    approve("0002", "--out", out)
    assert {stance.verdict for stance in review.judge(runs)} == {Stance.AGREES}


def test_the_page_for_scoring_promises_a_sum_only_where_there_is_one(out):
    review = review_of(out)
    for sites, is_summed in ("a", False), ("abc", True):
        review.judge([offer(sites=sites, model="0" * 32)])
        page = approve("--out", out, "--details")
        assert ("one masked sum" in page) == is_summed != ("nothing pooled" in page)


def impatient():
    connection.IDLE_SECONDS = 0.0


def test_a_wrong_label_is_reported_while_others_have_yet_to_approve(standing):
    rig = with_tables(standing(), '[data]\nlabel = "z"\n')
    rig.stand(), rig.join("site-0", "--stay", "--policy", rig.policy("site-0"), before=impatient)
    plain, private = (rig.ended(rig.enqueue(*keys), "failed") for keys in ([], ["privacy.epsilon=1"]))
    assert "site-0 will not take part" in plain["reason"] and not plain["started"]
    assert "does not fit the job" in private["reason"] and "does not fit the job" not in plain["reason"]


def publish_on_cue():
    """The server waits between the sites' goodbye and the result, until a file `cue` is there."""
    init = stay.Runner.__init__

    def held(runner, hub, queue, allowance, out, device, publish):
        def wait(*_):
            while not (out / "cue").exists():
                time.sleep(0.05)

        init(runner, hub, queue, allowance, out, device, wait)

    stay.Runner.__init__ = held


@slow
def test_status_says_what_finishes_what_was_refused_and_where_scores_are(standing):
    rig = with_tables(standing(), 'rounds = 1\n[data]\nlabel = "y"\n[model]\nname = "linear"\n')
    flags = ["--kit", rig.kits / "server", "--listen", rig.address, "--out", "jobs", "--device=cpu"]
    rig.command("serve", "--stay", *flags, before=publish_on_cue).says("Listening on")
    sites = [rig.site("site-0", masked=True, never=["sex"]), rig.site("site-1"), rig.site("site-2")]
    id_ = rig.enqueue("data.columns=['x', 'y']")
    rig.when(id_, lambda job: "yet to approve" in job["waits_for"].get("site-0", ""))
    rig.run("approve", "1", "--out", "site-0")
    for site in sites:
        site.says("is done")
    rig.succeed(shown := rig.operate("status", "0001"))
    assert "finishing, 100%" in shown.log and "waits for" not in shown.log
    (rig.folder / "jobs/cue").touch()
    rig.ended(id_)
    rig.succeed(rig.operate("fetch", "0001"))
    assert (rig.folder / "runs" / id_ / "result.json").exists()

    one, other = (f"{name}:privacy.secure_aggregation=false" for name in ("fedavg", "fedprox"))
    compared = rig.ended(rig.submit(more=("--methods", f"summed,{one},{other}")))["reason"]
    assert f"With {one} and {other}: site-0 will not take part: its policy's rule `masked`" in compared
    scored = rig.ended(rig.submit(more=("--evaluate", "0001", "--sites", "site-1")))["reason"]
    assert scored.startswith("Scored at site-1;") and "nothing" not in scored
    few = rig.ended(rig.submit(more=("--sites", "site-1,site-2")), "failed")
    assert "--min-sites 2" in few["reason"] and not few["started"]
    sites[0].stop()
    rig.remote.cancel(rig.enqueue()[:4])
