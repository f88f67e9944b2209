"""A standing site's judgement of each offer: by its policy, its operator's word, and the rosters it knows."""

from __future__ import annotations

import logging
import shlex
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from unskew.base.files import make_folder, write_atomically
from unskew.base.text import listed, printable
from unskew.client.guards.rosters import FILE, Exposure, Hearsay, Roster, Rosters, home_of, roster_of
from unskew.client.policy import Policy
from unskew.client.standing.approvals import UNTITLED, Approval, Approvals, Pending
from unskew.client.standing.consents import JOINING, Consents, message_of
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.job import offer_hash
from unskew.job.prospect import Prospect
from unskew.kits.kit import Kit
from unskew.protos import standing_pb2 as pb
from unskew.protos.parcels import folder_of
from unskew.protos.standing_pb2 import Stance

log = logging.getLogger(__name__)

BEGUN = "begun"  # the folder with an empty file for each run that the site has entered
MOST_EXPOSURES = 64  # of one offer, that the server can ask an operator to read
Verdict = tuple[Stance.Verdict.ValueType, str]


class HeldUp(BaseException):
    """Takes the site out of a run without a reply, so that the request is still open when it returns."""


@dataclass
class _Case:
    """What the site knows of one offer."""

    offer: pb.Offer
    hash: str
    consents: Consents
    policy: Policy | None = None  # by which `job` and `refusal` were found
    charged: int = 0  # when the ledger had last changed by then
    sites: int = 0  # how many the offer named then
    job: Job | None = None
    doubt: str = ""
    refusal: str = ""
    withdrawal: str = ""
    obstacle: str = ""
    asked: set[Roster] = field(default_factory=set)  # by the run's sums, whatever the offer said
    told: set[Exposure] = field(default_factory=set)  # those that the log has named
    approval: Approval | None = None
    stance: Stance = field(default_factory=Stance)

    @property
    def hearsay(self) -> Hearsay:
        return Hearsay(self.consents.signers(JOINING), [roster_of(each.sites) for each in self.offer.earlier])

    @property
    def drawn_from(self) -> Roster:
        """The run's sites, if its job plans masked rounds over only some of them."""
        sites = tuple(self.offer.sites) or max(self.asked, key=len, default=())  # a one-job server names none
        if self.job is None or self.offer.model or not Prospect(self.job).may_mask:
            return ()
        return sites if 3 <= (self.job.train.sites_per_round or 0) < len(sites) else ()


class Review:
    """Safe across threads: offers are judged while the site trains."""

    def __init__(self, kit: Kit, policy: Callable[[], Policy], out: Path) -> None:
        """`policy()` reads the policy file afresh."""
        self._kit, self._policy, self._out = kit, policy, out
        if not (out / FILE).exists() and any((out / BEGUN).glob("*")):
            raise InputError(
                f"{out / FILE} is missing, and without it this site cannot tell whom a job would expose."
                " Restore it."
            )
        self._approvals, self._rosters = Approvals(out), Rosters(home_of(kit), out)
        self._cases: dict[str, _Case] = {}
        self._lock = threading.RLock()

    def judge(self, offers: Sequence[pb.Offer]) -> list[Stance]:
        with self._lock:
            self._cases = {offer.key: self._case(offer) for offer in offers}
            policy = self._current_policy() if offers else None
            pending = [self._judge(case, place, policy) for place, case in enumerate(self._cases.values())]
            self._approvals.show([each for each in pending if each])
            return [case.stance for case in self._cases.values()]

    def _case(self, offer: pb.Offer) -> _Case:
        case = self._cases.get(offer.key)
        if case is None or (case.offer.job, case.offer.model) != (offer.job, offer.model):
            case = _Case(offer, offer_hash(offer.job, offer.model), Consents(self._kit, offer))
        elif case.offer.attempt != offer.attempt:
            case = _Case(offer, case.hash, case.consents)
        case.offer = offer
        case.consents.hear(offer)
        return case

    def _current_policy(self) -> Policy | None:
        try:
            return self._policy()
        except InputError as error:
            log.warning("%s No job starts until that is mended.", error)
            return None

    def _judge(self, case: _Case, place: int, policy: Policy | None) -> Pending | None:
        offer, before = case.offer, case.stance
        judged = case.policy, case.charged, case.sites
        if policy is not None and (policy, _last_charge(policy), len(offer.sites)) != judged:
            self._admit(case, policy)
        case.approval = self._answer_to(offer, case.hash)
        own, others = self._exposures(case)
        case.stance = stance = self._stance(case, self._verdict(case, policy, own, others), own, others)
        takes_part = self._is_invited(offer) and stance.verdict != Stance.REFUSES
        if stance.objects or not (takes_part or own):
            return None
        unapproved = {each for each in own if not self._is_approved(case, each)}
        is_asked = takes_part and stance.verdict == Stance.UNAPPROVED
        if (is_asked and stance.reason != before.reason) or unapproved - case.told:
            self._call_operator(case, unapproved)
        return self._pending(case, place, own, waits=is_asked or bool(unapproved))

    def _answer_to(self, offer: pb.Offer, hash_: str) -> Approval | None:
        """Consent to being left out is no approval of taking part, and no approval covers new sites."""
        answer = self._approvals.approval(offer.key, hash_)
        if answer and not answer.refused and answer.sites and set(offer.sites).difference(answer.sites):
            return None
        was_consent = answer and not answer.refused and answer.leaves_out(self._kit.name)
        return None if was_consent and self._is_invited(offer) else answer

    def _stance(self, case: _Case, verdict: Verdict, own: list[Exposure], others: list[Exposure]) -> Stance:
        offer, name = case.offer, self._kit.name
        stance = Stance(key=offer.key, verdict=verdict[0], reason=verdict[1], sites=offer.sites)
        stance.attempt, stance.objects = offer.attempt, _objects(case)
        given = [each for each in own if name in each.exposed and self._is_approved(case, each)]
        if (
            stance.verdict == Stance.AGREES
            and offer.open
            and self._is_invited(offer)
            and offer.may_lose_sites
        ):
            given.append(JOINING)
        stance.consents.extend(map(case.consents.give, given))
        if stance.verdict != Stance.REFUSES:
            stance.exposures.extend(map(message_of, others))
        return stance

    def _call_operator(self, case: _Case, exposures: set[Exposure]) -> None:
        key, out = case.offer.key, shlex.quote(str(self._out.absolute()))
        log.info("Job %s waits for `unskew approve %s --out %s`.", key, case.hash, out)
        for warning in filter(
            None, [case.doubt, *(each.told_to(self._kit.name) for each in sorted(exposures))]
        ):
            log.warning("Job %s: %s", key, warning)
        case.told |= exposures

    def _pending(self, case: _Case, place: int, own: list[Exposure], *, waits: bool) -> Pending | None:
        offer = case.offer
        try:
            job = case.job or Job.from_wire(offer.job)
        except InputError:
            return None
        return Pending(
            key=offer.key,
            hash=case.hash,
            place=place,
            title=printable(" ".join(job.title.split())) or UNTITLED,
            operator=printable(offer.operator, 80),
            job=offer.job,
            model=offer.model,
            sites=tuple(offer.sites),
            attempt=offer.attempt,
            begun=self._has_state(offer.key),
            exposures=tuple(own),
            warnings=(*filter(None, [case.doubt]), *(each.told_to(self._kit.name) for each in own)),
            waits=waits,
        )

    def _admit(self, case: _Case, policy: Policy) -> None:
        offer, case.policy, case.charged = case.offer, policy, _last_charge(policy)
        case.sites, policy = len(offer.sites), replace(policy, asks=True)
        try:
            case.job = job = policy.admit(offer.job)
            case.doubt = policy.doubt(job)
            if case.sites and not offer.model:
                policy.check_sites(case.sites)
                policy.check_census(job, case.sites)
            if offer.model and job.privacy.epsilon is not None:
                problem = "scoring a finished model adds no noise, so it cannot keep to privacy.epsilon"
                raise InputError(f"It is refused, since {problem}.", public=problem)
            if not self._has_state(offer.key):  # or the run may have paid already
                policy.check_budget(job)
            case.refusal = ""
        except InputError as error:
            if self._is_invited(offer):
                log.warning("Job %s: %s", offer.key, error)
            case.job, case.refusal = (
                None,
                error.public or "it cannot read the job; it may need a newer unskew",
            )

    def _exposures(self, case: _Case) -> tuple[list[Exposure], list[Exposure]]:
        """Those that take this site's approval, and those that still take another site's consent."""
        offer, name = case.offer, self._kit.name
        told = (Exposure.of(each.earlier, each.now) for each in offer.exposures)
        own = [each for each in told if each.is_telling and name in each.exposed][:MOST_EXPOSURES]
        if case.job is None or not case.job.shows_differences:
            return [each for each in own if name in each.absent], []
        # Scoring goes on without a sum where the sites are too few for one.
        fewest = max(2, case.policy.min_sites) if offer.model and case.policy else 1
        is_summed = name in offer.sites and len(offer.sites) >= fewest
        rosters = {*case.asked, *[tuple(offer.sites)] * is_summed}
        known = {
            each
            for roster in rosters
            for each in self._rosters.exposures(
                roster, offer.key, case.hearsay, drawn=roster == case.drawn_from
            )
        }
        own += [each for each in known if each.absent or not each.earlier]
        return sorted(set(own)), sorted(each for each in known if case.consents.lacking(each, offer))

    def _verdict(
        self, case: _Case, policy: Policy | None, own: list[Exposure], others: list[Exposure]
    ) -> Verdict:
        if case.approval and _objects(case):
            why = printable(case.approval.reason, 300) if case.approval.sends_reason else ""
            return Stance.REFUSES, "its operator has refused the job" + (why and f": {why}")
        if (self._out / BEGUN / case.offer.key).exists() and not self._has_state(case.offer.key):
            return Stance.REFUSES, "it has begun a job with this id before, and no longer has its folder"
        if reason := case.withdrawal or case.refusal:
            return Stance.REFUSES, reason
        if policy is None:
            return Stance.STALLED, "its policy file cannot be read"
        needs_word = (policy.rules.approve or case.doubt) and policy.accept != case.hash
        if case.approval.refused if case.approval else needs_word:
            return Stance.UNAPPROVED, "its operator has yet to approve the job"
        if unapproved := [each for each in own if not self._is_approved(case, each)]:
            exposed = sorted({site for each in unapproved for site in each.exposed})
            return Stance.HELD_UP, f"its operator has yet to approve that the job exposes {listed(exposed)}"
        if lacking := sorted({site for e in others for site in case.consents.lacking(e, case.offer)}):
            return Stance.HELD_UP, f"it needs the consent of {listed(lacking)}, which the job would expose"
        return (Stance.STALLED, case.obstacle) if case.obstacle else (Stance.AGREES, "")

    def _is_approved(self, case: _Case, exposure: Exposure) -> bool:
        return case.approval is not None and not case.approval.refused and exposure in case.approval.exposures

    def _is_invited(self, offer: pb.Offer) -> bool:
        return not offer.sites or self._kit.name in offer.sites

    def due(self) -> tuple[pb.Offer, Policy, Approval | None] | None:
        """The run to take part in now, with the policy and the approval by which it was agreed."""
        with self._lock:
            for case in self._cases.values():
                if case.offer.open and case.stance.verdict == Stance.AGREES and self._is_invited(case.offer):
                    assert case.policy is not None
                    return case.offer, case.policy, case.approval
        return None

    def begin(self, key: str) -> None:
        """Once the run has its state. That is then all that the key, and its approval, can ever stand for."""
        make_folder(self._out / BEGUN)
        write_atomically(self._out / BEGUN / key, "")

    def _has_state(self, key: str) -> bool:
        return (folder_of(self._out, key) / "state").exists()

    def is_open(self, offer: pb.Offer) -> bool:
        return (case := self._same_attempt(offer)) is not None and case.offer.open

    def _same_attempt(self, offer: pb.Offer) -> _Case | None:
        case = self._cases.get(offer.key)
        return case if case is not None and case.offer.attempt == offer.attempt else None

    def check(self, offer: pb.Offer, policy: Policy) -> None:
        """HeldUp unless the site still agrees to the run, and by this same policy."""
        case = self._same_attempt(offer)
        if case is None or (case.offer.job, case.offer.model, case.policy) != (
            offer.job,
            offer.model,
            policy,
        ):
            raise HeldUp
        if case.stance.verdict != Stance.AGREES:
            raise HeldUp

    def clear(
        self, offer: pb.Offer, policy: Policy, roster: Roster, purpose: str = "", *, is_step: bool = False
    ) -> None:
        """Before the site's part of any sum. HeldUp unless all whom this very roster concerns have agreed.

        A step over some of the sites, where the job plans that, counts as one over all that it draws from.
        """
        with self._lock:
            self.check(offer, policy)
            case = self._cases[offer.key]
            if is_step and set(roster) <= set(case.drawn_from):
                roster = case.drawn_from
            is_hidden = case.job is not None and not case.job.shows_differences
            if is_hidden or (roster in case.asked and self._rosters.is_settled(roster, offer.key, purpose)):
                return
            case.asked.add(roster)
            self._rosters.refresh()
            self._judge(case, 0, case.policy)
            self.check(offer, policy)
            self._rosters.remember(roster, offer.key, case.hearsay, purpose, drawn=roster == case.drawn_from)

    def withdraw(self, offer: pb.Offer, why: str) -> None:
        """Leave the run, unless it is resumed."""
        with self._lock:
            if case := self._same_attempt(offer):
                case.withdrawal = case.withdrawal or why
                self._judge(case, 0, case.policy)

    def stall(self, offer: pb.Offer, obstacle: str) -> None:
        """Say what is in the way for now, or that nothing is."""
        with self._lock:
            if case := self._same_attempt(offer):
                case.obstacle = obstacle
                self._judge(case, 0, case.policy)


def _objects(case: _Case) -> bool:
    answer = case.approval
    return answer is not None and answer.refused and not answer.has_lapsed(case.offer.attempt)


def _last_charge(policy: Policy) -> int:
    ledger = Path(policy.rules.ledger)
    return ledger.stat().st_mtime_ns if policy.file and ledger.exists() else 0
