"""A sum over the sites' rows: what it reveals, a site's share of it, and what its total means."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar, cast

from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from unskew.errors import Unbriefed
from unskew.protos.requests import InRound, PartReply, Request
from unskew.sums.layouts import Layout, Maskable, Reals, Whole
from unskew.sums.share import Answer

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData
    from unskew.data.schema import Schema
    from unskew.job import Job
    from unskew.job.prospect import Prospect
    from unskew.models.flat import FlatModel
    from unskew.strategies.plan import Plan
    from unskew.tasks.task import Task

T = TypeVar("T")


@dataclass(frozen=True)
class Context:
    """What the server and every site know alike, once the census is over."""

    job: Job
    schema: Schema

    @classmethod
    def before_census(cls, job: Job) -> Context:
        """For a query whose `needs_census` is false, which reads no schema."""
        return cls(job, cast("Schema", None))

    @property
    def training(self) -> TrainingContext:
        raise Unbriefed

    @property
    def stage(self) -> str:
        """What the purposes of its sums begin with."""
        return ""


@dataclass(frozen=True)
class TrainingContext(Context):
    """And once a model is chosen. A `trial` is one of those among which the model `auto` chooses.

    For `validation.new_site`, the run's model is trained again `without` some sites.
    """

    task: Task
    plan: Plan
    model: FlatModel
    trial: bool
    without: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def training(self) -> TrainingContext:
        return self

    @property
    def stage(self) -> str:
        return stage_of(self.job.model.name, trial=self.trial, without=self.without)


def stage_of(model: str, *, trial: bool, without: Sequence[str] = ()) -> str:
    """Each trial counts its rounds from one. Masks cancel only among sites that agree on who is left out."""
    if without:
        return f"without {digest(without).hex()[:16]}'s "
    return f"{model} trial's " if trial else ""


class Total(NamedTuple):
    values: NDArray[Any]
    sites: tuple[str, ...]  # that are in it
    noise: float = 0.0  # the deviation of what `privacy.epsilon` has added to each value
    charged: int = 0  # the most releases of this kind that a site has counted against its budget


class Disclosed:
    """Something that sites send. `explain` lists its `lines`, and a site refuses it if it is not listed."""

    reveals: ClassVar[str]

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return True

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        """What the server learns from it."""
        return [cls.reveals]

    @classmethod
    def has_charge(cls) -> bool:
        """Whether `privacy.epsilon` can cover it."""
        return False


class Query(Disclosed, Request[PartReply], Generic[T]):
    """Its fields travel to the sites, and are checked there. `kind` is "query." and a name of its own."""

    reply = PartReply
    always_masked: ClassVar[bool] = True  # or else only where the plan of training has masks
    needs_census: ClassVar[bool] = True
    in_round: ClassVar[bool] = False  # whether a round depends on it, and so waits for silent sites
    # Whether a guard holds it to one roster. No retry could then be subtracted, so it needs no pad.
    one_roster: ClassVar[bool] = False
    per_site: ClassVar[frozenset[str]] = frozenset()  # the fields that may differ from site to site
    per_unit: ClassVar[bool] = False  # whether `bound` holds for all of one `data.group`'s rows together

    roster: bytes | None = None  # the Federation fills it in

    def layout(self, context: Context) -> Layout:
        raise NotImplementedError

    def share(self, site: SiteData) -> Answer:
        raise NotImplementedError

    def read(self, total: Total, context: Context) -> T:
        raise NotImplementedError

    def bound(self, context: Context) -> float:
        """The longest vector that one row can add to a share. With it, `privacy.epsilon` covers the sum."""
        raise NotImplementedError

    @classmethod
    def states_bound(cls) -> bool:
        return cls.bound is not Query.bound

    @classmethod
    def has_charge(cls) -> bool:
        return cls.states_bound()

    @classmethod
    def name(cls) -> str:
        return cls.kind.partition(".")[2]

    @classmethod
    def charge(cls) -> str:
        """What its `bound` is charged as."""
        return cls.name()

    @property
    def purpose(self) -> str:
        """Sites complete each purpose with one roster only. One that recurs ends in "/" and its round."""
        return self.name()

    def is_masked(self, context: Context) -> bool:
        return self.always_masked or context.training.plan.secure

    def is_noised(self, context: Context) -> bool:
        """Whether its `bound` is what covers it. Its shares then travel as whole steps of the noise."""
        return self.states_bound() and context.job.guarantee is not None

    def wire_layout(self, context: Context) -> Layout:
        layout = self.layout(context)
        if self.is_noised(context):
            assert isinstance(layout, Whole | Reals)
            return Whole(layout.length)
        assert isinstance(layout, Maskable) or not self.is_masked(context)
        return layout

    def terms(self) -> bytes:
        """What all the sites must have been asked alike, or their masks do not cancel."""
        own = {"roster", "connected", *self.per_site}
        return digest(value for name, value in self.__dict__.items() if name not in own)


class RoundQuery(InRound, Query[Total]):
    """A sum that moves the model."""

    always_masked, in_round = False, True

    slices: int = Field(1, ge=1)  # of the step, each of which BatchNorm normalises across the sites

    @property
    def purpose(self) -> str:
        return f"{self.name()}/{self.round}"

    def read(self, total: Total, context: Context) -> Total:
        return total


def digest(parts: Iterable[bytes | Tensor | Sequence[Any] | float | None]) -> bytes:
    def content(part: Any) -> bytes:
        if isinstance(part, Tensor):
            return part.numpy().tobytes()
        return part if isinstance(part, bytes) else repr(part).encode()

    return hashlib.sha256(b"".join(hashlib.sha256(content(part)).digest() for part in parts)).digest()
