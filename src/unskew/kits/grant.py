"""A grant: a certificate, and the sites' shared secrets sealed to its key. The authority signs the whole.

Sealing is HPKE (RFC 9180) in its base mode, which does not say who sealed; hence the signature.
"""

from __future__ import annotations

import base64
import json
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric import ec

from unskew.errors import InputError
from unskew.kits import folder
from unskew.kits.certificates import UNREADABLE, Authority, Identity, identify
from unskew.kits.request import short_digest

FORMAT = 1
SUFFIX = ".grant"

_MOST_BYTES = 4_000_000
_ECDSA = ec.ECDSA(hashes.SHA256())
_HPKE = hpke.Suite(hpke.KEM.P256, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_PURPOSE = b"unskew grant\0"  # no certificate starts so, and neither can pass for the other
_GROUP_SECRET_BYTES = 32


def federation_fingerprint(ca_pem: bytes) -> str:
    authority = x509.load_pem_x509_certificate(ca_pem)
    return short_digest(b"unskew federation", authority.fingerprint(hashes.SHA256()))


@dataclass(frozen=True)
class Grant:
    """All text, as in its file. `issued` is a time in UTC that sorts as text."""

    authority: str
    certificate: str
    issued: str
    sealed: str

    @property
    def identity(self) -> Identity:
        return identify(self.certificate.encode(), self.authority.encode())

    @classmethod
    def seal(cls, ca_pem: bytes, cert_pem: bytes, group_secret: bytes, ckks: bytes) -> Grant:
        sealed = _HPKE.encrypt(
            group_secret + ckks, identify(cert_pem, ca_pem).public_key, _PURPOSE + cert_pem
        )
        issued = datetime.now(UTC).isoformat(timespec="microseconds")
        return cls(ca_pem.decode(), cert_pem.decode(), issued, base64.b64encode(sealed).decode())

    def open(self, key: ec.EllipticCurvePrivateKey) -> tuple[bytes, bytes]:
        """The group secret and the CKKS key, which are empty for an operator. ValueError with another key."""
        try:
            secrets = _HPKE.decrypt(base64.b64decode(self.sealed), key, _PURPOSE + self.certificate.encode())
        except InvalidTag:
            raise ValueError("it is sealed to another key") from None
        return secrets[:_GROUP_SECRET_BYTES], secrets[_GROUP_SECRET_BYTES:]

    def signed(self, authority: Authority) -> str:
        signature = authority.key.sign(self._statement(), _ECDSA)
        return json.dumps({"format": FORMAT, **asdict(self), "signature": signature.hex()}, indent=2) + "\n"

    @classmethod
    def read(cls, path: Path) -> Grant:
        """One signed by the authority that it names. The caller asks whether that is the right one."""
        try:
            table = json.loads(folder.read_received(path, _MOST_BYTES, "grant"))
            version = table["format"]
            if version > FORMAT:
                raise InputError(f"{path} was made by a newer unskew (format {version}). Upgrade.")
            grant = cls(*(table[field.name] for field in fields(cls)))
            grant._verify(version, bytes.fromhex(table["signature"]))
        except (InvalidSignature, KeyError, RecursionError, *UNREADABLE):
            raise InputError(
                f"{path} is not a grant, or was damaged or changed after it was signed. Ask for the "
                f"{SUFFIX} file that `unskew provision --sign` wrote."
            ) from None
        return grant

    def _verify(self, version: int, signature: bytes) -> None:
        if version != FORMAT or not all(isinstance(value, str) for value in asdict(self).values()):
            raise ValueError("not a grant")
        key = x509.load_pem_x509_certificate(self.authority.encode()).public_key()
        if not isinstance(key, ec.EllipticCurvePublicKey) or self.identity.role == "server":
            raise ValueError("not a grant")
        key.verify(signature, self._statement(), _ECDSA)

    def _statement(self) -> bytes:
        return _PURPOSE + json.dumps([FORMAT, *asdict(self).values()]).encode()
