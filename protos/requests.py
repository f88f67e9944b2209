"""Every request that a site answers, and its reply. `read_reply` checks a reply against its request."""

from __future__ import annotations

import hashlib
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
Share = Annotated[float, Field(ge=0, le=1)]
# [class, start, count, lap]: a stretch of one site's shuffled rows of a class. Each lap is a fresh shuffle,
# and a stretch ends with its lap; with CYCLE, `start` counts on through the laps.
Draw = Annotated[list[int], Field(min_length=4, max_length=4)]


class Kind(StrEnum):
    """The requests, as Flower message types."""

    HELLO = "query.hello"
    SUM = "query.sum"
    TOTALS = "query.totals"
    BRIEF = "query.brief"
    PING = "query.ping"
    RESERVE = "query.reserve"
    EPOCHS = "train.epochs"
    SEQUENCE = "train.sequence"
    GRADIENT = "train.gradient"
    STEP = "train.step"
    NORM = "train.norm"
    SURVEY = "train.survey"
    GROW = "train.grow"
    TALLY = "evaluate.tally"
    REFIT = "evaluate.refit"
    JUDGE = "evaluate.judge"
    FINISH = "query.finish"
    VALIDATE = "evaluate.validate"


Reply = TypeVar("Reply", bound=Body)


class Request(Body, Generic[Reply]):
    kind: ClassVar[Kind]
    reply: ClassVar[type[Body]] = Body

    def read_reply(self, payload: Payload) -> Reply:
        return cast(Reply, self.reply.read(payload))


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


class Hello(Request[Description]):
    kind, reply = Kind.HELLO, Description
    run: str
    job: str
    defaults: dict[str, Any] = Field(default_factory=dict)  # the run's own, for `Job.with_defaults`
    sites: int | None = None  # how many the run starts with, so that a site which needs more can say so


class SumPart(Body):
    body: bytes = Field(title="part of the sum")


class SumStep(Request[SumPart]):
    """One step of a private sum; census.proto defines the bodies."""

    kind, reply = Kind.SUM, SumPart
    step: str
    body: bytes


class Totals(Request[Description]):
    """What does the site conclude from the census?"""

    kind, reply = Kind.TOTALS, Description


class Claims(Body):
    """As much of a site's profile as the method's parts declare."""

    size: int | None = Field(None, title="claimed size")
    counts: list[Count] | None = Field(None, title="class count")
    classes: list[Count] | None = None
    score: Share | None = None


class Brief(Request[Claims]):
    """The schema, the facts from which the site settles the job, and the frozen weights."""

    kind, reply = Kind.BRIEF, Claims
    schema_: str = Field(alias="schema")
    facts: dict[str, Any]
    terms: dict[str, Any] | None = None  # of the server's plan, which the site's must equal
    fixed: bytes
    model: str | None = None  # what the job's model `auto` stands for, until the next brief
    trial: bool | None = None  # whether the validation rows stay out of its training


def stage_of(model: str, *, trial: bool) -> str:
    """What the purposes of training's sums begin with. Each trial counts its rounds from one."""
    return f"{model} trial's " if trial else ""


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


class Trained(Body):
    """What came of training. The uplink fills in and checks the vectors."""

    round: int | None = None
    steps: int | None = Field(None, title="step count")
    samples: int | None = Field(None, title="sample count")
    served: list[Count] | None = Field(None, title="sample count")
    loss: Annotated[float, Field(ge=0, le=MAX_LOSS)] | None = None
    delta: Tensor | None = None
    scale: Tensor | None = None
    buffers: Tensor | None = None
    memory: Tensor | None = None  # an objective's, for the server to keep
    contribution: bytes | None = None  # to a masked step, in place of the vectors
    sums: Tensor | None = None  # instead of all that: a paused gradient's BatchNorm statistics


class Training(Request[Trained]):
    reply = Trained
    round: int
    progress: float
    connected: int | None = None  # how many sites are, for the site to show
    prior: list[float] | None = None
    buffers: Tensor


class OnModel(Training):
    params: Tensor


class Epochs(OnModel):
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
    def read(cls, payload: Payload, **more: object) -> Self:
        both = payload.values.keys() & payload.tensors.keys()
        return super().read(payload, steers={k: (payload.values[k], payload.tensors[k]) for k in both})


class Sequence(OnModel):
    """A step for each of these samples."""

    kind = Kind.SEQUENCE
    lr: float
    draws: list[Draw]


class Gradient(OnModel):
    kind = Kind.GRADIENT
    draws: list[Draw]
    lockstep: bool | None = None  # whether to pause at each BatchNorm layer for the other sites


class Step(Training):
    """The gradient of a share of the site's rows, over the `rows` of the whole step.

    The model is the one with this `digest`: sent whole as `params`, or as the `steps` that lead to it.
    """

    kind = Kind.STEP
    share: Share
    position: Annotated[float, Field(ge=0)]  # where the share starts, in passes over the site's rows
    rows: Annotated[int, Field(ge=1)]
    slices: Annotated[int, Field(ge=1)]  # of the step, each of which BatchNorm normalises across the sites
    units: list[float]  # with `bits`, the format of a masked sum
    bits: int
    digest: bytes
    params: Tensor | None = None
    steps: bytes = b""
    roster: bytes | None = None

    def terms(self) -> bytes:
        """What all the sites of a masked step must have been asked alike."""
        own = {"params", "steps", "roster", "connected", "buffers"}
        return repr(self.model_dump(exclude=own)).encode() + self.buffers.numpy().tobytes()


class TreeSum(Training):
    """One of the sums from which trees grow. A site's part is masked given a `roster`, and else `sums`."""

    step: Annotated[int, Field(ge=0, le=100)]  # within the round
    roster: bytes | None = None

    @property
    def purpose(self) -> str:
        return f"{self.kind.name.lower()}-{self.step}/{self.round}"

    def terms(self) -> bytes:
        """What all the sites of a masked sum must have been asked alike."""
        digest, own = hashlib.sha256(), {"roster", "connected", "known", "tail"}
        for value in (value for name, value in self.__dict__.items() if name not in own):
            digest.update(value.numpy().tobytes() if type(value) is Tensor else repr(value).encode())
        return digest.digest()


class Survey(TreeSum):
    """The counts in the quarters of these `cells`, which find the bins; with no cells, the rows' variety."""

    kind = Kind.SURVEY
    cells: Tensor | None = None
    length: Annotated[int, Field(ge=1, le=2**24)] = 1


class Grow(TreeSum):
    """The histograms of these `nodes`, which lie below these `splits`.

    The trees so far have this `digest`: the first `known` values that the site has, and then `tail`.
    """

    kind = Kind.GROW
    digest: bytes
    known: Count
    tail: Tensor
    reaches: list[Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=2, max_length=2)]]
    validating: bool
    splits: Tensor
    nodes: list[Count]


class Norm(Request[Trained]):
    """The summed statistics that a paused gradient waits for."""

    kind, reply = Kind.NORM, Trained
    round: int
    turn: int
    sums: Tensor


class Held(Body):
    study: bool | None = None  # unset by a site that declines a study


class Tally(Request[Held]):
    """Score this model on the held-back rows, and keep the tally for a private sum.

    At the end of a run, a `study` asks for the sums that calibrate the model, or for those of the report.
    """

    kind, reply = Kind.TALLY, Held
    study: Literal["calibration", "report"] | None = None
    calibration: str | None = None
    mark: str
    short: bool
    params: Tensor
    buffers: Tensor


class Refit(Request[Body]):
    """Keep for a private sum the moments of the last layer's inputs, or how these `heads` do."""

    kind = Kind.REFIT
    params: Tensor
    buffers: Tensor
    heads: Tensor | None = None


class Judge(Request[Body]):
    """Keep for a private sum how the model of this brief does on the validation rows."""

    kind = Kind.JUDGE
    params: Tensor
    buffers: Tensor


class Receipt(Body):
    score: float | None = None  # the task's main one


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
    purpose: ClassVar[str] = "validation"  # of that sum
    run: str
    files: bytes  # the model's, as `trained.parcel` packs them


_ALL = (
    Validate,
    Ping,
    Hello,
    SumStep,
    Totals,
    Brief,
    Reserve,
    Epochs,
    Sequence,
    Gradient,
    Step,
    Norm,
    Survey,
    Grow,
    Tally,
    Refit,
    Judge,
    Finish,
)
REQUESTS: dict[Kind, type[Request[Any]]] = {request.kind: request for request in _ALL}
