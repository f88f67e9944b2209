"""A site's side of a private sum."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, MutableMapping
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from numpy.typing import NDArray

from unskew.base.text import listed, printable
from unskew.errors import BadMessage, InputError, RunError
from unskew.kits import ckks_keys
from unskew.kits.kit import Kit
from unskew.protos import census_pb2 as pb
from unskew.secagg import encoding
from unskew.secagg.blind import counts
from unskew.secagg.encrypted import ckks, tokens
from unskew.secagg.handshake import (
    CONTRIBUTE,
    FORMAT,
    HELLO,
    OPEN,
    RELEASE,
    Agreement,
    Peers,
    check_format,
    key_invitation,
    parse,
    read_plan,
    sign_hello,
    verify_hello,
)
from unskew.secagg.history import SumHistory
from unskew.secagg.masks import Mask, derive_key, shared_secret
from unskew.secagg.pad import pad_key, pad_share
from unskew.secagg.sealed import open_sealed, sealed_plan
from unskew.secagg.sum_masks import SumMasks
from unskew.secagg.survey import Survey, Tally

log = logging.getLogger(__name__)

Source = Callable[[str, Peers], Survey]


class Party:
    """Answers the steps of private sums. It keeps nothing outside `store`, so each step may get a new Party.

    `source(purpose, peers)` gives the site's side of an encrypted sum.
    """

    def __init__(
        self,
        kit: Kit,
        run_id: str,
        job_hash: str,
        store: MutableMapping[str, bytes],
        min_sites: int = 3,
        noise_tag: bytes = b"",
        on_roster: Callable[[str, tuple[str, ...]], None] = lambda purpose, roster: None,
    ) -> None:
        self._kit = kit
        self._run_id = run_id
        self._job_hash = job_hash
        self._noise_tag = noise_tag
        self._min_sites, self._on_roster = min_sites, on_roster
        self._history = SumHistory(store, run_id)
        # A cache for the run's key, by neighbour: that key, the checked hello, and their secret.
        self._agreed: dict[str, tuple[bytes, tuple[bytes, bytes], bytes]] = {}

    def answer(self, step: str, request: bytes, source: Source) -> bytes:
        try:
            if step == HELLO:
                return self._greet(parse(pb.Invitation, request), source).SerializeToString()
            if step == CONTRIBUTE:
                return self._contribute(parse(pb.Roster, request), source).SerializeToString()
            if step == OPEN:
                return self._open(request).SerializeToString()
            if step == RELEASE:
                return self._release(parse(pb.Release, request)).SerializeToString()
            raise BadMessage("there is no such step")
        except BadMessage as error:
            raise RunError(f"Refused to take part in a private sum: {error}.", public=str(error)) from None

    def tally(self, purpose: str) -> Tally | None:
        """The encrypted sum that this site opened for the purpose, if any."""
        return self._history.tally(purpose)

    def masks(
        self, purpose: str, roster: pb.Roster, asked: bytes, *, repeats: bool = False
    ) -> SumMasks | pb.Contribution:
        """The masks for one attempt at a masked sum, or why there are none. `asked` hashes the request.

        They are made once, unless the caller `repeats` exactly the vector that it masked with them before.
        """
        plan, key = read_plan(roster.plan), self._history.attempt(pb.RUN_KEY)
        if (plan.invitation.kind, plan.invitation.purpose) != (pb.MASKED_SUM, purpose):
            raise BadMessage("the roster is for another sum")
        if (settled := self._history.settled_roster(purpose)) not in (b"", plan.names):
            return pb.Contribution(settled_roster=settled)
        self._check_member(plan)
        if (clock := self._history.later_clock(plan)) or key is None:
            return pb.Contribution(problem=pb.STALE_KEY, clock=clock)
        pairs = [mask.branch(asked) for mask in self._masks(plan, roster, key)]
        if not (self._history.spend(plan) or repeats):
            return pb.Contribution(problem=pb.STALE_KEY)
        self._warn_of_differencing(plan)
        pad = None if plan.unpadded else Mask(pad_key(self._kit.group_secret, plan), adds=True)
        sites_pad = Mask(derive_key(self._kit.group_secret, b"sites' pad", plan.digest + asked), adds=True)
        return SumMasks(Peers.of(roster), pairs, pad, sites_pad, self._kit.name == plan.roster[0])

    def erase_run_key(self) -> None:
        """After this nobody can work out the run's masks from this site's disk."""
        self._agreed.clear()
        self._history.end_attempt(key_invitation(self._run_id, self._job_hash))

    def _greet(self, asked: pb.Invitation, source: Source) -> pb.Greeting:
        check_format(asked.format)
        if asked.kind not in (pb.ENCRYPTED_SUM, pb.RUN_KEY):
            raise BadMessage("only the census and the run's keys begin with a hello")
        if not asked.purpose.isprintable() or len(asked.purpose) > 200:
            raise BadMessage("the purpose is not a short line of text")
        # A site on another job says so in its hello, where the server can name it.
        invitation = pb.Invitation()
        invitation.CopyFrom(asked)
        invitation.run_id, invitation.job_hash = self._run_id, self._job_hash
        greeting = pb.Greeting(
            min_sites=self._min_sites, settled_roster=self._history.settled_roster(asked.purpose)
        )
        if invitation == asked and asked.kind == pb.ENCRYPTED_SUM:
            ckks_keys.require()
            greeting.tokens.extend(tokens.to_tokens(self._label_key, source(asked.purpose, Peers()).words))
        attempt = self._history.attempt(asked.kind)
        if attempt is None or attempt.invitation != invitation:
            fresh = X25519PrivateKey.generate().private_bytes_raw()
            attempt = pb.Attempt(format=FORMAT, invitation=invitation, private_key=fresh)
            self._history.keep_attempt(attempt)
        public_key = X25519PrivateKey.from_private_bytes(attempt.private_key).public_key().public_bytes_raw()
        statement = pb.Statement(
            invitation=invitation,
            public_key=public_key,
            fingerprint=self._kit.fingerprint,
            noise_tag=self._noise_tag,
        )
        greeting.hello.CopyFrom(sign_hello(self._kit, statement))
        return greeting

    def _contribute(self, roster: pb.Roster, source: Source) -> pb.Contribution:
        plan = read_plan(roster.plan)
        attempt = self._history.attempt(pb.ENCRYPTED_SUM)
        if attempt is None or attempt.invitation != plan.invitation:
            return pb.Contribution(problem=pb.STALE_KEY)
        self._check_same_roster(plan)
        self._check_member(plan)
        masks = self._masks(plan, roster, attempt)
        self._warn_of_differencing(plan)
        try:
            return self._encrypted(plan, attempt, masks, source(plan.invitation.purpose, Peers.of(roster)))
        except encoding.OutOfRange as error:
            log.warning("Left out of the sum '%s': %s.", plan.invitation.purpose, error)
            return pb.Contribution(problem=pb.OUT_OF_RANGE)

    def _encrypted(
        self, plan: Agreement, attempt: pb.Attempt, masks: list[Mask], survey: Survey
    ) -> pb.Contribution:
        try:
            vocabulary = tokens.to_words(self._label_key, plan.tokens)
        except BadMessage:
            return pb.Contribution(problem=pb.BAD_VOCABULARY)
        if set(survey.words).difference(vocabulary):
            raise BadMessage("the vocabulary lacks some of this site's words")
        numbers = survey.numbers(vocabulary)
        is_blind, blocks = survey.bits == counts.BITS, encoding.block_count(len(numbers), survey.bits)
        if len(numbers) > counts.MOST_COUNTS if is_blind else blocks > encoding.MAX_BLOCKS:
            message = f"{len(numbers):,} numbers are too many for an encrypted sum"
            raise InputError(f"{message}. Use fewer columns or categories.", public=message)
        limbs = encoding.to_limbs(numbers, max(survey.bits, 64), len(plan.roster))
        self._history.keep_numbers(plan.invitation.purpose, hashlib.sha256(limbs.data).digest())
        if not self._spend_key(attempt, plan, limbs):
            return pb.Contribution(problem=pb.STALE_KEY)
        if is_blind:
            sent = counts.hidden(numbers, self._kit.group_secret, plan, self._kit.name, masks)
        else:
            sent = pb.Ciphertexts(length=len(numbers), bits=survey.bits)
            sent.blocks.extend(ckks.encrypt(self._kit.ckks, encoding.mask_limbs(limbs, masks)))
        return pb.Contribution(encrypted=sent)

    def _open(self, request: bytes) -> pb.Receipt:
        plan = sealed_plan(request)
        if plan.invitation.kind != pb.ENCRYPTED_SUM or plan.invitation.run_id != self._run_id:
            raise BadMessage("the total is not from this run's census")
        self._check_same_roster(plan)
        purpose = plan.invitation.purpose
        if plan.fingerprint != self._kit.fingerprint:
            if self.tally(purpose) is not None:  # opened before this site's kit was replaced
                return pb.Receipt(opened=True)
            raise InputError(
                "This kit's secrets are not those of the run's census: one of them dates from before "
                "`unskew provision --rotate`. Use the kit that the other sites use, or start a new run.",
                public="its kit's secrets are not those of the census",
            )
        try:
            record = open_sealed(request, self._kit.ckks, self._kit.group_secret)
        except BadMessage:
            log.warning("The total of '%s' failed its checks.", printable(purpose))
            return pb.Receipt(opened=False)
        self._history.settle(purpose, record)
        self._history.end_attempt(plan.invitation)
        return pb.Receipt(opened=True)

    def _release(self, release: pb.Release) -> pb.Pad:
        plan = read_plan(release.plan)
        if plan.invitation.kind != pb.MASKED_SUM:
            raise BadMessage("only a masked sum has a pad")
        self._check_same_roster(plan)
        self._check_member(plan)
        self._history.complete(plan)
        return pb.Pad(key=pad_share(self._kit.group_secret, plan, self._kit.name))

    @property
    def _label_key(self) -> bytes:
        return tokens.label_key(self._kit.group_secret, self._run_id)

    def _check_member(self, plan: Agreement) -> None:
        if (plan.invitation.run_id, plan.invitation.job_hash) != (self._run_id, self._job_hash):
            raise BadMessage("the sum is for another job or run")
        if self._kit.name not in plan or plan.fingerprint != self._kit.fingerprint:
            raise BadMessage("this site is not in the roster")
        if len(plan.roster) < self._min_sites:
            raise BadMessage(
                f"the roster has {len(plan.roster)} sites, and this site needs {self._min_sites}"
            )
        self._on_roster(plan.invitation.purpose, plan.roster)

    def _check_same_roster(self, plan: Agreement) -> None:
        if self._history.settled_roster(plan.invitation.purpose) not in (b"", plan.names):
            raise BadMessage(
                "it was completed with another roster, and the difference would give a site away"
            )

    def _masks(self, plan: Agreement, roster: pb.Roster, attempt: pb.Attempt) -> list[Mask]:
        expected = [self._kit.name, *plan.neighbours(self._kit.name)]
        if len(roster.hellos) != len(expected):
            raise BadMessage("the roster's hellos are not those of this site and its neighbours")
        agreed = self._agreed if attempt.invitation.kind == pb.RUN_KEY else {}
        masks, own, private_key = [], attempt.SerializeToString(), None
        for name, hello in zip(expected, roster.hellos, strict=True):
            sent = hello.certificate, hello.statement  # each greeting signs them anew
            if (known := agreed.get(name)) is None or known[:2] != (own, sent):
                private_key = private_key or X25519PrivateKey.from_private_bytes(attempt.private_key)
                known = agreed[name] = own, sent, self._secret(name, hello, attempt, private_key)
            if name != self._kit.name:
                masks.append(Mask(derive_key(known[2], b"mask", plan.digest), adds=self._kit.name < name))
        return masks

    def _secret(
        self, name: str, hello: pb.Hello, attempt: pb.Attempt, private_key: X25519PrivateKey
    ) -> bytes:
        """What this site shares with the signer of a hello; nothing with itself."""
        signer, statement = verify_hello(hello, self._kit.ca_pem, attempt.invitation)
        if signer != name or statement.fingerprint != self._kit.fingerprint:
            raise BadMessage("a hello in the roster is from the wrong site or kit")
        if name != self._kit.name:
            return shared_secret(private_key, statement.public_key)
        own_key = private_key.public_key().public_bytes_raw()
        if (statement.public_key, statement.noise_tag) != (own_key, self._noise_tag):
            raise BadMessage("this site's own hello in the roster is not the one it sent")
        return b""

    def _spend_key(self, attempt: pb.Attempt, plan: Agreement, numbers: NDArray[Any]) -> bool:
        """A key masks one vector: two under the same masks would show their difference.

        The same one may be sent again, as after a lost reply.
        """
        digest = hashlib.sha256(plan.digest)
        digest.update(numbers.data)
        if not attempt.masked:
            attempt.masked = digest.digest()
            self._history.keep_attempt(attempt)
        return attempt.masked == digest.digest()

    def _warn_of_differencing(self, plan: Agreement) -> None:
        purpose = plan.invitation.purpose
        # A site that would be summed alone has nothing to lose.
        if self._min_sites > 1 and (difference := self._history.close_roster(purpose, plan.names)):
            log.warning(
                "The roster of '%s' differs from an earlier one only by %s. Whoever sees both totals may "
                "learn what those sites put in.",
                purpose,
                listed(difference),
            )
