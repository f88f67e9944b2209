"""Data frames that a Python caller gives a simulation in the place of `data.source`."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unskew.data.memory import frame_of, table_of
from unskew.data.raw import RawData
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.job import Job

if TYPE_CHECKING:
    import polars as pl

Reader = Callable[[str, DataSpec], RawData]

_ONE = "the data frame"


@dataclass(frozen=True)
class Frames:
    """One frame to be dealt out, or if `by_site` one for each site. None is written to disk."""

    frames: dict[str, pl.DataFrame]
    by_site: bool

    @classmethod
    def of(cls, data: Any) -> Frames:
        if not (isinstance(data, Mapping) and any(hasattr(each, "columns") for each in data.values())):
            return cls({_ONE: frame_of(data, "data=, or a dict of them by site name")}, by_site=False)
        frames = {str(site): frame_of(frame, f"the site {site!r}") for site, frame in data.items()}
        if len(frames) < len(data):
            raise InputError("Two sites in data= have the same name; give each its own.")
        return cls(frames, by_site=True)

    def as_source_of(self, job: Job) -> Job:
        """The source names the frames' content, so that other rows make another job."""
        sources = [f"<data frame {_digest(name, frame)}>" for name, frame in self.frames.items()]
        source = tuple(sources) if self.by_site else sources[0]
        return job.model_copy(update={"data": job.data.model_copy(update={"source": source})})

    def read(self, name: str, spec: DataSpec) -> RawData:
        shown = f"{_ONE} of {name}" if self.by_site else name
        return table_of(self.frames[name], spec, shown, labelled=True)


def _digest(name: str, frame: pl.DataFrame) -> str:
    from unskew.data.tables.formats.typed import grid_of

    content = repr([name, *frame.columns]) + grid_of(frame).cells.write_csv()
    return hashlib.sha256(content.encode()).hexdigest()[:16]
