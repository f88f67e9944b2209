"""A simulated site that notes all that it sends, as it is once past its guards, and all that it can read."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.audit.observations import Observation, SentVector, Term
from unskew.audit.recording import SentCounts, SentHistograms, SiteRows, Trace, first_visits
from unskew.client.guards.guard import Guard
from unskew.client.site import Site
from unskew.data.raw import RawData
from unskew.protos import requests
from unskew.protos.payload import Body
from unskew.secagg.handshake import Peers
from unskew.strategies.parts.loops import Strata
from unskew.strategies.rounds.boosting import BinCounts, Histograms
from unskew.strategies.rounds.downlink import ModelQuery
from unskew.strategies.rounds.masked import MeanUpdate
from unskew.sums.share import Bounded, Share

_ALWAYS_KEPT = 16  # rounds


@dataclass
class Recorder:
    """What the sites of one run have sent. Past `room` bytes, it keeps only every so many rounds."""

    others: RawData | None  # that no site trains on, if the sites hold none back
    room: int
    sites: dict[str, Witness] = field(default_factory=dict)
    traces: dict[str, Trace] = field(default_factory=dict)
    round: int = 0
    _stride: int = 1
    _model: Tensor = field(default_factory=lambda: torch.zeros(0))

    def unseen(self) -> RawData:
        """One row of each person, or a single lucky guess would count for all their visits."""
        rows = self.others or RawData.concat([site.rows.held for site in self.sites.values()])
        return rows.take(first_visits(rows))

    def trace_at(self, site: Witness) -> Trace:
        """That of the model which the site was last briefed for."""
        briefing = site.briefing
        if (key := briefing.stage + briefing.job.model.name) not in self.traces:
            model, others = briefing.model, site.encode(site.usable(self.unseen()))
            name, schema = briefing.job.model.name, briefing.schema
            self.traces[key] = Trace(name, briefing.trial, schema, model, others)
        self.traces[key] = trace = self.traces.pop(key)  # the latest comes last
        if site.name not in trace.sites:
            trace.sites[site.name] = SiteRows(site.fitting[0], site.worker.samples)
        return trace

    def keeps(self, round_: int) -> bool:
        return round_ <= _ALWAYS_KEPT or round_ % self._stride == 0

    def shared(self, model: Tensor) -> Tensor:
        """One copy for all the sites that were sent it."""
        self._model = self._model if self._model.equal(model) else model.clone()
        return self._model

    def add(self, trace: Trace, sent: SentVector) -> None:
        trace.sent.append(sent)
        if 2 * len(trace.sent) * sent.part.vector.nbytes <= self.room:
            return
        if not trace.starts_dense:  # of a text model, only the planted row's last rounds are attacked
            wanted = sorted({one.part.round for one in trace.sent if trace.has_planted(one.part)})
            is_all = all(one.part.round in (*wanted, self.round) for one in trace.sent)
            kept = {*wanted[is_all and len(wanted) > 1 :], self.round}
            trace.sent[:] = [one for one in trace.sent if one.part.round in kept]
        elif self._stride < self.round:
            self._stride *= 2
            trace.sent[:] = [one for one in trace.sent if self.keeps(one.part.round)]


class Witness(Site):
    recorder: Recorder

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.heard, self.said = set[str](), set[str]()
        self.finished: requests.Finish | None = None
        self._before = _Before(self)
        self._after = _After(self, self._before)

    @property
    def guards(self) -> Sequence[Guard]:
        return [self._before, *super().guards, self._after]

    def given(self, rows: Any) -> None:
        self._load = lambda job: rows

    def answer(self, request: requests.Request[Any]) -> Body:
        reply = super().answer(request)
        if isinstance(request, requests.Brief):
            self.recorder.trace_at(self)
        if isinstance(request, requests.Finish):
            self.finished = request
        if isinstance(request, requests.InRound):
            self.recorder.round = request.round
        else:
            self.heard.add(json.dumps(request.payload().values, ensure_ascii=False))
            self.said.add(json.dumps(reply.payload().values, ensure_ascii=False))
        return reply

    def readable(self) -> bytes:
        """Its requests, what it keeps, and the names in the totals that it decrypted."""
        names = (word for tally in self.tallies().values() for word in tally.vocabulary)
        words = [*self.heard, *(json.dumps(name.partition(":")[2]) for name in names)]
        return b"\n".join([*map(str.encode, words), *self.store.values()])


@dataclass
class _Before(Guard):
    """Notes the request for the next vector, and that vector before any noise."""

    site: Witness
    asked: dict[str | None, requests.InRound] = field(default_factory=dict)  # by trial
    values: NDArray[Any] | None = None

    def admit(self, request: requests.Request[Any]) -> None:
        if isinstance(request, requests.OnModel | ModelQuery):
            self.asked[self.site.trial] = request

    def share(self, request: requests.Request[Any], share: Share | Bounded, peers: Peers) -> Share | Bounded:
        self.values = share.values.copy() if isinstance(share, Share) else None
        return share


@dataclass
class _After(Guard):
    site: Witness
    before: _Before

    def share(self, request: requests.Request[Any], share: Share | Bounded, peers: Peers) -> Share | Bounded:
        assert isinstance(share, Share)
        site, hidden_among = self.site, peers.names or (self.site.name,)
        if isinstance(request, Histograms):
            mask, level = (request.purpose, hidden_among), site.grower.level(request)
            self._trace.histograms.append(SentHistograms(site.name, mask, level, share.values.copy()))
        elif isinstance(request, BinCounts) and request.cells is not None:
            self._trace.counts.append(SentCounts(request.cells.numpy(), request.length, share.values.copy()))
        elif isinstance(request, requests.OnModel | ModelQuery | MeanUpdate):
            self._note_vectors(request.round, share.values, getattr(request, "weight", 1.0), peers)
        return share

    @property
    def _trace(self) -> Trace:
        return self.site.recorder.trace_at(self.site)

    def _note_vectors(self, round_: int, values: NDArray[Any], weight: float, peers: Peers) -> None:
        site, trace, size = self.site, self._trace, self.site.briefing.plan.facts.n_params
        is_attacked = trace.starts_dense or site.job.data.text
        if not (site.recorder.keeps(round_) and is_attacked and len(values) >= size):
            return
        request, exact = (
            self.before.asked[site.trial],
            values if self.before.values is None else self.before.values,
        )
        assert isinstance(request, requests.OnModel | ModelQuery)
        for at, drawn in enumerate(self._batches(request)):
            vector, clean = (torch.tensor(own[at * size :][:size]).float() for own in (values, exact))
            part = self._observation(request, drawn, vector, clean, weight)
            mask = (round_, peers.names, at) if peers.names else object()
            site.recorder.add(trace, SentVector(site.name, part, mask, round_, weight))

    def _observation(
        self,
        request: requests.OnModel | ModelQuery,
        drawn: Tensor,
        vector: Tensor,
        clean: Tensor,
        weight: float,
    ) -> Observation:
        site, (rows, counts) = self.site, drawn.unique(return_counts=True)
        start = site.briefing.copy.rebuilt(request) if isinstance(request, ModelQuery) else request.params
        model = site.recorder.shared(start.float())
        if not len(rows):
            return Observation(request.round, model, vector, ())
        if isinstance(request, requests.EpochsRequest | requests.Sequence):  # halfway, less the noise's share
            signal = (clean.dot(clean) / vector.dot(vector)).nan_to_num(0).clamp(max=1)
            model = model - vector * (signal / (2 * weight))
        term = Term(rows, counts.float(), site.worker.loss_for(request.prior))
        gain, known = self._explained(clean, model, term, request) if self._trace.is_dense else (1.0, 0.0)
        term = Term(rows + self._trace.places[site.name].start, term.weights * gain, term.loss)
        return Observation(request.round, model, vector - known, (term,))

    def _batches(self, request: requests.InRound) -> list[Tensor]:
        """The rows in each vector of the reply. Of a secret sample, all that may be."""
        worker = self.site.worker
        if self.before.values is None:
            return [torch.arange(len(worker.samples))]
        drawn = torch.cat([torch.zeros(0, dtype=torch.long), *worker.drawn])
        if isinstance(worker.method.loop, Strata) and isinstance(request, requests.GradientRequest):
            return [drawn[worker.samples.y[drawn] == draw[0]] for draw in request.draws]
        return [drawn]

    def _explained(
        self, vector: Tensor, model: Tensor, term: Term, request: requests.InRound
    ) -> tuple[float, Tensor]:
        """How much the rows' gradient counts in the vector, and the part that follows from the request.

        Both follow from the method's public settings. Least squares finds them for any method alike.
        """
        flat, samples = self.site.briefing.model, self.site.worker.samples
        x, y = samples.pair(term.rows.repeat_interleave(term.weights.long()))
        gradient = torch.empty_like(model, device=flat.device)
        flat.gradient(model.to(flat.device), x, y.to(flat.device), term.loss, 1, gradient)
        decays = self.site.briefing.plan.train.weight_decay and not isinstance(request, ModelQuery)
        shifts = [shift.float() for _, shift in getattr(request, "steers", {}).values()]
        parts = torch.stack([gradient.cpu(), *[model] * bool(decays), *shifts]).double().nan_to_num(0, 0, 0)
        gains = torch.linalg.pinv(parts @ parts.T, hermitian=True) @ parts @ vector.double()
        return float(gains[0]), (gains[1:] @ parts[1:]).float()
