"""scripts/endurance.py: ten jobs through random kills, and fifty in a row."""

import sys

import endurance as script
import pytest
from standing_rig import StandingRig

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_ten_jobs_end_as_they_should_through_kills_of_every_party(tmp_path):
    with StandingRig(tmp_path) as rig:
        found = script.kills(rig, seed=1)
    assert found["states"] == {name: case.state for name, case in script.CASES.items()}, found["reasons"]
    assert found["gaps"] == {name: 0 for name, case in script.CASES.items() if case.exact}
    assert (
        "site-1" in found["reasons"]["refused by a site"]
        and "`never`" in found["reasons"]["refused by a site"]
    )
    assert len(found["kills"]) == 4 and not found["tracebacks"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_threads_and_files_are_flat_over_fifty_jobs(tmp_path):
    with StandingRig(tmp_path) as rig:
        usage = script.jobs(rig, 50)["usage"]
    for after in usage.values():
        assert after[50]["memory"] < 1.05 * after[20]["memory"], usage
        assert (
            after[50]["threads"] <= after[10]["threads"] + 4 and after[50]["files"] <= after[10]["files"] + 1
        )
