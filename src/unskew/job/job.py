"""A checked job, and its three written forms: the user's, the sites' and the run folder's."""

from __future__ import annotations

import hashlib
import json
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import PrivateAttr, ValidationError, model_validator

from unskew.analyses.keys import as_analysed, check_analysis
from unskew.analyses.spec import AnalysisSpec, ValidationSpec
from unskew.base.rng import seed_for
from unskew.base.settings import Settings
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.job import epsilon
from unskew.job.keys import JobKeys
from unskew.job.models import check_model
from unskew.job.plug_ins.loading import imported_parts, source_digest
from unskew.job.reading.mistakes import describe
from unskew.job.reading.overrides import MAX_JOB_BYTES, overridden, parse, read_table
from unskew.job.sections import FederationSpec, Privacy
from unskew.job.simulation import SimulationSpec
from unskew.job.tasks import check_task, with_implied_keys
from unskew.migrations.editions import is_released
from unskew.models.spec import CAUSAL_MODEL, TEXT_MODEL, ModelSpec
from unskew.strategies.method import SLOTS, Method
from unskew.strategies.train import Train

SECTIONS: dict[str, type[Settings]] = {
    "data": DataSpec,
    "model": ModelSpec,
    "method": Method,
    "train": Train,
    "analysis": AnalysisSpec,
    "validation": ValidationSpec,
    "simulation": SimulationSpec,
    "federation": FederationSpec,
    "privacy": Privacy,
}
OPERATIONAL = ("federation", "evaluate_every")  # may change between restarts of one run


class Job(JobKeys):
    """One training run. Make one with `Job.load(path)` or `Job.from_table({...})`."""

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _defaults: dict[str, Any] = PrivateAttr(default_factory=dict)

    @classmethod
    def load(cls, path: str | Path, overrides: Sequence[str] = ()) -> Job:
        """Read a job file. `overrides` are KEY=VALUE texts, as `--set` takes them."""
        job = cls.from_table(read_table(path, overrides), Path(path).parent, source=str(path))
        if (job.folder / "model.json").is_file() and (code := job.folder / "code").is_dir():
            job._folder = code  # a run folder keeps its model's source there
        return job

    @classmethod
    def from_table(cls, table: Mapping[str, Any], base: Path | None = None, *, source: str = "job") -> Job:
        """Check a job's keys. Relative paths start at `base`, by default the current folder."""
        job = cls._checked(table, source)
        folder = Path(base or ".").absolute()
        job = job.model_copy(update={"data": job.data.anchored(folder), "model": job.model.anchored(folder)})
        job._folder = folder
        return job._placed(folder / "code" if (folder / "model.json").is_file() else folder, source)

    @classmethod
    def from_wire(cls, text: str, folder: Path | None = None) -> Job:
        """`folder` is where the site keeps its code."""
        if len(text) > MAX_JOB_BYTES:
            raise InputError("The server's job is over the 1 MB limit; ask its operator to shorten it.")
        return cls._checked(parse(text, "The server's job"), "The server's job")._placed(
            folder or Path(), "The server's job"
        )

    def _placed(self, folder: Path, source: str) -> Job:
        """With what the model's name means in `folder`, and the checks that depend on that."""
        data, task, objective = self.data, self.data.task_name, self.method.objective
        model = self.model.placed(folder, data)
        problems = {
            f'generation needs a causal model, such as model.name = "{CAUSAL_MODEL}".': model.generates
            and model.hub != "hf",
            "generation has its own loss and scores; remove model.loss and model.metrics.": model.generates
            and (model.loss or model.metrics),
            'segmentation needs model.name = "unet", or a model of your own.': task == "segmentation"
            and not (model.name == "unet" or model.is_factory),
            'unet gives a class for each voxel; set data.task = "segmentation".': model.name == "unet"
            and not model.any_outputs,
            f"{model.name} takes one image; remove data.use and all but one of data.files.": model.hub
            and data.files
            and len(data.files) + len(data.use) > 1,
            f'data.text needs a text model, such as model.name = "{TEXT_MODEL}".': data.text
            and model.hub != "hf",
            "model.train_embeddings is for a text model; remove it, or set data.text.": model.train_embeddings
            and not data.text,
            'data.task = "custom" needs model.loss, such as "net:loss", or model.step.': task == "custom"
            and not (model.loss or model.step),
            "model.step is a task of its own, which model.metrics score; remove data.task.": model.step
            and task != "custom",
            "data.collate makes the batches of model.step; give both, or neither.": data.collate
            and not model.step,
            'survival needs its usual loss; remove model.loss, or set data.task = "custom".': model.loss
            and task == "survival",
            "model.loss replaces the cross-entropy, which the method's objective changes; use a method"
            " without one, such as auto or fedavg.": model.loss and objective,
            f"{model.name} prepares its own input; remove data.raw.": model.hub and data.raw,
        }
        for problem in filter(problems.get, problems):
            raise InputError(f"{source}: {problem}")
        data = data.read_row_by_row(self.privacy.epsilon is not None)
        return as_analysed(self.model_copy(update={"model": model, "data": data}))

    @classmethod
    def _checked(
        cls, table: Mapping[str, Any], source: str, plug_ins: Mapping[str, Any] | None = None
    ) -> Job:
        try:
            return cls.model_validate(table, context=plug_ins)
        except ValidationError as error:
            raise InputError(describe(error, source, _homes())) from None

    @model_validator(mode="before")
    @classmethod
    def _implied(cls, table: Any) -> Any:
        return with_implied_keys(table)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_analysis(self)
        epsilon.check(self)
        if self.passes is not None and self.rounds is not None:
            raise ValueError("give `passes` or `rounds`, not both.")
        if self.rounds == 0 and not self.method.refit:
            raise ValueError("rounds = 0 trains nothing; raise it, or set method.refit = true.")
        check_task(self.data, self.method, self.simulation)
        check_model(self)
        if self.privacy.blind_server:
            for key in ("classes", "relabel", "test"):
                if getattr(self.data, key):
                    raise ValueError(
                        f"data.{key} would show a blind server class names; remove one of the two."
                    )
        for slot, own in self.method.parts():
            if not own.is_plug_in and type(own) is not SLOTS[slot].members.get(own.name):
                raise ValueError(f'a job holds a part by its name; set method.{slot} = "module:Class".')
        if self.secure and self.method.is_loaded and (part := self.method.why_not_maskable()):
            raise ValueError(
                f"privacy.secure_aggregation hides single updates, which {part} needs; turn it off, or use a"
                " method that takes a plain mean, such as fedavg."
            )
        is_adamw = self.train.optimizer == "adamw"
        if is_adamw and self.train.momentum:
            raise ValueError("train.momentum is SGD's, and adamw has its own; remove one of the two.")
        if (is_adamw or self.train.momentum) and any(p.needs_gradient for p in self.method.corrections):
            key = "optimizer" if is_adamw else "momentum"
            raise ValueError(f"{self.method.name}'s correction assumes plain local SGD; remove train.{key}.")
        return self

    def require_training(self, what: str) -> None:
        if self.analysis:
            raise InputError(f"{what} is for jobs that train, and this one has [analysis]. Just run it.")

    def with_plug_ins(self, allow: Sequence[str] | None = None, folder: Path | None = None) -> Job:
        """With the code of the method's own parts, and the checks that need it.

        Whoever runs a job of their own allows all that it names, from beside its file.
        """
        if self.method.is_loaded:
            return self
        parts = imported_parts(self.method, self.to_allow if allow is None else allow, folder or self.folder)
        checked = self._checked(self.to_table(), f"With {', '.join(parts)}", parts)
        return self.with_value("method", checked.method)

    def with_overrides(self, overrides: Sequence[str]) -> Job:
        job = Job.from_table(overridden(self.to_table(), overrides), self.folder)
        return job.with_defaults(self.defaults)

    def with_model(self, name: str, *, trial: bool = False) -> Job:
        """With the model that `auto` stands for.

        A trial has a seed of its own: from the same weights, its first sum of gradients and the run's would
        differ by just the validation rows.
        """
        table = self.to_table()
        named = self._checked(table | {"model": table["model"] | {"name": name}}, f"auto has taken {name}")
        seed = {"seed": seed_for(self.seed, "trial")} if trial else {}
        return self.model_copy(update={"model": named.model, **seed})

    def without(self, sites: Sequence[str]) -> Job:
        """As it trains without these sites: from other weights, as a trial, unless some are frozen."""
        is_fresh = sites and self.model.freeze == "none"
        return self.model_copy(update={"seed": seed_for(self.seed, "without", *sites)}) if is_fresh else self

    @property
    def defaults(self) -> dict[str, Any]:
        return dict(self._defaults)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Job:
        """With other meanings, by SECTION.KEY, for keys that are left out: those that its run began with.

        They change neither its hash nor its fingerprint.
        """
        job = self.model_copy()
        job._defaults = self._defaults | dict(defaults)
        for path, value in defaults.items():
            name, _, key = path.partition(".")
            beside = {"name": job.model.name} if name == "model" else {}
            checked = getattr(self._checked({name: beside | {key: value}}, "The run's defaults"), name)
            if key not in (section := getattr(job, name)).model_fields_set:
                job = job.with_value(name, section.with_value(key, getattr(checked, key)))
        return job

    @property
    def hides_rare_names(self) -> bool:
        """Under the guard, and in a simulation that only leaves out its noise to train as published."""
        is_default = "guard" not in self.privacy.model_fields_set
        return self.privacy.guard or (is_default and not is_released(self.defaults))

    @property
    def trains_as_published(self) -> bool:
        """Whether a frozen backbone keeps its dropout, as it does under a paper's method in plain PyTorch."""
        return self.method.name not in ("auto", "summed") and not self.model.hub

    @property
    def folder(self) -> Path:
        """Where relative paths start, and where a model's module is looked for."""
        return self._folder

    @property
    def secure(self) -> bool:
        return bool(self.privacy.secure_aggregation) and not self.method.loop.is_reference

    def to_table(self) -> dict[str, Any]:
        """The keys that were given, with paths made absolute."""
        table = self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        if "attack" in table.get("simulation", {}):
            table["simulation"]["attack"] = self.simulation.attack.model_dump(mode="json", exclude_none=True)
        return table | {"method": self.method.given()}

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_table())

    def to_wire(self) -> str:
        """What a site gets, and accepts by its hash: no path of the server's, and no [simulation]."""
        table = {
            key: value for key, value in self.to_table().items() if key not in ("simulation", *OPERATIONAL)
        }
        data = {key: value for key, value in table.get("data", {}).items() if key not in ("source", "test")}
        table["data"] = data | ({"holdout": 0.0} if self.has_test else {})
        table["model"] = {key: value for key, value in table.get("model", {}).items() if key != "weights"}
        # Neither the order of the keys nor how an editor composes accents may change the hash.
        table = json.loads(unicodedata.normalize("NFC", json.dumps(table, ensure_ascii=False)))
        return tomli_w.dumps(json.loads(json.dumps(table, sort_keys=True)))

    @property
    def hash(self) -> str:
        return job_hash(self.to_wire())

    def fingerprint(self, without: Collection[str], **beside: str) -> str:
        """The same for two jobs that mean the same, but for the top-level keys `without`."""
        table = {key: value for key, value in self.chosen().items() if key not in without}
        # Here a key that is given binds a preset or auto, even at its default value.
        table |= {"method": {"tolerate": 0} | self.method.given(), "train": self.train.given()} | beside
        if self.method.plug_ins:  # an edit makes it another method
            table["code"] = source_digest(self.method, self.folder)
        return job_hash(json.dumps(table, sort_keys=True))


def _homes() -> dict[str, str]:
    """Where each key belongs."""
    sections: dict[str, list[str]] = {}
    for name, section in SECTIONS.items():
        for key in section.model_fields:
            sections.setdefault(key, []).append(f"[{name}]")
    top = {key: "at the top, above every [section]" for key in Job.model_fields if key not in SECTIONS}
    return {key: f"under {' or '.join(names)}" for key, names in sections.items()} | top


def job_hash(wire: str) -> str:
    return hashlib.sha256(wire.encode()).hexdigest()[:32]


def offer_hash(wire: str, model: str) -> str:
    """What a site's operator approves: a job, or with a finished `model`'s digest the scoring of that."""
    return job_hash(f"evaluate {model}\n{wire}" if model else wire)
