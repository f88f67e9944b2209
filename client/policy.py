"""What a site's operator has agreed to. A site trusts no job, and no request, beyond this."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pydantic import Field, ValidationError

from unskew.base.settings import Settings
from unskew.base.text import listed, printable
from unskew.base.wording import counted
from unskew.client.doubts import counts_people, doubt_on_people, doubts
from unskew.client.ledger import Entry, Ledger, Unreadable, total
from unskew.client.singling_out import parts_people
from unskew.data.names import name_key
from unskew.data.spec import DataSpec, Text, Texts
from unskew.errors import InputError, Objection
from unskew.job import Job
from unskew.job.job import job_hash
from unskew.job.prospect import Prospect
from unskew.job.reading.mistakes import describe
from unskew.job.reading.overrides import read_table
from unskew.models.extras import require_extras
from unskew.models.spec import is_allowed

if TYPE_CHECKING:
    from unskew.data.raw import RawData
    from unskew.data.schema import Schema
    from unskew.data.tables.table import Table
    from unskew.strategies.plan import Plan

_USING_COLUMNS = (
    "use",
    "label",
    "time",
    "text",
    "files",
    "dates",
    "numeric",
    "categorical",
    "bounds",
    "group",
)


class Refusal(Objection):
    """A rule of the policy file forbids this. `public` names the rule to the server."""


class Rules(Settings):
    """A policy file: a site's standing rules, which hold whatever a job says."""

    masked: bool = Field(False, description="Send only shares of masked sums, never this site's own update.")
    guard: bool = Field(True, description="With false, also take jobs that set `privacy.guard = false`.")
    reruns: int = Field(20, ge=1, description="The most guarded jobs that may train on any one row.")
    min_sites: int | None = Field(
        None, ge=1, description="The fewest sites in a job and in any private sum. Default: 3 in a sum."
    )
    epsilon: float | None = Field(
        None,
        gt=0,
        description="The most that all jobs in the ledger may spend together. A job without"
        " `privacy.epsilon` is then refused.",
    )
    delta: float = Field(1e-4, gt=0, lt=1, description="With `epsilon`: the same limit for `privacy.delta`.")
    group: Text | None = Field(
        None,
        description="The budget is for each value of this column, so a job's unit must be that group."
        " Default: for each row.",
    )
    colluders: int = Field(1, ge=0, description="The least `privacy.colluders` that a job may have.")
    never: Texts = Field((), description="Columns that no job may use.")
    allow: Texts = Field(
        (),
        description="Code that a job may run and pretrained models that it may fetch, as `--allow` names it.",
    )
    approve: bool = Field(True, description="A standing site runs a job only after `unskew approve`.")
    ledger: Text = Field(
        "spent.json", description="Where the site records what it has spent, from this file."
    )

    @classmethod
    def load(cls, path: Path) -> Rules:
        if not path.is_file():
            raise InputError(f"The policy {path} is not a file. docs/reference/policy.md has an example.")
        try:
            rules = cls.model_validate(read_table(path))
        except ValidationError as error:
            raise InputError(describe(error, str(path), {})) from None
        ledger = path.absolute().parent / Path(rules.ledger).expanduser()
        return rules.model_copy(update={"ledger": str(ledger)})


@dataclass(frozen=True)
class Policy:
    accept: str | None = None  # the only job hash to run
    allow: tuple[str, ...] = ()  # module:factory names that may be run
    folder: Path = field(default_factory=Path.cwd)  # where such modules are looked for first
    min_sites: int = 3
    share_counts: bool = False
    share_score: bool = True
    device: str = "auto"
    rules: Rules = field(default_factory=Rules)
    file: Path | None = None  # of the rules
    unguarded: bool = False  # whether it takes jobs without the guard
    asks: bool = False  # whether a job with a `doubt` waits for `unskew approve`, and so is not refused

    def under(self, file: Path | None, min_sites: int | None = None) -> Policy:
        """With the rules of a policy file. Where it and `--min-sites` both speak, the stricter holds."""
        rules = Rules() if file is None else Rules.load(file)
        fewest = max(filter(None, [min_sites, rules.min_sites]), default=self.min_sites)
        if rules.masked and fewest < 2:
            raise InputError(f"{file}: a sum of one site hides nothing; with `masked`, raise `min_sites`.")
        unguarded = not rules.guard if "guard" in rules.model_fields_set else self.unguarded
        allow = (*self.allow, *rules.allow)
        return replace(self, allow=allow, unguarded=unguarded, min_sites=fewest, rules=rules, file=file)

    def admit(self, wire: str, defaults: Mapping[str, Any] | None = None) -> Job:
        """The job with its run's `defaults`, if it breaks no rule. More checks come with the data."""
        if self.accept is not None and job_hash(wire) != self.accept.strip().lower():
            raise InputError(
                f"The server's job has the hash {job_hash(wire)}, not the accepted {printable(self.accept)}."
                " Ask its operator for the job file, read `unskew explain` on it, and pass that hash.",
                public="it has not accepted this job",
            )
        job = Job.from_wire(wire, self.folder)
        if names := [name for name in job.to_allow if not is_allowed(name, self.allow)]:
            raise self._not_allowed(job, names)
        job = job.with_plug_ins(self.allow, self.folder)
        require_extras(job.model)
        if not (job.privacy.guard or self.unguarded):
            raise Refusal(
                "The job sets privacy.guard = false, so the server could rebuild this site's rows. To agree,"
                " start again with --unguarded, or set guard = false in the policy.",
                public="it takes only guarded jobs; remove privacy.guard, or have it join with --unguarded",
            )
        if "counts" in job.method.needs() and not self.share_counts:
            raise InputError(
                "The job has each site send its class counts in clear. To agree, start again with"
                " --share-counts.",
                public="it does not share its class counts",
            )
        self.check_job(job := job.with_defaults(defaults or {}))
        return job

    def _not_allowed(self, job: Job, names: list[str]) -> InputError:
        is_code, whose = names[0] in job.code, "method" if names[0] in job.method.plug_ins else "model"
        flags = " ".join(f"--allow {name}" for name in names)
        what = (
            f"is code, {names[0]}. Once you have read your copy of it"
            if is_code
            else f"is pretrained, {names[0]}. If this site may fetch it, or has a copy (NAME=FOLDER)"
        )
        return (Refusal if self.file else InputError)(
            f"The job's {whose} {what}, start again with {flags}, or list it under `allow` in the policy.",
            public=f"it does not allow the {whose}" + ("'s code (`allow`)" if is_code else " (`allow`)"),
        )

    def check_job(self, job: Job) -> None:
        for what, why in () if self.asks or self._has_accepted(job) else doubts(job):
            raise InputError(
                f"{why} Read `unskew explain` on the job, and start again with --accept {job.hash}.",
                public=f"it takes {what} only with --accept, or once its operator has approved",
            )
        for rule, problem in self.objections(job):
            raise self.refusal(rule, problem)

    def _has_accepted(self, job: Job) -> bool:
        return (self.accept or "").strip().lower() == job.hash

    def objections(self, job: Job) -> Iterator[tuple[str, str]]:
        """Each rule of the file that the job's text breaks, and how."""
        rules = self.rules
        if rules.masked and not Prospect(job).may_mask:
            yield (
                "masked",
                "the job would show this site's own updates; use auto, or privacy.secure_aggregation",
            )
        for key in _USING_COLUMNS:
            named = getattr(job.data, key, None) or ()
            used = [name for name in ([named] if isinstance(named, str) else named) if self._is_barred(name)]
            if used and not (key == "group" and name_key(used[0]) == name_key(rules.group or "")):
                yield "never", f"data.{key} names the column {listed(used)}"
        if read := [name for name in job.data.expression_columns if self._is_barred(name)]:
            yield "never", f"data.derive or data.where reads the column {listed(read)}"
        if read := [name for name in _subgroup_columns(job) if self._is_barred(name)]:
            yield "never", f"validation.subgroups names the column {listed(read)}"
        if self._may_rename(job) and self.accept is None and not self.asks:
            yield (
                "never" if rules.never else "group",
                "data.columns could give any column another name; accept this very job with --accept, or at"
                " a standing site with `approve`",
            )
        if (promise := job.guarantee) is None:
            if rules.epsilon is not None:
                yield "epsilon", "the job has no privacy.epsilon, or its method adds no noise"
            return
        if self.file and promise.colluders < rules.colluders:
            yield (
                "colluders",
                f"the job allows for {promise.colluders}; set privacy.colluders = {rules.colluders}",
            )
        if rules.group and Entry.of(job, "").cost(rules.group).epsilon == math.inf:
            yield "group", f'the job needs privacy.unit = "group" and data.group = {listed([rules.group])}'

    def doubt(self, job: Job) -> str:
        """What only a person can check of the job, unless one has accepted it."""
        found = [*(why for _, why in doubts(job)), doubt_on_people(job)]
        if self._may_rename(job):
            names = job.data.columns or ()
            found.append(
                "data.columns could give any column another name, and so get round this site's rule"
                f" `{'never' if self.rules.never else 'group'}`. Approve only if these are your file's"
                f" columns, in order: {listed(names, len(names))}."
            )
        return " ".join(filter(None, found)) if self.accept is None else ""

    def _may_rename(self, job: Job) -> bool:
        return bool(job.data.columns and (self.rules.never or self.rules.group))

    def check_budget(self, job: Job, receipt: str | None = None) -> None:
        """Whether the ledger has room for the job. The run with this `receipt` may have paid already."""
        if self.file and job.guarantee:
            with self._ledger() as ledger:
                others = [run for run in ledger.entries() if run.receipt != receipt]
            self._check_total([*others, Entry.of(job, "")])

    def pay(self, job: Job, receipt: str) -> None:
        """Before each release. The first charges the run, and the others find that it was."""
        if self.file:
            with self._ledger() as ledger:
                ledger.charge(Entry.of(job, receipt), self._check_total)

    def standing(self, job: Job, receipt: str | None = None, raw: RawData | None = None) -> str:
        """What `explain` adds for this site: its verdict on the job, and what it has left."""
        if self.file is None:
            return ""
        rules, lines = self.rules, [f"\n\nUnder this site's policy, {self.file}:"]
        with self._ledger() as ledger:
            runs = [run for run in ledger.entries() if run.receipt != receipt] if rules.epsilon else []
        if rules.epsilon:
            spent, each = total(runs, rules.group), f"value of {rules.group}" if rules.group else "row"
            lines.append(
                f"For each {each}, {counted(len(runs), 'other run')} spent ε = {spent.epsilon:g} of"
                f" {rules.epsilon:g} and δ = {spent.delta:.3g} of {rules.delta:g}. Left:"
                f" ε = {max(0.0, rules.epsilon - spent.epsilon):g}."
            )
        try:
            replace(self, asks=self.asks or not self._may_rename(job)).admit(job.to_wire(), job.defaults)
            self.check_budget(job, receipt)
            if raw is not None:
                self.check_data(job, raw)
        except InputError as error:
            return "\n  - ".join([*lines, f"This site refuses the job. {error}"])
        if rules.epsilon:
            cost = Entry.of(job, "").cost(rules.group).epsilon
            lines.append(
                f"This job costs ε = {cost:g}, and leaves ε = {rules.epsilon - spent.epsilon - cost:.3g}."
            )
        return "\n  - ".join([*lines, "The job's keys break no rule."])

    def _check_total(self, runs: list[Entry]) -> None:
        rules = self.rules
        if rules.epsilon is None:
            return
        if (cost := total(runs, rules.group)).epsilon == math.inf:
            raise self.refusal(
                "group", "the ledger has runs that protected another unit, so the total has no bound"
            )
        for rule, spent, most in (
            ("epsilon", cost.epsilon, rules.epsilon),
            ("delta", cost.delta, rules.delta),
        ):
            if spent > most * (1 + 1e-12):
                raise self.refusal(
                    rule, f"the job would bring the total {rule} to {spent:.4g}, over {most:g}"
                )

    @contextmanager
    def _ledger(self) -> Iterator[Ledger]:
        try:
            yield Ledger(Path(self.rules.ledger))
        except Unreadable as fault:
            raise Refusal(
                f"Refused by the rule `ledger` in {self.file}: {self.rules.ledger} {fault}, so what this"
                " site has spent is unknown. Restore it from a backup; an empty one would forget what has"
                " left the site.",
                public=f"its policy's rule `ledger` refuses the job: the ledger {fault}",
            ) from None

    def check_data(self, job: Job, raw: RawData) -> None:
        """A job uses every column that it does not set aside, and the other sites vote on which are IDs."""
        self.check_people(job, raw)
        if raw.kind != "table":
            return
        self.check_subgroups(job, table := cast("Table", raw))
        former = {name_key(name): old for name, old in table.stored.history.former.items()}
        read = [
            *table.features,
            table.label,
            *job.data.target_columns,
            job.data.text,
            *job.data.files,
            *job.data.expression_columns,
        ]
        names = dict.fromkeys(filter(None, read))
        if used := [n for n in names if self._is_barred(n) or self._is_barred(former.get(name_key(n), n))]:
            if table.label in used and not job.data.label:
                raise self.refusal("never", f"the job would take {listed([table.label])} for the label")
            raise self.refusal("never", f"the job would use {listed(used)}; list that in data.ignore")

    def check_people(self, job: Job, raw: RawData) -> None:
        """The guard counts people, and a job could have it take each of a patient's visits for another."""
        is_read = self._has_accepted(job) or (self.asks and (self.rules.approve or doubt_on_people(job)))
        if counts_people(job) and not is_read and (how := parts_people(job.data, raw)):
            raise InputError(
                f"{raw.name}: {how}, so the guard might count one person's rows as several people. If each"
                f" row is another person, start again with --accept {job.hash}.",
                public="the job may part one person's rows; see data.group, or have it accept the job",
            )

    def check_subgroups(self, job: Job, raw: RawData) -> None:
        """By the names that the columns had before the site's data file renamed them, too."""
        former = cast("Table", raw).stored.history.former if raw.kind == "table" else {}
        named = set(map(name_key, _subgroup_columns(job)))
        if used := [name for name, old in former.items() if name_key(name) in named and self._is_barred(old)]:
            raise self.refusal("never", f"validation.subgroups names the column {listed(used)}")

    def check_model(self, schema: Schema, reading: DataSpec) -> None:
        """A finished model uses the columns that it was trained on, and those that `reading` names."""
        named = [getattr(reading, key, None) or () for key in _USING_COLUMNS if key != "group"]
        names = [name for each in named for name in ([each] if isinstance(each, str) else each)]
        names += reading.expression_columns
        if used := [name for name in (*names, *(c.name for c in schema.columns)) if self._is_barred(name)]:
            raise self.refusal("never", f"the model uses {listed(used)}")

    def check_sites(self, sites: int) -> None:
        """On the server's word. Each private sum is held to `min_sites` by its signed roster."""
        if sites < (fewest := self.rules.min_sites or 0):
            raise self.refusal("min_sites", f"the job has {sites} sites, and this one needs {fewest}")

    def check_census(self, job: Job, sites: int) -> None:
        """On the server's word too, since a private job is charged before the first roster is signed."""
        is_certain = job.guarantee or not job.data.classes or "totals" in job.method.needs()
        if is_certain and sites < self.min_sites:
            problem = f"the job has {counted(sites, 'site')}, and its private sums need {self.min_sites}"
            problem += "; two are enough when both pass `join --min-sites 2`" * (sites == 2)
            raise InputError(f"Refused, since {problem}.", public=problem)

    def check_plan(self, plan: Plan) -> None:
        """What the job left open is now settled, and every request of training is held to this plan."""
        self.check_sites(plan.facts.sites)
        if self.rules.masked and not plan.secure:
            raise self.refusal("masked", "the run has no masks, since it has too few sites")

    def refusal(self, rule: str, problem: str) -> Refusal:
        return Refusal(
            f"Refused by the rule `{rule}` in {self.file}: {problem}.",
            public=f"its policy's rule `{rule}` refuses the job: {problem}",
        )

    def _is_barred(self, column: str) -> bool:
        return name_key(column) in map(name_key, self.rules.never)


def _subgroup_columns(job: Job) -> tuple[str, ...]:
    return job.validation.columns if job.validation else ()
