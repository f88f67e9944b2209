"""How a standing site and its operator talk: the site writes offers/, and `approve` approvals/."""

from __future__ import annotations

import getpass
import os
import sys
from collections.abc import Sequence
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
UNTITLED = "A job without a title"

Pair = tuple[tuple[str, ...], tuple[str, ...]]  # an earlier roster, and this run's


class OfferedRun(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = FORMAT
    key: str
    hash: str
    title: str = UNTITLED
    operator: str = ""
    job: str = ""  # as the server sent it
    model: str = ""  # the digest of a finished one, if the run only scores it
    sites: tuple[str, ...] = ()  # none, while the server has not said

    def leaves_out(self, site: str) -> bool:
        """Then the site is asked only for its consent to that."""
        return bool(self.sites) and site not in self.sites

    attempt: int = 0


class Pending(OfferedRun):
    """An offered run that this site's policy allows, or that would expose the site by leaving it out."""

    place: int  # in the queue
    begun: bool
    exposures: tuple[Pair, ...]  # those that take this operator's approval
    warnings: tuple[str, ...]
    waits: bool  # for this operator


class Decision(BaseModel):
    """What the officer says."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    refused: bool = False
    name: str = ""
    reason: str = ""
    sends_reason: bool = False  # of a refusal, to the server
    share_scores: bool = False


class Approval(OfferedRun, Decision):
    """A decision on record. It holds for one run, with this hash, and for no other."""

    time: str
    user: str  # the account under which it was recorded
    exposures: tuple[Pair, ...] = ()
    earlier: tuple[Approval, ...] = ()  # those that it replaced

    def has_lapsed(self, attempt: int) -> bool:
        """A refusal ends a job. If that is resumed, the question is put again."""
        return self.refused and self.attempt < attempt

    @property
    def signer(self) -> str:
        return printable(self.name or self.user or "someone at this site")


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

    def answers(self) -> list[Approval]:
        """The decision that stands for each run, the latest first."""
        found = (_read(Approval, path) for path in (self._out / APPROVALS).glob("*.json"))
        return sorted(filter(None, found), key=lambda answer: answer.time, reverse=True)

    def history(self) -> list[Approval]:
        """The same, with those that were replaced."""
        every = [each for answer in self.answers() for each in (answer, *answer.earlier)]
        return sorted(every, key=lambda answer: answer.time, reverse=True)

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
        if given is None or given.has_lapsed(pending.attempt):
            return False
        is_same = given.sites in ((), pending.sites) and set(pending.exposures) <= set(given.exposures)
        return given.refused or is_same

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

    def answer(self, runs: Sequence[Pending], decision: Decision) -> None:
        if decision.share_scores and not all(run.model for run in runs):
            raise InputError("--share-scores is for scoring a finished model, and this job trains one.")
        if sys.platform != "win32" and (self._out / MARK).stat().st_uid != os.geteuid():
            raise InputError(
                f"Another account runs the site in {self._out}, and could not read what this one records."
                " Run the command as that account."
            )
        folder = make_folder(self._out / APPROVALS)
        for run in runs:
            before = self.approval(run.key, run.hash)
            approval = Approval(
                **run.model_dump(include=set(OfferedRun.model_fields)),
                **decision.model_dump(),
                time=datetime.now(UTC).isoformat(timespec="milliseconds"),
                user=_user(),
                earlier=(*before.earlier, before.model_copy(update={"earlier": ()})) if before else (),
                exposures=tuple(
                    dict.fromkeys(
                        (*(before.exposures if before and not before.refused else ()), *run.exposures)
                    )
                ),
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
