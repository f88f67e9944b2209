"""Five people, or noise, behind every name and figure of the census and the scores, and behind each claim."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from unskew.analyses.statistic import Statistic
from unskew.census.guarded.figures import UNIT, People
from unskew.client.guards.guard import Guard
from unskew.errors import BadMessage
from unskew.protos.payload import Body
from unskew.protos.requests import Claims, Receipt, Request, SumStep
from unskew.queries.branches import Branches
from unskew.queries.scoring import blur_for
from unskew.secagg.blind.counts import FIVE
from unskew.secagg.handshake import Peers
from unskew.sums.query import Query
from unskew.sums.share import Bounded, Share

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData

TWENTY = 20  # people behind a score of one site's own


@dataclass
class FivePeople(Guard):
    """Gradients are left to the noise, and an analysis's sums to its own guard."""

    site: SiteData

    def share(self, request: Request[Any], share: Share | Bounded, peers: Peers) -> Share | Bounded:
        if isinstance(share, Share) and share.counts_rows:
            noisy = blur_for(self.site, self.site.rows.train).counts(request.kind, share.values)
            return Share(np.rint(np.array(noisy) / UNIT).astype(np.int64), covered=True)
        is_left = isinstance(request, Statistic | Branches) or request.kind.startswith("train.")
        is_bound = isinstance(request, SumStep | Query) and not is_left
        if is_bound and not (isinstance(share, Share) and (share.covered or share.influence)):
            raise BadMessage(f"nothing keeps one person from showing in {request.kind}")
        return share

    def reply(self, request: Request[Any], reply: Body) -> Body:
        if isinstance(reply, Receipt):
            held = self.site.held_rows
            return reply if People.of(held).total(len(held)) >= TWENTY else Receipt()
        return self._claims(reply) if isinstance(reply, Claims) else reply

    def _claims(self, said: Claims) -> Claims:
        """Whatever follows from the site's class counts is worked out again, from counts with noise."""
        worker, rows = self.site.worker, self.site.fitting[0]
        true = {key: value for key, value in worker.profile().items() if key != "size"}
        if not true:
            return said
        counts = worker.counts.numpy()
        noisy = (np.array(blur_for(self.site, rows, 1).counts("claims", counts)) / UNIT).round().astype(int)
        noisy = np.where(noisy >= FIVE, noisy, noisy == noisy.max()).clip(max=counts.sum())
        told = worker.profile(noisy.tolist()) | ({"classes": self._offered()} if "classes" in true else {})
        return said.model_copy(update={key: told[key] for key in true if getattr(said, key) == true[key]})

    def _offered(self) -> list[int]:
        """The classes that five people have here. One that no site need have five of has to train too."""
        site, held = self.site, self.site.worker.profile()["classes"]
        facts, rows = site.briefing.plan.facts, site.fitting[0]
        people = People.of(rows).by(rows.class_indices(site.briefing.schema.classes), facts.n_classes)
        scarce = 2 * FIVE * facts.sites * People.of(rows).most_rows
        offered = [c for c in held if people[c] >= FIVE or not facts.counts or facts.counts[c] < scarce]
        return offered or [max(held, key=people.__getitem__)]
