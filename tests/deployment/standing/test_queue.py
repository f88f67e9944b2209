"""Jobs that wait let others by, failed ones go on, and a full disk takes no command from the operator."""

import json
import resource
import sys

import pytest
from rig import until
from support.puppets import SITES

from unskew.client.standing.approvals import Approvals
from unskew.errors import InputError, RunError

QUICK = ("method.name=fedavg", "rounds=2")


def approve(rig, id_, site, *flags):
    until(lambda: id_ in [run.key for run in Approvals(rig.folder / site).offered()], rig.logs)
    rig.run("approve", id_, "--out", site, *flags)


def test_a_job_that_waits_lets_the_next_go_by_and_one_that_failed_is_resumed(standing):
    rig = standing()
    rig.stand(), rig.site("site-0"), rig.site("site-1"), rig.site("site-2", approve=True).says("Standing by")
    first, second = rig.enqueue(*QUICK), rig.enqueue(*QUICK)
    rig.when(first, lambda job: job["waits_for"] == {"site-2": "its operator has yet to approve the job"})
    approve(rig, second, "site-2")
    rig.ended(second)
    assert rig.when(first, lambda job: job["state"] == "waiting")["started"] is None

    approve(rig, first, "site-2", "--refuse")
    assert rig.ended(first, "failed")["resumable"]
    rig.succeed(resumed := rig.operate("submit", "--resume", "1"))
    assert resumed.log.strip() == first
    approve(rig, first, "site-2")
    assert not rig.ended(first)["resumable"] and rig.gap(f"jobs/{first}", f"jobs/{second}") == 0
    with pytest.raises(InputError, match="cannot be resumed: it is done"):
        rig.remote.resume(first)


@pytest.mark.slow
def test_a_running_job_that_comes_to_need_approval_makes_way_and_loses_no_round(standing):
    rig, long = standing(), ("method.name=fedavg", "rounds=300")
    rig.stand(), [rig.site(site) for site in SITES]
    first = rig.submit(*long)
    rig.when(first, lambda job: job.get("round"))
    rig.policy("site-2", approve=True)
    rig.when(first, lambda job: job["state"] == "waiting")
    approve(rig, second := rig.enqueue(*QUICK), "site-2")
    rig.ended(second)
    approve(rig, first, "site-2")
    rig.ended(first)
    rig.simulate(*long)
    assert rig.gap(f"jobs/{first}", "simulated") == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limits")
@pytest.mark.parametrize("restart", [False, True])
def test_a_server_that_can_write_nothing_still_cancels_and_hands_out(standing, restart):
    rig, unlimited = standing(), resource.RLIM_INFINITY
    server, _ = rig.stand(), [rig.site(site) for site in SITES]
    rig.ended(done := rig.enqueue(*QUICK))
    rig.when(endless := rig.enqueue("method.name=fedavg", "rounds=1000000"), lambda job: job.get("round"))
    audit = rig.folder / "jobs/audit.jsonl"
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (audit.stat().st_size + 20, unlimited))
    rig.when(endless, lambda job: "server" in job["waits_for"])
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (0, unlimited))

    rig.succeed(rig.operate("fetch", done, "--out", "fetched"), rig.operate("cancel", endless))
    with pytest.raises(RunError, match="disk failed"):
        rig.enqueue(*QUICK)
    assert rig.gap("fetched", f"jobs/{done}") == 0
    if restart:
        server.stop()
        rig.stand()
    else:
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        until(lambda: '"cancel"' in audit.read_text() and '"fetch"' in audit.read_text())
    assert rig.status(endless)["state"] == "cancelled"
    rig.ended(rig.enqueue(*QUICK))
    assert all(json.loads(line)["action"] for line in audit.read_text().splitlines())
