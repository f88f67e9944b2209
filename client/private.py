"""A site under `privacy.epsilon`. Every request comes here, and one that `ANSWERS` does not list is refused.

Nothing that the rest of the site works out is passed on: each reply is built here, from what is public and
from what `Door` has charged. `dp/charges.py` lists the charges.
"""

from __future__ import annotations

import hashlib
import io
import logging
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from unskew.base.text import listed, printable
from unskew.census.stages import STAGES
from unskew.client.training.rows import Rows
from unskew.client.training.worker import Unbriefed
from unskew.dp import census, clipping, units
from unskew.dp.budget import Guarantee
from unskew.dp.door import Door, Spent
from unskew.dp.noise import Secret
from unskew.dp.steps import StepFormat
from unskew.errors import BadMessage, InputError
from unskew.protos import census_pb2 as pb
from unskew.protos import requests
from unskew.protos.payload import Body
from unskew.protos.requests import Kind, Trained
from unskew.secagg.handshake import CONTRIBUTE, masks_with, parse, read_plan
from unskew.secagg.survey import Survey
from unskew.strategies.parts.objectives import site_loss
from unskew.tasks.loss import Loss
from unskew.tasks.task import outputs_in_batches

if TYPE_CHECKING:
    from unskew.client.site import Site


log = logging.getLogger(__name__)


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


class Company(NamedTuple):
    """Whose noise a site's own is added to. By default, nobody's.

    An answer may be repeated only in the same company. If the others drew their noise anew while this site
    did not, the server could average theirs away.
    """

    identity: bytes = b""
    sites: int = 1
    kind: pb.Kind.ValueType | None = None

    @classmethod
    def of(cls, sent: bytes) -> Company:
        plan = read_plan((roster := parse(pb.Roster, sent)).plan)
        tags = sorted(parse(pb.Statement, hello.statement).noise_tag.hex() for hello in roster.hellos)
        sites = masks_with(len(plan.roster))
        # In a large roster, each attempt gives a site other neighbours.
        identity = f"{plan.roster} {tags}".encode() if sites == len(plan.roster) else plan.digest
        return cls(hashlib.sha256(identity).digest(), sites, plan.invitation.kind)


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
        left_out = self._site.briefing.schema.left_out
        for reason in dict.fromkeys(left_out.values()):
            names = listed(name for name, why in left_out.items() if why == reason)
            log.warning("Left out, as %s: %s.", printable(reason), names)
        return requests.Claims()

    def _finish(self, request: requests.Finish) -> requests.Receipt:
        try:
            self._site.finish(request)
        except (ArithmeticError, ValueError, RuntimeError):  # a crafted model may fail on just one row
            log.exception("The final model could not be scored or saved.")
        return requests.Receipt()

    def _sum(self, request: requests.SumStep) -> requests.SumPart:
        """The party checks the roster's signatures before it asks for any numbers."""
        company = Company.of(request.body) if request.step == CONTRIBUTE else Company()
        if company.kind not in (None, pb.ENCRYPTED_SUM, pb.MASKED_SUM):
            raise BadMessage("a weighted mean would let the server scale the noise down")
        return requests.SumPart(
            body=self._site.party.answer(request.step, request.body, partial(self._part, company))
        )

    def _part(self, company: Company, purpose: str) -> Survey | np.ndarray:
        site, (family, _, stage), (roster, sites, kind) = self._site, purpose.partition("/"), company
        if family == "census" and stage in STAGES:
            return census.survey(
                stage, site.surveyed(), site.job.data, site.tallies(), self.door, roster, sites
            )
        if family != "scores" or kind != pb.MASKED_SUM:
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
        chosen = units.one_row_each(
            site.usable(site.rows.held), self._guarantee.unit, self.door.secret.branch("held")
        )
        counts = torch.zeros(len(held), dtype=torch.bool).index_fill_(0, torch.from_numpy(chosen), True)
        tallier = site.briefing.task.bounded_tally()
        tally = np.zeros(tallier.length)
        for rows, logits, y in outputs_in_batches(module, held):
            tally += tallier.tally(logits[counts[rows]], y[counts[rows]])
        np.save(buffer := io.BytesIO(), tally)
        model = _digest(request.params, request.buffers).hex()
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
        layout, masks = StepFormat.of(budget, len(params), plan.facts.rows, plan.facts.sites), None
        company = Company() if request.roster is None else Company.of(request.roster)
        # The masks follow from it too, so they cancel only among sites that all count this as one request.
        asked = _digest(
            f"{request.round} {budget} {layout}".encode(), request.digest, request.buffers, company.identity
        )
        if request.roster is not None:
            masks = self._site.party.step_masks(f"step/{request.round}", request.roster, asked, repeats=True)
        if isinstance(masks, pb.Contribution):
            return Trained(contribution=masks.SerializeToString())
        briefing.model.write_buffers(request.buffers)
        try:
            steps = door.step(budget, asked, company.sites, partial(self._gradients, params, budget.rate))
        except Spent:
            return Trained(steps=budget.steps)
        words = layout.words(steps)
        if masks:
            masks.mask_gradient(words)
        part = pb.Contribution(masked=layout.form.pack(words))
        return Trained(contribution=part.SerializeToString(), steps=door.count("step"))

    def _gradients(self, params: torch.Tensor, rate: float, secret: Secret) -> np.ndarray:
        rows, owners = clipping.poisson_sample(len(self._clipper.samples), self._owners, rate, secret)
        return self._clipper.total(params, rows, owners, secret).numpy()

    def spent(self) -> dict[str, Any]:
        """For the site's own result."""
        plan = self._site.briefing.plan
        assert plan.budget is not None
        return {"masked": plan.secure} | plan.budget.summary(
            self.door.count("step"), scored=self._site.job.holds_back
        )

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
        loss = briefing.task.training_loss()
        loss = site_loss(plan.method.objective, prior, prior, loss) if isinstance(loss, Loss) else loss
        return clipping.Clipper(
            model,
            self._site.worker.samples,
            loss,
            plan.train.clip,
            plan.train.micro_batch or 256,
            by_row=not briefing.task.own.loss,
        )


def _digest(*parts: bytes | torch.Tensor) -> bytes:
    each = (
        hashlib.sha256(part if isinstance(part, bytes) else part.numpy().tobytes()).digest() for part in parts
    )
    return hashlib.sha256(b"".join(each)).digest()
