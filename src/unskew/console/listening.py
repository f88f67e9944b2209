"""Where the console listens: on loopback, or anywhere else under TLS."""

from __future__ import annotations

import ipaddress
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from cryptography import x509
from fastapi import FastAPI

from unskew.base.text import printable
from unskew.console.access import Access
from unskew.errors import InputError


@dataclass(frozen=True)
class Tls:
    certificate: Path
    key: Path

    def names(self) -> list[str]:
        """Those under which a browser would accept the certificate, but for wildcards."""
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, password="")
            extensions = x509.load_pem_x509_certificate(self.certificate.read_bytes()).extensions
            named = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        except (OSError, ValueError, x509.ExtensionNotFound):
            raise InputError(
                f"{self.certificate} and {self.key} are not a certificate that names a host and its key."
                " Give both in PEM, and the key without a password."
            ) from None
        hosts = [name for name in named.get_values_for_type(x509.DNSName) if "*" not in name]
        return [*hosts, *map(str, named.get_values_for_type(x509.IPAddress))]


@dataclass(frozen=True)
class Listener:
    access: Access
    socket: socket.socket
    tls: Tls | None

    def server(self, app: FastAPI) -> uvicorn.Server:
        """No request is logged, since the first has the secret."""
        config = uvicorn.Config(
            app,
            access_log=False,
            log_level="warning",
            server_header=False,
            proxy_headers=False,
            ws="none",
            timeout_graceful_shutdown=2,
            ssl_certfile=self.tls.certificate if self.tls else None,
            ssl_keyfile=self.tls.key if self.tls else None,
        )
        return uvicorn.Server(config)


@contextmanager
def listening(host: str, port: int, tls: Tls | None) -> Iterator[Listener]:
    try:
        family, *_, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        names = _names(host, ipaddress.ip_address(place[0]), tls)
        bound = socket.create_server(place, family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {printable(host)}, port {port}: {cause}. Give another --listen or --port."
        ) from None
    with bound:
        hosts = [f"[{name}]" if ":" in name else name.lower() for name in names]
        yield Listener(Access(hosts, bound.getsockname()[1], tls is not None), bound, tls)


def _names(host: str, address: ipaddress.IPv4Address | ipaddress.IPv6Address, tls: Tls | None) -> list[str]:
    """Those to which the console answers."""
    if tls is None:
        if address.is_loopback:
            return [str(address), "localhost"]
        raise InputError(
            f"--listen {printable(host)} can be reached from other machines, and so needs TLS. Give"
            " --tls-cert and --tls-key, or leave --listen out and use an SSH tunnel."
        )
    given = [] if host.strip("[]") == str(address) else [host]
    if not (names := [*given, *tls.names()]):
        raise InputError(f"{tls.certificate} has only wildcards. Give this machine's name with --listen.")
    return names
