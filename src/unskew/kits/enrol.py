"""The side of enrolment where the key is made, and stays: a site's machine, or an operator's."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec

from unskew.base.text import printable
from unskew.errors import BadMessage, InputError
from unskew.kits import folder
from unskew.kits.certificates import dump_key, load_key, new_key
from unskew.kits.grant import Grant, federation_fingerprint
from unskew.kits.kit import Kit, write_kit
from unskew.kits.names import check_site_names
from unskew.kits.request import EnrolmentRequest, matches, write_request


@dataclass(frozen=True)
class Installed:
    """`renewed`: there was a kit before, and so a federation to hold the grant to."""

    kit: Kit
    renewed: bool
    new_secrets: bool


def request(name: str, out: Path) -> EnrolmentRequest:
    """Make a key and ask for a certificate. A kit in `out` goes on working; a second call asks the same."""
    held = None
    if _manifest(name, out):
        held = folder.read_file(out, folder.CERT), _key(out, folder.KEY)
    if not (out / folder.REQUEST_KEY).exists():
        folder.write_files(out, {folder.REQUEST_KEY: dump_key(new_key())})
    elif (out / folder.REQUEST).exists() and (other := _asked_name(out)) not in (None, name):
        raise InputError(f"{out} holds a request of {other}. Give another --out, or delete that folder.")
    folder.write_files(out, {folder.REQUEST: write_request(name, _key(out, folder.REQUEST_KEY), held)})
    return EnrolmentRequest.read(out / folder.REQUEST)


def install(name: str, grant_file: Path, out: Path, fingerprint: str | None = None) -> Installed:
    """Complete the kit, or renew it. The request's key goes last, so the same call finishes one cut short."""
    manifest, grant = _manifest(name, out), Grant.read(grant_file)
    _check(grant, grant_file, name, fingerprint)
    if manifest:
        _check_successor(grant, grant_file, out, str(manifest.get("granted", "")))
    keys = {file: _key(out, file) for file in (folder.REQUEST_KEY, folder.KEY) if (out / file).exists()}
    file = next((file for file, key in keys.items() if key.public_key() == grant.identity.public_key), None)
    if file is None:
        raise InputError(
            f"{grant_file} is sealed to a key that is not in {out}. Give the --out where `unskew enrol` made "
            "the request. If that is this one, the request was replaced on its way: tell the provisioner."
        )
    try:
        group_secret, ckks = grant.open(keys[file])
    except ValueError:
        raise InputError(f"The secrets in {grant_file} cannot be opened. Ask for a new grant.") from None
    pems = grant.authority.encode(), grant.certificate.encode(), dump_key(keys[file])
    kit = Kit(name, grant.identity.role, *pems, ckks, group_secret, folder.fingerprint(group_secret, ckks))
    write_kit(out, kit, granted=grant.issued)
    if file == folder.REQUEST_KEY:
        (out / folder.REQUEST).unlink(missing_ok=True)
        (out / folder.REQUEST_KEY).unlink()
    return Installed(
        kit, bool(manifest), bool(manifest) and manifest.get("fingerprint") != kit.fingerprint.hex()
    )


def _manifest(name: str, out: Path) -> dict[str, Any]:
    """That of the kit in `out`, which may have expired, or empty. A folder that is another's is refused."""
    check_site_names([name])
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file. Give a folder for the kit.")
    if (out / folder.MANIFEST).exists():
        manifest = folder.read_json(out, folder.MANIFEST)
        if (holder := manifest.get("name", "the authority")) != name:
            raise InputError(f"{out} is the kit of {printable(str(holder))}. Give {name} another --out.")
        return manifest
    taken = [file for file in (folder.KEY, folder.CERT, folder.CA, "authority") if (out / file).exists()]
    if taken and not (out / folder.REQUEST_KEY).exists():
        raise InputError(f"{out} holds {taken[0]}, and is not a kit. Give an empty folder as --out.")
    return {}


def _key(out: Path, file: str) -> ec.EllipticCurvePrivateKey:
    try:
        return load_key(folder.read_file(out, file))
    except ValueError:
        raise InputError(
            f"The key {out / file} is damaged. Restore it, or enrol again into an empty folder."
        ) from None


def _asked_name(out: Path) -> str | None:
    try:
        return EnrolmentRequest.read(out / folder.REQUEST).name
    except InputError:  # a damaged request is made again
        return None


def _check(grant: Grant, path: Path, name: str, fingerprint: str | None) -> None:
    if grant.identity.name != name:
        raise InputError(f"{path} is the grant of {printable(grant.identity.name)}, not of {name}.")
    found = federation_fingerprint(grant.authority.encode())
    if fingerprint is not None and not matches(found, fingerprint):
        raise InputError(
            f"{path} is from a federation with another fingerprint. Check what you typed with the "
            "provisioner. If that is right, the grant was replaced on its way."
        )
    try:
        grant.identity.check_dates()
    except BadMessage as error:
        raise InputError(
            f"{path} cannot be used: {error}, and this machine's date is {datetime.now(UTC):%Y-%m-%d}. "
            "Set the clock, or ask for a new grant."
        ) from None


def _check_successor(grant: Grant, path: Path, out: Path, granted: str) -> None:
    """An older grant would bring back secrets that a revoked site has."""
    if grant.authority.encode().split() != folder.read_file(out, folder.CA).split():
        raise InputError(
            f"{path} is from another federation than the kit {out}. To join that one too, enrol into an "
            "empty folder."
        )
    if grant.issued < granted:
        raise InputError(f"{path} is older than the grant that {out} already has. Use the latest.")
