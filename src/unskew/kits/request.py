"""A request to enrol: a name and a public key, as PKCS #10. The old key countersigns a renewal."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from unskew.errors import BadMessage, InputError
from unskew.kits import folder
from unskew.kits.certificates import MAX_PEM_BYTES, UNREADABLE, dump_public_key, identify
from unskew.kits.names import check_site_names

FORMAT = 1

_ECDSA = ec.ECDSA(hashes.SHA256())
_RENEWAL = b"unskew renewal\0"
_HEADING = re.compile(rb"unskew request, format (\d{1,6})\s")
_BLOCK = re.compile(rb"-----BEGIN ([A-Z ]+)-----([A-Za-z0-9+/=\s]+)-----END \1-----")
_CSR, _CERTIFICATE, _COUNTERSIGNATURE = b"CERTIFICATE REQUEST", b"CERTIFICATE", b"UNSKEW COUNTERSIGNATURE"


def short_digest(*parts: bytes) -> str:
    """128 bits, grouped to be read aloud."""
    digits = hashlib.sha256(b"\0".join(parts)).hexdigest()
    return "-".join(digits[start : start + 4] for start in range(0, 32, 4))


def matches(fingerprint: str, typed: str) -> bool:
    return fingerprint.replace("-", "") == re.sub(r"[\s:-]", "", typed).lower()


@dataclass(frozen=True)
class EnrolmentRequest:
    """`renews` is the certificate whose key countersigned it. `source` names it in messages."""

    name: str
    key: ec.EllipticCurvePublicKey
    renews: bytes | None
    source: Path

    @property
    def fingerprint(self) -> str:
        return short_digest(b"unskew request", self.name.encode(), dump_public_key(self.key).encode())

    @classmethod
    def read(cls, path: Path) -> EnrolmentRequest:
        text = folder.read_received(path, MAX_PEM_BYTES, "request")
        heading = _HEADING.search(text)
        if heading and int(heading[1]) > FORMAT:
            raise InputError(f"{path} was made by a newer unskew (format {int(heading[1])}). Upgrade.")
        if not heading or int(heading[1]) != FORMAT:
            raise InputError(f"{path} is not a request. Give the {folder.REQUEST} that `unskew enrol` wrote.")
        try:
            request = cls(*_verified(text), path)
        except (InvalidSignature, *UNREADABLE):
            raise InputError(
                f"The request {path} was damaged or changed after it was made. Ask for it again."
            ) from None
        check_site_names([request.name])
        return request

    def vet(
        self, ca_pem: bytes, members: Collection[str], enrolled: Mapping[str, str], compared: bool
    ) -> None:
        """Refuse one that would take a member's name or key. `compared`: a person vouches for it."""
        key = dump_public_key(self.key)
        if owner := next((name for name in enrolled if enrolled[name] == key and name != self.name), None):
            raise InputError(f"The key in {self.source} is already {owner}'s. Each needs its own --out.")
        previous = self._previous_key(ca_pem)
        # A kit that the provisioner made has no key on record, so any certificate of its name will do.
        is_member_s = enrolled.get(self.name, previous) in {key, previous} - {None}
        if self.name in members and not (is_member_s or compared):
            raise InputError(
                f"{self.name} is already a member, and {self.source} is not countersigned by its current "
                f"key. To renew, {self.name} runs `unskew enrol` with --out its kit. If the kit is lost, "
                "have its owner read out the request's fingerprint, and add --fingerprint with that."
            )

    def _previous_key(self, ca_pem: bytes) -> str | None:
        if self.renews is None:
            return None
        try:
            holder = identify(self.renews, ca_pem)
        except BadMessage as error:
            raise InputError(
                f"{self.source} renews a kit, and {error}. To join this federation, its owner must enrol "
                "into an empty folder."
            ) from None
        if holder.name != self.name:
            raise InputError(f"{self.source} asks for the name {self.name}, with the kit of {holder.name}.")
        return dump_public_key(holder.public_key)


def read_requests(paths: Sequence[Path], fingerprints: Sequence[str]) -> tuple[EnrolmentRequest, ...]:
    if fingerprints and not paths:
        raise InputError("--fingerprint is checked against a request; add --sign FILE.")
    requests = tuple(map(EnrolmentRequest.read, paths))
    check_site_names([request.name for request in requests])
    for request in requests:
        if fingerprints and not any(matches(request.fingerprint, typed) for typed in fingerprints):
            raise InputError(
                f"The request {request.source} has another fingerprint, and nothing was granted. Check "
                f"what you typed with {request.name}. If that is right, the request was replaced on its way."
            )
    return requests


def write_request(
    name: str, key: ec.EllipticCurvePrivateKey, held: tuple[bytes, ec.EllipticCurvePrivateKey] | None
) -> bytes:
    """`held` is the certificate and key of the kit that it renews."""
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    csr = x509.CertificateSigningRequestBuilder(subject).sign(key, hashes.SHA256())
    text = b"unskew request, format %d\n%b" % (FORMAT, csr.public_bytes(serialization.Encoding.PEM))
    if held:
        certificate, previous = held
        signature = previous.sign(_RENEWAL + csr.tbs_certrequest_bytes, _ECDSA)
        parts = (_COUNTERSIGNATURE, base64.encodebytes(signature), _COUNTERSIGNATURE)
        text += certificate + b"-----BEGIN %b-----\n%b-----END %b-----\n" % parts
    return text


def _verified(text: bytes) -> tuple[str, ec.EllipticCurvePublicKey, bytes | None]:
    blocks = [(block[1], base64.b64decode(block[2])) for block in _BLOCK.finditer(text)]
    if [label for label, _ in blocks] not in ([_CSR], [_CSR, _CERTIFICATE, _COUNTERSIGNATURE]):
        raise ValueError("blocks are missing")
    csr = x509.load_der_x509_csr(blocks[0][1])
    key, (name,) = csr.public_key(), csr.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
        raise ValueError("not a P-256 key")
    if not csr.is_signature_valid:
        raise InvalidSignature
    if len(blocks) == 1:
        return str(name.value), key, None
    certificate = x509.load_der_x509_certificate(blocks[1][1])
    if not isinstance(previous := certificate.public_key(), ec.EllipticCurvePublicKey):
        raise ValueError("not a kit's certificate")
    previous.verify(blocks[2][1], _RENEWAL + csr.tbs_certrequest_bytes, _ECDSA)
    return str(name.value), key, certificate.public_bytes(serialization.Encoding.PEM)
