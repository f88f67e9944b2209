"""What `serve` and `join` say, and how they exit, when a site may not take part."""

import os
import re

import pytest

from unskew.kits.provision import provision
from unskew.protos import channel

pytestmark = pytest.mark.slow


def show_handshakes():
    os.environ["GRPC_VERBOSITY"] = "info"


def newer_release():
    channel.__version__ = "9.9.0"


def test_another_federations_site_is_told_and_the_server_can_log_the_handshake(rig, tmp_path):
    provision(tmp_path / "foreign", rig.host, ["site-0"])
    server = rig.serve(before=show_handshakes)
    server.says("Listening")
    site = rig.join("site-0", "--kit", tmp_path / "foreign/site-0")
    assert site.wait() == 2 and "belongs to another federation" in site.log
    server.says("Handshake failed")
    assert "joined" not in server.log


def test_another_release_is_refused_at_both_ends(rig):
    server, site = rig.serve(), rig.join("site-0", before=newer_release)
    assert site.wait() == 2 and "upgrade the server" in site.log
    assert re.search(r"\d\d:\d\d:\d\d warning: Refused site-0: .* the site runs 9\.9\.0", server.log)


def test_a_certificate_warns_before_it_expires_and_is_refused_after(own_rig):
    rig = own_rig
    provision(rig.kits, sites=["soon"], days=10)
    provision(rig.kits, sites=["late"], days=-0.5)
    server, soon, late = rig.serve(), rig.join("soon"), rig.join("late")
    assert late.wait() == 2 and "--renew" in late.log
    server.says("soon joined")
    assert "expires on" in soon.log and "late joined" not in server.log


def test_of_two_processes_with_one_kit_the_later_takes_over(rig):
    server, earlier = rig.serve("method.name=fedavg", "rounds=2"), rig.join("site-0")
    server.says("site-0 joined")
    later = rig.join("site-0", "--out=later")
    assert earlier.wait() == 1 and "took its place" in earlier.log
    rig.succeed(server, later, rig.join("site-1"), rig.join("site-2"))
