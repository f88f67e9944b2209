"""Who gets in, and what those who do not are told."""

import dataclasses
import os
import socket
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support.federation import PATIENCE, Federation, RawSite, app_of, greet, until

from unskew.client.transport.route import Route
from unskew.errors import InputError, RunError
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.protos import transport_pb2 as pb
from unskew.protos.channel import PROTOCOL, Address, hello
from unskew.protos.payload import Payload
from unskew.server import health
from unskew.server.transport.grpc_grid import GrpcGrid
from unskew.server.transport.hub import MOST_STREAMS


@pytest.fixture
def foreign(tmp_path):
    provision(tmp_path / "foreign", "127.0.0.1", ["a"])
    return load_kit(tmp_path / "foreign" / "a", "site")


def test_only_this_federation_s_sites_get_in(federation, foreign):
    a, b, server = federation.kit("a"), federation.kit("b"), load_kit(federation.kits / "server", "server")

    def admitted(key=None, certificate=None):
        credentials = grpc.ssl_channel_credentials(a.ca_pem, key, certificate)
        return greet(federation.address, credentials) == grpc.StatusCode.OK

    assert admitted(a.key_pem, a.cert_pem)
    assert greet(federation.address, None) == grpc.StatusCode.UNAVAILABLE
    assert not admitted()
    assert not admitted(foreign.key_pem, foreign.cert_pem)
    assert not admitted(a.key_pem, b.cert_pem)
    assert not admitted(server.key_pem, server.cert_pem)
    assert not admitted(server.key_pem, health.probe_certificate(server))


def test_a_site_is_who_its_certificate_says(federation):
    federation.start("a", kit=dataclasses.replace(federation.kit("a"), name="b"))
    assert until(federation.names) == ["a"]


def test_a_site_cannot_pose_as_the_server(tmp_path):
    federation = Federation(tmp_path, ["a", "localhost"], host="localhost")
    impostor = GrpcGrid(federation.kit("localhost"), "localhost:0", job_text="", spool=tmp_path)
    try:
        with pytest.raises(InputError, match="certificate of the site localhost, not the server's"):
            federation.start("a", server=f"localhost:{impostor.port}").result(PATIENCE)
    finally:
        impostor.close("done")
        federation.close()


def test_revoking_drops_a_connected_site_and_keeps_it_out(federation, caplog):
    kit = federation.kit("b")
    federation.join("a")
    site = federation.join("b")
    provision(federation.kits, revoke=["b"])
    for attempt in (site, federation.start("b", kit=kit)):
        with pytest.raises(InputError, match="refused this site: the certificate of b was revoked"):
            attempt.result(PATIENCE)
    assert federation.names() == ["a"]
    assert "Dropped b" in caplog.text
    assert "Refused a connection from 127.0.0.1" in caplog.text


def test_a_site_provisioned_during_the_run_joins(federation):
    provision(federation.kits, sites=["d"])
    federation.join("d")
    assert federation.ask("d", Payload({"n": 1})).values == {"n": 1}


def test_a_second_process_replaces_the_first_which_exits(federation):
    first = federation.join("a", app_of(lambda payload: Payload({"process": 1})))
    federation.start("a", app_of(lambda payload: Payload({"process": 2})))
    with pytest.raises(RunError, match="took its place"):
        first.result(PATIENCE)
    assert federation.ask("a").values == {"process": 2}


def test_a_site_cannot_hoard_streams(federation):
    federation.join("a")
    idle = []
    for _ in range(MOST_STREAMS):
        idle.append(RawSite(federation, "a"))
        idle[-1].receive()
    with pytest.raises(grpc.RpcError):
        idle[0].receive()
    assert federation.ask("a", Payload({"n": 1})).values == {"n": 1}
    for site in idle:
        site.__exit__()


@pytest.mark.parametrize(
    ("greeting", "who"),
    [
        (pb.Hello(protocol=PROTOCOL, version="0.10.0"), "server"),
        (pb.Hello(protocol=PROTOCOL + 1, version=hello().version), "server"),
        (pb.Hello(protocol=PROTOCOL, version="0.2.9"), "site"),
    ],
)
def test_another_release_is_refused_with_both_versions(federation, greeting, who):
    with RawSite(federation, "a", greeting) as site, pytest.raises(grpc.RpcError) as refusal:
        site.receive()
    assert f"server runs unskew {hello().version}" in refusal.value.details()
    assert (
        f"site runs {greeting.version} (protocol {greeting.protocol}); upgrade the {who}"
        in refusal.value.details()
    )


def test_the_listen_address_need_not_be_the_certificate_s_name_but_the_dialled_one_must(tmp_path):
    federation = Federation(tmp_path, host="localhost")
    federation.join("a", server=f"localhost:{federation.port}")
    with pytest.raises(InputError, match=r"certificate is for localhost, but this site dialled 127\.0\.0\.1"):
        federation.start("b").result(PATIENCE)
    assert (
        health.probe(load_kit(federation.kits / "server", "server"), Address("127.0.0.1", federation.port))
        is None
    )
    federation.close()


def test_another_federation_s_kit_is_named_as_the_cause(federation, foreign):
    with pytest.raises(InputError, match="belongs to another federation"):
        federation.start("a", kit=foreign).result(PATIENCE)


def test_a_port_in_use_is_refused_and_its_holder_left_alone(federation):
    (waiting := federation.folder / "spool" / "waiting.reply").touch()
    with pytest.raises(InputError, match=f"Cannot listen on {federation.address}: the port is in use"):
        federation.serve()
    assert waiting.exists()
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", federation.port), reuse_port=True)


@pytest.mark.parametrize("text", ["host", "8443", "host:0", ":8443", "host:70000", "::1:80", "https://h:443"])
def test_a_bad_address_is_explained(text):
    with pytest.raises(InputError, match="--server takes HOST:PORT"):
        Address.parse(text, "--server")


def test_the_health_service_is_the_standard_one_and_the_probe_reads_it(federation):
    with Route.choose(federation.address, "").channel(federation.kit("a")) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    assert reply.status == reply.SERVING

    command = [sys.executable, "-m", "unskew.server.health", "--kit", federation.kits / "server"]
    command += ["--port", str(federation.port)]
    unused_proxy = os.environ | {"https_proxy": federation.address, "no_proxy": ""}
    assert subprocess.run(command, env=unused_proxy, capture_output=True, text=True).stdout == "serving\n"
    federation.grid.close("done")
    assert subprocess.run(command, capture_output=True).returncode == 1
