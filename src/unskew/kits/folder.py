"""The files in a kit's folder."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unskew.base.files import make_folder, write_atomically
from unskew.errors import InputError

FORMAT = 1
MANIFEST = "kit.json"
REGISTER = "sites.json"
CA, CERT, KEY = "ca.pem", "cert.pem", "key.pem"
GROUP_SECRET, CKKS_SECRET, CKKS_PARAMETERS = "group.secret", "ckks.secret", "ckks.parameters"
REQUEST, REQUEST_KEY = "request.pem", "request.key"  # from `enrol`, until the grant is installed


@dataclass(frozen=True)
class Register:
    """Everyone who was given a kit, and those since barred. A barred name is never used again."""

    sites: tuple[str, ...] = ()
    revoked: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()

    @property
    def active(self) -> tuple[str, ...]:
        return tuple(sorted(set(self.sites) - set(self.revoked)))

    @property
    def active_operators(self) -> tuple[str, ...]:
        return tuple(sorted(set(self.operators) - set(self.revoked)))

    @classmethod
    def read(cls, folder: Path) -> Register:
        table: dict[str, Any] = {"operators": []} | read_json(folder, REGISTER)
        return cls(*(names_in(table, key, folder) for key in ("sites", "revoked", "operators")))

    def write(self, folder: Path) -> None:
        write_json(folder, REGISTER, vars(self))


def fingerprint(group_secret: bytes, ckks: bytes) -> bytes:
    """Tells two issues of the secrets apart, and gives neither away."""
    return hashlib.sha256(b"unskew secrets\0" + group_secret + ckks).digest()


def damaged(folder: Path, why: str) -> InputError:
    return InputError(f"The kit {folder} is damaged: {why}. Copy the whole folder again from its source.")


def read_file(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except FileNotFoundError:
        raise damaged(folder, f"{name} is missing") from None
    except OSError as error:
        raise unreadable(folder / name, error) from None


def read_received(path: Path, most: int, what: str) -> bytes:
    """A file that came from another party, and so may be anything."""
    try:
        with path.open("rb") as file:
            content = file.read(most + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    if len(content) > most:
        raise InputError(f"{path} is too large to be a {what}.")
    return content


def unreadable(path: Path, error: OSError) -> InputError:
    advice = " A kit's files are mode 600: run as the user who owns it, or change its owner (chown -R)."
    remedy = advice if isinstance(error, PermissionError) else ""
    return InputError(f"Cannot read {path}: {error.strerror}.{remedy}")


def read_json(folder: Path, name: str) -> dict[str, Any]:
    try:
        table = json.loads(read_file(folder, name))
    except ValueError:
        table = None
    if not isinstance(table, dict) or not isinstance(table.get("format"), int):
        raise damaged(folder, f"{name} cannot be read")
    if table["format"] > FORMAT:
        raise InputError(f"The kit {folder} was made by a newer unskew (format {table['format']}). Upgrade.")
    return table


def names_in(table: Mapping[str, Any], key: str, folder: Path) -> tuple[str, ...]:
    names = table.get(key)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise damaged(folder, f"its list '{key}' cannot be read")
    return tuple(names)


def write_json(folder: Path, name: str, table: Mapping[str, Any]) -> None:
    write_atomically(folder / name, json.dumps({"format": FORMAT, **table}, indent=2) + "\n")


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    make_folder(folder)
    for name, content in files.items():
        write_atomically(folder / name, content)
