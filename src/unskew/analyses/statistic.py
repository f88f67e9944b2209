"""The queries of an analysis, and the sites as its server's half sees them."""

from __future__ import annotations

import base64
import hashlib
import math
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Protocol, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator, ValidationError

from unskew.analyses.study import CohortRows, Floats, Ints, StudyContext
from unskew.errors import BadMessage
from unskew.protos.payload import Payload
from unskew.sums.layouts import Reals, Whole
from unskew.sums.query import Context, Query, Total
from unskew.sums.share import Share

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData
    from unskew.job.prospect import Prospect

T = TypeVar("T")


def _packing(dtype: str) -> tuple[PlainValidator, PlainSerializer]:
    def unpacked(value: object) -> NDArray[Any]:
        if isinstance(value, str):
            return np.frombuffer(base64.b64decode(value), dtype)
        if not isinstance(value, np.ndarray):
            raise ValueError("it is no array")
        return np.ascontiguousarray(value, dtype).ravel()

    return PlainValidator(unpacked), PlainSerializer(lambda array: base64.b64encode(array.data).decode())


FloatField = Annotated[Floats, *_packing("<f8")]  # flat, whatever its shape was
IntField = Annotated[Ints, *_packing("<i8")]


class Statistic(Query[T], Generic[T]):
    """An array of this `shape`, added up over all of a run's sites. Its fields may be records and arrays."""

    reveals: ClassVar[str]
    one_roster = True
    analyses: ClassVar[tuple[str, ...]] = ("describe", "kaplan-meier", "glm", "cox")  # that ask it
    is_whole: ClassVar[bool] = False

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        raise NotImplementedError

    def values(self, cohort: CohortRows) -> NDArray[Any]:
        """One site's part."""
        raise NotImplementedError

    def meaning(self, total: NDArray[Any], study: StudyContext) -> T:
        return cast(T, total)

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return run.job.analysis is not None and run.job.analysis.name in cls.analyses

    def layout(self, context: Context) -> Whole | Reals:
        return (Whole if self.is_whole else Reals)(math.prod(self.shape(StudyContext.of(context))))

    def share(self, site: SiteData) -> Share:
        return Share(self.values(site.cohort).ravel())

    def read(self, total: Total, context: Context) -> T:
        study = StudyContext.of(context)
        return self.meaning(total.values.reshape(self.shape(study)), study)

    @property
    def _json(self) -> bytes:
        return self.model_dump_json(exclude={"roster"}).encode()

    @property
    def digest(self) -> str:
        return self.terms().hex()

    def terms(self) -> bytes:
        return hashlib.sha256(self.kind.encode() + self._json).digest()

    def payload(self) -> Payload:
        return Payload(blobs={"fields": self._json, "roster": self.roster or b""})

    @classmethod
    def from_payload(cls, payload: Payload, **more: object) -> Self:
        try:
            found = cls.model_validate_json(payload.blobs.get("fields", b""))
        except ValidationError:
            raise BadMessage(f"its {cls.name()} query is malformed") from None
        return found.model_copy(update={"roster": payload.blobs.get("roster") or None})


class Sites(Protocol):
    """All of a run's. No sum of an analysis goes on without one of them."""

    study: StudyContext
    names: list[str]

    def sum(self, statistic: Statistic[T]) -> T: ...
