"""A gRPC server that speaks only mutual TLS, on a port that it has to itself."""

from __future__ import annotations

import errno
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

import grpc

from unskew.errors import InputError
from unskew.kits.ckks_keys import context_of
from unskew.kits.kit import Kit
from unskew.protos.channel import Address, link_options
from unskew.server.health import probe_authority

P = ParamSpec("P")
T = TypeVar("T")

_REMEDIES = {
    errno.EADDRINUSE: "the port is in use. Stop the program that holds it, or choose another port",
    errno.EADDRNOTAVAIL: "this machine has no such address. Listen on 0.0.0.0, whatever name the sites dial",
    errno.EACCES: "this user may not open that port. Choose one above 1023",
}


class _ThreadPerCall(ThreadPoolExecutor):
    """A site's call lasts the whole run, so a pool would cap the number of sites and hold up exit."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        threading.Thread(target=lambda: future.set_result(fn(*args, **kwargs)), daemon=True).start()
        return future


def bind(kit: Kit, address: Address) -> tuple[grpc.Server, int]:
    """A server that is not yet started, and its port."""
    context_of(kit.ckks)
    _check_free(address)
    options = [*link_options(), ("grpc.so_reuseport", 0), ("grpc.max_concurrent_streams", 8)]
    server = grpc.server(_ThreadPerCall(), options=options)
    credentials = grpc.ssl_server_credentials(
        [(kit.key_pem, kit.cert_pem)], kit.ca_pem + probe_authority(kit), require_client_auth=True
    )
    try:
        return server, server.add_secure_port(str(address), credentials)
    except RuntimeError:
        raise InputError(f"Cannot listen on {address}: {_REMEDIES[errno.EADDRINUSE]}.") from None


def _check_free(address: Address) -> None:
    """gRPC would not say why it cannot bind, and settles for some of a name's addresses."""
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"Cannot listen on {address}: {_REMEDIES[errno.EADDRNOTAVAIL]}.") from None
    failures = []
    for family, *_, local in found:
        try:
            socket.create_server(local, family=family).close()
        except OSError as error:
            failures.append(error)
    taken = [error for error in failures if error.errno == errno.EADDRINUSE]
    if taken or len(failures) == len(found):
        failure = (taken or failures)[0]
        cause = _REMEDIES.get(failure.errno or 0, failure.strerror)
        raise InputError(f"Cannot listen on {address}: {cause}.")
