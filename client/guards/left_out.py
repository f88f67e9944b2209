"""A site that a model is trained without stays in every sum, and adds nothing to it but its noise."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from unskew.client.guards.guard import Guard
from unskew.protos.payload import Body
from unskew.protos.requests import Claims, Request
from unskew.secagg.handshake import Peers
from unskew.sums.query import TrainingContext
from unskew.sums.share import Bounded, Share

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData


@dataclass
class AddsNothing(Guard):
    """So the roster, the masks and the noise are those of the whole federation."""

    site: SiteData

    @property
    def _is_left_out(self) -> bool:
        context = self.site.context if "brief" in self.site.store else None
        return isinstance(context, TrainingContext) and self.site.name in context.without

    def share(self, request: Request[Any], share: Share | Bounded, peers: Peers) -> Share | Bounded:
        if isinstance(share, Share) and self._is_left_out:
            return replace(share, values=np.zeros_like(share.values))
        return share

    def reply(self, request: Request[Any], reply: Body) -> Body:
        """It claims the least size, since the server divides the sums by the sites' rows."""
        is_size = isinstance(reply, Claims) and reply.size and self._is_left_out
        return reply.model_copy(update={"size": 1}) if is_size else reply
