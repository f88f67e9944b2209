"""Choosing a proxy, and getting through a real one."""

import contextlib
import logging
import shutil
import socket
import ssl
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support.federation import PATIENCE, free_port, in_thread, until

from unskew.client.transport.route import Route
from unskew.errors import InputError
from unskew.kits.certificates import dump_key
from unskew.protos.payload import Payload


@pytest.fixture(autouse=True)
def no_inherited_proxy(monkeypatch):
    for name in ("https_proxy", "no_proxy", "HTTPS_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def tinyproxy(tmp_path):
    if not shutil.which("tinyproxy"):
        pytest.skip("tinyproxy is not installed")
    processes = []

    def start(*settings):
        port, config, log = free_port(), tmp_path / "tinyproxy.conf", tmp_path / "tinyproxy.log"
        config.write_text("\n".join([f"Port {port}", "Listen 127.0.0.1", "LogLevel Info", *settings, ""]))
        with log.open("w") as output:
            processes.append(
                subprocess.Popen(["tinyproxy", "-d", "-c", config], stdout=output, stderr=output)
            )
        until(lambda: "Accepting connections" in log.read_text())
        return f"127.0.0.1:{port}", log

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("server", "no_proxy", "proxied"),
    [
        ("fl.example.org:1", "", True),
        ("fl.example.org:1", "localhost, .example.org", False),
        ("fl.example.org:1", "EXAMPLE.org", False),
        ("fl.example.org:1", "ample.org", True),
        ("fl.example.org:1", "fl.example.org:2", True),
        ("fl.example.org:1", "fl.example.org:1", False),
        ("fl.example.org:1", "*", False),
        ("10.1.2.3:1", "10.0.0.0/8", False),
        ("11.1.2.3:1", "10.0.0.0/8", True),
        ("[::1]:1", "::1", False),
    ],
)
def test_no_proxy_exempts_from_https_proxy_but_not_from_the_flag(monkeypatch, server, no_proxy, proxied):
    monkeypatch.setenv("HTTPS_PROXY", "http://variable:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert Route.choose(server, None).proxy == (("variable", 3128) if proxied else None)
    assert Route.choose(server, "flag:8080").proxy == ("flag", 8080)
    assert Route.choose(server, "").proxy is None


@pytest.mark.parametrize("url", ["socks5://u:s3cret@h:1", "http://u:s3cret/x@h:1", "http://u:12#s3cret@h"])
def test_a_bad_proxy_url_is_refused_without_quoting_it(url):
    with pytest.raises(InputError, match="--proxy must look like") as refusal:
        Route.choose("h:1", url)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_site_works_through_a_proxy(federation, tinyproxy, monkeypatch, caplog, capfd, by_variable):
    caplog.set_level(logging.DEBUG)
    address, log = tinyproxy("BasicAuth nurse s3cret")
    url = f"http://nurse:s3%63ret@{address}"
    monkeypatch.setenv(*(("HTTPS_PROXY", url) if by_variable else ("no_proxy", "127.0.0.1")))
    federation.join("a", proxy=None if by_variable else url)
    assert federation.ask("a", Payload(blobs={"b": bytes(3 << 20)})).blobs == {"b": bytes(3 << 20)}
    federation.close()
    assert f"CONNECT {federation.address}" in log.read_text()
    shown = caplog.text + capfd.readouterr().err
    assert f"through the proxy {address}" in shown
    assert not any(secret in shown for secret in ("s3cret", "s3%63ret", "bnVyc2U6"))


@pytest.mark.parametrize(
    ("setting", "login", "cause"),
    [
        ("BasicAuth nurse s3cret", "", "wants a user name and password"),
        ("BasicAuth nurse s3cret", "nurse:wrong@", "did not accept the user name and password"),
        ("ConnectPort 443", "", "does not allow connections to 127.0.0.1"),
    ],
)
def test_a_proxy_s_refusal_is_explained(federation, tinyproxy, setting, login, cause):
    address, _ = tinyproxy(setting)
    with pytest.raises(InputError, match=f"The proxy {address} {cause}"):
        federation.start("a", proxy=f"http://{login}{address}").result(PATIENCE)


def inspect_tls(listener, folder):
    """A proxy that answers CONNECT, then shows a certificate of its own."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=Hospital Web Filter")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(days=1))
    pem = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    (folder / "filter.pem").write_bytes(pem + dump_key(key))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "filter.pem")
    while True:
        with listener.accept()[0] as client, contextlib.suppress(OSError):
            client.recv(4096)
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            context.wrap_socket(client, server_side=True).close()


def test_a_proxy_that_inspects_tls_is_named_as_the_cause(federation):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_thread(inspect_tls, listener, federation.folder)
        proxy = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(InputError, match=f"Hospital Web Filter.* the proxy {proxy} inspects TLS"):
            federation.start("a", proxy=proxy).result(PATIENCE)
        listener.shutdown(socket.SHUT_RDWR)
