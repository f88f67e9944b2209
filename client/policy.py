"""What a site's operator has agreed to. A site trusts no job beyond this."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from unskew.base.text import printable
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.job import job_hash


@dataclass(frozen=True)
class Policy:
    accept: str | None = None  # the only job hash to run
    allow: tuple[str, ...] = ()  # module:factory names that may be run
    folder: Path = field(default_factory=Path.cwd)  # where such modules are looked for first
    min_sites: int = 3
    share_counts: bool = False
    share_score: bool = True
    device: str = "auto"

    def admit(self, wire: str) -> Job:
        if self.accept is not None and job_hash(wire) != self.accept.strip().lower():
            raise InputError(
                f"The server's job has the hash {job_hash(wire)}, not the accepted {printable(self.accept)}."
                " Ask its operator for the job file, read `unskew explain` on it, and pass that hash.",
                public="it has not accepted this job",
            )
        job = Job.from_wire(wire)
        if job.model.is_factory and job.model.name not in self.allow:
            raise InputError(
                f"The job's model is code, {job.model.name}. Once you have read your copy of it, start again"
                f" with --allow {job.model.name}.",
                public="it does not allow the model's code",
            )
        if "counts" in job.method.needs() and not self.share_counts:
            raise InputError(
                "The job has each site send its class counts in clear. To agree, start again with"
                " --share-counts.",
                public="it does not share its class counts",
            )
        return job
