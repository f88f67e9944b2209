"""How a standing site and its operator talk: the site writes offers/, and `approve` approvals/."""

from __future__ import annotations

import getpass
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from unskew.base.files import make_folder
from unskew.base.folders import FORMAT, read_json, write_json
from unskew.base.text import listed, printable
from unskew.errors import InputError
from unskew.protos.parcels import id_of, whole_id

MARK = "standing.json"
OFFERS, APPROVALS = "offers", "approvals"

Pair = tuple[tuple[str, ...], tuple[str, ...]]  # an earlier roster, and this run's


class _File(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = FORMAT
    key: str
    hash: str


class Pending(_File):
    """A run that is offered to this site, and that its policy allows."""

    place: int  # in the queue
    operator: str
    page: str
    evaluates: bool
    exposures: tuple[Pair, ...]  # those that take this operator's approval
    warnings: tuple[str, ...]
    waits: bool  # for this operator


class Approval(_File):
    """It holds for one run, with this hash, and for no other."""

    time: str
    user: str
    refused: bool = False
    share_scores: bool = False
    exposures: tuple[Pair, ...] = ()


Kept = TypeVar("Kept", Pending, Approval)


class Approvals:
    def __init__(self, out: Path) -> None:
        self._out = out
        self._shown: Sequence[Pending] | None = None

    def show(self, offered: Sequence[Pending]) -> None:
        """In place of all that were shown before."""
        if offered == self._shown:
            return
        folder = make_folder(self._out / OFFERS)
        for pending in (each for each in offered if each not in (self._shown or ())):
            write_json(folder / f"{pending.key}.json", pending.model_dump())
        for path in set(folder.glob("*.json")) - {folder / f"{pending.key}.json" for pending in offered}:
            path.unlink()
        self._shown = offered

    def approval(self, key: str, hash_: str) -> Approval | None:
        found = _read(Approval, self._out / APPROVALS / f"{key}.json")
        return found if found and (found.key, found.hash) == (key, hash_) else None

    def offered(self) -> list[Pending]:
        if not (self._out / MARK).is_file():
            raise InputError(f"{self._out} is not the --out of a `join --stay`. Give that folder.")
        found = (_read(Pending, path) for path in (self._out / OFFERS).glob("*.json"))
        return sorted(filter(None, found), key=lambda pending: pending.place)

    def waiting(self) -> list[Pending]:
        """The site may not have seen the latest approvals yet."""
        return [pending for pending in self.offered() if pending.waits and not self._is_answered(pending)]

    def _is_answered(self, pending: Pending) -> bool:
        given = self.approval(pending.key, pending.hash)
        return given is not None and (given.refused or set(pending.exposures) <= set(given.exposures))

    def named(self, name: str) -> list[Pending]:
        """A hash names the first run that has it, preferring one that waits; an id or number, all."""
        name, waiting, offered = name.strip().lower(), self.waiting(), self.offered()
        if by_hash := [pending for pending in (*waiting, *offered) if pending.hash == name]:
            return by_hash[:1]
        name = whole_id(name, (id_of(pending.key) for pending in offered))
        if by_id := [pending for pending in offered if name in (pending.key, id_of(pending.key))]:
            return by_id
        known = f"These wait: {listed(p.hash for p in waiting)}" if waiting else "None waits at the moment"
        raise InputError(f"No job offered here has the hash or id '{printable(name)}'. {known}.")

    def answer(self, runs: Iterable[Pending], *, refuse: bool, share_scores: bool) -> None:
        folder = make_folder(self._out / APPROVALS)
        for run in runs:
            before = self.approval(run.key, run.hash)
            approval = Approval(
                key=run.key,
                hash=run.hash,
                time=datetime.now(UTC).isoformat(timespec="seconds"),
                user=_user(),
                refused=refuse,
                share_scores=share_scores,
                exposures=tuple(dict.fromkeys((*(before.exposures if before else ()), *run.exposures))),
            )
            write_json(folder / f"{run.key}.json", approval.model_dump())


def _read(kind: type[Kept], path: Path) -> Kept | None:
    """What cannot be read approves nothing."""
    with suppress(OSError, InputError, ValidationError):
        return kind.model_validate(read_json(path))
    return None


def _user() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return ""
