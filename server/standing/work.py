"""From a submitted job to its runs, which name no path and no code beyond what the server allows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from unskew.base.text import printable
from unskew.data.spec import BUILT_IN, DataSpec, factory_of
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.job import offer_hash
from unskew.job.reading.overrides import MAX_JOB_BYTES, parse
from unskew.models.spec import PRETRAINED, is_allowed
from unskew.protos.parcels import MODEL, is_plain
from unskew.server.serve import check_deployable
from unskew.server.standing.queue import QueuedJob
from unskew.trained import parcel
from unskew.trained.card import read_card

MOST_RUNS = 64  # in one comparison
DEFAULT_UPLOAD = 2000  # MB


class Comparison(Protocol):
    @property
    def runs(self) -> Mapping[str, Job]:
        """By the names of their folders."""

    def conclude(self, folder: Path, errors: Mapping[str, str]) -> str:
        """Write what the runs in the folder show, and return the verdict with the `errors`, by name too."""


Compare = Callable[[Job, Sequence[str], int], Comparison]  # gets the job, the methods and how many seeds


@dataclass(frozen=True)
class Work:
    """What one job asks for."""

    runs: Mapping[str, Job]  # by name, which is empty for a job of one run
    title: str
    model: str = ""  # the digest of the model that it scores
    comparison: Comparison | None = None
    wires: Mapping[str, str] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "wires", {name: job.to_wire() for name, job in self.runs.items()})

    @property
    def hashes(self) -> tuple[str, ...]:
        return tuple(offer_hash(wire, self.model) for wire in self.wires.values())


@dataclass(frozen=True)
class Permissions:
    """What the server's own operator lets submitted jobs use."""

    compare: Compare
    code: Sequence[str] = ()
    paths: Sequence[Path] = ()  # files, and folders with all that is in them
    upload: int = DEFAULT_UPLOAD  # MB of files with one job
    folder: Path = field(default_factory=Path.cwd)  # where code is looked for; never among a job's files

    def work(self, record: QueuedJob, inputs: Path) -> Work:
        """Checked when the job is submitted, and again by each later start of the server."""
        job = self._job(record, inputs)
        if record.evaluate:
            return _evaluation(job, record, inputs / MODEL)
        if record.methods:
            job.require_training("--methods")
            if not 0 < record.seeds * len(record.methods) <= MOST_RUNS:
                raise InputError(f"A comparison has at most {MOST_RUNS} runs; give fewer methods or seeds.")
            comparison = self.compare(job, record.methods, record.seeds)
            if len(comparison.runs) > MOST_RUNS:
                raise InputError(f"A comparison has at most {MOST_RUNS} runs; give fewer methods or seeds.")
            title = job.title or f"compare {', '.join(record.methods)}"
            work = Work(comparison.runs, title, comparison=comparison)
        else:
            what = job.analysis.name if job.analysis else f"model {job.model.name}, method {job.method.name}"
            work = Work({"": job}, job.title or what)
        for own in work.runs.values():  # a method's own keys may name anything
            check_deployable(own)
            self._check_code(own)
            self._check_paths(own, inputs)
        return work

    def _job(self, record: QueuedJob, inputs: Path) -> Job:
        if len(record.job) > MAX_JOB_BYTES:
            raise InputError("The job is over the 1 MB limit for a job file.")
        table = parse(record.job, "The job")
        table.pop("simulation", None)
        if isinstance(data := table.get("data"), dict) and data.get("source") not in BUILT_IN:
            data.pop("source", None)  # a built-in one stays for its test split
        for section, key, words in (("data", "test", BUILT_IN), ("model", "weights", (PRETRAINED,))):
            keys = table.get(section)
            if isinstance(keys, dict) and isinstance(path := keys.get(key), str):
                if "\0" in path:
                    raise InputError(f"{section}.{key} is not a path.")
                if path not in words and is_plain(path) and not factory_of(path):
                    keys[key] = str(inputs.absolute() / path)
        return Job.from_table(table, self.folder, source="The job")

    def _check_code(self, job: Job) -> None:
        named = {*job.to_allow, *_with_colons(job.to_table().get("model", {}))} - {job.model.weights}
        allowed = set(self.code)
        if (test := job.data.test) and factory_of(test):
            named.add(test)
            allowed |= {DataSpec(test=entry).anchored(self.folder).test or "" for entry in allowed if entry}
        if barred := sorted(name for name in named if not is_allowed(name, list(allowed))):
            name = printable(barred[0].removeprefix(f"{self.folder}/").replace(".py:", ":"))
            raise InputError(
                f"The job names {name}, which the server does not allow. Its operator can start it with"
                f" --allow {name}, beside a copy of any code that this names."
            )

    def _check_paths(self, job: Job, inputs: Path) -> None:
        test = (
            job.data.test if job.data.test not in BUILT_IN and not factory_of(job.data.test or "") else None
        )
        weights = job.model.weights if job.model.weights != PRETRAINED else None
        for key, path in (("data.test", test), ("model.weights", weights)):
            if path is None:
                continue
            real = Path(path).resolve()
            # The same words whether or not it exists, or they would tell what the server holds.
            if not (any(real.is_relative_to(p.resolve()) for p in (inputs, *self.paths)) and real.exists()):
                shown = printable(path.removeprefix(f"{inputs.absolute()}/"))
                raise InputError(
                    f"{key}: {shown} did not come with the job, and is not among the server's files that its"
                    " operator allows (`serve --allow-path`). Give a path that exists where you submit."
                )


def _with_colons(value: Any) -> Iterator[str]:
    """In [model], whatever names code or a hub's model has one."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _with_colons(inner)
    elif isinstance(value, str) and ":" in value:
        yield value


def _evaluation(job: Job, record: QueuedJob, model: Path) -> Work:
    """The server only passes the model on, so it needs neither its code nor leave to run that."""
    if record.methods:
        raise InputError("Give --methods or --evaluate, not both.")
    card = read_card(model)
    if card.schema.is_blind or card.model.name != job.model.name:
        raise InputError("--evaluate needs a model with its preprocessing, and a job that names that model.")
    return Work({"": job}, job.title or f"evaluate {job.model.name}", parcel.digest(parcel.packed(model)))
