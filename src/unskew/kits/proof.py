"""How a site shows who it is where no TLS link of ours does: it signs a challenge, or its consent."""

from __future__ import annotations

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from unskew.errors import BadMessage
from unskew.kits.certificates import identify, identify_site
from unskew.kits.kit import Kit

WHO = "query.who"  # the Flower message type that carries a challenge

_CONSENT = b"unskew consent\0"
_ECDSA = ec.ECDSA(hashes.SHA256())


def prove(kit: Kit, challenge: bytes, node: int) -> bytes:
    return kit.key.sign(_statement(challenge, node), _ECDSA)


def verify(kit: Kit, cert_pem: bytes, signature: bytes, challenge: bytes, node: int) -> str:
    """The name of the site that runs this node, if the server's kit admits it. Otherwise BadMessage."""
    name = kit.admit(cert_pem)
    try:
        identify(cert_pem, kit.ca_pem).public_key.verify(signature, _statement(challenge, node), _ECDSA)
    except InvalidSignature:
        raise BadMessage("it does not hold the key of the certificate that it showed") from None
    return name


def _statement(challenge: bytes, node: int) -> bytes:
    """The prefix keeps a chosen challenge from passing for anything else that sites sign."""
    return b"unskew node\0%d\0%b" % (node, challenge)


def sign_consent(kit: Kit, statement: bytes) -> bytes:
    """For other sites, which get it through the server."""
    return kit.key.sign(_CONSENT + statement, _ECDSA)


def consenter(kit: Kit, cert_pem: bytes, signature: bytes, statement: bytes) -> str:
    """The name of the site that signed the statement. Otherwise BadMessage."""
    identity = identify_site(cert_pem, kit.ca_pem)
    try:
        identity.public_key.verify(signature, _CONSENT + statement, _ECDSA)
    except InvalidSignature:
        raise BadMessage("the signature is wrong") from None
    return identity.name
