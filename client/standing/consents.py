"""The signed word that a site gives the others through the server, whose own word is not enough."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from contextlib import suppress

from unskew.client.guards.rosters import Exposure
from unskew.errors import BadMessage
from unskew.kits import proof
from unskew.kits.kit import Kit
from unskew.protos import standing_pb2 as pb

JOINING = Exposure((), ())  # to consent to it is to join the run, and so to agree that one may drop out of it


def message_of(exposure: Exposure) -> pb.Exposure:
    return pb.Exposure(earlier=exposure.earlier, now=exposure.now)


class Consents:
    """For one offer. What has been heard holds, though its signer goes away."""

    def __init__(self, kit: Kit, offer: pb.Offer) -> None:
        self._kit, self._run = kit, (offer.key, offer.job, offer.model)
        self._own: dict[Exposure, pb.Consent] = {}
        self._signers: dict[Exposure, set[str]] = defaultdict(set)
        self._checked: set[bytes] = set()

    def give(self, exposure: Exposure) -> pb.Consent:
        if exposure not in self._own:
            signature = proof.sign_consent(self._kit, self._statement(exposure))
            self._own[exposure] = pb.Consent(
                exposure=message_of(exposure), certificate=self._kit.cert_pem, signature=signature
            )
        return self._own[exposure]

    def hear(self, offer: pb.Offer) -> None:
        for consent in offer.consents:
            if (digest := hashlib.sha256(consent.SerializeToString()).digest()) not in self._checked:
                self._checked.add(digest)
                exposure = Exposure.of(consent.exposure.earlier, consent.exposure.now)
                signed = consent.certificate, consent.signature, self._statement(exposure)
                with suppress(BadMessage):
                    self._signers[exposure].add(proof.consenter(self._kit, *signed))

    def signers(self, exposure: Exposure) -> set[str]:
        return self._signers.get(exposure, set())

    def lacking(self, exposure: Exposure, offer: pb.Offer) -> set[str]:
        """A site that is revoked can't be asked, so the others' operators decide."""
        return (
            set(exposure.exposed) - self.signers(exposure) - set(exposure.absent).intersection(offer.revoked)
        )

    def _statement(self, exposure: Exposure) -> bytes:
        return hashlib.sha256(json.dumps([*self._run, *exposure]).encode()).digest()
