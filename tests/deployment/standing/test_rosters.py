"""No total is formed that, beside an earlier job's, gives a site away without the approval that it takes."""

import json
import os
import signal

import pytest
from rig import until
from support.puppets import SITES

from unskew.client.guards.rosters import Exposure, Rosters
from unskew.client.policy import Policy
from unskew.client.standing.approvals import MARK, Approvals, Decision
from unskew.client.standing.consents import JOINING, Consents
from unskew.client.standing.review import HeldUp, Review
from unskew.errors import InputError
from unskew.job import Job
from unskew.kits.provision import kits_in_memory, provision
from unskew.protos.standing_pb2 import Offer, Stance

QUICK = ("method.name=fedavg", "rounds=1")
ABC, ABCD = tuple("abc"), tuple("abcd")


@pytest.fixture(scope="module")
def kits():
    return kits_in_memory("abcdef", 0)[1]


class Judge:
    """A site that needs no approval by its policy, and has summed with a, b and c if it is one of them."""

    def __init__(self, kit, folder, earlier=ABC):
        (out := folder / kit.name).mkdir(exist_ok=True)
        (out / MARK).touch()
        (file := out / "policy.toml").write_text("approve = false")
        self.policy, self.approvals = Policy().under(file), Approvals(out)
        if kit.name in earlier:
            Rosters(out).remember(earlier, "0001")
        self.review = Review(kit, lambda: self.policy, out)

    def stance(self, offer):
        return self.review.judge([offer])[0]

    def approve(self):
        self.approvals.answer(self.approvals.waiting(), Decision())


def offer(sites, key="0002", **job):
    return Offer(key=key, job=Job.from_table(job).to_wire(), sites=sites, open=True)


def test_only_the_newcomer_s_own_signature_for_this_job_lets_the_others_go_on(kits, tmp_path):
    a, d, asked = Judge(kits["a"], tmp_path), Judge(kits["d"], tmp_path), offer(ABCD)
    stance = a.stance(asked)
    assert "needs the consent of d" in stance.reason and not a.approvals.waiting()
    asked.exposures.extend(stance.exposures)
    assert d.stance(asked).verdict == Stance.HELD_UP and not d.stance(asked).consents
    assert "would expose this site" in d.approvals.waiting()[0].warnings[0]

    exposure, stranger = Exposure(ABC, ABCD), kits_in_memory("d", 0)[1]["d"]
    forged = Consents(kits["b"], asked).give(exposure)
    forged.certificate = kits["d"].cert_pem
    others = [offer(ABCD, "0003"), offer(ABCD, seed=1)]
    asked.consents.extend([forged, *(Consents(kit, asked).give(exposure) for kit in (kits["b"], stranger))])
    asked.consents.extend(Consents(kits["d"], other).give(exposure) for other in others)
    assert a.stance(asked).verdict == Stance.HELD_UP

    d.approve()
    asked.consents.extend(d.stance(asked).consents)
    assert a.stance(asked).verdict == d.stance(asked).verdict == Stance.AGREES
    a.review.clear(asked, a.policy, ABCD)
    restarted = Judge(kits["a"], tmp_path, earlier=())
    assert restarted.stance(offer(ABCD, "0003")).verdict == Stance.AGREES
    assert "exposes d" in restarted.stance(offer(ABC, "0004")).reason


@pytest.mark.parametrize("announced", [ABCD, ()])
def test_the_roster_of_the_sum_counts_and_not_the_one_announced(kits, tmp_path, announced):
    a, asked = Judge(kits["a"], tmp_path, ABCD), offer(announced)
    assert a.stance(asked).verdict == Stance.AGREES
    with pytest.raises(HeldUp):
        a.review.clear(asked, a.policy, ABC)
    assert "exposes d" in a.stance(asked).reason
    a.approve()
    assert "needs the consent of d" in a.stance(asked).reason
    asked.consents.append(Consents(kits["d"], asked).give(Exposure(ABCD, ABC)))
    a.stance(asked)
    a.review.clear(asked, a.policy, ABC)
    with pytest.raises(HeldUp):
        a.review.clear(asked, a.policy, tuple("abce"))


@pytest.mark.parametrize("policy", ["approve = false", "epsilon = 1.0"])
def test_a_site_that_is_left_out_is_asked_even_if_its_policy_refuses_the_job(kits, tmp_path, policy):
    a, d, asked = Judge(kits["a"], tmp_path, ABCD), Judge(kits["d"], tmp_path, ABCD), offer(ABC)
    d.policy.file.write_text(policy)
    d.policy = Policy().under(d.policy.file)
    asked.exposures.extend(a.stance(asked).exposures)
    a.approve()
    assert "needs the consent of d" in a.stance(asked).reason and not d.stance(asked).consents
    assert "would expose this site" in d.approvals.waiting()[0].warnings[0]

    d.approve()
    asked.consents.extend(d.stance(asked).consents)
    assert a.stance(asked).verdict == Stance.AGREES and d.review.due() is None
    assert a.stance(offer(ABC)).verdict == Stance.AGREES  # though d has gone away since


def test_once_a_site_is_revoked_the_others_decide(kits, tmp_path):
    a, asked = Judge(kits["a"], tmp_path, ABCD), offer(ABC)
    asked.revoked.append("d")
    assert a.stance(asked).verdict == Stance.HELD_UP
    a.approve()
    assert a.stance(asked).verdict == Stance.AGREES


@pytest.mark.parametrize("evidence", ["its signature", "an earlier sum"])
def test_a_site_that_has_joined_may_drop_out_and_burdens_no_later_job(kits, tmp_path, evidence):
    a, d = Judge(kits["a"], tmp_path, ABCD), Judge(kits["d"], tmp_path, ABCD)
    (asked := offer(ABCD)).may_lose_sites = True
    asked.consents.extend(d.stance(asked).consents if evidence == "its signature" else ())
    a.stance(asked)
    if evidence == "an earlier sum":
        a.review.clear(asked, a.policy, ABCD, "step/1")
        a = Judge(kits["a"], tmp_path, earlier=())  # restarted
        a.stance(asked)
    a.review.clear(asked, a.policy, ABC, "step/2")

    assert a.stance(offer(ABCD, "0003")).verdict == Stance.AGREES
    assert "exposes d" in a.stance(offer(ABC, "0003")).reason
    assert "consent of e, f" in a.stance(offer("abcef", "0003")).reason  # three from abcd, and two from abc


def test_a_site_that_three_rosters_single_out_is_asked(kits, tmp_path):
    a, asked = Judge(kits["a"], tmp_path), offer("abcdefg")
    assert a.stance(asked).verdict == Stance.AGREES
    asked.earlier.add(sites="def")
    assert a.stance(asked).reason == "it needs the consent of g, which the job would expose"
    asked.earlier.add(sites="abcdefg")  # whoever was asked then is not asked again
    assert a.stance(asked).verdict == Stance.AGREES


def test_joining_one_job_is_no_consent_to_be_left_out_of_another(kits, tmp_path):
    a, asked = Judge(kits["a"], tmp_path, ABCD), offer(ABC)
    asked.consents.append(Consents(kits["d"], offer(ABCD, "0001")).give(JOINING))
    assert a.stance(asked).verdict == Stance.HELD_UP


def test_only_rosters_that_a_sum_was_left_with_are_kept_and_each_once(tmp_path):
    rosters = Rosters(tmp_path)
    for purpose, roster in ("census", ABCD), ("census", ABC), ("step/1", ABC), ("step/1", ABC):
        rosters.remember(roster, "0001", purpose=purpose)
    assert not rosters.exposures(ABC, "0002") and not rosters.exposures(ABCD, "0002")
    for number in range(2, 50):
        rosters.remember(ABC, f"{number:04}")
    assert len(json.loads((tmp_path / "rosters.json").read_text())["rosters"]) == 3


def test_a_site_remembers_its_rosters_under_another_out(kits, tmp_path):
    for name in "first", "second":
        (tmp_path / name).mkdir()
    first = Judge(kits["a"], tmp_path / "first", earlier=())
    first.stance(asked := offer(ABCD))
    first.review.clear(asked, first.policy, ABCD)
    assert "exposes d" in Judge(kits["a"], tmp_path / "second", earlier=()).stance(offer(ABC, "0003")).reason


def test_a_resumed_job_is_put_again_to_an_operator_who_refused_it(kits, tmp_path):
    a, asked = Judge(kits["a"], tmp_path), offer(ABC)
    a.stance(asked)
    a.approvals.answer(a.approvals.offered(), Decision(refused=True))
    assert a.stance(asked).objects
    (again := offer(ABC)).attempt = 1
    assert a.stance(again).verdict == Stance.UNAPPROVED
    a.approve()
    assert a.stance(again).verdict == Stance.AGREES


@pytest.mark.parametrize(
    ("sites", "job", "agrees"),
    [
        ("abc", {}, True),
        ("abcde", {}, False),
        ("abd", {}, False),
        ("abcdef", {}, True),
        ("abcd", {"data": {"classes": ["x", "y"]}, "privacy": {"epsilon": 1.0}}, True),
    ],
)
def test_which_rosters_expose_a_site(kits, tmp_path, sites, job, agrees):
    assert (Judge(kits["a"], tmp_path).stance(offer(sites, **job)).verdict == Stance.AGREES) == agrees


def test_drawing_sites_for_each_round_is_one_exposure_that_every_site_approves(kits, tmp_path):
    judges, drawing = [Judge(kits[name], tmp_path, ABCD) for name in ABCD], {"train": {"sites_per_round": 3}}
    a, asked = judges[0], offer(ABCD, **drawing)
    for judge in judges:
        assert a.stance(asked).verdict == judge.stance(asked).verdict == Stance.HELD_UP
        (warning,) = judge.approvals.waiting()[0].warnings
        assert "train.sites_per_round" in warning
        judge.approve()
        asked.consents.extend(judge.stance(asked).consents)
    assert a.stance(asked).verdict == Stance.AGREES
    for roster in "abc", "abd", "acd":
        a.review.clear(asked, a.policy, tuple(roster), is_step=True)
    later = Judge(kits["a"], tmp_path, earlier=())
    for each in offer(ABCD, "0003"), offer(ABCD, "0004", **drawing):
        assert later.stance(each).verdict == Stance.AGREES

    assert later.stance(asked).verdict == Stance.AGREES
    with pytest.raises(HeldUp):  # with a stranger
        later.review.clear(asked, later.policy, tuple("abce"), is_step=True)
    unmasked = offer(ABCD, "0005", privacy={"secure_aggregation": False}, **drawing)
    assert judges[1].stance(unmasked).verdict == Stance.AGREES


@pytest.mark.parametrize(("sites", "agrees"), [("a", True), ("ab", True), ("abd", False)])
def test_scoring_at_too_few_sites_for_a_sum_exposes_none(kits, tmp_path, sites, agrees):
    scoring = offer(sites)
    scoring.model = "0" * 32
    assert (Judge(kits["a"], tmp_path).stance(scoring).verdict == Stance.AGREES) == agrees


def test_an_approval_holds_for_one_job_with_one_text(kits, tmp_path):
    a = Judge(kits["a"], tmp_path)
    a.policy = Policy()
    assert a.stance(offer(ABC)).verdict == Stance.UNAPPROVED
    a.approve()
    assert a.stance(offer(ABC)).verdict == Stance.AGREES
    scoring = offer(ABC)
    scoring.model = "0" * 32
    for other in offer(ABC, seed=1), offer(ABC, "0003"), scoring:
        assert a.stance(other).verdict == Stance.UNAPPROVED


def test_an_id_is_not_taken_twice_once_its_folder_is_deleted(kits, tmp_path):
    a, state = Judge(kits["a"], tmp_path), tmp_path / "a/0001/state"
    state.mkdir(parents=True)
    a.review.begin("0001")
    assert a.stance(offer(ABC, "0001")).verdict == Stance.AGREES
    state.rmdir()
    assert "this id before" in Judge(kits["a"], tmp_path).stance(offer(ABCD, "0001")).reason


def test_a_damaged_memory_is_no_fresh_start(tmp_path):
    Rosters(tmp_path).remember(ABC, "0001")
    (tmp_path / "rosters.json").write_text('{"format": 1}')
    with pytest.raises(InputError, match="damaged"):
        Rosters(tmp_path)


def sums_sent(rig, site, id_):
    audit = rig.folder / site / id_ / "audit.jsonl"
    return audit.read_text().count("query.sum") if audit.exists() else 0


@pytest.mark.slow
def test_a_site_joins_and_later_stays_away(standing):
    rig, three = standing(4), ("--sites", ",".join(SITES))
    rig.stand(), [rig.site(site) for site in SITES]
    newcomer = rig.site("site-3")
    rig.ended(rig.submit(*QUICK, more=three))
    assert not (rig.folder / "site-3" / "approvals").exists()

    id_ = rig.enqueue(*QUICK)
    job = rig.when(id_, lambda job: "exposes site-3" in job["waits_for"].get("site-3", ""))
    newcomer.says("This job would expose this site")
    assert job["state"] == "waiting" and not any(sums_sent(rig, site, id_) for site in (*SITES, "site-3"))
    assert "WARNING: This job would expose this site" in rig.run("approve", "--out", "site-3")
    rig.run("approve", job["hashes"][0], "--out", "site-3")
    assert len(rig.ended(id_)["sites"]) == 4
    rig.ended(rig.enqueue(*QUICK))

    newcomer.stop()
    id_ = rig.enqueue(*QUICK, "federation.sites=3")
    rig.when(id_, lambda job: all("exposes site-3" in job["waits_for"].get(site, "") for site in SITES))
    for site in SITES:
        rig.run("approve", id_, "--out", site)
    rig.when(id_, lambda job: all("consent of site-3" in job["waits_for"].get(site, "") for site in SITES))
    assert "not connected to be asked" in rig.status(id_)["waits_for"]["site-3"]
    assert not any(sums_sent(rig, site, id_) for site in SITES)
    provision(rig.kits, revoke=["site-3"])
    assert rig.ended(id_)["sites"] == list(SITES)


@pytest.mark.slow
def test_a_site_that_is_left_out_decides(standing):
    rig, three = standing(4), ("--sites", ",".join(SITES))
    rig.stand(), [rig.site(site) for site in (*SITES, "site-3")]
    rig.ended(rig.enqueue(*QUICK))
    id_ = rig.submit(*QUICK, more=three)
    rig.when(id_, lambda job: "yet to consent" in job["waits_for"].get("site-3", ""))
    for site in (*SITES, "site-3"):
        until(Approvals(rig.folder / site).waiting, rig.logs)
        rig.run("approve", id_, "--out", site, *["--refuse"] * (site == "site-3"))
    assert "Leaving out site-3" in rig.ended(id_, "failed")["reason"]
    assert not any(sums_sent(rig, site, id_) for site in SITES)

    rig.remote.resume(id_)
    until(Approvals(rig.folder / "site-3").waiting, rig.logs)
    rig.run("approve", id_, "--out", "site-3")
    assert rig.ended(id_)["sites"] == list(SITES)


@pytest.mark.slow
def test_a_site_that_freezes_and_returns_needs_no_approval_then_or_later(standing):
    rig, masked = standing(4), ("method.name=summed", "federation.quorum=3", "federation.deadline=2")
    rig.stand(), [rig.site(site) for site in SITES]
    frozen = rig.site("site-3")
    rig.ended(rig.enqueue(*QUICK))
    id_ = rig.enqueue(*masked, "rounds=100000")
    rig.when(id_, lambda job: job.get("round"))
    for number, sites in (signal.SIGSTOP, 3), (signal.SIGCONT, 4):
        os.kill(frozen.pid, number)
        until(lambda sites=sites: len(rig.metrics(f"jobs/{id_}")[-1]["sites"]) == sites, rig.logs)
    rig.remote.cancel(id_)
    rig.ended(rig.enqueue(*QUICK))


@pytest.mark.slow
def test_a_job_that_a_drop_out_holds_up_goes_on_unasked_when_the_site_is_back(standing):
    """Three newcomers hide each other, and two do not."""
    rig, sites = standing(6), [f"site-{number}" for number in range(6)]
    rig.stand(), (parties := [rig.site(site) for site in sites])
    rig.ended(rig.submit(*QUICK, more=("--sites", ",".join(SITES))))
    id_ = rig.enqueue("method.name=summed", "federation.quorum=3", "federation.deadline=3", "rounds=100000")
    rig.when(id_, lambda job: job.get("round"))
    parties[5].stop()
    rig.when(id_, lambda job: "consent of site-3, site-4" in job["waits_for"].get("site-0", ""))
    held = len(rig.metrics(f"jobs/{id_}"))
    rig.site("site-5")
    until(lambda: len(rig.metrics(f"jobs/{id_}")) > held + 3, rig.logs)
    assert {len(line["sites"]) for line in rig.metrics(f"jobs/{id_}")} <= {0, 6}


@pytest.mark.slow
def test_a_job_that_draws_its_sites_asks_once_and_burdens_no_later_job(standing):
    rig, sites = standing(4), (*SITES, "site-3")
    rig.stand(), [rig.site(site) for site in sites]
    rig.ended(rig.enqueue(*QUICK))
    drawing = ("rounds=6", "train.sites_per_round=3", "privacy.secure_aggregation=true")
    id_ = rig.enqueue("method.name=summed", *drawing)
    rig.when(id_, lambda job: all("exposes" in job["waits_for"].get(site, "") for site in sites))
    for site in sites:
        assert not sums_sent(rig, site, id_)
        assert "train.sites_per_round" in rig.run("approve", id_, "--out", site)
    rig.ended(id_)
    assert len({tuple(line["sites"]) for line in rig.metrics(f"jobs/{id_}")}) > 1
    rig.ended(rig.enqueue("method.name=fedavg", *drawing))
    rig.ended(rig.enqueue(*QUICK))
