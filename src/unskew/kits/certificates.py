"""X.509 certificates that say which federation, role and name their holder has."""

from __future__ import annotations

import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Literal
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from unskew.errors import BadMessage

Role = Literal["server", "site", "operator"]
WHOSE: dict[Role, str] = {"server": "the server's", "site": "a site's", "operator": "an operator's"}

MAX_PEM_BYTES = 16_384
_AUTHORITY_DAYS = 30 * 365
_CLOCK_SLACK = timedelta(days=1)
_USAGE: dict[Role, x509.ObjectIdentifier] = {
    "server": ExtendedKeyUsageOID.SERVER_AUTH,
    "site": ExtendedKeyUsageOID.CLIENT_AUTH,
    "operator": ExtendedKeyUsageOID.CLIENT_AUTH,
}
UNREADABLE = (
    ValueError,
    TypeError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.ExtensionNotFound,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


@dataclass(frozen=True)
class Identity:
    """What the authority vouches for in one certificate."""

    role: Role
    name: str
    hosts: tuple[str, ...]
    public_key: ec.EllipticCurvePublicKey
    starts: datetime
    expires: datetime

    def check_dates(self) -> None:
        now = datetime.now(UTC)
        if now > self.expires:
            raise BadMessage(f"the certificate expired on {self.expires:%Y-%m-%d}")
        if now < self.starts:
            raise BadMessage(f"the certificate is not valid before {self.starts:%Y-%m-%d}")


@dataclass(frozen=True)
class Authority:
    """The federation's own certificate authority. P-256 throughout, which gRPC's TLS accepts as it comes."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def create(cls) -> Authority:
        key = new_key()
        subject = _subject(f"unskew authority {secrets.token_hex(6)}")
        builder = _builder(subject, subject, key.public_key(), _AUTHORITY_DAYS, signs_certificates=True)
        return cls(builder.sign(key, hashes.SHA256()), key)

    @classmethod
    def from_pem(cls, cert_pem: bytes, key_pem: bytes) -> Authority:
        authority = cls(x509.load_pem_x509_certificate(cert_pem), load_key(key_pem))
        if authority.certificate.public_key() != authority.key.public_key():
            raise ValueError("the key does not belong to the certificate")
        return authority

    @property
    def cert_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    def issue(self, role: Role, name: str, days: float, hosts: Sequence[str] = ()) -> tuple[bytes, bytes]:
        """A new certificate and its key, as PEM."""
        key = new_key()
        return self.certify(key.public_key(), role, name, days, hosts), dump_key(key)

    def certify(
        self, key: ec.EllipticCurvePublicKey, role: Role, name: str, days: float, hosts: Sequence[str] = ()
    ) -> bytes:
        """A certificate for this key, as PEM.

        The name goes in a URI, which has no length limit. The common name has spaces in it, so that no
        TLS library can take a site's name for a host name.
        """
        uri = x509.UniformResourceIdentifier(f"unskew://{role}/{quote(name, safe='')}")
        issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        certificate = (
            _builder(_subject(f"unskew {role} {quote(name)}"), self.certificate.subject, key, days)
            .add_extension(x509.ExtendedKeyUsage([_USAGE[role]]), critical=False)
            .add_extension(x509.SubjectAlternativeName([uri, *map(_host_name, hosts)]), critical=False)
            .add_extension(issuer_id, critical=False)
            .sign(self.key, hashes.SHA256())
        )
        return certificate.public_bytes(serialization.Encoding.PEM)


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def dump_public_key(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint).hex()


def load_public_key(text: str) -> ec.EllipticCurvePublicKey:
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), bytes.fromhex(text))


def dump_key(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key(pem, password=None)
    except UNREADABLE:
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("the key cannot be read")
    return key


def identify(cert_pem: bytes, ca_pem: bytes) -> Identity:
    """The holder of a certificate that this authority issued, else BadMessage. Dates are not checked."""
    if len(cert_pem) > MAX_PEM_BYTES:
        raise BadMessage("the certificate is too large")
    try:
        return _identify(cert_pem, ca_pem)
    except BadMessage:
        raise
    except UNREADABLE:
        raise BadMessage("the certificate cannot be read") from None


def identify_site(cert_pem: bytes, ca_pem: bytes) -> Identity:
    return identify_as("site", cert_pem, ca_pem)


def identify_as(role: Role, cert_pem: bytes, ca_pem: bytes) -> Identity:
    """The same, for a certificate that has this role and is valid now."""
    identity = identify(cert_pem, ca_pem)
    if identity.role != role:
        raise BadMessage(f"the certificate is {WHOSE[identity.role]}, not {WHOSE[role]}")
    identity.check_dates()
    return identity


@lru_cache(maxsize=4096)  # each sum shows a site the same certificates again
def _identify(cert_pem: bytes, ca_pem: bytes) -> Identity:
    certificate, issuer = map(x509.load_pem_x509_certificate, (cert_pem, ca_pem))
    try:
        certificate.verify_directly_issued_by(issuer)
    except (InvalidSignature, ValueError):
        raise BadMessage("the certificate is from another federation") from None
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    usage = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
    (uri,) = names.get_values_for_type(x509.UniformResourceIdentifier)
    hosts = tuple(str(name.value) for name in names if isinstance(name, x509.DNSName | x509.IPAddress))
    key = certificate.public_key()
    expires = min(certificate.not_valid_after_utc, issuer.not_valid_after_utc)
    for role, purpose in _USAGE.items():
        prefix = f"unskew://{role}/"
        if uri.startswith(prefix) and list(usage) == [purpose] and isinstance(key, ec.EllipticCurvePublicKey):
            name = unquote(uri.removeprefix(prefix))
            return Identity(role, name, hosts, key, certificate.not_valid_before_utc, expires)
    raise BadMessage("the certificate has no role in this federation")


def _subject(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text[:64])])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePublicKey,
    days: float,
    *,
    signs_certificates: bool = False,
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=not signs_certificates,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(signs_certificates, 0 if signs_certificates else None)
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SLACK)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
