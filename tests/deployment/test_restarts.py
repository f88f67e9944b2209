"""The server is stopped, killed or out of disk, and the same command resumes it."""

import resource
import signal
import sys
from functools import partial

import pytest
from rig import until
from support.puppets import SITES, When, die_past, held_at, hold, puppet, release

from unskew.protos.requests import Kind
from unskew.queries import RefitMoments

slow = pytest.mark.slow
SETTINGS = ["method.name=scaffold", "rounds=6"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limits")


def ends_as_unbroken(rig, settings, *parties):
    rig.succeed(*parties)
    rig.simulate(*settings)
    assert rig.gap("run", "simulated") == 0
    assert [line["round"] for line in rig.metrics()] == [line["round"] for line in rig.metrics("simulated")]
    assert rig.result()["rejected"] == {}


def test_sigterm_ctrl_c_and_sigkill_lose_nothing(rig):
    server, sites, holder = held_at(rig, SETTINGS)
    assert server.stop(signal.SIGTERM) == 130 and "The same command resumes" in server.log
    sites["site-0"].says("The server has paused the run")
    for number in signal.SIGINT, signal.SIGKILL:
        server = rig.serve(*SETTINGS)
        server.says("Resuming after round 2")
        assert server.stop(number) == (130 if number == signal.SIGINT else -number)
        assert "Traceback" not in server.log
    release(rig, holder)
    ends_as_unbroken(rig, SETTINGS, rig.serve(*SETTINGS), *sites.values())


@slow
@pytest.mark.parametrize(
    "settings",
    [
        ["method.name=summed", "rounds=8"],
        ["method.name=auto", "passes=3"],
        ["method.name=auto", "rounds=5"],
        ["method.name=auto", "rounds=8", "method.tolerate=1"],
        ["method.name=strata", "rounds=8", "method.tolerate=1"],
        ["method.name=fedwcm", "rounds=6"],
        ["method.name=fedbss", "rounds=6"],
        ["method.name=stratify-relay", "rounds=20"],
    ],
    ids=lambda settings: "-".join(setting.split("=")[1] for setting in settings),
)
def test_a_method_survives_a_stop_and_the_loss_of_a_site_and_the_server(rig, settings):
    server, sites, holder = held_at(rig, settings)
    server.stop(signal.SIGTERM)
    holder.stop()
    server, holder = rig.serve(*settings), puppet(rig, "site-2", When(hold, 5))
    holder.says("holding")
    assert "Resuming after round" in server.log
    for party in server, holder, sites["site-0"]:
        party.stop()
    restarted = rig.serve(*settings), rig.join("site-0"), rig.join("site-2")
    ends_as_unbroken(rig, settings, *restarted, sites["site-1"])


@slow
@pytest.mark.parametrize(
    "moment",
    [
        {"kind": Kind.HELLO},
        {"step": "contribute"},
        {"step": "open"},
        {"kind": Kind.TOTALS},
        {"kind": Kind.BRIEF},
        {"step": "release"},
        {"kind": RefitMoments.kind},
        {"step": "release", "after": RefitMoments.kind},
        {"kind": Kind.FINISH},
    ],
    ids=lambda moment: "-".join(moment.values()),
)
def test_a_kill_at_each_stage_of_a_secure_run_with_a_refit(rig, moment):
    settings = ["method.name=fedavgm", "rounds=3", "method.refit=true", "privacy.secure_aggregation=true"]
    server, holder = rig.serve(*settings), puppet(rig, "site-2", When(hold, **moment))
    sites = [rig.join(site) for site in SITES[:2]]
    holder.says("holding")
    if moment.get("kind") is Kind.FINISH:
        rig.succeed(*sites)
    server.stop()
    release(rig, holder)
    ends_as_unbroken(rig, settings, rig.serve(*settings), *sites)


@linux_only
def test_a_full_disk_keeps_the_last_checkpoint_and_the_sites_wait(rig):
    settings = [*SETTINGS, "model.name=mlp"]
    server, sites, holder = held_at(rig, settings, round=1)
    checkpoint = rig.folder / "run/checkpoint/state.safetensors"
    before = checkpoint.read_bytes()
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)
    release(rig, holder)
    assert (
        server.wait() == 1 and "The last checkpoint is kept" in server.log and "Traceback" not in server.log
    )
    assert checkpoint.read_bytes() == before and not list(checkpoint.parent.glob(".*"))
    ends_as_unbroken(rig, settings, rig.serve(*settings), *sites.values())


@slow
@linux_only
def test_a_kill_in_the_middle_of_a_save_keeps_the_checkpoint_before_it(rig):
    settings = [*SETTINGS, "model.name=mlp"]
    server = rig.serve(*settings, before=partial(die_past, 500_000))  # the first checkpoint has no controls
    sites = [rig.join(site) for site in SITES]
    assert server.wait() == -signal.SIGXFSZ
    checkpoint = rig.folder / "run/checkpoint"
    assert list(checkpoint.glob(".*"))
    ends_as_unbroken(rig, settings, rig.serve(*settings), *sites)
    assert not list(checkpoint.glob(".*"))


@slow
@linux_only
def test_a_site_with_a_full_disk_says_so_and_gets_the_model_when_restarted(rig):
    settings = [*SETTINGS, "model.name=mlp"]
    server, sites, holder = held_at(rig, settings)
    resource.prlimit(sites["site-0"].pid, resource.RLIMIT_FSIZE, (100_000,) * 2)
    release(rig, holder)
    assert sites["site-0"].wait() == 1 and "Traceback" not in sites["site-0"].log
    ends_as_unbroken(rig, settings, rig.join("site-0"), server, sites["site-1"])
    assert rig.gap("run", "site-0") == 0


@slow
def test_a_damaged_checkpoint_is_named_and_the_sites_keep_waiting(rig):
    server, sites, holder = held_at(rig, SETTINGS)
    server.stop(signal.SIGTERM)
    release(rig, holder)
    checkpoint = rig.folder / "run/checkpoint/state.safetensors"
    whole = checkpoint.read_bytes()
    checkpoint.with_name("previous.safetensors").write_bytes(whole[:-1])
    checkpoint.write_bytes(whole[:100])
    server = rig.serve(*SETTINGS)
    assert server.wait() == 2 and "is damaged" in server.log
    checkpoint.write_bytes(whole)
    ends_as_unbroken(rig, SETTINGS, rig.serve(*SETTINGS), *sites.values())


@slow
def test_a_restart_may_lower_the_quorum_to_go_on_without_a_site(rig):
    server, sites, holder = held_at(rig, SETTINGS)
    holder.stop()
    server.stop(signal.SIGTERM)
    rig.succeed(rig.serve(*SETTINGS, "federation.quorum=2", "federation.deadline=2"), *sites.values())
    assert [len(line["sites"]) for line in rig.metrics()] == [3, 3, 2, 2, 2, 2]


@slow
def test_sites_refuse_a_server_that_has_started_afresh(rig):
    server, sites, holder = held_at(rig, SETTINGS)
    server.stop()
    release(rig, holder)
    rig.serve(*SETTINGS, out="afresh")
    until(lambda: not sites["site-0"].alive, rig.logs)
    assert sites["site-0"].wait() == 2 and "holds another run" in sites["site-0"].log
