"""What a site remembers of its sums. Each change is one write, so a crash leaves it consistent."""

from __future__ import annotations

import hashlib
from collections.abc import MutableMapping
from functools import lru_cache
from typing import TypeVar

from unskew.errors import BadMessage, InputError, RunError
from unskew.protos import census_pb2 as pb
from unskew.secagg.handshake import ATTEMPT_BYTES, FORMAT, Agreement, parse, read_names
from unskew.secagg.survey import Tally

REMEMBERED_ROUNDS = 509
"""How far back a purpose such as "update/7" can be repeated. Prime, so every tenth round uses all slots."""

_ROSTERS_KEPT = 4

Record = TypeVar("Record", pb.Attempt, pb.Settled, pb.Spent)


class SumHistory:
    """Round r of a family of purposes has slot r mod 509, which bounds the store.

    A round whose slot a later one has taken is refused, since its roster is no longer known.
    """

    def __init__(self, store: MutableMapping[str, bytes], run_id: str) -> None:
        self._store = store
        self._run_id = run_id
        self._last_roster: dict[str, bytes] = {}  # by family, to spare reading the store

    def attempt(self, kind: pb.Kind.ValueType) -> pb.Attempt | None:
        data = self._store.get(_slot(kind))
        return None if data is None else _read(pb.Attempt, data)

    def keep_attempt(self, attempt: pb.Attempt) -> None:
        self._store[_slot(attempt.invitation.kind)] = attempt.SerializeToString()

    def end_attempt(self, invitation: pb.Invitation) -> None:
        """Erase the attempt's key, and with it the means to recompute its masks."""
        if (attempt := self.attempt(invitation.kind)) and attempt.invitation == invitation:
            del self._store[_slot(invitation.kind)]

    def spend(self, plan: Agreement) -> bool:
        """Note that the run's key makes masks for this attempt at a sum. False if it has before."""
        record = self._spent(purpose := plan.invitation.purpose)
        if fresh := plan.digest not in record.plans:
            record.plans.append(plan.digest)
            record.latest = max(record.latest, _rank(plan))
            if plan.unpadded:  # this contribution may complete it, now or at any later time
                record.roster = plan.names
            self._store[self._key("spent", purpose)] = record.SerializeToString()
        return fresh

    def later_clock(self, plan: Agreement) -> int:
        """That of an attempt which outranks this one, as when the server's clock was put back; or else 0."""
        latest = self._spent(plan.invitation.purpose).latest
        return int.from_bytes(latest[:8]) if latest > _rank(plan) else 0

    def complete(self, plan: Agreement) -> None:
        """Before a share of the pad leaves. All sites agree on which of two attempts is the later."""
        record = self._spent(purpose := plan.invitation.purpose)
        if record.latest != _rank(plan):
            raise BadMessage("the pad is not that of this site's latest attempt at the sum")
        record.roster = plan.names
        self._store[self._key("spent", purpose)] = record.SerializeToString()

    def _spent(self, purpose: str) -> pb.Spent:
        data, number = self._store.get(self._key("spent", purpose)), _split(purpose)[1]
        record = _read(pb.Spent, data) if data else pb.Spent()
        if record.number > number:
            raise _too_old(purpose)
        return record if data and record.number == number else pb.Spent(format=FORMAT, number=number)

    def settled_roster(self, purpose: str) -> bytes:
        """The roster with which the purpose was completed; empty if it was not."""
        data = self._store.get(self._key("settled", purpose))
        number, roster, _ = _settled(data) if data else (-1, b"", None)
        if number > _split(purpose)[1]:
            raise _too_old(purpose)
        return roster if number == _split(purpose)[1] else self._spent(purpose).roster

    def tally(self, purpose: str) -> Tally | None:
        data = self._store.get(self._key("settled", purpose))
        number, _, tally = _settled(data) if data else (-1, b"", None)
        return tally if number == _split(purpose)[1] else None

    def settle(self, purpose: str, record: bytes) -> None:
        """Record an encrypted sum that was opened. A repeat must come out the same."""
        key = self._key("settled", purpose)
        if not self.tally(purpose):
            self._store[key] = record
        elif _settled(self._store[key]) != _settled(record):
            raise BadMessage("it was completed before with another total, so some site's data has changed")

    def keep_numbers(self, purpose: str, digest: bytes) -> None:
        """Note what this site put into an encrypted sum. Once that is opened, the numbers may not change."""
        key = self._key("numbers", purpose)
        if self.tally(purpose) is None:
            self._store[key] = digest
        elif self._store.get(key) != digest:
            raise InputError(
                f"This site's data has changed since the sum '{purpose}', and a second total would show the "
                "other sites how. Restore the data, or start a new run.",
                public="its data has changed since the census",
            )

    def close_roster(self, purpose: str, names: bytes) -> list[str]:
        """Remember a roster. Returns the 1 or 2 sites by which it differs from a recent one, once a run."""
        if self._last_roster.get(family := purpose.partition("/")[0]) == names:
            return []
        self._last_roster[family] = names
        keys = [f"sum-roster-{_digest(family)}-{age}" for age in range(_ROSTERS_KEPT)]
        earlier = [self._store[key] for key in keys if key in self._store]
        if names in earlier:
            return []
        self._store.update(zip(keys, [names, *earlier], strict=False))
        warned = f"sum-warned-{_digest(self._run_id, family)}"
        for other in () if warned in self._store else earlier:
            difference = set(read_names(names)) ^ set(read_names(other))
            if 1 <= len(difference) <= 2:
                self._store[warned] = b"1"
                return sorted(difference)
        return []

    def _key(self, what: str, purpose: str) -> str:
        family, number = _split(purpose)
        return f"sum-{what}-{_digest(self._run_id, family)}-{number % REMEMBERED_ROUNDS}"


def _rank(plan: Agreement) -> bytes:
    return plan.invitation.attempt[:ATTEMPT_BYTES].ljust(ATTEMPT_BYTES, b"\0") + plan.digest


def _slot(kind: pb.Kind.ValueType) -> str:
    return "sum-run-key" if kind == pb.RUN_KEY else "sum-attempt"


def _too_old(purpose: str) -> RunError:
    message = f"the sum '{purpose}' is too far behind the latest to be repeated"
    return RunError(f"Refused: {message}. Start a new run.", public=message)


def settled_record(purpose: str, names: bytes, tally: Tally) -> bytes:
    record = pb.Settled(format=FORMAT, number=_split(purpose)[1], roster=names, opened=True)
    record.vocabulary.extend(word.encode(errors="surrogatepass") for word in tally.vocabulary)
    record.placeholders.extend(tally.placeholders)
    record.totals.extend(map(str, tally.totals))
    return record.SerializeToString()


@lru_cache(maxsize=8)  # the sites of a simulation share one Tally
def _settled(data: bytes) -> tuple[int, bytes, Tally | None]:
    record = _read(pb.Settled, data)
    if not record.opened:
        return record.number, record.roster, None
    vocabulary = tuple(word.decode(errors="surrogatepass") for word in record.vocabulary)
    totals = tuple(map(int, record.totals))
    tally = Tally(vocabulary, tuple(record.placeholders), totals, read_names(record.roster))
    return record.number, record.roster, tally


def _read(kind: type[Record], data: bytes) -> Record:
    try:
        record = parse(kind, data)
    except BadMessage:
        record = kind()
    if record.format != FORMAT:
        cause = "was written by a newer unskew. Upgrade" if record.format else "is damaged. Give a new --out"
        raise InputError(f"This site's record of its sums {cause}.", public="its stored state cannot be read")
    return record


def _split(purpose: str) -> tuple[str, int]:
    """("update/", 7) for "update/7", and (purpose, 0) for one without a round."""
    family, slash, number = purpose.rpartition("/")
    if slash and number.isascii() and number.isdigit() and len(number) < 19:
        return family + slash, int(number)
    return purpose + "\0", 0


@lru_cache(maxsize=256)
def _digest(*parts: str) -> str:
    """Makes any text safe as a file name, since a store may be a folder."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]
