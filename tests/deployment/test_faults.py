"""Sites that die, hang, return, join late or are revoked."""

import shutil
import signal
import time

import numpy as np
import pytest
from rig import until
from support.federation import Relay
from support.puppets import SITES, When, die, held_at, hold, puppet, release

from unskew.protos.requests import Kind

slow = pytest.mark.slow
FEDAVG = ["method.name=fedavg", "rounds=6"]
HASTY = ["federation.quorum=2", "federation.deadline=1.5"]


@pytest.mark.slow
def test_a_round_closes_without_a_dead_site_which_then_rejoins(rig):
    server, first = rig.serve(*FEDAVG, *HASTY), rig.join("site-0")
    victim, holder = puppet(rig, "site-1", When(die, 2)), puppet(rig, "site-2", When(hold, 4))
    assert victim.wait() == -signal.SIGKILL
    holder.says("holding")
    back = rig.join("site-1")
    server.says("site-1 answers again")
    release(rig, holder)
    rig.succeed(server, first, back)
    lines = rig.metrics()
    assert (lines[1]["sites"], lines[1]["late"]) == (["site-0", "site-2"], ["site-1"])
    assert "late" not in lines[2] and "site-1" in lines[-1]["sites"]
    assert rig.gap("run", "site-1") == 0
    assert "round 1, 3 sites connected" in first.log


def test_a_hanging_site_costs_one_deadline_and_its_late_update_never_counts(rig):
    def counted(site):
        return [line["round"] for line in rig.metrics() if site in line["sites"]]

    server, first = rig.serve(*FEDAVG, *HASTY), rig.join("site-0")
    sleeper, holder = puppet(rig, "site-1", When(hold, 2)), puppet(rig, "site-2", When(hold, 5))
    holder.says("holding")
    release(rig, sleeper)
    server.says("site-1 answers again")
    release(rig, holder)
    rig.succeed(server, first)
    assert not {2, 3, 4} & set(counted("site-1")) and 6 in counted("site-1")
    assert [line["round"] for line in rig.metrics()[1:] if "site-1" in line.get("late", [])] == [2]
    assert rig.result()["rejected"] == {}


@pytest.mark.slow
def test_below_quorum_the_server_says_for_whom_it_waits_and_loses_nothing(rig):
    server, others = rig.serve(*FEDAVG, "federation.deadline=1"), [rig.join(s) for s in SITES[:2]]
    puppet(rig, "site-2", When(die, 3)).wait()
    server.says("2 of the 3 replies needed; missing: site-2")
    assert len(rig.metrics()) == 2
    rig.succeed(rig.join("site-2"), server, *others)
    rig.simulate(*FEDAVG)
    assert rig.gap("run", "simulated") == 0


@slow
def test_a_site_that_is_slow_to_read_its_data_is_still_in_the_census(rig4):
    server = rig4.serve(*FEDAVG, "federation.quorum=3", "federation.deadline=1")
    reader, sites = puppet(rig4, "site-3", When(hold, kind=Kind.HELLO)), [rig4.join(site) for site in SITES]
    reader.says("holding")
    time.sleep(4)
    release(rig4, reader)
    rig4.succeed(server, *sites)
    assert "for 6 rounds: 4 sites" in server.log


@slow
def test_a_round_starts_again_when_a_returning_site_can_take_a_dead_ones_place(rig):
    server, first = rig.serve(*FEDAVG, *HASTY), rig.join("site-0")
    for victim in puppet(rig, "site-1", When(die, 2)), puppet(rig, "site-2", When(die, 4)):
        victim.wait()
    server.says("1 of the 2 replies needed; missing: site-2")
    rig.succeed(back := rig.join("site-1"), server, first)
    assert [line["sites"] for line in rig.metrics()[3:]] == [["site-0", "site-1"]] * 3
    assert "site-2 may not have the model" in server.log
    assert "round 4, 2 sites connected" in back.log


@pytest.mark.parametrize("model", [[], pytest.param(["model.name=cnn", "model.norm=batch"], marks=slow)])
@pytest.mark.slow
def test_a_stratify_step_whose_site_is_gone_is_redrawn(rig, model):
    server = rig.serve("method.name=stratify", "rounds=4", "train.batch_size=30", *HASTY, *model)
    puppet(rig, "site-1", When(die, 2, Kind.NORM if model else None))
    rig.succeed(server, rig.join("site-0"), rig.join("site-2"))
    lines, rows = rig.metrics(), sum(len(np.load(rig.file_of(site))["y"]) for site in SITES)
    assert lines[1]["late"] == ["site-1"] and "site-1" not in lines[1]["sites"]
    assert [round(line["passes"] * rows) for line in lines] == [30, 60, 90, 120]


@slow
def test_a_site_that_restarts_inside_a_batchnorm_step_changes_nothing(rig):
    settings = ["method.name=stratify", "rounds=4", "model.name=cnn", "model.norm=batch"]
    parties = [rig.serve(*settings), rig.join("site-0"), rig.join("site-2")]
    puppet(rig, "site-1", When(die, 2, Kind.NORM)).wait()
    rig.succeed(rig.join("site-1"), *parties)
    rig.simulate(*settings)
    assert rig.gap("run", "simulated") == 0 and rig.result()["rejected"] == {}


@pytest.mark.parametrize("blind", [False, pytest.param(True, marks=slow)])
@pytest.mark.slow
def test_a_fourth_site_joins_a_running_job_and_a_revoked_one_leaves_it(own_rig, blind):
    rig, settings = own_rig, ["method.name=stratify", "rounds=12", "train.batch_size=100"]
    if blind:
        settings += ["privacy.blind_server=true"]
        (rig.data / "job.toml").write_text('[model]\nname = "linear"\n')
    server, sites, holder = held_at(rig, settings)
    kit = {path: path.read_bytes() for path in (rig.kits / "site-0").iterdir()}
    rig.run("provision", "--sites=site-3", "--revoke=site-1", "--out", rig.kits)
    assert kit == {path: path.read_bytes() for path in kit}
    newcomer = rig.join("site-3")
    server.says("site-3 joined")
    assert sites["site-1"].wait() == 2 and "revoked" in sites["site-1"].log
    release(rig, holder)
    rig.succeed(server, sites["site-0"], newcomer)
    assert {site for line in rig.metrics()[3:] for site in line["sites"]} == {"site-0", "site-2", "site-3"}
    assert rig.gap("run", "site-3") == 0
    rig.run("predict", "site-3", rig.data / "test.npz")


@slow
def test_revoking_a_site_that_is_gone_for_good_ends_the_wait(own_rig):
    rig = own_rig
    server, others = rig.serve(*FEDAVG), [rig.join(site) for site in SITES[:2]]
    puppet(rig, "site-2", When(die, 3))
    server.says("not connected; missing: site-2")
    rig.run("provision", "--revoke=site-2", "--out", rig.kits)
    rig.succeed(server, *others)
    assert [len(line["sites"]) for line in rig.metrics()] == [3, 3, 2, 2, 2, 2]


@slow
@pytest.mark.parametrize("kind", [Kind.HELLO, Kind.BRIEF])
def test_a_latecomer_that_dies_on_arrival_does_not_hold_the_run(rig4, kind):
    server, sites, holder = held_at(rig4, [*FEDAVG, "federation.sites=3", "federation.deadline=2"])
    puppet(rig4, "site-3", When(die, kind=kind))
    server.says("site-3 joined")
    release(rig4, holder)
    rig4.succeed(server, *sites.values())
    assert [line["sites"] for line in rig4.metrics()] == [SITES] * 6


@pytest.mark.slow
def test_a_site_whose_data_changed_stops_and_one_that_lost_its_folder_is_briefed_again(own_rig):
    rig = own_rig
    server, sites, holder = held_at(rig, FEDAVG)
    assert sites["site-0"].stop(signal.SIGTERM) == 130 and "joins the run again" in sites["site-0"].log
    changed = rig.join("site-0", "--data", rig.file_of("site-1"))
    assert changed.wait() == 2 and "has changed since this run began" in changed.log
    shutil.rmtree(rig.folder / "site-0")
    back = rig.join("site-0")
    release(rig, holder)
    rig.succeed(server, back, sites["site-1"])
    rig.simulate(*FEDAVG)
    assert rig.gap("site-0", "simulated") == 0 and rig.result()["rejected"] == {}


@slow
def test_changed_data_in_a_new_folder_is_noticed_by_the_server(rig):
    server, sites, holder = held_at(rig, [*FEDAVG, "federation.deadline=5"])
    sites["site-0"].stop()
    impostor = rig.join("site-0", "--data", rig.data / "test.npz", "--out=elsewhere")
    release(rig, holder)
    rig.succeed(server, sites["site-1"])
    assert "Rejected site-0: its data has changed" in server.log
    assert all("site-0" not in line["sites"] for line in rig.metrics()[3:])
    assert impostor.wait() == 1 and "ended without this site" in impostor.log


@slow
def test_an_update_survives_a_firewall_that_drops_idle_links(rig):
    server, direct = rig.serve(*FEDAVG), rig.address
    others = [rig.join(site) for site in SITES[:2]]
    server.says("Listening")
    with Relay(int(direct.rpartition(":")[2]), idle=3) as relay:
        rig.address = relay.address
        trainer = puppet(rig, "site-2", When(hold, 2))
        trainer.says("holding")
        time.sleep(10)  # the local training
        release(rig, trainer)
        rig.succeed(server, *others)
    rig.simulate(*FEDAVG)
    assert rig.gap("run", "simulated") == 0


@slow
def test_a_site_that_dies_at_the_hand_over_does_not_cost_the_whole_deadline(rig):
    parties = [rig.serve(*FEDAVG), rig.join("site-0"), rig.join("site-1")]
    puppet(rig, "site-2", When(die, kind=Kind.FINISH))
    until(lambda: "They have not come back" in parties[0].log, rig.logs)
    rig.succeed(*parties)
