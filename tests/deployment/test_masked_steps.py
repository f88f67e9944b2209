"""Summed steps among real processes: kills, drop-outs and latecomers."""

import signal

import pytest
from support.puppets import SITES, When, die, held_at, hold, puppet, release

import unskew
from unskew.base.store import FolderStore
from unskew.protos.requests import Kind
from unskew.queries import Step

SUMMED = ["method.name=summed", "model.name=mlp", "rounds=8"]
HASTY = ["federation.quorum=3", "federation.deadline=2"]


def test_kills_change_nothing_and_a_lower_quorum_does_not_take_the_masks_off(rig):
    server, sites, holder = held_at(rig, SUMMED, round=4)
    for party in server, holder, sites["site-0"]:
        party.stop()
    server = rig.serve(*SUMMED, "federation.quorum=2")
    victim, back = puppet(rig, "site-2", When(die, 6)), rig.join("site-0")
    assert victim.wait() == -signal.SIGKILL
    rig.succeed(rig.join("site-2"), server, back, sites["site-1"])
    rig.simulate(*SUMMED)
    assert rig.gap("run", "simulated") == rig.gap("run", "site-0") == 0
    assert (rig.result()["privacy"], rig.result()["rejected"]) == ({"masked": True, "guarded": False}, {})
    assert not list((rig.folder / "site-0" / "state").glob("*run-key*"))


@pytest.mark.parametrize("method", ["auto", pytest.param("fedwcm", marks=pytest.mark.slow)])
def test_plain_sites_end_through_kills_where_a_simulation_with_their_secrets_does(rig, method):
    keys = [f"method.name={method}", "model.name=mlp", "rounds=6", "privacy.guard=true"]
    server, victim = rig.serve(*keys), puppet(rig, "site-2", When(die, 3))
    sites = [rig.join(site, plain=True) for site in SITES[:2]]
    assert victim.wait() == -signal.SIGKILL
    server.stop()
    rig.succeed(rig.serve(*keys), rig.join("site-2", plain=True), *sites)
    assert rig.result()["privacy"] == {"masked": True, "guarded": True}

    job = unskew.Job.load(rig.data.parent / "job.toml", keys)
    secrets = {site: FolderStore(rig.folder / site / "state")["secret"] for site in SITES}
    for out, known in ("same", secrets), ("other", secrets | {"site-0": bytes(32)}):
        unskew.simulate(job, rig.folder / out, device="cpu", report=False, secrets=known)
    assert rig.gap("run", "same") == 0 < rig.gap("run", "other")


@pytest.mark.slow
def test_a_simulation_counts_what_a_real_run_sends(rig):
    rig.succeed(rig.serve(*SUMMED), *map(rig.join, SITES))
    rig.simulate(*SUMMED)
    real, simulated = rig.result(), rig.result("simulated")
    assert real["exchanges"] == simulated["exchanges"]
    for key in "bytes_up", "bytes_down":
        assert real[key] == pytest.approx(simulated[key], rel=0.01)


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ([], Step.kind),
        pytest.param(["model.name=cnn", "model.norm=batch"], Kind.NORM, marks=pytest.mark.slow),
    ],
)
def test_a_step_goes_on_without_a_dead_site_which_then_rejoins(rig4, model, kind):
    rig = rig4
    server, others = rig.serve(*SUMMED, *HASTY, *model), [rig.join(site) for site in SITES[:2]]
    dies_in = 2 if kind == Step.kind else None  # BatchNorm's sums name no round, so that is the first
    victim, holder = puppet(rig, "site-3", When(die, dies_in, kind)), puppet(rig, "site-2", When(hold, 5))
    assert victim.wait() == -signal.SIGKILL
    holder.says("holding")
    back = rig.join("site-3")
    server.says("site-3 answers again")
    release(rig, holder)
    rig.succeed(server, back, *others)
    lines = rig.metrics()
    lost = lines[(dies_in or 1) - 1]
    assert (lost["sites"], lost["late"]) == (SITES, ["site-3"]) and "site-3" in lines[-1]["sites"]
    assert rig.gap("run", "site-3") == 0 and rig.result()["rejected"] == {}


@pytest.mark.slow
def test_a_latecomer_takes_part(rig4):
    server, sites, holder = held_at(rig4, [*SUMMED, "federation.sites=3", "rounds=40"])
    late = rig4.join("site-3")
    late.says("about to take part")
    release(rig4, holder)
    rig4.succeed(server, late, *sites.values())
    assert len(rig4.metrics()[0]["sites"]) == 3 and len(rig4.metrics()[-1]["sites"]) == 4


@pytest.mark.slow
def test_a_site_that_wants_more_company_gets_it(rig4):
    sites = [rig4.join(f"site-{number}", "--min-sites=4") for number in range(4)]
    rig4.succeed(rig4.serve(*SUMMED, "train.sites_per_round=3"), *sites)
    assert all(len(line["sites"]) == 4 for line in rig4.metrics())


def test_server_and_sites_warn_that_small_steps_show_rows(rig):
    parties = [rig.serve("method.name=minibatch", "rounds=2"), *map(rig.join, SITES)]
    rig.succeed(*parties)
    assert all(party.log.count("rows can be read") == 1 for party in parties)
