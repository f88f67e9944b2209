"""A fault at each stage of a private job costs no site any budget, and the job none of its steps."""

import os
import resource
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from rig import until

from unskew.client.join import JoinedSite
from unskew.client.ledger import Ledger
from unskew.client.standing import stay
from unskew.protos import channel
from unskew.server.standing import runner

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="limits other processes")]

SITES, STEPS, DEADLINE = [f"site-{number}" for number in range(4)], 6, 3
PAID = ("contribute", "open", "clipped_step", "scores", "finish")
JOB = f"""rounds = {STEPS}
model.name = "linear"
data.classes = {[str(digit) for digit in range(10)]}
privacy.epsilon = 20.0
federation.deadline = {DEADLINE}
"""


def hasty():
    """The waits that would make an outage of seconds pass unnoticed."""
    channel.DEAD_SECONDS = DEADLINE
    stay.DISK_SECONDS = runner.FULL_DISK_SECONDS = 0.5


def at_each_stage(fault, wanted=""):
    """In a site's process: call `fault` before it first answers each kind of request, in each census sum."""
    answer, seen = JoinedSite.answer, set()

    def answer_after_fault(site, request):
        stage = f"{request.kind} {getattr(request, 'step', '')} {sum('settled' in key for key in site.store)}"
        stage = stage if "brief" not in site.store else stage.rpartition(" ")[0]
        if stage not in seen and any(word in stage for word in wanted or [""]):
            fault(stage)
            seen.add(stage)
        return answer(site, request)

    hasty()
    JoinedSite.answer = answer_after_fault


def freeze(pid, lift=False):
    os.kill(pid, signal.SIGCONT if lift else signal.SIGSTOP)


def fill_disk(pid, lift=False):
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY * lift, resource.RLIM_INFINITY))


def strike(fault, pid, stage):
    until(lambda: not Path("struck").exists())
    Path("struck").write_text(stage)
    fault(pid or os.getpid())


def start(rig, script=None):
    (rig.data / "job.toml").write_text(JOB)
    flags = ["--kit", rig.kits / "server", "--listen", rig.address, "--out", "jobs", "--device=cpu"]
    (server := rig.command("serve", "--stay", *flags, before=hasty)).says("Listening on")
    hooks = [hasty] * 3 + [script(server) if script else hasty]
    policies = [rig.policy(site, epsilon=20.0) for site in SITES]
    sites = [
        rig.join(site, "--stay", "--policy", policy, before=hook)
        for site, policy, hook in zip(SITES, policies, hooks, strict=True)
    ]
    return server, sites[-1]


def assert_nothing_lost(rig, id_):
    rig.ended(id_)
    result = rig.result(f"jobs/{id_}")
    assert (result["rounds"], result["privacy"]["steps"]) == (STEPS, STEPS)
    assert result["scored_on"] == "the sites' held-back rows, with noise", rig.logs()
    for site in SITES:
        assert [run.epsilon for run in Ledger(rig.folder / "policies" / site / "spent.json").entries()] == [
            20
        ]
        assert rig.gap(f"jobs/{id_}", f"{site}/{id_}") == 0 and rig.result(f"{site}/{id_}")["sites"] == 4
        assert not (rig.folder / site / "approvals").exists()
    assert all(line["sites"] == SITES for line in rig.metrics(f"jobs/{id_}"))


@pytest.mark.parametrize(
    ("fault", "victim", "quorum"),
    [
        *((fault, "site", quorum) for fault in (freeze, fill_disk) for quorum in (3, 4)),
        (freeze, "server", 3),
        (fill_disk, "server", 4),  # it may go on unharmed, and the site then waits to strike again
    ],
)
def test_a_fault_at_every_stage_is_waited_out(standing, fault, victim, quorum):
    """With a quorum, a site that is silent before anyone has paid is left behind; there it is spared."""
    rig, stages = standing(4), []
    wanted = PAID if (victim, quorum) == ("site", 3) else ()

    def script(server):
        return partial(at_each_stage, partial(strike, fault, victim == "server" and server.pid), wanted)

    server, site = start(rig, script)
    id_, struck = rig.enqueue(f"federation.quorum={quorum}"), rig.folder / "struck"
    record = rig.folder / "jobs/queue" / id_ / "job.json"
    while until(lambda: struck.exists() or '"ending": null' not in record.read_text()) and struck.exists():
        time.sleep(2 * DEADLINE)
        stages.append(struck.read_text())
        fault((server if victim == "server" else site).pid, lift=True)
        struck.unlink()

    assert_nothing_lost(rig, id_)
    assert sum("contribute" in stage for stage in stages) == 2 and "scores" in " ".join(stages), stages
    assert "clipped_step" in " ".join(stages), stages


def test_a_ledger_that_cannot_be_written_is_waited_for(standing):
    rig = standing(4)
    (obstacle := rig.folder / "policies/site-3/.spent.json.partial").mkdir(parents=True)
    start(rig)
    id_ = rig.enqueue("federation.quorum=3", "federation.deadline=5")
    rig.when(id_, lambda job: job["waits_for"].get("site-3") == "it cannot write to its disk")
    time.sleep(6)
    obstacle.rmdir()
    assert_nothing_lost(rig, id_)


def run_out_of_memory(stage):
    if not Path("mended").exists():
        raise MemoryError


def test_a_job_that_fails_in_its_census_is_resumed_at_no_new_charge(standing):
    rig = standing(4)
    start(rig, lambda server: partial(at_each_stage, run_out_of_memory, ["contribute 1"]))
    id_ = rig.enqueue("federation.quorum=3", "federation.deadline=60")
    reason = rig.ended(id_, "failed")["reason"]
    assert "site-3" in reason and "MemoryError" in reason and "site-0" not in reason
    assert Ledger(rig.folder / "policies/site-0/spent.json").entries()

    (rig.folder / "mended").touch()
    rig.remote.resume(id_)
    assert_nothing_lost(rig, id_)
