"""The requests that are no sums, and all replies. `read_reply` checks a reply against its request."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar, cast

from pydantic import Field
from torch import Tensor

from unskew.errors import BadMessage
from unskew.protos.payload import Body, Payload

UNBRIEFED = 110  # the error code of a site that has lost what it was told, and needs telling again
ANY_CLASS = CYCLE = -1
MAX_LOSS = 1e6  # the most that a site reports as its mean loss

Count = Annotated[int, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
# [class, start, count, lap]: a stretch of one site's shuffled rows of a class. Each lap is a fresh shuffle,
# and a stretch ends with its lap; with CYCLE, `start` counts on through the laps.
Draw = Annotated[list[int], Field(min_length=4, max_length=4)]


class Kind(StrEnum):
    """As Flower message types. Each query has one of its own."""

    HELLO = "query.hello"
    CLEARED = "query.cleared"
    SUM = "query.sum"
    TOTALS = "query.totals"
    BRIEF = "query.brief"
    PING = "query.ping"
    RESERVE = "query.reserve"
    EPOCHS = "train.epochs"
    SEQUENCE = "train.sequence"
    GRADIENT = "train.gradient"
    NORM = "train.norm"

    HOLDINGS = "query.holdings"
    CONCLUDE = "query.conclude"
    FINISH = "query.finish"
    VALIDATE = "evaluate.validate"


Reply = TypeVar("Reply", bound=Body)


class Request(Body, Generic[Reply]):
    kind: ClassVar[str]
    reply: ClassVar[type[Body]] = Body

    @property
    def is_frequent(self) -> bool:
        """Whether a simulation should skip Flower's Message around it, which costs as much as the work."""
        return self.kind in (Kind.EPOCHS, Kind.SEQUENCE, Kind.RESERVE, Kind.GRADIENT)

    def read_reply(self, payload: Payload) -> Reply:
        return cast(Reply, self.reply.from_payload(payload))


def within(value: int | None, name: str, low: int, high: int) -> int:
    if value is None or not low <= value <= high:
        raise BadMessage(f"its {name} is not a whole number from {low} to {high}")
    return value


class Ping(Request[Body]):
    kind = Kind.PING

    other_secrets: bool | None = None  # tells a site that its kit's are not those of most sites


class Description(Body):
    """A site's schema: from the census, or with its size where the job needs no census."""

    schema_: str | None = Field(None, alias="schema")
    size: int | None = Field(None, title="claimed size")
    left_out: bool | None = None  # whether rows of a rare class were, at any site
    doubt: str | None = Field(None, max_length=1000)  # why its data should not be trained on as it is
    holdings: str | None = None  # for an analysis, which spares it an `AskHoldings`


class Hello(Request[Description]):
    kind, reply = Kind.HELLO, Description
    run: str
    job: str
    defaults: dict[str, Any] = Field(default_factory=dict)  # the run's own, for `Job.with_defaults`
    sites: int | None = None  # how many the run starts with, so that a site which needs more can say so


class Cleared(Request[Body]):
    """The proof, by `Thresholds`, that no branch of the job's expressions is rare at these sites."""

    kind = Kind.CLEARED
    sites: list[str]
    tickets: list[int]


class SumPart(Body):
    body: bytes = Field(title="part of the sum")


class SumStep(Request[SumPart]):
    """One step of a private sum; census.proto defines the bodies."""

    kind, reply = Kind.SUM, SumPart
    step: str
    body: bytes

    @property
    def is_frequent(self) -> bool:
        return self.step == "release"  # one follows every masked sum


class Totals(Request[Description]):
    """What does the site conclude from the census?"""

    kind, reply = Kind.TOTALS, Description


class Claims(Body):
    """As much of a site's profile as the method's parts declare."""

    size: int | None = Field(None, title="claimed size")
    counts: list[Count] | None = Field(None, title="class count")
    classes: list[Count] | None = None
    score: Fraction | None = None


class Brief(Request[Claims]):
    """The schema, the facts from which the site settles the job, and the frozen weights."""

    kind, reply = Kind.BRIEF, Claims
    schema_: str = Field(alias="schema")
    facts: dict[str, Any]
    terms: dict[str, Any] | None = None  # of the server's plan, which the site's must equal
    fixed: bytes
    model: str | None = None  # what the job's model `auto` stands for, until the next brief
    trial: bool | None = None  # whether the validation rows stay out of its training
    without: list[str] | None = None  # the sites that add nothing to it, for `validation.new_site`


class Served(Body):
    served: list[Count] = Field(title="sample count")


class Reserve(Request[Served]):
    """How many of these samples could the site serve?"""

    kind, reply = Kind.RESERVE, Served
    draws: list[Draw]


def checked_served(served: list[int] | None, draws: list[Draw]) -> list[int]:
    if served is None or len(served) != len(draws):
        raise BadMessage(f"its sample count is not a list of {len(draws)} numbers")
    return [within(n, "sample count", int(d[3] == CYCLE), d[2]) for n, d in zip(served, draws, strict=True)]


class PartReply(Body):
    """A site's part of a sum: a `contribution` of words, or its own vectors. A layout checks them."""

    contribution: bytes | None = None
    delta: Tensor | None = None
    scale: Tensor | None = None
    buffers: Tensor | None = None
    sums: Tensor | None = None  # instead of those: a paused gradient's BatchNorm statistics
    charged: Count | None = None  # how many such releases it has counted against `privacy.epsilon`
    spent: bool | None = None  # whether its budget has no room for this one


class Trained(PartReply):
    """What came of training that is no sum."""

    round: int | None = None
    steps: int | None = Field(None, title="step count")
    samples: int | None = Field(None, title="sample count")
    served: list[Count] | None = Field(None, title="sample count")
    loss: Annotated[float, Field(ge=0, le=MAX_LOSS)] | None = None
    memory: Tensor | None = None  # an objective's, for the server to keep


class InRound(Body):
    round: int
    progress: float
    connected: int | None = None  # how many sites are, for the site to show
    prior: list[float] | None = None
    buffers: Tensor


class OnModel(InRound, Request[Trained]):
    reply = Trained
    params: Tensor


class EpochsRequest(OnModel):
    kind = Kind.EPOCHS
    lr: float
    warm: bool
    steers: dict[str, tuple[float, Tensor]]  # a gain and a shift, which travel under their correction's name
    memory: Tensor | None = None  # as the site last sent it
    lockstep: bool | None = None  # whether the first step pauses at each BatchNorm layer for the other sites

    def payload(self) -> Payload:
        payload = super().payload()
        for name, steer in payload.values.pop("steers").items():
            payload.values[name], payload.tensors[name] = steer
        return payload

    @classmethod
    def from_payload(cls, payload: Payload, **more: object) -> Self:
        both = payload.values.keys() & payload.tensors.keys()
        return super().from_payload(
            payload, steers={k: (payload.values[k], payload.tensors[k]) for k in both}
        )


class Sequence(OnModel):
    """A step for each of these samples."""

    kind = Kind.SEQUENCE
    lr: float
    draws: list[Draw]


class GradientRequest(OnModel):
    kind = Kind.GRADIENT
    draws: list[Draw]
    lockstep: bool | None = None  # whether to pause at each BatchNorm layer for the other sites


class Norm(Request[Trained]):
    """The summed statistics that a paused gradient waits for."""

    kind, reply = Kind.NORM, Trained
    turn: int
    sums: Tensor


class HoldingsReply(Body):
    text: str = Field(title="list of columns")


class AskHoldings(Request[HoldingsReply]):
    """For an analysis: which columns does the site have, and in which earlier analyses was it?"""

    kind, reply = Kind.HOLDINGS, HoldingsReply


class Conclude(Request[Body]):
    """An analysis's finding, and a fit's model."""

    kind = Kind.CONCLUDE
    text: str


class Receipt(Body):
    score: float | None = None  # the task's main one
    off_level: Literal["low", "high"] | None = None  # if the model's answers are so there, beyond chance


class Finish(Request[Receipt]):
    """The final model, and the federation's scores."""

    kind, reply = Kind.FINISH, Receipt
    method: str
    rounds: int
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    study: str | None = None  # as in study.json
    warm: bool | None = None  # whether the run began from `model.weights`, which a site's job leaves out
    params: Tensor
    buffers: Tensor


class Validated(Body):
    scores: dict[str, float] | None = None  # the site's own, if its operator has agreed to that


class Validate(Request[Validated]):
    """Score a finished model on all the site's rows, and keep the tally for a private sum."""

    kind, reply = Kind.VALIDATE, Validated
    run: str
    files: bytes  # the model's, as `trained.parcel` packs them


_ALL = (
    Ping,
    Hello,
    Cleared,
    SumStep,
    Totals,
    Brief,
    Reserve,
    EpochsRequest,
    Sequence,
    GradientRequest,
    Norm,
    Finish,
    Validate,
    AskHoldings,
    Conclude,
)
REQUESTS: dict[str, type[Request[Any]]] = {request.kind: request for request in _ALL}
