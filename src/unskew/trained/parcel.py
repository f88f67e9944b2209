"""A finished model as it travels: the files of its folder that make the model, and never its code."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path

from unskew.base.files import make_folder, write_atomically
from unskew.errors import BadMessage

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,99}\.(json|safetensors|txt|model)", re.ASCII)
# Some of these hold a site's scores or rates.
_RECORDS = ("result.json", "run.json", "site.json", "study.json", "fetched.json", "local.json")


def model_files(folder: Path) -> list[Path]:
    """The card, the weights, and a pretrained model's configuration and tokeniser."""
    found = (path for path in folder.iterdir() if _NAME.fullmatch(path.name) and path.is_file())
    return sorted(path for path in found if path.name not in _RECORDS)


def packed(folder: Path) -> bytes:
    """A line of JSON with each file's size, and then the files."""
    files = {path.name: path.read_bytes() for path in model_files(folder)}
    sizes = json.dumps({name: len(content) for name, content in files.items()})
    return b"".join([sizes.encode(), b"\n", *files.values()])


def digest(parcel: bytes) -> str:
    return hashlib.sha256(parcel).hexdigest()[:32]


def unpack(parcel: bytes, folder: Path) -> None:
    try:
        sizes = dict(json.loads(parcel[: (start := parcel.index(b"\n") + 1)]))
    except (ValueError, TypeError, RecursionError):
        raise BadMessage("the model's files cannot be read") from None
    if len(sizes) > 100 or not all(_NAME.fullmatch(str(n)) and type(s) is int for n, s in sizes.items()):
        raise BadMessage("the model has a file that no model has")
    make_folder(folder)
    for name, size in sizes.items():
        write_atomically(folder / name, parcel[start : (start := start + size)])
