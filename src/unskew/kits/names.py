"""Which names a site and the server may have."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable

from unskew.base.text import printable
from unskew.errors import InputError

_SITE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,62}[A-Za-z0-9_-])?")
_LABEL = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?")
_RESERVED = re.compile(r"server|authority|(con|prn|aux|nul|com[1-9]|lpt[1-9])(\..*)?")


def check_site_names(names: Iterable[str], known: Iterable[str] = ()) -> None:
    """A site's name is also its kit's folder, on whatever system the kit is copied to."""
    spellings = {name.lower(): name for name in known}
    seen = set()
    for name in names:
        shown = f"'{printable(name, 80)}'"
        if not _SITE.fullmatch(name):
            raise InputError(
                f"{shown} cannot name a site. Use up to 64 ASCII letters, digits, '-', '_' and inner dots, "
                "starting with a letter or digit."
            )
        if _RESERVED.fullmatch(name.lower()):
            raise InputError(f"The name {shown} is reserved. Give that site another.")
        if name in seen:
            raise InputError(f"The site {shown} is named twice. Give each site a name of its own.")
        if (other := spellings.setdefault(name.lower(), name)) != name:
            raise InputError(f"The sites {shown} and '{other}' differ only in case. Rename {shown}.")
        seen.add(name)


def tidy_host(host: str) -> str:
    """A DNS name or an IP address, as a certificate spells it."""
    try:
        address = ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
    except ValueError:
        return _dns_name(host)
    if address.is_unspecified:
        raise InputError(f"--host {host} is an address to listen on. Give the one that the sites will dial.")
    return str(address)


def _dns_name(host: str) -> str:
    try:
        name = host.removesuffix(".").encode("idna").decode().lower()
    except UnicodeError:
        name = ""
    labels = name.split(".")
    if len(name) > 253 or labels[-1].isdigit() or not all(map(_LABEL.fullmatch, labels)):
        raise InputError(
            f"--host '{printable(host, 80)}' is neither a host name nor an IP address. Give it without a "
            "scheme or a port, as in fl.example.org."
        )
    return name
