"""`unskew join --stay`."""

from __future__ import annotations

import gc
import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from unskew.base.files import full_disk_behind
from unskew.base.folders import RESULT, read_json
from unskew.client.guards.audit import Audit, Unrecorded
from unskew.client.join import Watch, compare_alone, own_folder, take_part
from unskew.client.policy import Policy
from unskew.client.standing.approvals import MARK, Approval
from unskew.client.standing.review import HeldUp, Review
from unskew.client.standing.setup import Heartbeat, Setup
from unskew.client.standing.sites import StandingSite, Validator
from unskew.client.transport.connection import Via
from unskew.client.transport.route import Route
from unskew.client.transport.standby import Standby
from unskew.data.read import check_source
from unskew.errors import InputError, RunError, Stopped, UnskewError
from unskew.kits.kit import Kit, load_kit
from unskew.protos.parcels import folder_of
from unskew.protos.standing_pb2 import Offer
from unskew.reports.page import leave_report
from unskew.tasks.measures import main_score

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.25  # between looks at the policy and the approvals
CLOSING_SECONDS = 5.0  # for the news that a failed run is closed
DISK_SECONDS = 10.0
KIT_SECONDS = 5.0  # between looks at the kit, while no job is due


@dataclass(frozen=True)
class Terms:
    """The flags of `join --stay`. `policy()` reads the policy file afresh."""

    kit: Kit
    server: str
    data: str
    out: Path
    policy: Callable[[], Policy]
    proxy: str | None = None
    alone: bool = False
    share_scores: bool = False  # of finished models that it is asked to score
    display: Callable[[], AbstractContextManager[Watch]] = lambda: nullcontext(lambda line: None)
    report: bool = False


def stay(terms: Terms) -> NoReturn:
    """Take part in job after job, each in a folder of its own, until a signal comes or the kit is refused."""
    out, route = terms.out, Route.choose(terms.server, terms.proxy)
    terms.policy()
    check_source(terms.data)
    while True:
        if warning := (kit := terms.kit).expiry_warning():
            log.warning("%s", warning)
        with own_folder(out, kit, MARK):
            review, news = Review(kit, terms.policy, out), threading.Event()
            with closing(Standby(route, kit, Audit(out / "audit.jsonl"), news)) as standby:
                terms = replace(terms, kit=_Stay(terms, review, standby, news).run())
        log.info("The kit has been replaced. This site uses the new one from now on.")


class _Stay:
    def __init__(self, terms: Terms, review: Review, standby: Standby, news: threading.Event) -> None:
        self._terms, self._review, self._standby, self._news = terms, review, standby, news
        self._judged, self._over = threading.Event(), threading.Event()
        setup = Setup(
            site=terms.kit.name, server=terms.server, data=terms.data, share_scores=terms.share_scores
        )
        self._heartbeat = Heartbeat(terms.out, setup, terms.policy)

    def run(self) -> Kit:
        """Until the kit is replaced. Returns the new one."""
        kit, looked = self._terms.kit, time.monotonic()
        judging = threading.Thread(target=self._keep_judging, daemon=True)
        judging.start()
        gc.freeze()  # so that collecting after each job does not go through all of torch
        try:
            while self._standby.fatal is None:
                if (due := self._review.due()) or time.monotonic() > looked + KIT_SECONDS:
                    looked = time.monotonic()
                    if kit.path and kit.is_replaced():
                        try:
                            return load_kit(kit.path, "site")
                        except InputError as error:  # as while it is being copied
                            log.warning("%s No job starts until that is mended.", error)
                            if due:
                                self._hold_up(due[0], "its kit cannot be read", KIT_SECONDS)
                            continue
                if due is None:
                    self._judged.wait(LOOK_SECONDS)
                    self._judged.clear()
                else:
                    self._attend(*due)
                    gc.collect()  # or a run's model and rows, held in cycles, would stay for several jobs
            raise self._standby.fatal
        finally:
            self._over.set()
            self._news.set()
            judging.join(CLOSING_SECONDS)

    def _keep_judging(self) -> None:
        while not self._over.is_set():
            try:
                if (offers := self._standby.offers) is not None:
                    self._standby.say(self._review.judge(offers))
                self._heartbeat.beat(connected=self._standby.is_up)
            except (OSError, UnskewError) as error:
                log.warning("Cannot answer the server's offers: %s", error)
            except Exception as error:  # with this thread gone, the site would be deaf and seem well
                log.error("Cannot judge the server's offers", exc_info=error)
            self._judged.set()
            self._news.wait(LOOK_SECONDS)
            self._news.clear()

    def _attend(self, offer: Offer, policy: Policy, approval: Approval | None) -> None:
        """Until the run ends, or the site leaves it."""
        key = offer.key
        try:
            self._take_part(offer, policy, approval)
            self._wait_until_closed(offer, 0.5)
        except HeldUp:
            log.info("Job %s: this site has stepped out of the run.", key)
        except Stopped:
            raise
        except Exception as error:
            if isinstance(error, OSError | Unrecorded) or full_disk_behind(error):
                log.warning("Job %s waits for this site's disk: %s", key, error)
                self._hold_up(offer, "it cannot write to its disk", DISK_SECONDS)
            else:
                self._withdraw(offer, error)
        self._news.set()

    def _withdraw(self, offer: Offer, error: Exception) -> None:
        if not isinstance(error, UnskewError):
            log.error("Job %s met an error", offer.key, exc_info=error)
            return self._review.withdraw(offer, f"it met a {type(error).__name__} (its log has the details)")
        log.warning("Job %s: %s", offer.key, error)
        if isinstance(error, RunError):  # most often the server's own news that the run has failed
            self._wait_until_closed(offer, CLOSING_SECONDS)
        if not isinstance(error, RunError) or self._review.is_open(offer):
            self._review.withdraw(offer, error.public or "it met an error (its log has the details)")

    def _take_part(self, offer: Offer, policy: Policy, approval: Approval | None) -> None:
        terms, folder = self._terms, folder_of(self._terms.out, offer.key)
        with own_folder(folder, terms.kit), terms.display() as watch:
            if warning := terms.kit.expiry_warning():
                log.warning("%s", warning)
            was_done = (folder / RESULT).exists()
            shares = terms.share_scores or bool(approval and approval.share_scores)
            parts = (terms.kit, terms.data, folder, policy, watch, offer, self._review)
            site = Validator(*parts, shares=shares) if offer.model else StandingSite(*parts)
            take_part(site, terms.kit, terms.server, terms.proxy, Via(self._standby.channel, offer.key))
            if offer.model and "hello" in site.store:  # scoring has no last request
                site.forget()
            if not was_done and (folder / RESULT).exists():
                result = read_json(folder / RESULT)
                score = main_score(result["here"] or {})
                log.info("Job %s is done%s. It is in %s.", offer.key, score and f": {score} here", folder)
                if terms.alone and not offer.model:
                    compare_alone(site, result, folder)
                if terms.report:
                    leave_report(folder)

    def _hold_up(self, offer: Offer, obstacle: str, seconds: float) -> None:
        self._review.stall(offer, obstacle)
        self._wait_until_closed(offer, seconds)
        self._review.stall(offer, "")

    def _wait_until_closed(self, offer: Offer, seconds: float) -> None:
        self._news.set()
        end = time.monotonic() + seconds
        while self._review.is_open(offer) and time.monotonic() < end and self._standby.fatal is None:
            time.sleep(0.02)
