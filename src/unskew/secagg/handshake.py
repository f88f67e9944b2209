"""What the server and the sites both check: signed hellos, and the plan of an attempt.

The checks are pure and cached, so a simulation does each once and its cost stays linear in the sites.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf.message import DecodeError, Message

from unskew.errors import BadMessage
from unskew.kits.certificates import identify, identify_site
from unskew.kits.kit import Kit
from unskew.protos import census_pb2 as pb
from unskew.secagg.encrypted.ckks import MAX_SITES
from unskew.secagg.encrypted.tokens import check_tokens

FORMAT = 1
HELLO, CONTRIBUTE, OPEN, RELEASE = "hello", "contribute", "open", "release"

ALL_PAIRS_UP_TO = 64
NEIGHBOURS = 16
ATTEMPT_BYTES = 24

_MAX_STATEMENT_BYTES = 4096
_SIGNED = b"unskew hello\0"  # the same key signs TLS handshakes
_ECDSA = ec.ECDSA(hashes.SHA256())

M = TypeVar("M", bound=Message)


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise BadMessage(f"the {kind.__name__.lower()} message cannot be parsed") from None


def check_format(found: int) -> None:
    if found != FORMAT:
        raise BadMessage(f"private sums of format {found} and {FORMAT} met; install the same unskew on both")


def masks_with(sites: int) -> int:
    """How many of a roster's sites, itself included, a site checks the signatures of and masks with."""
    return sites if sites <= ALL_PAIRS_UP_TO else NEIGHBOURS + 1


def key_invitation(run_id: str, job_hash: str) -> pb.Invitation:
    """What a site signs with the key for all the masked sums of a run."""
    return pb.Invitation(format=FORMAT, run_id=run_id, job_hash=job_hash, purpose="keys", kind=pb.RUN_KEY)


def sign_hello(kit: Kit, statement: pb.Statement) -> pb.Hello:
    signed = statement.SerializeToString()
    signature = kit.key.sign(_SIGNED + signed, _ECDSA)
    return pb.Hello(certificate=kit.cert_pem, statement=signed, signature=signature)


def verify_hello(hello: pb.Hello, ca_pem: bytes, invitation: pb.Invitation) -> tuple[str, pb.Statement]:
    """The site that signed a hello for this very attempt, and what it signed."""
    if len(hello.statement) > _MAX_STATEMENT_BYTES or len(hello.signature) > 128:
        raise BadMessage("the hello is too large")
    name = identify_site(hello.certificate, ca_pem).name
    statement = _verified(hello.certificate, hello.statement, hello.signature, ca_pem)
    theirs = statement.invitation
    if theirs != invitation:
        check_format(theirs.format)
        same_job = (theirs.run_id, theirs.job_hash) == (invitation.run_id, invitation.job_hash)
        raise BadMessage(f"the hello is for another {'sum' if same_job else 'job or run'}")
    return name, statement


@lru_cache(maxsize=4096)
def _verified(cert_pem: bytes, statement: bytes, signature: bytes, ca_pem: bytes) -> pb.Statement:
    try:
        identify(cert_pem, ca_pem).public_key.verify(signature, _SIGNED + statement, _ECDSA)
    except InvalidSignature:
        raise BadMessage("the hello's signature is wrong") from None
    return parse(pb.Statement, statement)


@lru_cache(maxsize=8)
def read_names(data: bytes) -> tuple[str, ...]:
    names = tuple(parse(pb.Names, data).names)
    if not 1 <= len(names) <= MAX_SITES or any(a >= b for a, b in pairwise(names)):
        raise BadMessage("the roster is not a sorted list of distinct sites")
    return names


@dataclass(frozen=True)
class Agreement:
    """A checked `pb.Plan`. `names` is `roster` as it travels."""

    invitation: pb.Invitation
    names: bytes
    roster: tuple[str, ...]
    tokens: tuple[bytes, ...]
    fingerprint: bytes
    digest: bytes
    unpadded: bool

    def __contains__(self, site: str) -> bool:
        return site in self._seats

    def neighbours(self, site: str) -> list[str]:
        """Those that `site` masks with: everyone, or in a large roster the nearest on a ring."""
        if len(self.roster) <= ALL_PAIRS_UP_TO:
            return [name for name in self.roster if name != site]
        seat, reach = self._seats[site], NEIGHBOURS // 2
        return [self._ring[(seat + step) % len(self._ring)] for step in range(-reach, reach + 1) if step]

    @cached_property
    def _ring(self) -> list[str]:
        """Shuffled, so that one owner's similar names do not surround another site."""
        return sorted(self.roster, key=lambda name: hashlib.sha256(self.digest + name.encode()).digest())

    @cached_property
    def _seats(self) -> dict[str, int]:
        return {name: seat for seat, name in enumerate(self._ring)}


@lru_cache(maxsize=2)
def read_plan(data: bytes) -> Agreement:
    plan = parse(pb.Plan, data)
    check_format(plan.invitation.format)
    tokens = tuple(plan.tokens)
    check_tokens(tokens)
    if any(a >= b for a, b in pairwise(tokens)):
        raise BadMessage("the vocabulary is not sorted and distinct")
    roster, digest = read_names(plan.roster), hashlib.sha256(data).digest()
    return Agreement(plan.invitation, plan.roster, roster, tokens, plan.fingerprint, digest, plan.unpadded)


class Peers(NamedTuple):
    """The sites of the sum that a share goes into; by default there is no sum, and the share is seen alone.

    `identity` changes whenever one of them would draw its noise anew. A noisy answer may be repeated only
    under the same, or the server could average the others' noise away.
    """

    names: tuple[str, ...] = ()
    identity: bytes = b""

    @classmethod
    def of(cls, roster: pb.Roster) -> Peers:
        """Believe it only once the party has checked the roster's signatures."""
        plan = read_plan(roster.plan)
        if masks_with(len(plan.roster)) < len(plan.roster):  # each attempt gives a site other neighbours
            return cls(plan.roster, hashlib.sha256(plan.digest).digest())
        tags = sorted(parse(pb.Statement, hello.statement).noise_tag.hex() for hello in roster.hellos)
        return cls(plan.roster, hashlib.sha256(f"{plan.roster} {tags}".encode()).digest())

    @property
    def sharers(self) -> int:
        """How many, itself included, a site's masks cancel with."""
        return masks_with(len(self.names)) or 1
