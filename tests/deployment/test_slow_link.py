"""A whole run with one site behind a link of 50 kB/s, and a model that is larger than the links' window."""

import pytest
from support.federation import until
from support.puppets import SITES
from support.slow_link import SlowLink

from unskew.protos.channel import WINDOW

WIDE = """from torch import nn
def build(shape, n):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8000), nn.ReLU(), nn.Linear(8000, n))
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_run_finishes_and_the_link_is_never_taken_for_dead(own_rig):
    rig, allow = own_rig, ("--allow", "wide:build")
    for folder in rig.folder, rig.data:
        (folder / "wide.py").write_text(WIDE)
    server = rig.serve("method.name=fedavg", "rounds=1", "model.name=wide:build")
    server.says("Listening")
    with SlowLink(int(rig.address.rpartition(":")[2]), 50_000) as link:
        sites = [rig.join(site, *allow) for site in SITES[1:]]
        sites.append(rig.join("site-0", *allow, "--server", link.address))
        until(lambda: not server.alive, 800, pause=1)
        rig.succeed(server, *sites)
    assert (rig.folder / "site-0/model.safetensors").stat().st_size > WINDOW
    assert link.connections == 1 and rig.gap("run", "site-0") == 0
    assert rig.metrics()[0]["sites"] == SITES
