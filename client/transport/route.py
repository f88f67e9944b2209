"""The way from a site to the server: direct, or through an HTTP CONNECT proxy."""

from __future__ import annotations

import base64
import ipaddress
import os
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

import grpc

from unskew.errors import InputError
from unskew.kits.kit import Kit
from unskew.protos.channel import Address, link_options


@dataclass(frozen=True)
class Route:
    server: Address
    proxy: Address | None = None
    authorization: str = field(default="", repr=False)  # for the proxy; never shown

    @classmethod
    def choose(cls, server: str, proxy: str | None) -> Route:
        """`proxy` if given ("" for none), else HTTPS_PROXY unless NO_PROXY exempts the server."""
        address, source = Address.parse(server, "--server"), "--proxy"
        if proxy is None and not _exempt(address, _variable("no_proxy")):
            proxy, source = _variable("https_proxy"), "HTTPS_PROXY"
        return cls(address, *_parse_proxy(proxy, source)) if proxy else cls(address)

    def __str__(self) -> str:
        return f"{self.server} (through the proxy {self.proxy})" if self.proxy else str(self.server)

    def channel(self, kit: Kit) -> grpc.Channel:
        """A connection of its own, which trusts the federation's authority and no other."""
        # gRPC's own choice of proxy is off: it would let NO_PROXY overrule --proxy, and log a bad URL.
        options = [*link_options(), ("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        # A standing site keeps its channel, and gRPC would let up to two minutes pass between dials.
        options += [("grpc.initial_reconnect_backoff_ms", 200), ("grpc.max_reconnect_backoff_ms", 2000)]
        options.append(("grpc.dns_min_time_between_resolutions_ms", 2000))
        if self.proxy:
            options += [
                (key, str(self.server)) for key in ("grpc.http_connect_server", "grpc.default_authority")
            ]
        if self.authorization:
            options.append(("grpc.http_connect_headers", f"Proxy-Authorization:{self.authorization}"))
        credentials = grpc.ssl_channel_credentials(kit.ca_pem, kit.key_pem, kit.cert_pem)
        return grpc.secure_channel(f"dns:///{self.proxy or self.server}", credentials, options)


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.upper(), "")).strip()


def _parse_proxy(url: str, source: str) -> tuple[Address, str]:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if (
            parts.scheme != "http"
            or not parts.hostname
            or parts.path.strip("/")
            or parts.query
            or parts.fragment
        ):
            raise ValueError
        address = Address(parts.hostname, parts.port or 80)
    except ValueError:
        raise InputError(  # without the URL, which may hold a password
            f"{source} must look like http://proxy.example.org:3128 or http://user:password@host:3128, "
            "with special characters in the password percent-encoded."
        ) from None
    if parts.username is None:
        return address, ""
    secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return address, f"Basic {base64.b64encode(secret.encode()).decode()}"


def _exempt(server: Address, no_proxy: str) -> bool:
    """NO_PROXY lists domains (with their subdomains), HOST:PORT pairs, addresses, networks, or *."""
    host = server.host.lower()
    for entry in no_proxy.lower().replace(",", " ").split():
        if entry in ("*", str(server).lower()) or f".{host}".endswith(f".{entry.lstrip('*.')}"):
            return True
        try:
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False):
                return True
        except ValueError:
            continue
    return False
