"""Who takes part in a sum, from one attempt to the next."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from unskew.base.text import listed, printable
from unskew.errors import RunError
from unskew.protos import census_pb2 as pb

log = logging.getLogger(__name__)

OTHER_SECRETS = "its kit's secrets differ from the others'; --rotate replaces every kit"


class SumFailed(RunError):
    """A private sum that could not be completed.

    If the sum was completed before, `needs` is its roster: only those sites, all of them, can repeat it.
    """

    def __init__(self, purpose: str, cause: str, needs: tuple[str, ...] = ()) -> None:
        super().__init__(f"The private sum '{purpose}' failed: {cause}.")
        self.needs = needs


@dataclass(frozen=True)
class Participant:
    """A site whose hello passed its checks."""

    hello: pb.Hello
    fingerprint: bytes
    tokens: tuple[bytes, ...]
    min_sites: int
    settled_roster: tuple[str, ...]


class Candidates:
    """The sites of one sum. A rejected site is out; a silent one is asked again if the rest need it.

    Unless the sum is not `patient`, as one that the run can do without.
    """

    def __init__(
        self, purpose: str, sites: Iterable[str], reject: Callable[[str, str], object], patient: bool = True
    ) -> None:
        self.purpose, self._patient = purpose, patient
        self._sites = sorted(set(sites))
        self._reject = reject
        self._rejected: dict[str, str] = {}
        self._silent: set[str] = set()
        self._stale: set[str] = set()
        self._needed: tuple[str, ...] = ()
        self._fewest = 1

    def invited(self) -> list[str]:
        eligible = [site for site in self._sites if site not in self._rejected]
        heard = [site for site in eligible if site not in self._silent]
        if not self._patient or (len(heard) >= self._fewest and not self._silent.intersection(self._needed)):
            return heard
        self._silent.clear()
        return eligible

    def reject(self, site: str, reason: str) -> None:
        self._rejected[site] = reason
        self._reject(site, reason)

    def note_silence(self, asked: Iterable[str], answered: Collection[str]) -> None:
        self._silent.update(site for site in asked if site not in answered and site not in self._rejected)

    def roster(self, participants: Mapping[str, Participant], *, may_wait: bool) -> list[str] | None:
        """The sites to go on with; None if they won't do, but might once the silent ones answer."""
        participants = self._with_the_same_secrets(participants)
        self._needed = _commonest_settled_roster(participants)
        minimums = {site: participant.min_sites for site, participant in participants.items()}
        if self._needed:
            repeats = {site for site, e in participants.items() if e.settled_roster in ((), self._needed)}
            roster = list(self._needed) if repeats.issuperset(self._needed) else []
        else:
            roster = _largest_content_group(minimums)
            if roster and (choosy := sorted(minimums.keys() - set(roster))):
                log.warning("Left out of '%s' by their own --min-sites: %s.", self.purpose, listed(choosy))
        self._fewest = max((minimums[site] for site in roster or minimums), default=1)
        if roster:
            return roster
        if self._silent and may_wait:
            return None
        raise self._shortfall(participants)

    def insist_on(self, roster: Sequence[str]) -> None:
        """Fail if one of them is lost, since the others will take no roster without it."""
        if lost := self._silent.union(self._rejected).intersection(roster):
            self._needed = tuple(roster)
            raise self._shortfall(set(roster) - lost)

    def judge(self, problems: Mapping[str, pb.Problem.ValueType], answers: int) -> None:
        """Deal with the sites that sent a reason instead of a contribution."""
        if problems and 2 * list(problems.values()).count(pb.BAD_VOCABULARY) >= answers:
            raise self.failure(
                "a site sent label tokens that cannot be decrypted; the server cannot tell which"
            )
        for site, problem in problems.items():
            if problem == pb.OUT_OF_RANGE:
                self.reject(site, "one of its numbers is not finite, or is out of the sum's range")
            elif problem != pb.STALE_KEY or site in self._stale:
                self.reject(site, "it could not use a roster that the others could")
            else:  # once is an honest restart; every time would let one site use up the attempts
                self._stale.add(site)

    def _shortfall(self, present: Collection[str]) -> SumFailed:
        """Why the sites that are present won't do."""
        if self._needed:
            absent = listed(site for site in self._needed if site not in present) or "some of them"
            cause = f"it was asked before and may be repeated only by the same sites, but lacks {absent}"
        elif not present:
            cause = "no site took part"
        else:
            cause = f"it needs {self._fewest} sites and has {len(present)} ({listed(sorted(present))})"
            if len(present) == 2:
                cause += "; two are enough when both pass `join --min-sites 2`"
        return self.failure(cause)

    def failure(self, cause: str) -> SumFailed:
        notes = [f"{printable(site)} was rejected: {why}" for site, why in islice(self._rejected.items(), 5)]
        if self._silent:
            notes.append(f"{listed(sorted(self._silent))} did not answer")
        return SumFailed(self.purpose, "; ".join([cause, *notes]), self._needed)

    def _with_the_same_secrets(self, participants: Mapping[str, Participant]) -> Mapping[str, Participant]:
        """By vote, because the server's own kit may date from before the secrets were reissued."""
        votes = Counter(participant.fingerprint for participant in participants.values())
        if len(votes) <= 1:
            return participants
        ((usual, _),) = votes.most_common(1)
        for site, participant in participants.items():
            if participant.fingerprint != usual:
                self.reject(site, OTHER_SECRETS)
        return {
            site: participant
            for site, participant in participants.items()
            if participant.fingerprint == usual
        }


def _commonest_settled_roster(participants: Mapping[str, Participant]) -> tuple[str, ...]:
    votes = Counter(
        participant.settled_roster for participant in participants.values() if participant.settled_roster
    )
    return votes.most_common(1)[0][0] if votes else ()


def _largest_content_group(minimums: Mapping[str, int]) -> list[str]:
    """The most sites that all accept a roster of their size."""
    group = sorted(minimums, key=minimums.__getitem__)
    while group and minimums[group[-1]] > len(group):
        group.pop()
    return sorted(group)
