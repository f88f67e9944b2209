"""A CKKS key that another TenSEAL wrote is found at the start, and `--rotate` mends it."""

import socket

import pytest
from typer.testing import CliRunner

from unskew.cli import build_app
from unskew.errors import InputError
from unskew.kits import ckks_keys
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.server.transport.hub import Hub

NOW, THEN = b"^\xa1\x10\x04\x03", b"^\xa1\x10\x04\x01"  # SEAL's header; TenSEAL 0.3.16 wrote version 4.1


def test_the_installed_tenseal_writes_the_version_that_the_pin_stands_for():
    assert NOW in ckks_keys.new_secret()[:16]


def test_every_party_stops_at_once_and_names_the_remedy(tmp_path, monkeypatch):
    secret = ckks_keys.new_secret()
    older = [key.replace(NOW, THEN, 1) for key in (secret, ckks_keys.parameters_of(secret))]
    with monkeypatch.context() as then:
        then.setattr(ckks_keys, "new_secret", lambda: older[0])
        then.setattr(ckks_keys, "parameters_of", lambda secret: older[1])
        provision(tmp_path, "localhost", ["a"])

    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = [f"--kit={tmp_path / 'a'}", f"--server=127.0.0.1:{silent.getsockname()[1]}", "--data=digits"]
        assert "--rotate" in str(CliRunner().invoke(build_app(), ["check", *flags]).exception)
    with pytest.raises(InputError, match="--rotate"):
        Hub(load_kit(tmp_path / "server", "server"), "127.0.0.1:0", tmp_path / "spool")
    with pytest.raises(InputError, match="--rotate"):
        provision(tmp_path, renew=True)

    provision(tmp_path, rotate=True)
    assert ckks_keys.context_of(load_kit(tmp_path / "a", "site").ckks).is_private()
