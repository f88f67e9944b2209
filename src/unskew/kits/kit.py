"""The kit of a server, a site or an operator, loaded and checked."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec

from unskew.base.text import printable
from unskew.errors import BadMessage, InputError
from unskew.kits import folder
from unskew.kits.certificates import WHOSE, Identity, Role, identify, identify_as, load_key
from unskew.kits.folder import Register

log = logging.getLogger(__name__)

_WARN_AHEAD = timedelta(days=30)
_RENEW = "Ask whoever provisioned it for a new one (`unskew provision --renew`), or run `unskew enrol` again."
_MOST_PARAMETER_BYTES = 1024  # the parameters take about 100 bytes, and any key tens of thousands


@dataclass(eq=False)
class Kit:
    """`ckks` is a serialised TenSEAL context: with the secret key at a site, bare parameters at the server.

    `fingerprint` names the secrets. `path` is None for a simulation's kit, which never leaves the process.
    """

    name: str
    role: Role
    ca_pem: bytes = field(repr=False)
    cert_pem: bytes = field(repr=False)
    key_pem: bytes = field(repr=False)
    ckks: bytes = field(repr=False)
    group_secret: bytes = field(repr=False)
    fingerprint: bytes = field(repr=False)
    path: Path | None = None
    register: Register = field(default_factory=Register, repr=False)

    @cached_property
    def identity(self) -> Identity:
        return identify(self.cert_pem, self.ca_pem)

    @cached_property
    def key(self) -> ec.EllipticCurvePrivateKey:
        return load_key(self.key_pem)

    @property
    def hosts(self) -> tuple[str, ...]:
        return self.identity.hosts

    def admit(self, cert_pem: bytes, role: Role = "site") -> str:
        """The name of this certificate's holder. It need not be listed yet, but must not be revoked."""
        name = identify_as(role, cert_pem, self.ca_pem).name
        if name in self._current_register().revoked:
            raise BadMessage(f"the certificate of {printable(name)} was revoked")
        return name

    def sites(self) -> tuple[str, ...]:
        """The sites that are provisioned and not revoked, as the server's kit lists them now."""
        return self._current_register().active

    def revoked(self) -> frozenset[str]:
        return frozenset(self._current_register().revoked)

    def expiry_warning(self) -> str | None:
        expires = self.identity.expires
        if expires - datetime.now(UTC) > _WARN_AHEAD:
            return None
        return f"The certificate of {printable(self.name)} expires on {expires:%Y-%m-%d}. {_RENEW}"

    def is_replaced(self) -> bool:
        """Whether its folder now has another certificate or other secrets, or cannot be read."""
        try:
            now = self if self.path is None else load_kit(self.path, self.role)
        except InputError:
            return True
        return (now.cert_pem, now.fingerprint) != (self.cert_pem, self.fingerprint)

    def _current_register(self) -> Register:
        if self.path is not None and self.role == "server":
            try:
                self.register = Register.read(self.path)
            except InputError as error:  # a copy in progress must neither stop a run nor lift a ban
                log.warning("%s Until then, the list of sites stays as last read.", error)
        return self.register


def load_kit(path: str | Path, role: Role) -> Kit:
    """Read a kit for this role, or raise an InputError that says what is wrong with it."""
    path = Path(path).expanduser()
    try:
        _check_is_kit(path, role)
        manifest = folder.read_json(path, folder.MANIFEST)
        _check_role(path, manifest.get("role"), role)
        group_secret, ckks = _secrets(path, role)
    except OSError as error:
        raise folder.unreadable(path, error) from None
    fingerprint = folder.fingerprint(group_secret, ckks)
    if fingerprint.hex() != manifest.get("fingerprint"):
        raise folder.damaged(path, f"its CKKS or secret files do not match {folder.MANIFEST}")
    ca, cert, key = (folder.read_file(path, name) for name in (folder.CA, folder.CERT, folder.KEY))
    name = _check_certificate(path, role, ca, cert, key)
    register = Register.read(path) if role == "server" else Register()
    return Kit(name, role, ca, cert, key, ckks, group_secret, fingerprint, path.absolute(), register)


def write_kit(path: Path, kit: Kit, **notes: str) -> None:
    files = {folder.CA: kit.ca_pem, folder.CERT: kit.cert_pem, folder.KEY: kit.key_pem}
    if kit.role == "site":
        files |= {folder.GROUP_SECRET: kit.group_secret, folder.CKKS_SECRET: kit.ckks}
    elif kit.role == "server":
        files[folder.CKKS_PARAMETERS] = kit.ckks
    folder.write_files(path, files)
    manifest = {"role": kit.role, "name": kit.name, "fingerprint": kit.fingerprint.hex(), **notes}
    folder.write_json(path, folder.MANIFEST, manifest)


def _check_is_kit(path: Path, role: Role) -> None:
    if (path / folder.MANIFEST).exists():
        return
    if not path.exists():
        raise InputError(f"There is no kit at {path}. `unskew provision` makes the kits.")
    if (path / folder.REQUEST_KEY).exists():
        raise InputError(
            f"The kit {path} still needs its grant. Send its {folder.REQUEST} to the provisioner, and then "
            f"run `unskew enrol NAME --grant FILE --out {path}`."
        )
    if any((path / name / folder.MANIFEST).exists() for name in ("server", "authority")):
        inner = path / ("server" if role == "server" else role.upper())
        raise InputError(f"{path} holds several kits. Give one of them: --kit {inner}")
    raise InputError(
        f"{path} is not a kit: give a folder that `unskew provision` wrote, with {folder.MANIFEST} in it."
    )


def _check_role(path: Path, found: object, role: Role) -> None:
    wanted = {
        "server": "the kit named 'server'",
        "site": "this site's own kit",
        "operator": "one that `unskew provision --operators NAME` wrote",
    }[role]
    if found == "authority":
        raise InputError(f"{path} is the authority's kit, which only `unskew provision` uses. Give {wanted}.")
    if (whose := next((text for known, text in WHOSE.items() if known == found), None)) is None:
        raise folder.damaged(path, f"{folder.MANIFEST} names no role")
    if found != role:
        article = "an" if role == "operator" else "a"
        raise InputError(
            f"{path} is {whose} kit, and this command needs {article} {role} kit. Give {wanted}."
        )


def _secrets(path: Path, role: Role) -> tuple[bytes, bytes]:
    if role == "site":
        return folder.read_file(path, folder.GROUP_SECRET), folder.read_file(path, folder.CKKS_SECRET)
    return b"", _server_parameters(path) if role == "server" else b""


def _server_parameters(path: Path) -> bytes:
    parameters = folder.read_file(path, folder.CKKS_PARAMETERS)
    strays = [name for name in (folder.GROUP_SECRET, folder.CKKS_SECRET) if (path / name).exists()]
    if len(parameters) > _MOST_PARAMETER_BYTES:
        strays.append(folder.CKKS_PARAMETERS)
    if strays:
        raise InputError(
            f"The server's kit {path} holds a private key of the sites ({', '.join(strays)}), which would "
            "let the server read their totals. Reissue the secrets (`unskew provision --rotate`), and "
            "replace this folder with the server's kit alone."
        )
    return parameters


def _check_certificate(path: Path, role: Role, ca_pem: bytes, cert_pem: bytes, key_pem: bytes) -> str:
    try:
        identity, key = identify(cert_pem, ca_pem), load_key(key_pem)
    except ValueError as error:
        raise folder.damaged(path, str(error)) from None
    if identity.role != role:
        raise folder.damaged(path, f"{folder.CERT} is {WHOSE[identity.role]} certificate")
    if key.public_key() != identity.public_key:
        raise folder.damaged(path, f"{folder.KEY} does not belong to {folder.CERT}")
    try:
        identity.check_dates()
    except BadMessage as error:
        raise InputError(
            f"The kit {path} cannot be used: {error}, and this machine's date is "
            f"{datetime.now(UTC):%Y-%m-%d}. {_RENEW}"
        ) from None
    return identity.name
