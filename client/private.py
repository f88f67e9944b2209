"""A site under `privacy.epsilon`. Every request comes here, and one that `ANSWERS` does not list is refused.

Nothing that the rest of the site works out is passed on: each reply is built here, from what is public and
from what `Door` has charged. `dp/charges.py` lists the charges.
"""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from unskew.census.stages import STAGES
from unskew.client.training.rows import Rows
from unskew.client.training.worker import Unbriefed
from unskew.dp import census, clipping, scores, units
from unskew.dp.budget import Guarantee
from unskew.dp.door import Door, Spent
from unskew.dp.noise import Secret
from unskew.dp.steps import StepFormat
from unskew.errors import BadMessage, InputError
from unskew.privacy.handshake import CONTRIBUTE, Agreement, masks_with, parse, read_plan
from unskew.privacy.step_masks import StepMasks
from unskew.privacy.survey import Survey
from unskew.protos import census_pb2 as pb
from unskew.protos import requests
from unskew.protos.payload import Body
from unskew.protos.requests import Kind, Trained
from unskew.strategies.parts.objectives import site_loss
from unskew.tasks.loss import Loss
from unskew.tasks.task import logits_in_batches

if TYPE_CHECKING:
    from unskew.client.site import Site


class Answer(NamedTuple):
    holds: str
    charges: tuple[str, ...] = ()


ANSWERS = {
    Kind.PING: Answer("nothing"),
    Kind.HELLO: Answer("nothing"),
    Kind.SUM: Answer(
        "keys, signatures and rosters; the header and the samples' shape; and masked parts of the census and"
        " the scores",
        ("classes", "categories", "ranges", "counts", "moments", "pixels", "scores"),
    ),
    Kind.TOTALS: Answer("the schema, worked out from the census's noisy totals alone"),
    Kind.BRIEF: Answer("nothing"),
    Kind.STEP: Answer("a part of the step's sum, and how many steps the site has been charged", ("step",)),
    Kind.TALLY: Answer("nothing; the tally stays at the site until a sum asks for it"),
    Kind.FINISH: Answer("nothing"),
}
_UNFIT = "its data does not fit the job (the site's log has the details)"


def discreetly(error: InputError) -> None:
    """Which fault a file has would say something of its rows. Faults of anything else keep their words."""
    frame, from_data = error.__traceback__, False
    while frame is not None:
        from_data = frame.tb_frame.f_globals["__name__"].startswith("unskew.data.")
        frame = frame.tb_next
    if from_data:
        error.public = _UNFIT


class PrivateAnswers:
    def __init__(self, site: Site, guarantee: Guarantee) -> None:
        self._site, self._guarantee = site, guarantee
        self.door = Door(guarantee, site.store, partial(site.policy.pay, site.job), site.secret)

    def answer(self, request: requests.Request[Any]) -> Body:
        if request.kind not in ANSWERS:
            raise BadMessage(f"the request {request.kind} has no charge, so privacy.epsilon rules it out")
        respond: Callable[[Any], Body] = getattr(self, f"_{request.kind.name.lower()}")
        return respond(request)

    def split(self, rows: Rows) -> Rows:
        """`Rows.of` holds nothing back for a private job."""
        job = self._site.job
        return Rows(*units.split(rows.train, 0.0 if job.has_test else job.data.holdout, self.door.secret))

    def _ping(self, request: requests.Ping) -> Body:
        self._site.ping(request)
        return Body()

    def _hello(self, request: requests.Hello) -> requests.Description:
        self._site.hello(request)
        return requests.Description()

    def _totals(self, request: requests.Totals) -> requests.Description:
        return requests.Description(schema=self._site.totals(request).schema_)

    def _brief(self, request: requests.Brief) -> requests.Claims:
        if self._site.store.get("fixed", request.fixed) != request.fixed:
            raise BadMessage("the server has changed the frozen weights")
        self._site.brief(request)
        return requests.Claims()

    def _finish(self, request: requests.Finish) -> requests.Receipt:
        self._site.finish(request)
        return requests.Receipt()

    def _sum(self, request: requests.SumStep) -> requests.SumPart:
        """The party checks the plan's signatures before it asks for any numbers."""
        plan = read_plan(parse(pb.Roster, request.body).plan) if request.step == CONTRIBUTE else None
        if plan and plan.invitation.kind not in (pb.ENCRYPTED_SUM, pb.MASKED_SUM):
            raise BadMessage("a weighted mean would let the server scale the noise down")
        return requests.SumPart(
            body=self._site.party.answer(request.step, request.body, partial(self._part, plan))
        )

    def _part(self, plan: Agreement | None, purpose: str) -> Survey | np.ndarray:
        site, (family, _, stage) = self._site, purpose.partition("/")
        roster, sites = (plan.names, masks_with(len(plan.roster))) if plan else (b"", 1)
        if family == "census" and stage in STAGES:
            return census.survey(
                stage, site.surveyed(), site.job.data, site.tallies(), self.door, roster, sites
            )
        if family != "scores" or plan is None or plan.invitation.kind != pb.MASKED_SUM:
            raise BadMessage("this sum has no charge, so privacy.epsilon rules it out")
        label, _, tally = site.store.get("held", b"").partition(b"\n")
        if label[:64] != self._label(purpose):
            raise Unbriefed
        return self.door.share("scores", label[64:] + roster, sites, lambda _: np.load(io.BytesIO(tally)))

    def _label(self, purpose: str) -> bytes:
        """Another secret would have held other rows back."""
        return self.door.secret.branch(f"tally {purpose}").key.hex().encode()

    def _tally(self, request: requests.Tally) -> requests.Held:
        if request.study:
            raise BadMessage(
                f"the sums of the {request.study} have no charge, so privacy.epsilon rules them out"
            )
        site = self._site
        held, module = site.held, site.module(request)
        chosen = units.spokesmen(
            site.usable(site.rows.held), self._guarantee.unit, self.door.secret.branch("held")
        )
        counts = torch.zeros(len(held), dtype=torch.bool).index_fill_(0, torch.from_numpy(chosen), True)
        tallier = scores.tallier(site.briefing.task)
        tally = np.zeros(tallier.length)
        for rows, logits in logits_in_batches(module, held):
            tally += tallier.tally(logits[counts[rows]], held.y[rows][counts[rows]])
        np.save(buffer := io.BytesIO(), tally)
        model = hashlib.sha256(
            request.params.numpy().tobytes() + request.buffers.numpy().tobytes()
        ).hexdigest()
        site.store["held"] = (
            self._label(f"scores/{request.mark}") + model.encode() + b"\n" + buffer.getvalue()
        )
        return requests.Held()

    def _step(self, request: requests.Step) -> Trained:
        """Of the request only the round, the model and the roster count. The rest is the plan's."""
        briefing, door = self._site.briefing, self.door
        plan, budget = briefing.plan, briefing.plan.budget
        if budget is None or (request.roster is not None) != plan.secure:
            raise BadMessage("the server asked for something that is no part of the job")
        if (params := briefing.copy.rebuilt(request)) is None:
            raise Unbriefed
        layout = StepFormat.of(budget, len(params), plan.facts.rows, plan.facts.sites)
        asked = hashlib.sha256(f"{request.round} {budget} {layout} ".encode() + request.digest).digest()
        masks, roster, sites = None, b"", 1
        if request.roster is not None:
            found = self._site.party.step_masks(f"step/{request.round}", request.roster, asked, repeats=True)
            if not isinstance(found, StepMasks):
                return Trained(contribution=found.SerializeToString())
            signed = read_plan(parse(pb.Roster, request.roster).plan)
            masks, roster, sites = found, signed.names, masks_with(len(signed.roster))
        try:
            words = layout.words(
                door.step(budget, asked + roster, sites, partial(self._gradients, params, budget.rate))
            )
        except Spent:
            return Trained(steps=budget.steps)
        if masks:
            masks.mask_gradient(words)
        part = pb.Contribution(masked=layout.form.pack(words))
        return Trained(contribution=part.SerializeToString(), steps=door.count("step"))

    def _gradients(self, params: torch.Tensor, rate: float, secret: Secret) -> np.ndarray:
        clipper, briefing = self._clipper, self._site.briefing
        briefing.model.write_buffers(briefing.fresh[1])
        rows, owners = clipping.poisson_sample(len(clipper.samples), self._owners, rate, secret)
        return clipper.total(params, rows, owners, secret).numpy()

    @cached_property
    def _owners(self) -> np.ndarray | None:
        return (
            units.owners_of(self._site.usable(self._site.rows.train))
            if self._guarantee.unit == "group"
            else None
        )

    @cached_property
    def _clipper(self) -> clipping.Clipper:
        """The loss is shaped by the federation's noisy class shares, and never by this site's own."""
        briefing = self._site.briefing
        plan, model = briefing.plan, briefing.model
        prior = torch.tensor(plan.facts.prior, device=model.device)
        loss = briefing.task.loss()
        loss = site_loss(plan.method.objective, prior, prior, loss) if isinstance(loss, Loss) else loss
        return clipping.Clipper(
            model, self._site.worker.samples, loss, plan.train.clip, plan.train.micro_batch or 256
        )
