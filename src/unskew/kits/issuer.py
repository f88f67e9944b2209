"""What the authority's folder holds, and the kits and grants that it makes."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from unskew.errors import InputError
from unskew.kits import ckks_keys, folder
from unskew.kits.certificates import Authority, Role, dump_key, dump_public_key, load_public_key
from unskew.kits.folder import Register
from unskew.kits.grant import Grant
from unskew.kits.kit import Kit
from unskew.kits.request import EnrolmentRequest


@dataclass(frozen=True)
class Issuer:
    """`enrolled` has the public key of each member that made its own. Those get grants, and never a kit."""

    authority: Authority
    group_secret: bytes
    ckks_secret: bytes
    hosts: tuple[str, ...]
    enrolled: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def fingerprint(self) -> bytes:
        return folder.fingerprint(self.group_secret, self.ckks_secret)

    def site(self, name: str, days: float) -> Kit:
        cert, key = self.authority.issue("site", name, days)
        ca = self.authority.cert_pem
        return Kit(name, "site", ca, cert, key, self.ckks_secret, self.group_secret, self.fingerprint)

    def operator(self, name: str, days: float) -> Kit:
        """It holds none of the sites' secrets."""
        cert, key = self.authority.issue("operator", name, days)
        ca = self.authority.cert_pem
        return Kit(name, "operator", ca, cert, key, b"", b"", folder.fingerprint(b"", b""))

    def grant(self, name: str, role: Role, days: float) -> str:
        cert = self.authority.certify(load_public_key(self.enrolled[name]), role, name, days)
        shared = (self.group_secret, self.ckks_secret) if role == "site" else (b"", b"")
        return Grant.seal(self.authority.cert_pem, cert, *shared).signed(self.authority)

    def rotated(self) -> Issuer:
        return replace(self, group_secret=secrets.token_bytes(32), ckks_secret=ckks_keys.new_secret())

    def enrolling(self, requests: Sequence[EnrolmentRequest], register: Register, compared: bool) -> Issuer:
        enrolled = dict(self.enrolled)
        for request in requests:
            request.vet(self.authority.cert_pem, (*register.sites, *register.operators), enrolled, compared)
            enrolled[request.name] = dump_public_key(request.key)
        return replace(self, enrolled=enrolled)

    def server(self, register: Register, days: float) -> Kit:
        cert, key = self.authority.issue("server", "server", days, self.hosts)
        parameters = ckks_keys.parameters_of(self.ckks_secret)
        checksum = folder.fingerprint(b"", parameters)
        ca = self.authority.cert_pem
        return Kit("server", "server", ca, cert, key, parameters, b"", checksum, register=register)

    @classmethod
    def read(cls, path: Path) -> Issuer:
        manifest = folder.read_json(path, folder.MANIFEST)
        if manifest.get("role") != "authority":
            raise InputError(f"{path} is not the authority's kit. Put that kit back, or give another --out.")
        names = (folder.CA, folder.KEY, folder.GROUP_SECRET, folder.CKKS_SECRET)
        cert, key, group_secret, ckks_secret = (folder.read_file(path, name) for name in names)
        try:
            authority = Authority.from_pem(cert, key)
        except ValueError:
            raise folder.damaged(path, "its certificate and key cannot be read as a pair") from None
        try:
            keys = manifest.get("enrolled", {}).items()
            enrolled = {name: dump_public_key(load_public_key(key)) for name, key in keys}
        except (AttributeError, TypeError, ValueError):
            raise folder.damaged(path, "the enrolled members' keys cannot be read") from None
        return cls(authority, group_secret, ckks_secret, folder.names_in(manifest, "hosts", path), enrolled)

    def check_secrets(self, path: Path) -> None:
        if folder.read_json(path, folder.MANIFEST).get("fingerprint") != self.fingerprint.hex():
            raise InputError(
                f"The secrets in {path} are damaged. Restore them, or reissue them with --rotate."
            )

    def write(self, path: Path) -> None:
        files = {
            folder.CA: self.authority.cert_pem,
            folder.KEY: dump_key(self.authority.key),
            folder.GROUP_SECRET: self.group_secret,
            folder.CKKS_SECRET: self.ckks_secret,
        }
        folder.write_files(path, files)
        manifest = {"role": "authority", "hosts": self.hosts, "fingerprint": self.fingerprint.hex()}
        folder.write_json(path, folder.MANIFEST, manifest | {"enrolled": self.enrolled})
