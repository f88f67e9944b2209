"""The page on which a site's officer decides: the same in the console and in `unskew approve`."""

from __future__ import annotations

import hashlib
import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from unskew.base.text import listed, printable
from unskew.base.wording import counted
from unskew.client.policy import Policy
from unskew.client.standing import changes
from unskew.client.standing.approvals import Approval, Approvals, Pending
from unskew.client.standing.holdings import Use, use_by
from unskew.client.standing.plain_words import Asked, asked_by
from unskew.client.standing.records import SpentBudget
from unskew.client.standing.setup import Setup
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.prospect import Prospect
from unskew.protos.parcels import id_of
from unskew.queries.disclosures import ColumnUse

WIDTH = 100


@dataclass(frozen=True)
class Section:
    heading: str
    points: tuple[str, ...]
    quote: tuple[str, ...] = ()  # the submitter's own paragraphs
    has_leads: bool = False  # whether each point begins with what or who, and a colon


@dataclass(frozen=True)
class Page:
    """Of one run, or of those runs of a comparison that are alike in what they expose."""

    runs: tuple[Pending, ...]
    title: str
    warnings: tuple[str, ...]
    sections: tuple[Section, ...]
    details: tuple[str, ...]  # what `explain` prints, for each run
    answer: Approval | None  # the last that was given

    @property
    def digest(self) -> str:
        """Changes with anything that the page says or that an answer to it would cover."""
        runs = [run.model_dump(mode="json", exclude={"place", "waits"}) for run in self.runs]
        return hashlib.sha256(repr((runs, replace(self, runs=()))).encode()).hexdigest()

    def text(self, *, details: bool = False) -> str:
        first = self.runs[0]
        lines = [*textwrap.wrap(self.title, WIDTH, initial_indent="# ", subsequent_indent="# ")]
        for run in self.runs:
            lines += [
                f"Job {run.key}" + (first.operator and f", from {first.operator}"),
                f"Job hash: {run.hash}",
            ]
        lines += [f"\nWARNING: {warning}" for warning in self.warnings]
        for section in self.sections:
            lines += ["", section.heading]
            lines += [_wrapped(point, "  - ", "    ") for point in section.points]
            lines += [_wrapped(paragraph, "    > ", "    > ") for paragraph in section.quote]
        return "\n".join([*lines, *(f"\nIn detail\n{each}" for each in self.details if details)])


def _wrapped(text: str, first: str, rest: str) -> str:
    return textwrap.fill(text, WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


def grouped(runs: Sequence[Pending]) -> list[tuple[Pending, ...]]:
    """The runs for each page. Those on one differ at most in their seed and their method."""
    groups: dict[str, list[Pending]] = {}
    for run in runs:
        job = Job.from_wire(run.job)
        keys = {key: value for key, value in job.to_table().items() if key not in ("seed", "method", "train")}
        protection = Prospect(job, sites=len(run.sites)).may_mask, job.is_guarded, bool(job.guarantee)
        terms = id_of(run.key), run.operator, run.sites, run.model
        groups.setdefault(json.dumps([keys, protection, terms]), []).append(run)
    return [tuple(group) for group in groups.values()]


class Pages:
    """Draws pages from a site's folder, and reads its data once for each way of reading."""

    def __init__(self, out: Path) -> None:
        self._out, self._approvals, self._setup = out, Approvals(out), Setup.read(out)
        self._uses: dict[str, Use] = {}

    @cached_property
    def _policy(self) -> Policy:
        return self._setup.policy()

    def of(self, runs: Sequence[Pending]) -> Page:
        first, each = runs[0], [asked_by(run, self._setup, self._policy) for run in runs]
        return Page(
            tuple(runs),
            first.title,
            tuple(dict.fromkeys(printable(text, 4000) for run in runs for text in run.warnings)),
            tuple(self._sections(runs, each)),
            tuple("\n".join(printable(line, 100_000) for line in one.details().splitlines()) for one in each),
            self._approvals.approval(first.key, first.hash),
        )

    def _sections(self, runs: Sequence[Pending], each: Sequence[Asked]) -> Iterator[Section]:
        asked = each[0]
        yield _who_asks(runs, asked)
        if asked.takes_part:
            yield Section("Which of this site's data it uses", tuple(_data(asked, self._use(asked.job))))
        yield Section("What leaves this site", _of_all(one.leaves() for one in each), has_leads=True)
        yield Section("Who sees it", _of_all(one.seen_by() for one in each), has_leads=True)
        yield Section("What could still go wrong", _of_all(one.risks() for one in each))
        if asked.takes_part:
            yield Section("How it differs from the last approved job", tuple(self._changes(runs[0], asked)))
            yield Section("What it costs the privacy budget", tuple(self._cost(runs, asked.job)))

    def _use(self, job: Job) -> Use:
        if (key := f"{job.data!r} {job.analysis!r} {job.guarantee}") not in self._uses:
            self._uses[key] = use_by(job, self._setup.data, self._policy)
        return self._uses[key]

    def _changes(self, run: Pending, asked: Asked) -> Iterator[str]:
        answers, site = self._approvals.answers(), self._setup.site
        approved = (each for each in answers if each.job and not (each.refused or each.leaves_out(site)))
        if (last := next((each for each in approved if id_of(each.key) != id_of(run.key)), None)) is None:
            yield "There is none to compare it with."
            return
        day = last.time[:10]
        yield f"That was “{last.title}”, job {id_of(last.key)}, approved by {last.signer} on {day}."
        try:
            before = asked_by(last, self._setup, self._policy)
        except InputError:
            yield "This version of unskew cannot read that job, and so cannot compare the two."
            return
        found = [f"It comes from {run.operator}, not {last.operator}."] * (run.operator != last.operator)
        found += changes.between(before, self._use(before.job), asked, self._use(asked.job))
        yield from found or ["This one asks for the same again."]

    def _cost(self, runs: Sequence[Pending], job: Job) -> Iterator[str]:
        if job.guarantee is None:
            yield (
                "This job has no proven limit on what it reveals of one person. The budget counts only jobs"
                " that have one (differential privacy), so it stays as it is."
            )
            return
        spent = SpentBudget.under(self._policy)
        cost = spent.cost_of(job) * len(runs)
        yield (
            f"It costs ε = {cost:g}. Epsilon (ε) measures how much can be learnt of one person: less is"
            " safer, 1 to 8 is usual, and the costs of all jobs add up."
        )
        if self._policy.file is None:
            yield "This site keeps no account of them, since it was started without a policy."
            return
        has_begun = any(run.begun for run in runs)
        yield f"This site has spent ε = {spent.epsilon:g} so far{', with this job’s charges' * has_begun}."
        if spent.limit is None:
            yield "Its policy sets no limit."
        elif not has_begun and (left := spent.limit - spent.epsilon - cost) < -1e-9:
            yield f"Its limit is {spent.limit:g}, so it will refuse the runs that no longer fit."
        elif not has_begun:
            yield f"Its limit is {spent.limit:g}, of which {max(left, 0):.3g} would be left."


def _who_asks(runs: Sequence[Pending], asked: Asked) -> Section:
    who = runs[0].operator or "The coordinator"
    points = [asked.request(who), *asked.aim()]
    if len(runs) > 1:
        points.append(f"It does so {len(runs)} times, to compare methods. All that follows holds each time.")
    purpose = [
        printable(" ".join(line.split()), 4000) for line in asked.job.purpose.splitlines() if line.strip()
    ]
    points.append(
        f"The purpose, in the words of {who}, which unskew cannot check:"
        if purpose
        else f"The job gives no purpose. Ask {who} for one before you decide."
    )
    return Section("Who asks, and why", tuple(points), tuple(purpose))


def _of_all(runs: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(point for points in runs for point in points))


def _data(asked: Asked, use: Use) -> Iterator[str]:
    data = asked.job.data
    if use.fault:
        yield (
            f"As it stands, this site cannot take part with {use.name}: {use.fault}. So the rows and columns"
            " are not known here. Ask whoever runs this site before you decide."
        )
    else:
        people = (
            f"which belong to {use.people:,} people"
            if use.people < use.rows
            else "each taken to be one person"
        )
        rest = f" The other {use.dropped:,} are left out." * bool(use.dropped)
        yield f"{counted(use.rows, 'row')} of {use.name}, {people}.{rest}"
    if data.where:
        yield f"It takes only the rows where: {printable(data.where, len(data.where))}"
    for name, text in data.derive.items():
        yield f"It works out {printable(name)} for each row, as: {printable(text, len(text))}"
    if use.columns:
        yield from _columns(asked, use.columns, use.person)
    elif not use.fault:
        yield "Each is an image or another sample. The whole of it is used, with its label."


def _columns(asked: Asked, columns: ColumnUse, person: str | None) -> Iterator[str]:
    outcome, used = (listed(names, len(names)) for names in (columns.outcome, columns.used))
    doubtful, unused = (
        listed((name for name in names if name != person), len(names))
        for names in (columns.doubtful, columns.unused)
    )
    if outcome:
        yield f"The outcome: {outcome}."
    yield f"{asked.columns}: {used or 'no other'}."
    if files := asked.job.data.files:
        yield f"It also reads the whole of each file, such as a scan, that is named in {listed(files, 16)}."
    if person:
        yield f"To tell which rows are one person's, it reads {printable(person)}, whose values stay here."
    if doubtful:
        yield (
            f"Left out, as they look like names, IDs, dates or free text: {doubtful}. Only if most sites"
            " had a measurement or category of the same name would it be read as one here too; this site's"
            " rules can forbid even that."
        )
    if unused:
        yield f"Not used: {unused}."
