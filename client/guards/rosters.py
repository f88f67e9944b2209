"""The rosters with which a site has summed, kept from job to job, and what a new one would give away.

Two totals whose rosters differ by one or two sites can be subtracted, which leaves what those sites put in.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, ConfigDict, ValidationError

from unskew.base.files import FILE_MODE, make_folder
from unskew.base.folders import FORMAT, read_json, write_json
from unskew.base.text import listed
from unskew.base.wording import joined
from unskew.errors import InputError
from unskew.kits.grant import federation_fingerprint
from unskew.kits.kit import Kit

FILE = "rosters.json"
MOST_EXPOSED = 2

Roster = tuple[str, ...]


def roster_of(*groups: Iterable[str]) -> Roster:
    return tuple(sorted(set().union(*groups)))


class Exposure(NamedTuple):
    """With no `earlier`, it is that of drawing some of the sites for each round, which exposes them all."""

    earlier: Roster
    now: Roster

    @classmethod
    def of(cls, earlier: Iterable[str], now: Iterable[str]) -> Exposure:
        return cls(roster_of(earlier), roster_of(now))

    @property
    def exposed(self) -> list[str]:
        return [*self.newcomers, *self.absent]

    @property
    def newcomers(self) -> list[str]:
        return sorted(set(self.now) - set(self.earlier))

    @property
    def absent(self) -> list[str]:
        return sorted(set(self.earlier) - set(self.now))

    @property
    def is_telling(self) -> bool:
        return not self.earlier or 0 < len(set(self.earlier) ^ set(self.now)) <= MOST_EXPOSED

    def told_to(self, site: str) -> str:
        if not self.earlier:
            return (
                f"This job would expose any of {listed(self.now)}: it sums each round over only some of them"
                " (train.sites_per_round). Whoever sees such a total beside a second, of this job or another,"
                " may subtract them and learn one or two sites' gradients. The rounds' rosters are then"
                " neither checked nor remembered. Approving covers later jobs over these same sites too."
                " A job with privacy.epsilon exposes no site."
            )
        exposed = [name if name != site else "this site" for name in self.exposed]
        return (
            f"This job would expose {joined(exposed)}. Earlier jobs give the totals over"
            f" {listed(self.earlier)}, and this one those over {listed(self.now)}. Whoever sees both can"
            f" subtract them, and learn the class counts, feature statistics and gradients of"
            f" {joined(exposed)} {'alone' if len(exposed) == 1 else 'together'}. Approving covers later jobs"
            " over these same sites too. A job with privacy.epsilon exposes no site."
        )


class Hearsay(NamedTuple):
    """What a standing site hears through the server."""

    joined: Collection[str] = ()  # the sites that have signed that they are in the run
    rosters: Collection[
        Roster
    ] = ()  # of other jobs, on the server's word; they can only add to what is asked


NOTHING_HEARD = Hearsay()


@lru_cache(maxsize=64)
def _singled_out(rosters: frozenset[Roster]) -> frozenset[str]:
    """The sites whose own totals follow by adding and subtracting those of these rosters."""
    if not (sites := roster_of(*rosters)):
        return frozenset()
    totals = np.array([[site in roster for site in sites] for roster in map(set, rosters)], float)
    known = np.diag(np.linalg.pinv(totals, 1e-9) @ totals)  # how much of each site lies in their span
    return frozenset(site for site, share in zip(sites, known, strict=True) if share > 1 - 1e-9)


class _Used(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    sites: Roster
    first: str  # the run
    only_for: str = ""  # the purpose of the one sum that it was tried for, until a second has it too


class _Memory(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = FORMAT
    rosters: tuple[_Used, ...]
    approved: tuple[tuple[Roster, Roster], ...]
    joined: dict[str, Roster] = {}  # by run. Each of them has agreed that it may drop out of that run


def home_of(kit: Kit) -> Path:
    """Where this account keeps the site's rosters, whatever the command and its --out."""
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "unskew" / "".join(filter(str.isalnum, federation_fingerprint(kit.ca_pem))) / kit.name


class Rosters:
    """Each of the `folders` gets all that any of them knows. Safe across threads and processes."""

    def __init__(self, *folders: Path) -> None:
        self._paths, self._lock = [folder / FILE for folder in folders], threading.Lock()
        self._memory = self._read()
        for path in (path for path in self._paths if not path.exists()):
            try:
                write_json(make_folder(path.parent) / FILE, self._memory.model_dump())
            except OSError as error:
                raise InputError(
                    f"Cannot write {path}, where this site remembers with whom it has summed:"
                    f" {error.strerror}. Mend that, or set XDG_STATE_HOME to a folder that lasts."
                ) from error

    def joined(self, key: str) -> Roster:
        return self._memory.joined.get(key, ())

    def exposures(
        self, roster: Sequence[str], key: str, hearsay: Hearsay = NOTHING_HEARD, *, drawn: bool = False
    ) -> list[Exposure]:
        """Those that summing over this roster in the run `key` would add, beside other runs' rosters.

        A site that has joined a run counts as in all its sums. If the roster is `drawn`, each round is
        summed over a part of it.
        """
        memory, now, found = self._memory, set(roster), {Exposure.of((), roster)} if drawn else set()
        members, earlier, dropouts = {*hearsay.joined, *self.joined(key)}, set(hearsay.rosters), set[str]()
        for used in (used for used in memory.rosters if used.first != key):
            then, joined_then = set(used.sites), set(memory.joined.get(used.first, ()))
            earlier.add(used.sites)
            dropouts |= joined_then - then
            if len(now ^ then) <= MOST_EXPOSED:
                found.add(Exposure.of(then | (now & joined_then), now | (then & members)))
        whole = roster_of(now, members)
        singled = _singled_out(frozenset({*earlier, whole})) - _singled_out(frozenset(earlier))
        unasked = singled.difference(dropouts, *(each.exposed for each in found))
        found.update(Exposure.of(set(whole) ^ {site}, whole) for site in unasked if whole != (site,))
        return sorted(each for each in found if each.exposed and each not in memory.approved)

    def is_settled(self, roster: Roster, key: str, purpose: str) -> bool:
        """Whether `remember` has nothing to add for this sum, as in nearly every round."""
        own = [used for used in self._memory.rosters if used.first == key]
        is_kept = any(used.sites == roster and used.only_for in ("", purpose) for used in own)
        return is_kept and not any(used.sites != roster and used.only_for == purpose for used in own)

    def refresh(self) -> None:
        """Another process may have used the kit."""
        self._memory = self._read()

    def remember(
        self,
        roster: Sequence[str],
        key: str,
        hearsay: Hearsay = NOTHING_HEARD,
        purpose: str = "",
        *,
        drawn: bool = False,
    ) -> None:
        """Before the site's part of a sum leaves, and once all that it exposes has been approved."""
        with self._lock, FileLock(self._paths[0].with_name(f".{FILE}.lock"), mode=FILE_MODE):
            self._memory = before = self._read()
            approved = sorted({*before.approved, *self.exposures(roster, key, hearsay, drawn=drawn)})
            members = before.joined | {key: roster_of(self.joined(key), hearsay.joined, roster)}
            rosters = _with(before.rosters, _Used(sites=roster_of(roster), first=key, only_for=purpose))
            rosters = _distinct(rosters, members, key)
            members = {used.first: members[used.first] for used in rosters if used.first in members}
            if (
                memory := _Memory(rosters=tuple(rosters), approved=tuple(approved), joined=members)
            ) != before:
                for path in self._paths:
                    write_json(path, memory.model_dump())
                self._memory = memory

    def _read(self) -> _Memory:
        found = [_parsed(path) for path in self._paths if path.exists()]
        return _Memory(
            rosters=tuple(
                {(used.first, used.sites): used for each in found for used in each.rosters}.values()
            ),
            approved=tuple(sorted({pair for each in found for pair in each.approved})),
            joined={key: sites for each in found for key, sites in each.joined.items()},
        )


def _parsed(path: Path) -> _Memory:
    try:
        return _Memory.model_validate(read_json(path))
    except ValidationError:
        raise InputError(f"{path} is damaged. Restore it.") from None


def _with(rosters: Sequence[_Used], new: _Used) -> list[_Used]:
    """A sum is completed with one roster only, so a second for the same purpose replaces the first."""
    kept = []
    for used in rosters:
        if (used.first, used.sites) == (new.first, new.sites):
            new = new if used == new else new.model_copy(update={"only_for": ""})
        elif not (used.first == new.first and used.only_for and used.only_for == new.only_for):
            kept.append(used)
    return [*kept, new]


def _distinct(rosters: Sequence[_Used], joined: dict[str, Roster], key: str) -> list[_Used]:
    """Job after job has the same sites, and one of them stands for all but the run in hand."""
    kept: dict[tuple[Roster, Roster, bool], _Used] = {}
    for used in rosters:
        alike = used.sites, joined.get(used.first, used.sites), used.first == key
        kept[alike] = kept[alike].model_copy(update={"only_for": ""}) if alike in kept else used
    return list(kept.values())
