"""A one-job site sums only where, beside its earlier jobs, that would expose nobody who has not agreed.

It has no channel to the other sites' operators, so a consent is a signed file that they hand each other.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from unskew.base.folders import FORMAT, write_json
from unskew.base.text import listed, printable
from unskew.client.guards.guard import Guard
from unskew.client.guards.rosters import Exposure, Roster, Rosters, roster_of
from unskew.errors import BadMessage, InputError, Objection
from unskew.job import Job
from unskew.kits import proof
from unskew.kits.folder import read_received
from unskew.kits.kit import Kit

MOST_BYTES = 1 << 20


class SignedConsent(BaseModel):
    """A site's word that jobs over just these sites may show its totals, whether it is among them or not."""

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_bytes="base64", val_json_bytes="base64")

    format: int = FORMAT
    sites: Roster
    certificate: str
    signature: bytes


def write_consent(kit: Kit, sites: Iterable[str], path: Path) -> None:
    signature = proof.sign_consent(kit, _statement(roster := roster_of(sites)))
    consent = SignedConsent(sites=roster, certificate=kit.cert_pem.decode(), signature=signature)
    write_json(path, consent.model_dump(mode="json"))


def read_consent(kit: Kit, path: Path) -> tuple[Roster, str]:
    """The sites that it is for, and the one that signed it."""
    try:
        consent = SignedConsent.model_validate_json(read_received(path, MOST_BYTES, "consent"))
        signed = consent.certificate.encode(), consent.signature, _statement(consent.sites)
        return consent.sites, proof.consenter(kit, *signed)
    except (ValidationError, BadMessage) as error:
        why = f": {printable(str(error))}" if isinstance(error, BadMessage) else ""
        raise InputError(
            f"--consent {path} is no consent by a site of this federation{why}. Ask for the file that"
            " `unskew consent` wrote."
        ) from None


def _statement(sites: Roster) -> bytes:
    return hashlib.sha256(json.dumps(["jobs over", sites]).encode()).digest()


@dataclass(frozen=True)
class Agreed:
    """What the site's operator has shown of the others' consent, and so has approved too."""

    consents: Collection[tuple[Roster, str]] = ()
    revoked: Collection[str] = ()  # they can no longer be asked

    def lacking(self, exposure: Exposure) -> list[str]:
        excused = set(exposure.absent).intersection(self.revoked)
        return [s for s in exposure.exposed if s not in excused and (exposure.now, s) not in self.consents]


@dataclass
class ExposesNobody(Guard):
    site: str
    rosters: Rosters
    agreed: Agreed
    run: str
    job: Job

    def roster(self, purpose: str, sites: tuple[str, ...]) -> None:
        if self.job.guarantee:
            return
        if self.job.train.sites_per_round:  # whoever joins such a job agrees to be left out of its rounds
            sites = roster_of(sites, self.rosters.joined(self.run))
        if not self.rosters.is_settled(sites, self.run, purpose):
            self.rosters.refresh()
            for exposure in self.rosters.exposures(sites, self.run):
                if lacking := self.agreed.lacking(exposure):
                    raise self._objection(exposure, lacking)
            self.rosters.remember(sites, self.run, purpose=purpose)

    def _objection(self, exposure: Exposure, lacking: list[str]) -> Objection:
        command = f"`unskew consent --kit KIT --sites {','.join(exposure.now)}`"
        revoked = " For one that is revoked, add --revoked NAME." * bool(set(lacking) & set(exposure.absent))
        return Objection(
            f"{exposure.told_to(self.site)} To go on, have {listed(lacking)} run {command}, and join again"
            f" with --consent and each file.{revoked}",
            public=f"beside an earlier job, this one would expose {listed(lacking)}, whose consent it lacks",
        )
