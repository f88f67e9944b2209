"""Why a site cannot reach the server. gRPC says little, so this walks the same route with a plain socket.

It sends nothing but the start of a TLS handshake, and what it finds only chooses a message.
"""

from __future__ import annotations

import re
import socket
import ssl
from datetime import UTC, datetime

from cryptography import x509

from unskew.base.text import listed, printable
from unskew.client.transport.route import Route
from unskew.errors import BadMessage, InputError, RunError
from unskew.kits.certificates import Identity, identify
from unskew.kits.kit import Kit
from unskew.protos.channel import Address

_TIMEOUT = 10.0


class Unreachable(RunError):
    """A fault that may pass by itself, unlike an InputError."""


def examine(route: Route, kit: Kit) -> Identity:
    """The server's identity, if the way to it is clear and it is the one that this kit should meet."""
    with open_tunnel(route) as tunnel:
        return check_server(shown_certificate(tunnel, route), route, kit)


def open_tunnel(route: Route) -> socket.socket:
    """A socket whose other end is the server's port."""
    if route.proxy is None:
        return _dial(route.server, "")
    tunnel = _dial(route.proxy, "the proxy ")
    try:
        _ask_proxy(tunnel, route)
    except BaseException:
        tunnel.close()
        raise
    return tunnel


def _dial(address: Address, what: str) -> socket.socket:
    try:
        return socket.create_connection(address, _TIMEOUT)
    except (socket.gaierror, UnicodeError):
        cause = "its name is not found"
    except ConnectionRefusedError:
        cause = "nothing listens there"
    except TimeoutError:
        cause = "no answer; a firewall may be in the way" + ("" if what else ", or need --proxy")
    except OSError as error:
        cause = error.strerror or "the connection failed"
    raise Unreachable(f"Cannot reach {what}{address}: {cause}.")


def _ask_proxy(tunnel: socket.socket, route: Route) -> None:
    lines = [f"CONNECT {route.server} HTTP/1.1", f"Host: {route.server}"]
    if route.authorization:
        lines.append(f"Proxy-Authorization: {route.authorization}")
    answer = b""
    try:
        tunnel.sendall("\r\n".join([*lines, "", ""]).encode())
        while b"\r\n\r\n" not in answer and len(answer) < 65536 and (more := tunnel.recv(4096)):
            answer += more
    except OSError:
        answer = b""
    if not (match := re.match(rb"HTTP/\S+ ([0-9]{3})", answer)):
        raise Unreachable(f"The proxy {route.proxy} did not answer a request to connect to {route.server}.")
    if (status := int(match[1])) in (401, 407):
        problem = "did not accept the" if route.authorization else "wants a"
        raise InputError(
            f"The proxy {route.proxy} {problem} user name and password (HTTP {status}). "
            f"Give them as http://user:password@{route.proxy}, in HTTPS_PROXY or --proxy."
        )
    if status in (403, 405):
        raise InputError(
            f"The proxy {route.proxy} does not allow connections to {route.server} (HTTP {status}). "
            "Ask its administrator to allow CONNECT to that host and port; many allow only port 443."
        )
    if status // 100 != 2:
        raise Unreachable(f"The proxy {route.proxy} cannot reach {route.server} (HTTP {status}).")


def shown_certificate(tunnel: socket.socket, route: Route) -> bytes:
    """The certificate that the other end presents, as PEM, not yet verified."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with context.wrap_socket(tunnel, server_hostname=route.server.host) as secured:
            return ssl.DER_cert_to_PEM_cert(secured.getpeercert(binary_form=True) or b"").encode()
    except (OSError, ValueError):
        raise Unreachable(
            f"{route} accepts connections but does not complete a TLS handshake. "
            "Check that this is the port that `unskew serve` listens on."
        ) from None


def check_server(certificate: bytes, route: Route, kit: Kit) -> Identity:
    try:
        identity = identify(certificate, kit.ca_pem)
    except BadMessage:
        raise InputError(_stranger(certificate, route)) from None
    if identity.role != "server":
        raise InputError(
            f"{route} shows the certificate of the {identity.role} {printable(identity.name)}, "
            "not the server's. Check the address; someone may be posing as the server."
        )
    if route.server.host.lower().rstrip(".") not in (host.lower() for host in identity.hosts):
        raise InputError(
            f"The server's certificate is for {listed(identity.hosts)}, but this site dialled "
            f"{route.server.host}. Use that name in --server, or provision with --host {route.server.host}."
        )
    for whose, holder in (("the server", identity), (f"this {kit.role}", kit.identity)):
        try:
            holder.check_dates()
        except BadMessage as error:
            raise InputError(
                f"The kit of {whose} cannot be used: {error}, and this machine's date is "
                f"{datetime.now(UTC):%Y-%m-%d}. Set the clock, or renew the kit (`unskew provision --renew`)."
            ) from None
    return identity


def _stranger(certificate: bytes, route: Route) -> str:
    try:
        issuer = x509.load_pem_x509_certificate(certificate).issuer.rfc4514_string()
    except (ValueError, x509.InvalidVersion):
        issuer = "an unknown authority"
    if "unskew authority" in issuer:
        return (
            f"The server at {route} belongs to another federation: its certificate authority is not "
            "the one in this kit. Check --server, and use a kit that was provisioned with the server's."
        )
    found = (
        f"The certificate shown for {route.server} was issued by {printable(issuer)}, not by this federation."
    )
    remedy = f"Mutual TLS cannot pass through that: ask for {route.server.host} to be exempt from inspection."
    if route.proxy:
        return f"{found} If the address is right, the proxy {route.proxy} inspects TLS. {remedy}"
    return f"{found} If the address is right, a firewall or proxy on the way inspects TLS. {remedy}"
