"""The server's side of a private sum."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from unskew.base.text import listed
from unskew.errors import BadMessage, InputError
from unskew.kits import ckks_keys
from unskew.kits.kit import Kit
from unskew.protos import census_pb2 as pb
from unskew.secagg import encoding
from unskew.secagg.encrypted import ckks
from unskew.secagg.encrypted.tokens import check_tokens
from unskew.secagg.fixed_point import Format, Words
from unskew.secagg.handshake import (
    ATTEMPT_BYTES,
    CONTRIBUTE,
    FORMAT,
    HELLO,
    OPEN,
    RELEASE,
    key_invitation,
    parse,
    read_names,
    read_plan,
    verify_hello,
)
from unskew.secagg.masks import shared_secret
from unskew.secagg.pad import possible_keys, shares_needed
from unskew.secagg.roster import Candidates, Participant, SumFailed
from unskew.secagg.sealed import sealed_plan
from unskew.secagg.survey import MAX_WORDS
from unskew.secagg.totals import EncryptedTotal, MaskedTotal

__all__ = ["Coordinator", "SumFailed"]

ATTEMPTS = 3
MASKED_ATTEMPTS = 5  # after a restart, one may go to learning the sum's earlier roster
_UNTRACEABLE = "a site sent a wrong mask or garbage, and the masks hide which one"

Ask = Callable[[str, Mapping[str, bytes]], Iterable[tuple[str, bytes]]]
# The same, for a masked sum. None is from a site that answered in an attempt that another's silence ended.
Contribute = Callable[[Mapping[str, bytes]], Iterable[tuple[str, bytes | None]]]


class Coordinator:
    """Runs private sums through `ask(step, requests)`, which yields the replies of the sites that answered.

    Between sums it keeps only the sites' public keys. A restarted server just asks again, and the sites
    tell it which roster a completed purpose has to keep.
    """

    def __init__(
        self, kit: Kit, run_id: str, job_hash: str, ask: Ask, reject: Callable[[str, str], object]
    ) -> None:
        if kit.role != "server":
            raise InputError("A site's kit can decrypt the totals. Give the server its own kit.")
        self._kit = kit
        self._run_id = run_id
        self._job_hash = job_hash
        self._ask = ask
        self._reject = reject
        self._probe = X25519PrivateKey.generate()
        self._keys: dict[str, Participant] = {}
        self._clock = 0  # of the last attempt

    def encrypted_sum(self, purpose: str, sites: Iterable[str]) -> bytes:
        """The sealed total of the sites' surveys, which only sites can open."""
        ckks_keys.require()
        candidates = Candidates(purpose, sites, self._reject)
        for attempts_left in reversed(range(ATTEMPTS)):  # each has fresh keys
            invitation = self._invitation(purpose, pb.ENCRYPTED_SUM)
            participants = self._hellos(candidates, invitation)
            if (roster := candidates.roster(participants, may_wait=attempts_left > 0)) is None:
                continue
            plan = _plan(candidates, invitation, {site: participants[site] for site in roster})
            with closing(EncryptedTotal(self._kit)) as total:
                contribute = partial(self._ask, CONTRIBUTE)
                if self._collect(candidates, _rosters(plan, participants), total, contribute, {}):
                    return pb.Sealed(plan=plan, total=total.ciphertexts()).SerializeToString()
        raise candidates.failure(f"none of {ATTEMPTS} attempts was completed")

    def deliver(self, sealed: bytes, sites: Iterable[str]) -> list[str]:
        """Send a sealed total, and return the sites that opened it. After a SumFailed, discard `sealed`."""
        try:
            plan = sealed_plan(sealed)
        except BadMessage as error:
            raise InputError(f"The stored census cannot be read: {error}. Start a new run.") from None
        receipts: dict[str, bool] = {}
        for site, reply in self._ask(OPEN, dict.fromkeys(sorted(set(sites)), sealed)):
            with _blaming(site, self._reject):
                receipts[site] = parse(pb.Receipt, _capped(reply, 64)).opened
        votes = [opened for site, opened in receipts.items() if site in plan]
        if votes and 2 * sum(votes) <= len(votes):
            raise SumFailed(plan.invitation.purpose, f"the total failed the sites' checks: {_UNTRACEABLE}")
        for site in (site for site, opened in receipts.items() if not opened):
            self._reject(site, "it could not open the encrypted total")
        return [site for site, opened in receipts.items() if opened]

    def agree_keys(self, sites: Collection[str]) -> int:
        """Get the run's key of each site whose key is unknown. Returns the fewest sites that all accept."""
        if unknown := set(sites) - self._keys.keys():
            invitation = key_invitation(self._run_id, self._job_hash)
            greeted = self._hellos(Candidates("keys", unknown, self._reject), invitation)
            self._keys |= greeted
        return max((self._keys[site].min_sites for site in sites if site in self._keys), default=1)

    def masked_sum(
        self,
        purpose: str,
        sites: Iterable[str],
        form: Format,
        contribute: Contribute,
        *,
        patient: bool = True,
        padded: bool = True,
    ) -> tuple[Words, tuple[str, ...]]:
        """The total, in two exchanges or without the pad in one, and the sites that are in it.

        `contribute` sends each site its roster within the query, and yields the contributions. A `patient`
        sum asks a silent site again if the others need it. One that is not `padded` can be had only from the
        first roster that it is asked of.
        """
        candidates, settled = Candidates(purpose, sites, self._reject, patient), dict[str, tuple[str, ...]]()
        for attempts_left in reversed(range(MASKED_ATTEMPTS)):
            self.agree_keys(invited := candidates.invited())
            keyed = {
                s: replace(self._keys[s], settled_roster=settled.get(s, ()))
                for s in invited
                if s in self._keys
            }
            candidates.note_silence(invited, keyed)
            if (roster := candidates.roster(keyed, may_wait=patient and attempts_left > 0)) is None:
                continue
            invitation = self._invitation(purpose, pb.MASKED_SUM)
            plan = _plan(candidates, invitation, {s: keyed[s] for s in roster}, unpadded=not padded)
            total, is_complete = MaskedTotal(form), False
            try:
                is_complete = self._collect(candidates, _rosters(plan, keyed), total, contribute, settled)
            finally:  # a site may have a new key by now
                self._keys = {s: key for s, key in self._keys.items() if is_complete or s not in keyed}
            if is_complete:
                if not (padded or total.words.unmasked):
                    raise candidates.failure(f"the masks did not cancel: {_UNTRACEABLE}")
                if not padded or self._unpadded(candidates, plan, total):
                    return total.words, tuple(roster)
            elif not padded:
                candidates.insist_on(roster)
        raise candidates.failure(f"none of {MASKED_ATTEMPTS} attempts was completed")

    def _invitation(self, purpose: str, kind: pb.Kind.ValueType) -> pb.Invitation:
        invitation = pb.Invitation(format=FORMAT, run_id=self._run_id, job_hash=self._job_hash, kind=kind)
        self._clock = max(self._clock + 1, time.time_ns())
        invitation.purpose = purpose
        invitation.attempt = self._clock.to_bytes(8) + secrets.token_bytes(ATTEMPT_BYTES - 8)
        return invitation

    def _hellos(self, candidates: Candidates, invitation: pb.Invitation) -> dict[str, Participant]:
        invited, participants = candidates.invited(), {}
        for site, reply in self._ask(HELLO, dict.fromkeys(invited, invitation.SerializeToString())):
            with _blaming(site, candidates.reject):
                participants[site] = self._participant(site, reply, invitation)
        candidates.note_silence(invited, participants)
        return participants

    def _participant(self, site: str, reply: bytes, invitation: pb.Invitation) -> Participant:
        has_tokens = invitation.kind == pb.ENCRYPTED_SUM
        greeting = parse(pb.Greeting, _capped(reply, encoding.most_greeting_bytes(has_tokens)))
        if self._kit.admit(greeting.hello.certificate) != site:
            raise BadMessage("its hello has another site's certificate")
        _, statement = verify_hello(greeting.hello, self._kit.ca_pem, invitation)
        shared_secret(self._probe, statement.public_key)  # or its neighbours would fail in its place
        check_tokens(greeting.tokens)
        settled = read_names(greeting.settled_roster) if greeting.settled_roster else ()
        tokens = tuple(greeting.tokens) if has_tokens else ()
        # A copy of the known fields: anything else would be passed on to every neighbour.
        hello = greeting.hello
        hello = pb.Hello(certificate=hello.certificate, statement=hello.statement, signature=hello.signature)
        return Participant(hello, statement.fingerprint, tokens, greeting.min_sites, settled)

    def _collect(
        self,
        candidates: Candidates,
        requests: Mapping[str, bytes],
        total: MaskedTotal | EncryptedTotal,
        contribute: Contribute,
        settled: dict[str, tuple[str, ...]],
    ) -> bool:
        """Add up the contributions. Returns whether every site's is in; `settled` gets earlier rosters."""
        problems: dict[str, pb.Problem.ValueType] = {}
        added, heard = set(), set()
        for site, reply in contribute(requests):
            heard.add(site)
            if reply is None:
                continue
            with _blaming(site, candidates.reject):
                contribution = parse(pb.Contribution, _capped(reply, total.most_bytes))
                if contribution.HasField("problem"):
                    problems[site] = contribution.problem
                    self._clock = max(self._clock, min(contribution.clock, 2**63))
                elif contribution.HasField("settled_roster"):
                    if site in settled:
                        raise BadMessage("it insists on another roster than the others do")
                    settled[site] = read_names(contribution.settled_roster)
                else:
                    total.add(site, contribution)
                    added.add(site)
        candidates.note_silence(requests, heard)
        candidates.judge(problems, answers=len(added) + len(problems))
        misfits = total.misfits()
        if misfits and len(misfits) == len(added):
            raise candidates.failure(
                f"the vectors of {listed(misfits)} differ in length, and none has a majority"
            )
        for site in misfits:
            candidates.reject(site, "its vector is not as long as the other sites'")
        return len(added) == len(requests) and not misfits

    def _unpadded(self, candidates: Candidates, plan: bytes, total: MaskedTotal) -> bool:
        """Have the pad released, and take it off. All are asked, so that all record the sum as completed."""
        request, agreed = pb.Release(plan=plan).SerializeToString(), read_plan(plan)
        shares: dict[str, bytes] = {}
        for site, reply in self._ask(RELEASE, dict.fromkeys(agreed.roster, request)):
            with _blaming(site, candidates.reject):
                shares[site] = parse(pb.Pad, _capped(reply, 64)).key
        if len(shares) < shares_needed(agreed):
            return False
        for key, wrong in possible_keys(agreed, shares):
            if total.take_off_pad(key):
                for site in wrong:
                    candidates.reject(site, "it released a wrong key")
                return True
        raise candidates.failure(f"the masks did not cancel: {_UNTRACEABLE}")


@contextmanager
def _blaming(site: str, reject: Callable[[str, str], object]) -> Iterator[None]:
    try:
        yield
    except BadMessage as error:
        reject(site, str(error))


def _capped(reply: bytes, most: int) -> bytes:
    if len(reply) > most:
        raise BadMessage("its reply is too large")
    return reply


def _plan(
    candidates: Candidates,
    invitation: pb.Invitation,
    members: Mapping[str, Participant],
    *,
    unpadded: bool = False,
) -> bytes:
    if len(members) > ckks.MAX_SITES:
        raise candidates.failure(f"a sum takes at most {ckks.MAX_SITES:,} sites")
    union = sorted({token for member in members.values() for token in member.tokens})
    if len(union) > MAX_WORDS:
        largest = listed([max(members, key=lambda site: len(members[site].tokens))])
        raise candidates.failure(
            f"the sites have over {MAX_WORDS:,} labels and categories, most of all {largest}"
        )
    names = pb.Names(names=members).SerializeToString()
    fingerprint = next(iter(members.values())).fingerprint
    plan = pb.Plan(
        invitation=invitation, roster=names, tokens=union, fingerprint=fingerprint, unpadded=unpadded
    )
    return plan.SerializeToString()


def _rosters(plan: bytes, participants: Mapping[str, Participant]) -> dict[str, bytes]:
    checked = read_plan(plan)
    return {
        site: pb.Roster(
            plan=plan, hellos=[participants[name].hello for name in (site, *checked.neighbours(site))]
        ).SerializeToString()
        for site in checked.roster
    }
