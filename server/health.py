"""A probe of the server's standard gRPC health service, for a container's health check.

    python -m unskew.server.health --kit KITS/server --port 8443

The port admits no one without a client certificate, and the server's own is not one. So the server
also trusts certificates signed with its own key, which only the holder of its kit can make. Such a
certificate reaches the health service alone: it is no site's.
"""

from __future__ import annotations

import argparse
import sys

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from grpc_health.v1 import health_pb2, health_pb2_grpc

from unskew.errors import UnskewError
from unskew.kits.kit import Kit, load_kit
from unskew.protos.channel import Address

_AUTHORITY = "unskew health authority"


def probe_authority(kit: Kit) -> bytes:
    return _certificate(kit, _AUTHORITY)


def probe_certificate(kit: Kit) -> bytes:
    return _certificate(kit, "unskew probe")


def _certificate(kit: Kit, subject: str) -> bytes:
    issuer, holder = (x509.Name.from_rfc4514_string(f"CN={name}") for name in (_AUTHORITY, subject))
    return (
        x509.CertificateBuilder(issuer, holder, kit.key.public_key(), x509.random_serial_number())
        .not_valid_before(kit.identity.starts)
        .not_valid_after(kit.identity.expires)
        .add_extension(x509.BasicConstraints(ca=subject == _AUTHORITY, path_length=None), critical=True)
        .sign(kit.key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )


def probe(kit: Kit, address: Address, timeout: float = 5.0) -> str | None:
    """What is wrong with the server that holds this kit, if anything."""
    credentials = grpc.ssl_channel_credentials(kit.ca_pem, kit.key_pem, probe_certificate(kit))
    options = [("grpc.ssl_target_name_override", kit.hosts[0]), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"dns:///{address}", credentials, options) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), timeout=timeout
            )
        except grpc.RpcError as error:
            return f"No answer from {address}: {error.details()}"
    return None if reply.status == reply.SERVING else f"The server at {address} is shutting down."


def main() -> int:
    parser = argparse.ArgumentParser(description="Exit 0 if the server is serving, and 1 if not.")
    parser.add_argument("--kit", required=True, help="the server's kit")
    parser.add_argument("--port", required=True, type=int)
    parser.add_argument("--host", default="127.0.0.1", help="where the server listens")
    arguments = parser.parse_args()
    try:
        problem = probe(load_kit(arguments.kit, "server"), Address(arguments.host, arguments.port))
    except UnskewError as error:
        problem = str(error)
    print(problem or "serving")
    return 1 if problem else 0


if __name__ == "__main__":
    sys.exit(main())
