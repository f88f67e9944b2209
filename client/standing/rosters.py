"""The rosters with which a site has summed, kept from job to job, and what a new one would give away.

Two totals whose rosters differ by one or two sites can be subtracted, which leaves what those sites put in.
"""

from __future__ import annotations

import hashlib
import json
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from unskew.base.folders import FORMAT, read_json, write_json
from unskew.base.text import listed
from unskew.base.wording import joined
from unskew.errors import BadMessage, InputError
from unskew.kits import proof
from unskew.kits.kit import Kit
from unskew.protos import standing_pb2 as pb

FILE = "rosters.json"
MOST_EXPOSED = 2

Roster = tuple[str, ...]


class Exposure(NamedTuple):
    """With no `earlier`, it is that of drawing some of the sites for each round, which exposes them all."""

    earlier: Roster
    now: Roster

    @classmethod
    def of(cls, earlier: Iterable[str], now: Iterable[str]) -> Exposure:
        return cls(tuple(sorted(set(earlier))), tuple(sorted(set(now))))

    @property
    def newcomers(self) -> list[str]:
        return sorted(set(self.now) - set(self.earlier))

    @property
    def absent(self) -> list[str]:
        return sorted(set(self.earlier) - set(self.now))

    @property
    def is_telling(self) -> bool:
        return not self.earlier or 0 < len(set(self.earlier) ^ set(self.now)) <= MOST_EXPOSED

    def message(self) -> pb.Exposure:
        return pb.Exposure(earlier=self.earlier, now=self.now)

    def told_to(self, site: str) -> str:
        if not self.earlier:
            return (
                f"This job would expose any of {listed(self.now)}: it sums each round over only some of them"
                " (train.sites_per_round). Whoever sees such a total beside a second, of this job or another,"
                " may subtract them and learn one or two sites' gradients. The rounds' rosters are then"
                " neither checked nor remembered. Approving covers later jobs over these same sites too."
                " A job with privacy.epsilon exposes no site."
            )
        exposed = [name if name != site else "this site" for name in (*self.newcomers, *self.absent)]
        return (
            f"This job would expose {joined(exposed)}. An earlier job was summed over {listed(self.earlier)},"
            f" and this one is over {listed(self.now)}. Whoever sees both can subtract them, and learn the"
            f" class counts, feature statistics and gradients of {joined(exposed)}"
            f" {'alone' if len(exposed) == 1 else 'together'}. Approving covers later jobs over these same"
            " sites too. A job with privacy.epsilon exposes no site."
        )

    def consent(self, kit: Kit, offer: pb.Offer) -> pb.Consent:
        signature = proof.sign_consent(kit, self._statement(offer))
        return pb.Consent(exposure=self.message(), certificate=kit.cert_pem, signature=signature)

    def lacking_consent(self, kit: Kit, offer: pb.Offer) -> list[str]:
        """The newcomers of whom the offer carries no true signature. The server's word is not enough."""
        lacking, message = set(self.newcomers), self.message()
        for consent in (consent for consent in offer.consents if consent.exposure == message):
            try:
                lacking.discard(
                    proof.consenter(kit, consent.certificate, consent.signature, self._statement(offer))
                )
            except BadMessage:
                continue
        return sorted(lacking)

    def _statement(self, offer: pb.Offer) -> bytes:
        return hashlib.sha256(json.dumps([offer.key, offer.job, offer.model, *self]).encode()).digest()


class Rosters:
    """Each roster with the run that first used it, and the earlier ones beside which it was approved."""

    def __init__(self, out: Path) -> None:
        self._path, self._lock = out / FILE, threading.Lock()
        self._first: dict[Roster, str] = {}
        self._approved: set[Exposure] = set()
        if self._path.exists():
            self._read()
        elif any(out.glob("*/state/sum-roster-*")) or any(out.glob("*/runs/*/state/sum-roster-*")):
            raise InputError(
                f"{self._path} is missing, and without it this site cannot tell whom a job would expose."
                " Restore it."
            )
        else:
            self._write(self._first, self._approved)

    def exposures(self, roster: Sequence[str], key: str, *, drawn: bool = False) -> list[Exposure]:
        """Those that summing over this roster in the run `key` would add, beside other runs' rosters.

        If it is `drawn`, each round is summed over a part of it.
        """
        with self._lock:
            pairs = [Exposure.of(earlier, roster) for earlier, run in self._first.items() if run != key]
            pairs += [Exposure.of((), roster)] * drawn
            return [pair for pair in pairs if pair.is_telling and pair not in self._approved]

    def remember(self, roster: Sequence[str], key: str, *, drawn: bool = False) -> None:
        """Before the site's part of a sum leaves, and once all that it exposes has been approved."""
        new, roster = self.exposures(roster, key, drawn=drawn), tuple(sorted(roster))
        with self._lock:
            if new or roster not in self._first:
                first, approved = {roster: key} | self._first, self._approved.union(new)
                self._write(first, approved)
                self._first, self._approved = first, approved

    def _write(self, first: dict[Roster, str], approved: set[Exposure]) -> None:
        rosters = [{"sites": sites, "first": run} for sites, run in first.items()]
        write_json(self._path, {"format": FORMAT, "rosters": rosters, "approved": sorted(approved)})

    def _read(self) -> None:
        try:
            kept = read_json(self._path)
            self._first = {tuple(sorted(each["sites"])): each["first"] for each in kept["rosters"]}
            self._approved = {Exposure.of(*pair) for pair in kept["approved"]}
        except (KeyError, TypeError):
            raise InputError(f"{self._path} is damaged. Restore it.") from None
