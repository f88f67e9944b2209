"""Making a federation's kits, and changing who belongs to it."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from unskew.base.files import make_folder, write_atomically
from unskew.base.text import listed
from unskew.errors import InputError
from unskew.kits import ckks_keys, folder
from unskew.kits.certificates import Authority, Role
from unskew.kits.folder import Register
from unskew.kits.grant import SUFFIX, federation_fingerprint
from unskew.kits.issuer import Issuer
from unskew.kits.kit import Kit, write_kit
from unskew.kits.names import check_site_names, tidy_host
from unskew.kits.request import EnrolmentRequest, read_requests

DEFAULT_DAYS = 730


@dataclass(frozen=True)
class Changes:
    """What one call did. `issued` names the kits written, 'server' among them if it has a new certificate.

    `granted` names the enrolled members for whom a grant was written, and `federation` is the fingerprint.
    """

    issued: tuple[str, ...]
    register: Register
    hosts: tuple[str, ...]
    founded: bool
    register_changed: bool
    granted: tuple[str, ...]
    requests: tuple[EnrolmentRequest, ...]
    federation: str


def kits_in_memory(names: Sequence[str], seed: int) -> tuple[Kit, dict[str, Kit]]:
    """A simulation's kits. The seed fixes the group secret, and with it the order of the placeholders."""
    group_secret = hashlib.sha256(f"unskew simulation {seed}".encode()).digest()
    issuer = Issuer(Authority.create(), group_secret, ckks_keys.new_secret(), ("localhost",))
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
    sign: Sequence[Path] = (),
    fingerprints: Sequence[str] = (),
) -> Changes:
    """Found a federation in `out`, or change the one that is there.

    Existing site kits are rewritten only by `renew` (new certificates) and `rotate` (new secrets too).
    A request in `sign` is a site's, unless its name is an operator's, and must have one of the `fingerprints`
    if any is given. The register is written last, so that the same call finishes one that was cut short.
    """
    hosts = tuple(dict.fromkeys(map(tidy_host, [host] if isinstance(host, str) else host)))
    check_site_names([*sites, *operators])
    requests = read_requests(sign, fingerprints)
    asking, home = [request.name for request in requests], out / "authority"
    try:
        founded = not (home / folder.MANIFEST).exists()
        if founded:
            _found(
                out, hosts, [name for name in sites if name not in asking], bool(revoke or renew or rotate)
            )
        stored, before = Issuer.read(home), Register.read(home)
        if not rotate:
            stored.check_secrets(home)
        register = _amended(out, before, sites, operators, revoke, asking)
        issuer = stored.enrolling(requests, before, compared=bool(fingerprints))
        issuer = replace(issuer.rotated() if rotate else issuer, hosts=hosts or stored.hosts)
        names = _due(before, register, asking, renew=renew, rotate=rotate)
        moved = set(issuer.hosts) != set(stored.hosts)
        if renew or rotate or moved or not (out / "server" / folder.MANIFEST).exists():
            names.insert(0, "server")
        issued, granted = _issue(out, issuer, names, register, days)
        if rotate or moved or requests:
            issuer.write(home)
        register.write(out / "server")
        register.write(home)
    except OSError as error:
        raise InputError(f"Cannot write the kits in {out}: {error.strerror}. Give another --out.") from None
    federation = federation_fingerprint(issuer.authority.cert_pem)
    return Changes(issued, register, issuer.hosts, founded, register != before, granted, requests, federation)


def _found(out: Path, hosts: tuple[str, ...], sites: Sequence[str], changing: bool) -> None:
    if changing or any(out.glob(f"*/{folder.MANIFEST}")):
        raise InputError(
            f"Changing a federation takes its authority's kit, and {out / 'authority'} has none. Put it "
            "back, or give the --out that holds it. A new federation needs a folder without kits."
        )
    if not hosts:
        raise InputError(
            f"{out} holds no federation. A new one needs --host (the name that sites will dial), and --sites "
            "a,b,c or --sign REQUEST."
        )
    _check_vacant(out, ["server", *sites])
    make_folder(out / "authority")
    Register().write(out / "authority")
    Issuer(Authority.create(), secrets.token_bytes(32), ckks_keys.new_secret(), hosts).write(
        out / "authority"
    )


def _amended(
    out: Path,
    register: Register,
    sites: Sequence[str],
    operators: Sequence[str],
    revoke: Sequence[str],
    asking: Sequence[str],
) -> Register:
    known = (*register.sites, *register.operators)
    if barred := sorted({*register.revoked, *revoke} & {*asking}):
        raise InputError(f"Cannot sign for {listed(barred)}: a revoked name is never used again.")
    sites = [*sites, *(name for name in asking if name not in (*known, *sites, *operators))]
    check_site_names([*sites, *operators], known=known)
    if both := sorted({*register.sites, *sites} & {*register.operators, *operators}):
        raise InputError(
            f"{listed(both)} would name both a site and an operator, and a name keeps its role. Choose"
            " another name, and --revoke one that got the wrong role: jobs wait for every site."
        )
    if unknown := [name for name in revoke if name not in known]:
        others = f", and the operators {listed(register.operators, 30)}" if register.operators else ""
        raise InputError(
            f"Cannot revoke {listed(unknown)}: the sites are {listed(register.sites, 30)}{others}."
        )
    new_sites, new_operators = (sorted(set(names) - set(known)) for names in (sites, operators))
    _check_vacant(out, [name for name in (*new_sites, *new_operators) if name not in asking])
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


def _due(before: Register, after: Register, asking: Sequence[str], *, renew: bool, rotate: bool) -> list[str]:
    """The members who get a new certificate. An operator has no share in the secrets."""
    settled = () if renew else before.operators if rotate else (*before.sites, *before.operators)
    return [
        name for name in (*after.active, *after.active_operators) if name in asking or name not in settled
    ]


def _issue(
    out: Path, issuer: Issuer, names: Sequence[str], register: Register, days: float
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Write a kit for each name, or a grant where it has enrolled. Returns the names of either kind."""
    granted = tuple(name for name in names if name in issuer.enrolled)
    for name in names:
        if name in granted:
            role: Role = "site" if name in register.sites else "operator"
            write_atomically(out / f"{name}{SUFFIX}", issuer.grant(name, role, days))
        elif name == "server":
            write_kit(out / name, issuer.server(register, days))
        else:
            write_kit(out / name, (issuer.site if name in register.sites else issuer.operator)(name, days))
    return tuple(name for name in names if name not in granted), granted
