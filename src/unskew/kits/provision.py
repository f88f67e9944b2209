"""Making a federation's kits, and changing who belongs to it."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from unskew.base.text import listed
from unskew.errors import InputError
from unskew.kits import ckks_keys, folder
from unskew.kits.certificates import Authority, dump_key
from unskew.kits.folder import Register
from unskew.kits.kit import Kit
from unskew.kits.names import check_site_names, tidy_host

DEFAULT_DAYS = 730


@dataclass(frozen=True)
class Changes:
    """What one call did. `issued` names the kits written, 'server' among them if it has a new certificate."""

    issued: tuple[str, ...]
    register: Register
    hosts: tuple[str, ...]
    founded: bool
    register_changed: bool


@dataclass(frozen=True)
class _Issuer:
    """All that it takes to make a kit; the authority's folder holds one."""

    authority: Authority
    group_secret: bytes
    ckks_secret: bytes
    hosts: tuple[str, ...]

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

    def server(self, register: Register, days: float) -> Kit:
        cert, key = self.authority.issue("server", "server", days, self.hosts)
        parameters = ckks_keys.parameters_of(self.ckks_secret)
        checksum = folder.fingerprint(b"", parameters)
        ca = self.authority.cert_pem
        return Kit("server", "server", ca, cert, key, parameters, b"", checksum, register=register)

    @classmethod
    def read(cls, path: Path) -> _Issuer:
        manifest = folder.read_json(path, folder.MANIFEST)
        if manifest.get("role") != "authority":
            raise InputError(f"{path} is not the authority's kit. Put that kit back, or give another --out.")
        names = (folder.CA, folder.KEY, folder.GROUP_SECRET, folder.CKKS_SECRET)
        cert, key, group_secret, ckks_secret = (folder.read_file(path, name) for name in names)
        try:
            authority = Authority.from_pem(cert, key)
        except ValueError:
            raise folder.damaged(path, "its certificate and key cannot be read as a pair") from None
        return cls(authority, group_secret, ckks_secret, folder.names_in(manifest, "hosts", path))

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
        folder.write_json(path, folder.MANIFEST, manifest)


def kits_in_memory(names: Sequence[str], seed: int) -> tuple[Kit, dict[str, Kit]]:
    """A simulation's kits. The seed fixes the group secret, and with it the order of the placeholders."""
    group_secret = hashlib.sha256(f"unskew simulation {seed}".encode()).digest()
    issuer = _Issuer(Authority.create(), group_secret, ckks_keys.new_secret(), ("localhost",))
    sites = {name: issuer.site(name, DEFAULT_DAYS) for name in names}
    return issuer.server(Register(tuple(names)), DEFAULT_DAYS), sites


def provision(
    out: Path,
    host: str | Sequence[str] = (),
    sites: Sequence[str] = (),
    *,
    days: float = DEFAULT_DAYS,
    revoke: Sequence[str] = (),
    renew: bool = False,
    rotate: bool = False,
    operators: Sequence[str] = (),
) -> Changes:
    """Found a federation in `out`, or change the one that is there.

    Existing site kits are rewritten only by `renew` (new certificates) and `rotate` (new secrets too).
    The register is written last, so that the same call finishes one that was cut short.
    """
    hosts = tuple(dict.fromkeys(map(tidy_host, [host] if isinstance(host, str) else host)))
    check_site_names([*sites, *operators])
    try:
        founded = not (out / "authority" / folder.MANIFEST).exists()
        if founded:
            _found(out, hosts, sites, changing=bool(revoke or renew or rotate))
        issuer, before = _Issuer.read(out / "authority"), Register.read(out / "authority")
        register = _amended(out, before, sites, operators, revoke)
        if not rotate:
            issuer.check_secrets(out / "authority")
        issued = _issue(out, issuer, hosts, before, register, days, renew=renew, rotate=rotate)
    except OSError as error:
        raise InputError(f"Cannot write the kits in {out}: {error.strerror}. Give another --out.") from None
    return Changes(issued, register, hosts or issuer.hosts, founded, register != before)


def _found(out: Path, hosts: tuple[str, ...], sites: Sequence[str], *, changing: bool) -> None:
    if changing or any(out.glob(f"*/{folder.MANIFEST}")):
        raise InputError(
            f"Changing a federation takes its authority's kit, and {out / 'authority'} has none. Put it "
            "back, or give the --out that holds it. A new federation needs a folder without kits."
        )
    if not hosts or not sites:
        raise InputError("A new federation needs --host (the name that sites will dial) and --sites a,b,c.")
    _check_vacant(out, ["server", *sites])
    (out / "authority").mkdir(parents=True, exist_ok=True)
    Register().write(out / "authority")
    _Issuer(Authority.create(), secrets.token_bytes(32), ckks_keys.new_secret(), hosts).write(
        out / "authority"
    )


def _amended(
    out: Path, register: Register, sites: Sequence[str], operators: Sequence[str], revoke: Sequence[str]
) -> Register:
    known = (*register.sites, *register.operators)
    check_site_names([*sites, *operators], known=known)
    if both := sorted({*register.sites, *sites} & {*register.operators, *operators}):
        raise InputError(f"{listed(both)} would name both a site and an operator. Choose another name.")
    if unknown := [name for name in revoke if name not in known]:
        others = f", and the operators {listed(register.operators, 30)}" if register.operators else ""
        raise InputError(
            f"Cannot revoke {listed(unknown)}: the sites are {listed(register.sites, 30)}{others}."
        )
    new_sites, new_operators = (sorted(set(names) - set(known)) for names in (sites, operators))
    _check_vacant(out, [*new_sites, *new_operators])
    return Register(
        (*register.sites, *new_sites),
        tuple(sorted({*register.revoked, *revoke})),
        (*register.operators, *new_operators),
    )


def _check_vacant(out: Path, names: Sequence[str]) -> None:
    """A new kit may go in an empty folder, or over what an interrupted call left there."""
    for path in (out / name for name in names):
        ours, theirs = out / "authority" / folder.CA, path / folder.CA
        unfinished = ours.exists() and theirs.exists() and ours.read_bytes() == theirs.read_bytes()
        if path.is_file() or (not unfinished and any(path.glob("[!.]*"))):
            raise InputError(f"{path} exists and is not this federation's. Move it, or give another --out.")


def _issue(
    out: Path,
    issuer: _Issuer,
    hosts: tuple[str, ...],
    before: Register,
    register: Register,
    days: float,
    *,
    renew: bool,
    rotate: bool,
) -> tuple[str, ...]:
    moved = bool(hosts) and set(hosts) != set(issuer.hosts)
    issuer = replace(issuer, hosts=hosts or issuer.hosts)
    if rotate:
        issuer = replace(issuer, group_secret=secrets.token_bytes(32), ckks_secret=ckks_keys.new_secret())
    kits = [
        issuer.site(name, days) for name in register.active if renew or rotate or name not in before.sites
    ]
    kits += [
        issuer.operator(name, days)
        for name in register.active_operators
        if renew or name not in before.operators
    ]
    if renew or rotate or moved or not (out / "server" / folder.MANIFEST).exists():
        kits.insert(0, issuer.server(register, days))
    for kit in kits:
        _write_kit(out / kit.name, kit)
    if rotate or moved:
        issuer.write(out / "authority")
    register.write(out / "server")
    register.write(out / "authority")
    return tuple(kit.name for kit in kits)


def _write_kit(path: Path, kit: Kit) -> None:
    files = {folder.CA: kit.ca_pem, folder.CERT: kit.cert_pem, folder.KEY: kit.key_pem}
    if kit.role == "site":
        files |= {folder.GROUP_SECRET: kit.group_secret, folder.CKKS_SECRET: kit.ckks}
    elif kit.role == "server":
        files[folder.CKKS_PARAMETERS] = kit.ckks
    folder.write_files(path, files)
    manifest = {"role": kit.role, "name": kit.name, "fingerprint": kit.fingerprint.hex()}
    folder.write_json(path, folder.MANIFEST, manifest)
