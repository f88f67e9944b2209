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
from unskew.client.policy import Policy, may_mask
from unskew.client.standing.approvals import UNTITLED, Approval, Approvals, Pending
from unskew.client.standing.rosters import Exposure, Roster, Rosters
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.job import offer_hash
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
    policy: Policy | None = None  # by which `job` and `refusal` were found
    charged: int = 0  # when the ledger had last changed by then
    sites: int = 0  # how many the offer named then
    job: Job | None = None
    doubt: str = ""
    refusal: str = ""
    withdrawal: str = ""
    obstacle: str = ""
    asked: set[Roster] = field(default_factory=set)  # by the run's sums, whatever the offer said
    consents: dict[Exposure, pb.Consent] = field(default_factory=dict)
    approval: Approval | None = None
    stance: Stance = field(default_factory=Stance)

    @property
    def drawn_from(self) -> Roster:
        """The run's sites, if its job plans masked rounds over only some of them."""
        sites = tuple(self.offer.sites) or max(self.asked, key=len, default=())  # a one-job server names none
        if self.job is None or self.offer.model or not may_mask(self.job):
            return ()
        return sites if 3 <= (self.job.train.sites_per_round or 0) < len(sites) else ()


class Review:
    """Safe across threads: offers are judged while the site trains."""

    def __init__(self, kit: Kit, policy: Callable[[], Policy], out: Path) -> None:
        """`policy()` reads the policy file afresh."""
        self._kit, self._policy, self._out = kit, policy, out
        self._approvals, self._rosters = Approvals(out), Rosters(out)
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
            return _Case(offer, offer_hash(offer.job, offer.model))
        case.offer = offer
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
        case.approval = self._approvals.approval(offer.key, case.hash)
        own, others = self._exposures(case)
        verdict, reason = self._verdict(case, policy, own, others)
        case.stance = Stance(key=offer.key, verdict=verdict, reason=reason, sites=offer.sites)
        if verdict == Stance.REFUSES or not self._is_invited(offer) or case.job is None:
            return None
        case.stance.exposures.extend(each.message() for each in others)
        for each in (e for e in own if self._kit.name in e.newcomers and self._is_approved(case, e)):
            if each not in case.consents:
                case.consents[each] = each.consent(self._kit, offer)
            case.stance.consents.append(case.consents[each])
        unapproved = [each for each in own if not self._is_approved(case, each)]
        waits, warnings = (
            bool(unapproved) or verdict == Stance.UNAPPROVED,
            [*filter(None, [case.doubt]), *(e.told_to(self._kit.name) for e in own)],
        )
        if waits and reason != before.reason:
            out = shlex.quote(str(self._out.absolute()))
            log.info("Job %s waits for `unskew approve %s --out %s`.", offer.key, case.hash, out)
            if case.doubt:
                log.warning("Job %s: %s", offer.key, case.doubt)
            for each in unapproved:
                log.warning("Job %s: %s", offer.key, each.told_to(self._kit.name))
        return Pending(
            key=offer.key,
            hash=case.hash,
            place=place,
            title=printable(" ".join(case.job.title.split())) or UNTITLED,
            operator=printable(offer.operator, 80),
            job=offer.job,
            model=offer.model,
            sites=tuple(offer.sites),
            begun=self._has_state(offer.key),
            exposures=tuple(own),
            warnings=tuple(warnings),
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
        """Those that take this site's approval, and those that take another site's consent."""
        offer, name = case.offer, self._kit.name
        if case.job is None or case.job.guarantee:
            return [], []
        # Scoring goes on without a sum where the sites are too few for one.
        fewest = max(2, case.policy.min_sites) if offer.model and case.policy else 1
        is_summed = name in offer.sites and len(offer.sites) >= fewest
        rosters = {*case.asked, *[tuple(offer.sites)] * is_summed}
        known = {
            each
            for roster in rosters
            for each in self._rosters.exposures(roster, offer.key, drawn=roster == case.drawn_from)
        }
        told = (Exposure.of(each.earlier, each.now) for each in offer.exposures)
        own = [each for each in told if each.is_telling and name in each.newcomers][:MOST_EXPOSURES]
        own += [each for each in known if each.absent or not each.earlier]
        return sorted(set(own)), sorted(e for e in known if e.newcomers)

    def _verdict(
        self, case: _Case, policy: Policy | None, own: list[Exposure], others: list[Exposure]
    ) -> Verdict:
        if case.approval and case.approval.refused:
            why = printable(case.approval.reason, 300) if case.approval.sends_reason else ""
            return Stance.REFUSES, "its operator has refused the job" + (why and f": {why}")
        if (self._out / BEGUN / case.offer.key).exists() and not self._has_state(case.offer.key):
            return Stance.REFUSES, "it has begun a job with this id before, and no longer has its folder"
        if reason := case.withdrawal or case.refusal:
            return Stance.REFUSES, reason
        if policy is None:
            return Stance.HELD_UP, "its policy file cannot be read"
        if (policy.rules.approve or case.doubt) and not case.approval and policy.accept != case.hash:
            return Stance.UNAPPROVED, "its operator has yet to approve the job"
        if unapproved := [each for each in own if not self._is_approved(case, each)]:
            exposed = sorted({site for each in unapproved for site in (*each.newcomers, *each.absent)})
            return Stance.HELD_UP, f"its operator has yet to approve that the job exposes {listed(exposed)}"
        if lacking := sorted({site for e in others for site in e.lacking_consent(self._kit, case.offer)}):
            return Stance.HELD_UP, f"it needs the consent of {listed(lacking)}, which the job would expose"
        return (Stance.HELD_UP, case.obstacle) if case.obstacle else (Stance.AGREES, "")

    def _is_approved(self, case: _Case, exposure: Exposure) -> bool:
        return case.approval is not None and exposure in case.approval.exposures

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

    def is_open(self, key: str) -> bool:
        return (case := self._cases.get(key)) is not None and case.offer.open

    def check(self, offer: pb.Offer, policy: Policy) -> None:
        """HeldUp unless the site still agrees to the run, and by this same policy."""
        case = self._cases.get(offer.key)
        if case is None or (case.offer.job, case.offer.model, case.policy) != (
            offer.job,
            offer.model,
            policy,
        ):
            raise HeldUp
        if case.stance.verdict != Stance.AGREES:
            raise HeldUp

    def clear(self, offer: pb.Offer, policy: Policy, roster: Roster, *, is_step: bool = False) -> None:
        """Before the site's part of any sum. HeldUp unless all whom this very roster concerns have agreed.

        A step over some of the sites, where the job plans that, counts as one over all that it draws from.
        """
        with self._lock:
            self.check(offer, policy)
            case = self._cases[offer.key]
            if is_step and set(roster) <= set(case.drawn_from):
                roster = case.drawn_from
            case.asked.add(roster)
            self._judge(case, 0, case.policy)
            self.check(offer, policy)
            if case.job is not None and not case.job.guarantee:
                self._rosters.remember(roster, offer.key, drawn=roster == case.drawn_from)

    def note(self, key: str, *, withdrawal: str = "", obstacle: str = "") -> None:
        """Why the site has left the run: for good, or for now."""
        with self._lock:
            if (case := self._cases.get(key)) is not None:
                case.withdrawal, case.obstacle = case.withdrawal or withdrawal, obstacle
                self._judge(case, 0, case.policy)


def _last_charge(policy: Policy) -> int:
    ledger = Path(policy.rules.ledger)
    return ledger.stat().st_mtime_ns if policy.file and ledger.exists() else 0
