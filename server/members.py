"""Taking sites into a run: at its start, when they come late, and when they have lost their state."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from unskew.data.census import STAGES
from unskew.errors import BadMessage
from unskew.protos.payload import Payload
from unskew.server.census import Census, greet
from unskew.server.exchange import GridExchange
from unskew.strategies import replies
from unskew.strategies.exchange import Kind
from unskew.strategies.plan import Plan
from unskew.strategies.state import Profile
from unskew.text import listed

log = logging.getLogger(__name__)

RETRY = 15.0  # seconds before a site that could not be taken in is tried again
LATECOMER_SIZE = 100  # times all the rows that the census counted


class Members:
    def __init__(
        self,
        exchange: GridExchange,
        plan: Plan,
        census: Census,
        hello: Payload,
        brief: Payload,
        sealed: Mapping[str, bytes],
    ) -> None:
        self.profiles: dict[str, Profile] = {}
        self._exchange, self._plan, self._census = exchange, plan, census
        self._hello, self._brief, self._sealed = hello, brief, sealed
        self._counted, self._needs = set(census.sites), plan.method.needs()
        self._tried: dict[str, float] = {}

    def admit(self, sites: Collection[str], *, greeted: bool = False) -> None:
        exchange, sites = self._exchange, sorted(sites)
        self._tried |= dict.fromkeys(sites, time.monotonic())
        if not greeted:
            sites = list(greet(exchange, sites, self._hello, optional=True))
            for stage in STAGES if self._census.schema.is_blind and sites else ():
                sites = exchange.sums.deliver(self._sealed[stage], sites)
        requests = dict.fromkeys(sites, self._brief)
        for site, profile in exchange.ask(Kind.BRIEF, requests, self._profile, optional=not greeted):
            if self.profiles.setdefault(site, profile) != profile:
                exchange.reject(site, "its data has changed since the run began")

    def refresh(self) -> None:
        """Between rounds: take in who is new, and let go of who is revoked."""
        presence = self._exchange.presence
        for site in self.profiles.keys() & presence.barred():
            log.warning("%s is revoked; going on without it.", site)
            del self.profiles[site]
        now = time.monotonic()
        new = [
            s for s in presence.present() - self.profiles.keys() if now > self._tried.get(s, -RETRY) + RETRY
        ]
        if new:
            self.admit(new)
            if joined := sorted(set(new) & self.profiles.keys()):
                log.info("%s will take part from the next round.", listed(joined))

    def pass_over(self, sites: Collection[str], *, for_good: bool) -> None:
        self._tried |= dict.fromkeys(sites, float("inf") if for_good else time.monotonic())

    def _profile(self, site: str, reply: Payload) -> Profile:
        values, n_classes, fields = reply.values, self._plan.facts.n_classes, dict[str, Any]()
        most = self._census.rows * (1 if site in self._counted else LATECOMER_SIZE)
        if "size" in self._needs:
            fields["size"] = replies.whole(values.get("size"), "claimed size", 1, most)
        if "score" in self._needs:
            fields["score"] = replies.real(values.get("score"), "score", 0, 1)
        if "counts" in self._needs:
            fields["counts"] = tuple(replies.wholes(values.get("counts"), "class count", [most] * n_classes))
            if not any(fields["counts"]):
                raise BadMessage("its class counts are all zero")
        if "classes" in self._needs:
            held = values.get("classes")
            length = min(max(len(held), 1), n_classes) if isinstance(held, list) else 1
            fields["classes"] = tuple(sorted(set(replies.wholes(held, "classes", [n_classes - 1] * length))))
        return Profile(**fields)

    def saved(self) -> dict[str, Any]:
        return {site: asdict(profile) for site, profile in self.profiles.items()}

    def restore(self, saved: Mapping[str, Any]) -> None:
        for site, fields in saved.items():
            self.profiles[site] = Profile(
                fields["size"], fields["score"], tuple(fields["classes"]), tuple(fields["counts"])
            )
