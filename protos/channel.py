"""What both ends of a gRPC link agree on: methods, versions, addresses, frame size and keepalives."""

from __future__ import annotations

import re
from typing import NamedTuple

import grpc

from unskew import __version__
from unskew.base.text import printable
from unskew.errors import InputError
from unskew.protos.transport_pb2 import Hello

SERVICE = "unskew.transport.Federation"
SITES, OPERATORS = "unskew.standing.Sites", "unskew.standing.Operators"
PROTOCOL = 1
REFUSED, WRONG_VERSION = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.FAILED_PRECONDITION
BAD_INPUT = grpc.StatusCode.INVALID_ARGUMENT

# A body of up to WHOLE bytes is one frame, which is quickest. A larger one goes in smaller chunks,
# since between them Python, gRPC and TLS hold about ten copies of a frame for each busy site.
WHOLE, CHUNK = 1 << 20, 256 << 10
LARGEST_FRAME = 4 << 20  # gRPC refuses more before it has buffered it

# Some firewalls drop a link after a few idle seconds. gRPC's own threads send the pings, so
# they go on during local training.
PING_SECONDS = 1.5
UNACKNOWLEDGED_SECONDS = 30.0  # after which TCP gives a link up, as when a cable is pulled
DEAD_SECONDS = 120.0  # for a ping's answer. It may queue behind a whole window, which takes 42 s at 50 kB/s

# What a peer may send ahead of the reading. Left to itself gRPC raises this to tens of megabytes for each
# link, and a slow one then passes for dead. It caps a transfer at 40 MB/s on a 50 ms round trip.
WINDOW = 2 << 20

Options = list[tuple[str, int | str]]


def link_options() -> Options:
    return [
        ("grpc.max_receive_message_length", LARGEST_FRAME),
        ("grpc.keepalive_time_ms", int(PING_SECONDS * 1000)),
        ("grpc.keepalive_timeout_ms", int(UNACKNOWLEDGED_SECONDS * 1000)),
        ("grpc.http2.ping_timeout_ms", int(DEAD_SECONDS * 1000)),
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", WINDOW),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        # No compression: it gains little on weights, and a small frame must not unpack into a large one.
        ("grpc.compression_enabled_algorithms_bitset", 1),
    ]


def hello(instance: bytes = b"", run: str = "") -> Hello:
    return Hello(protocol=PROTOCOL, version=__version__, instance=instance, run=run)


def version_mismatch(greeting: Hello) -> str | None:
    """Who must upgrade, if the site's version is not the server's. Patch releases work together."""
    ours, theirs = (
        [int(part) for part in re.findall("[0-9]{1,9}", version)[:2]]
        for version in (__version__, greeting.version)
    )
    if (theirs, greeting.protocol) == (ours, PROTOCOL):
        return None
    is_behind = (theirs, greeting.protocol) < (ours, PROTOCOL)
    return (
        f"the server runs unskew {__version__} (protocol {PROTOCOL}) and the site runs "
        f"{printable(greeting.version, 40)} (protocol {greeting.protocol}); "
        + (f"upgrade the site to {__version__}" if is_behind else "upgrade the server")
    )


def details_of(error: grpc.RpcError) -> str:
    return printable(error.details() or "", 400)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str, flag: str, *, listening: bool = False) -> Address:
        """A listener may leave out the host (all interfaces) or give port 0 (any free one)."""
        if match := re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):([0-9]{1,5})", text, re.ASCII):
            host, port = match[1] or match[2], int(match[3])
            if port < 65536 and (listening or (host and port)):
                return cls(host or "0.0.0.0", port)
        example = "0.0.0.0:8443" if listening else "server.example.org:8443"
        raise InputError(f"{flag} takes HOST:PORT, such as {example} or [::1]:8443, not '{printable(text)}'.")
