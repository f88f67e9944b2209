"""The one way out of a site: every request, every share and every reply passes its guards, in order."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.dp.releases import Spent
from unskew.errors import BadMessage, Unbriefed, touching_rows
from unskew.protos import census_pb2 as pb
from unskew.protos.payload import Body
from unskew.protos.requests import InRound, Norm, PartReply, Request, SumPart, SumStep
from unskew.secagg.encoding import OutOfRange
from unskew.secagg.handshake import Peers, parse
from unskew.secagg.sum_masks import SumMasks
from unskew.secagg.survey import Survey
from unskew.sums.query import Context, Query
from unskew.sums.share import Answer, Bounded, Draft, Pause, Share

if TYPE_CHECKING:
    from unskew.client.site import Site

log = logging.getLogger(__name__)


class _Paused(NamedTuple):
    request: Request[Any]
    resume: Callable[[Tensor], Answer]
    masks: SumMasks | None
    turn: int


class Door:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._paused: dict[str | None, _Paused] = {}  # by trial

    def answer(self, request: Request[Any]) -> Body:
        for guard in self._site.guards:
            guard.admit(request)
        if isinstance(request, InRound):  # which abandons a step that is paused
            self._paused.pop(self._site.trial, None)
        if isinstance(request, Query):
            reply = self._part_of(request)
        elif isinstance(request, SumStep):
            reply = self._step_of_sum(request)
        elif isinstance(request, Norm):
            reply = self._resumed(request)
        else:
            reply = self._sealed(request, self._site.respond(request), None)
        for guard in self._site.guards:
            reply = guard.reply(request, reply)
        return reply

    def _passed(self, request: Request[Any], share: Share | Bounded, peers: Peers) -> NDArray[Any]:
        with touching_rows():
            for guard in self._site.guards:
                share = guard.share(request, share, peers)
        assert isinstance(share, Share), "a bounded sum leaves only with noise"
        return share.values

    def _context(self, query: Query[Any]) -> Context:
        return self._site.context if query.needs_census else Context.before_census(self._site.job)

    def _part_of(self, query: Query[Any]) -> Body:
        context = self._context(query)
        if (query.roster is not None) != query.is_masked(context):
            raise BadMessage("the server asked for something that is no part of the job")
        try:
            with touching_rows():
                answer = query.share(self._site)
            if isinstance(masks := self._masks(query, answer), pb.Contribution):
                return PartReply(contribution=masks.SerializeToString())
            return self._sealed(query, answer, masks)
        except Spent:
            return PartReply(spent=True)
        except OutOfRange as error:
            log.warning("Left out of the sum '%s': %s.", query.purpose, error)
            return PartReply(contribution=pb.Contribution(problem=pb.OUT_OF_RANGE).SerializeToString())

    def _masks(self, query: Query[Any], answer: Answer) -> SumMasks | pb.Contribution | None:
        """They cancel only among sites that all count this as one request."""
        if query.roster is None:
            return None
        roster, purpose = parse(pb.Roster, query.roster), self._context(query).stage + query.purpose
        peers = Peers.of(roster).identity
        asked = answer.request(peers) if isinstance(answer, Bounded) else query.terms() + peers
        return self._site.party.masks(purpose, roster, asked, repeats=isinstance(answer, Bounded))

    def _sealed(self, request: Request[Any], answer: Answer, masks: SumMasks | None, turn: int = 0) -> Body:
        peers = masks.peers if masks else Peers()
        assert not (isinstance(request, Query) and isinstance(answer, Draft | Body)), (
            "a sum leaves as a share"
        )
        if isinstance(answer, Draft):
            return answer.seal(self._passed(request, answer.share, peers))
        if isinstance(answer, Pause):
            sums = self._passed(request, answer.share, peers)
            self._paused[self._site.trial] = _Paused(request, answer.resume, masks, turn)
            return PartReply(sums=torch.from_numpy(masks.mask_statistics(sums) if masks else sums))
        if isinstance(answer, Body):
            return answer
        assert isinstance(request, Query)
        layout = request.wire_layout(self._context(request))
        return layout.part(self._passed(request, answer, peers), self._site.name, masks)

    def _resumed(self, request: Norm) -> Body:
        paused, sums = self._paused.pop(self._site.trial, None), request.sums
        if paused is None or paused.turn != request.turn:
            raise Unbriefed
        if paused.masks:
            sums = torch.from_numpy(paused.masks.open_statistics(sums.numpy()))
        return self._sealed(paused.request, paused.resume(sums), paused.masks, paused.turn + 1)

    def _step_of_sum(self, request: SumStep) -> SumPart:
        def passed(shares: Iterable[Share | Bounded], peers: Peers) -> list[Any]:
            return list(itertools.chain(*(self._passed(request, share, peers).tolist() for share in shares)))

        def source(purpose: str, peers: Peers) -> Survey:
            """The party has checked the roster's signatures before it asks for any numbers."""

            def numbers(vocabulary: Sequence[str]) -> list[int]:
                with touching_rows():
                    return passed(shares.numbers(vocabulary), peers)

            with touching_rows():
                shares = self._site.survey(purpose)
            return Survey(passed(shares.words, Peers()), numbers, shares.bits)

        return SumPart(body=self._site.party.answer(request.step, request.body, source))
