import json
import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import typer
from typer.testing import CliRunner

from unskew.cli.provision import command
from unskew.errors import BadMessage, InputError
from unskew.kits.kit import load_kit
from unskew.kits.provision import kits_in_memory, provision


@pytest.fixture
def kits(tmp_path):
    provision(tmp_path / "kits", ["localhost", "127.0.0.1"], ["a", "b", "c"])
    return tmp_path / "kits"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_kits_know_their_holder_and_the_federation(kits):
    server, site = load_kit(kits / "server", "server"), load_kit(kits / "b", "site")
    assert (server.hosts, server.sites()) == (("localhost", "127.0.0.1"), ("a", "b", "c"))
    assert site.name == server.admit(site.cert_pem) == "b"
    assert site.expiry_warning() is None
    assert "PRIVATE" not in repr(site)


def test_secrets_are_mode_600_and_not_in_the_servers_kit(kits):
    private = [*kits.glob("*/key.pem"), *kits.glob("*/*.secret")]
    assert len(private) == 5 + 2 * 4
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
    assert sum(map(len, contents(kits / "server").values())) < 4000
    assert (kits / "a/group.secret").read_bytes() not in b"".join(contents(kits / "server").values())


def test_a_newcomer_changes_no_kit_and_is_admitted_by_a_stale_server(kits, tmp_path):
    stale = load_kit(shutil.copytree(kits / "server", tmp_path / "copy"), "server")
    live = load_kit(kits / "server", "server")
    before = {name: contents(kits / name) for name in "abc"}
    assert provision(kits, ["127.0.0.1", "localhost"], ["a", "b", "c", "d"]).issued == ("d",)
    assert {name: contents(kits / name) for name in "abc"} == before
    newcomer = load_kit(kits / "d", "site")
    assert stale.admit(newcomer.cert_pem) == "d"
    assert live.sites() == ("a", "b", "c", "d")
    assert newcomer.fingerprint == load_kit(kits / "a", "site").fingerprint


def test_revocation_reaches_a_running_server_and_lasts(kits):
    server, barred = load_kit(kits / "server", "server"), load_kit(kits / "b", "site")
    provision(kits, revoke=["b"])
    assert provision(kits, sites=["a", "b", "c"]).issued == ()
    assert server.sites() == ("a", "c")
    (kits / "server/sites.json").write_text('{"form')
    with pytest.raises(BadMessage, match="revoked"):
        server.admit(barred.cert_pem)


def test_rotation_gives_new_secrets_to_all_but_the_revoked(kits):
    old = load_kit(kits / "a", "site")
    shutil.rmtree(kits / "c")
    provision(kits, revoke=["b"], rotate=True)
    provision(kits, sites=["d"])
    a, b, c, d = (load_kit(kits / name, "site") for name in "abcd")
    assert a.fingerprint == c.fingerprint == d.fingerprint != b.fingerprint == old.fingerprint
    assert a.group_secret != old.group_secret and a.ckks != old.ckks


def test_expiry_is_announced_refused_and_renewed(kits):
    provision(kits, sites=["soon"], days=10)
    provision(kits, sites=["late"], days=-0.5)
    assert "expires on" in load_kit(kits / "soon", "site").expiry_warning()
    with pytest.raises(InputError, match=r"expired.*--renew"):
        load_kit(kits / "late", "site")
    with pytest.raises(BadMessage, match="expired"):
        load_kit(kits / "server", "server").admit((kits / "late/cert.pem").read_bytes())
    secrets = load_kit(kits / "a", "site").fingerprint
    provision(kits, renew=True)
    assert load_kit(kits / "late", "site").fingerprint == secrets


def test_a_new_host_reissues_only_the_server(kits):
    assert provision(kits, ["Bücher.example", "[::1]"]).issued == ("server",)
    assert load_kit(kits / "server", "server").hosts == ("xn--bcher-kva.example", "::1")


def test_only_this_federations_sites_are_admitted(kits):
    server, (_, strangers) = load_kit(kits / "server", "server"), kits_in_memory(["a"], 0)
    for certificate, why in [
        (strangers["a"].cert_pem, "another federation"),
        (server.cert_pem, "the server's"),
        (server.ca_pem, "cannot be read"),
        (b"junk", "cannot be read"),
        (bytes(10**5), "too large"),
    ]:
        with pytest.raises(BadMessage, match=why):
            server.admit(certificate)


def echo_over_tls(serving, dialling):
    """One call over stock gRPC with mutual TLS; returns the certificate that the server saw."""
    handler = grpc.unary_unary_rpc_method_handler(lambda _, call: call.auth_context()["x509_pem_cert"][0])
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("t", {"Who": handler})])
        pair = [(serving.key_pem, serving.cert_pem)]
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials(pair, serving.ca_pem, True))
        server.start()
        credentials = grpc.ssl_channel_credentials(dialling.ca_pem, dialling.key_pem, dialling.cert_pem)
        options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", "localhost")]
        try:
            with grpc.secure_channel(f"127.0.0.1:{port}", credentials, options) as channel:
                return channel.unary_unary("/t/Who")(b"", timeout=30)
        finally:
            server.stop(0).wait()


def test_tls_holds_each_certificate_to_its_role(kits):
    provision(kits, sites=["localhost"])
    server, site = load_kit(kits / "server", "server"), load_kit(kits / "a", "site")
    assert server.admit(echo_over_tls(server, site)) == "a"
    with pytest.raises(grpc.RpcError):
        echo_over_tls(load_kit(kits / "localhost", "site"), site)
    with pytest.raises(grpc.RpcError):
        echo_over_tls(server, server)


@pytest.mark.parametrize(
    "names", [["../x"], ["a/b"], [""], [".x"], ["x."], ["Server"], ["authority"], ["NUL"], ["x", "x"], ["A"]]
)
def test_bad_site_names_write_nothing(kits, names):
    before = sorted(kits.parent.rglob("*"))
    with pytest.raises(InputError):
        provision(kits, sites=["fine", *names])
    assert sorted(kits.parent.rglob("*")) == before


@pytest.mark.parametrize("host", ["", "x:8443", "https://x", "0.0.0.0", "a b", "*.x", "300.1.1.1"])
def test_bad_hosts_are_refused(tmp_path, host):
    with pytest.raises(InputError, match="--host"):
        provision(tmp_path, host, ["a"])


def test_provisioning_overwrites_nothing_foreign(kits):
    (kits / "notes").mkdir()
    (kits / "notes/mine.txt").write_text("keep")
    with pytest.raises(InputError, match="not this federation's"):
        provision(kits, sites=["notes"])
    with pytest.raises(InputError, match="Cannot revoke z"):
        provision(kits, revoke=["z"])
    shutil.rmtree(kits / "authority")
    with pytest.raises(InputError, match="authority"):
        provision(kits, "localhost", ["d"])


@pytest.mark.parametrize(
    ("name", "role", "message"),
    [
        ("nowhere", "site", "no kit at"),
        (".", "server", "several kits"),
        ("a/key.pem", "site", "not a kit"),
        ("authority", "server", "authority's kit"),
        ("server", "site", "the server's kit"),
        ("a", "server", "a site's kit"),
    ],
)
def test_the_wrong_kit_is_named(kits, name, role, message):
    with pytest.raises(InputError, match=message):
        load_kit(kits / name, role)


@pytest.mark.parametrize(("name", "role"), [("a", "site"), ("server", "server")])
def test_any_cut_or_missing_file_is_noticed(kits, name, role):
    for file, content in contents(kits / name).items():
        (kits / name / file).write_bytes(content[: len(content) // 2])
        with pytest.raises(InputError, match="damaged"):
            load_kit(kits / name, role)
        (kits / name / file).unlink()
        with pytest.raises(InputError, match=file):
            load_kit(kits / name, role)
        (kits / name / file).write_bytes(content)


def test_mixed_up_and_newer_kits_are_refused(kits):
    shutil.copy(kits / "b/key.pem", kits / "a")
    with pytest.raises(InputError, match="does not belong"):
        load_kit(kits / "a", "site")
    (kits / "b/kit.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="newer"):
        load_kit(kits / "b", "site")


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads everything")
def test_an_unreadable_key_names_the_remedy(kits):
    (kits / "a/key.pem").chmod(0)
    with pytest.raises(InputError, match="chown"):
        load_kit(kits / "a", "site")


@pytest.mark.parametrize("target", ["ckks.parameters", "ckks.secret"])
def test_a_server_kit_with_the_private_context_is_refused(kits, target):
    shutil.copy(kits / "a/ckks.secret", kits / "server" / target)
    with pytest.raises(InputError, match="private key"):
        load_kit(kits / "server", "server")


def test_loading_imports_nothing_heavy(kits):
    script = (
        "import sys; from unskew.kits.kit import load_kit; load_kit(sys.argv[1], 'site');"
        "sys.exit(any(name in sys.modules for name in ('tenseal', 'torch', 'numpy')))"
    )
    subprocess.run([sys.executable, "-c", script, kits / "a"], check=True)


def test_simulated_sites_may_have_any_name():
    names = ["Zürich / Nord", "server", "x" * 300, "50%"]
    server, sites = kits_in_memory(names, seed=1)
    assert [server.admit(sites[name].cert_pem) for name in names] == names
    assert sites["50%"].group_secret == kits_in_memory(["a"], 1)[1]["a"].group_secret
    assert sites["50%"].group_secret != kits_in_memory(["a"], 2)[1]["a"].group_secret


def test_the_command_adds_revokes_and_says_what_to_reissue(tmp_path):
    app = typer.Typer()
    app.command()(command)

    def run(*arguments):
        result = CliRunner().invoke(app, [*arguments, "--out", str(tmp_path)], catch_exceptions=False)
        assert result.exit_code == 0
        return result.output

    run("--host", "fl.example.org,10.0.0.5", "--sites", "a, b", "--sites", "c")
    assert "Nothing to do" in run("--sites", "a,b,c")
    assert "group secret and the CKKS key" in run("--revoke", "b")
    assert "b stays revoked" in run("--sites", "a,b,c,d")
    server = load_kit(tmp_path / "server", "server")
    assert (server.hosts, server.sites()) == (("fl.example.org", "10.0.0.5"), ("a", "c", "d"))


def test_an_operator_s_kit_holds_no_secret_and_passes_for_no_site(tmp_path):
    provision(tmp_path, "localhost", ["a", "b"], operators=["ann"])
    server, ann = load_kit(tmp_path / "server", "server"), load_kit(tmp_path / "ann", "operator")
    assert {path.name for path in (tmp_path / "ann").iterdir()} == {
        "kit.json",
        "ca.pem",
        "cert.pem",
        "key.pem",
    }
    assert server.sites() == ("a", "b") and server.admit(ann.cert_pem, "operator") == "ann"
    with pytest.raises(BadMessage, match="an operator's, not a site's"):
        server.admit(ann.cert_pem)
    with pytest.raises(BadMessage, match="a site's, not an operator's"):
        server.admit(load_kit(tmp_path / "a", "site").cert_pem, "operator")
    with pytest.raises(InputError, match="is an operator's kit, and this command needs a site kit"):
        load_kit(tmp_path / "ann", "site")
    with pytest.raises(InputError, match="both a site and an operator"):
        provision(tmp_path, operators=["a"])

    assert provision(tmp_path, operators=["ann", "bo"]).issued == ("bo",)
    assert "ann" not in provision(tmp_path, rotate=True).issued
    provision(tmp_path, revoke=["ann"])
    with pytest.raises(BadMessage, match="revoked"):
        server.admit(ann.cert_pem, "operator")
    assert provision(tmp_path, renew=True).issued == ("server", "a", "b", "bo")
