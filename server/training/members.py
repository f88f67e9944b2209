"""Taking sites into a run: at its start, when they come late, and when they have lost their state."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any

from unskew.base.text import listed
from unskew.errors import BadMessage, RunError
from unskew.protos.requests import Brief, Claims, Finish, Receipt, within
from unskew.server.run.run import Run
from unskew.strategies.plan import Plan
from unskew.strategies.state import Profile
from unskew.tasks.measures import MEASURES

log = logging.getLogger(__name__)

RETRY = 15.0  # seconds before a site that could not be taken in is tried again
LATECOMER_SIZE = 100  # times all the rows that the census counted


class Members:
    def __init__(self, run: Run, plan: Plan, brief: Brief) -> None:
        self.profiles: dict[str, Profile] = {}
        self._run, self._federation, self._census = run, run.federation, run.census
        self._plan, self._brief = plan, brief
        self._counted, self._needs = set(run.census.sites), plan.method.needs()
        self._tried: dict[str, float] = {}
        self._first: dict[str, Profile] = {}  # what each site said when it first came

    def found(self) -> None:
        """Brief the sites of the census. The run cannot start without a quorum of them."""
        self._take_in(self._census.sites)
        if not self.profiles:
            raise RunError(f"No site can take part. {self._federation.accounts.explain()}.")
        claimed = sum(profile.size for profile in self.profiles.values())
        if claimed > self._census.rows:
            log.warning(
                "The sites claim %s rows and the census counted %s, so one overstates its weight.",
                f"{claimed:,}",
                f"{self._census.rows:,}",
            )

    def admit(self, sites: Collection[str]) -> None:
        """Brief sites that are new, or have forgotten. The run does not depend on their answering."""
        self._tried |= dict.fromkeys(sites, time.monotonic())
        with self._federation.optional():
            self._take_in(self._run.greet(sites, with_totals=self._census.schema.is_blind))

    def _take_in(self, sites: Collection[str]) -> None:
        for site, profile in self._federation.each(dict.fromkeys(sites, self._brief), self._profile):
            if self._first.setdefault(site, profile) == profile:
                self.profiles[site] = profile
            else:
                self._federation.reject(site, "its data has changed since the run began")
                self.profiles.pop(site, None)

    def wait_for_quorum(self) -> None:
        """Wait for a quorum, and fix who may be asked.

        Where all are needed nothing is left to choose, so the same sites answer however the links behave.
        """
        federation, presence, members = self._federation, self._federation.presence, self.profiles.keys()
        while True:
            self.refresh()
            if not members:
                raise RunError("No site is left: all are revoked, or their data has changed.")
            if presence.grid.is_waking:
                presence.wait_for_return(members, 0)
            needed = federation.needed(len(members))
            here = members if needed == len(members) else members & presence.present()
            if len(here) >= needed:
                return federation.begin(here)
            presence.say(f"Below quorum: {len(here)} of the {needed} sites needed are here", members - here)
            presence.pause()

    def refresh(self) -> None:
        """Take in who is new, and let go of who is revoked."""
        presence = self._federation.presence
        barred, due = presence.barred(), time.monotonic() - RETRY
        for site in self.profiles.keys() & barred:
            log.warning("%s is revoked; going on without it.", site)
            del self.profiles[site]
        strangers = presence.present().difference(self.profiles, barred)
        if new := [site for site in strangers if self._tried.get(site, due) <= due]:
            self.admit(new)
            if joined := sorted(self.profiles.keys() & new):
                log.info("%s will take part from the next round.", listed(joined))

    def hand_over(self, final: Finish, receipts: dict[str, Receipt]) -> None:
        """Send the model to those without a receipt."""
        self.refresh()
        main = MEASURES[self._census.schema.task][0]
        with self._last_wait():
            owed = dict.fromkeys(self.profiles.keys() - receipts.keys(), final)
            for site, reply in self._federation.each(owed, lambda site, reply: reply):
                receipts[site] = reply
                if not main.allows(reply.score):  # it has the model all the same, and is not asked again
                    self._federation.reject(site, "its score is out of range")
                    receipts[site] = Receipt()

    def _last_wait(self) -> AbstractContextManager[None]:
        """Sites that stay are sure to answer in the end. Any other may have the model and be gone."""
        federation = self._federation
        if not self._run.env.sites_stay:
            return federation.optional()
        needs_all = federation.needed(len(self.profiles)) == len(self.profiles)
        return federation.insisting() if needs_all else federation.unhurried()

    def charged(self, site: str, samples: int) -> int:
        """What a site's round costs the budget. That is of the census's rows, which bound no latecomer's."""
        if site in self._counted:
            return samples
        return min(samples, math.ceil(self._census.rows / len(self._counted)) * self._plan.train.epochs)

    def pass_over(self, sites: Collection[str], *, for_good: bool) -> None:
        self._tried |= dict.fromkeys(sites, float("inf") if for_good else time.monotonic())

    def _profile(self, site: str, said: Claims) -> Profile:
        n_classes, fields = self._plan.facts.n_classes, dict[str, Any]()
        most = self._census.rows * (1 if site in self._counted else LATECOMER_SIZE)
        if "size" in self._needs:
            fields["size"] = within(said.size, "claimed size", 1, most)
        if "score" in self._needs:
            if said.score is None:
                raise BadMessage("its score is missing")
            fields["score"] = said.score
        if "counts" in self._needs:
            fields["counts"] = tuple(within(count, "class count", 0, most) for count in said.counts or ())
            if len(fields["counts"]) != n_classes or not any(fields["counts"]):
                raise BadMessage(f"its class counts are all zero, or are not {n_classes} numbers")
        if "classes" in self._needs:
            held = {within(label, "classes", 0, n_classes - 1) for label in said.classes or [-1]}
            fields["classes"] = tuple(sorted(held))
        return Profile(**fields)

    def saved(self) -> dict[str, Any]:
        return {site: asdict(profile) for site, profile in self.profiles.items()}

    def restore(self, saved: Mapping[str, Any]) -> None:
        for site, fields in saved.items():
            self.profiles[site] = self._first[site] = Profile(
                fields["size"], fields["score"], tuple(fields["classes"]), tuple(fields["counts"])
            )
