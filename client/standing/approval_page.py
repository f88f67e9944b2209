"""The page on which a site's officer decides: the same in the console and in `unskew approve`."""

from __future__ import annotations

import hashlib
import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from unskew.base.text import listed, printable
from unskew.base.wording import counted
from unskew.client.policy import Policy
from unskew.client.standing import changes, plain_words
from unskew.client.standing.approvals import Approval, Approvals, Pending
from unskew.client.standing.holdings import Use, use_by
from unskew.client.standing.plain_words import Asked
from unskew.client.standing.records import SpentBudget
from unskew.client.standing.setup import Setup
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.job import offer_hash
from unskew.job.prospect import Prospect
from unskew.protos.parcels import id_of
from unskew.queries import disclosures

WIDTH = 100


@dataclass(frozen=True)
class Section:
    heading: str
    points: tuple[str, ...]
    quote: tuple[str, ...] = ()  # the submitter's own paragraphs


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
        terms = (
            id_of(run.key),
            run.operator,
            run.sites,
            run.model,
            Prospect(job, sites=len(run.sites)).may_mask,
        )
        groups.setdefault(json.dumps([keys, *terms, bool(job.guarantee)]), []).append(run)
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
        first, each = runs[0], [self._asked(run) for run in runs]
        asked, use = each[0], self._use(each[0].job)
        unusual = dict.fromkeys(line for one in each for line in one.unusual)
        sees = [*plain_words.who_sees(asked), *(f"In this job the server also learns: {u}." for u in unusual)]
        sections = (
            _who_asks(runs, asked),
            Section("Which of this site's data it uses", tuple(_data(asked, use))),
            Section("What leaves this site", tuple(plain_words.what_leaves(asked))),
            Section("Who sees it", tuple(dict.fromkeys([*sees, *_sees_too(each)]))),
            Section("What could still go wrong", tuple(plain_words.risks(asked))),
            Section("How it differs from the last approved job", tuple(self._changes(first, asked, use))),
            Section("What it costs the privacy budget", tuple(self._cost(runs, asked.job))),
        )
        return Page(
            tuple(runs),
            first.title,
            tuple(dict.fromkeys(printable(text, 4000) for run in runs for text in run.warnings)),
            sections,
            tuple(map(self._details, runs, each)),
            self._approvals.approval(first.key, first.hash),
        )

    def _asked(self, run: Pending | Approval) -> Asked:
        if offer_hash(run.job, run.model) != run.hash:
            raise InputError(f"Job {run.key} can be shown once this site has heard from the server again.")
        job, setup = Job.from_wire(run.job, self._setup.folder), self._setup
        return Asked(job, run.sites, setup.site, self._policy, bool(run.model), setup.share_scores)

    def _use(self, job: Job) -> Use:
        if (key := f"{job.data!r} {job.guarantee}") not in self._uses:
            self._uses[key] = use_by(job, self._setup.data, self._policy)
        return self._uses[key]

    def _changes(self, run: Pending, asked: Asked, use: Use) -> Iterator[str]:
        approved = (each for each in self._approvals.answers() if each.job and not each.refused)
        if (last := next((each for each in approved if id_of(each.key) != id_of(run.key)), None)) is None:
            yield "There is none to compare it with."
            return
        day = last.time[:10]
        yield f"That was “{last.title}”, job {id_of(last.key)}, approved by {last.signer} on {day}."
        try:
            before = self._asked(last)
        except InputError:
            yield "This version of unskew cannot read that job, and so cannot compare the two."
            return
        found = [f"It comes from {run.operator}, not {last.operator}."] * (run.operator != last.operator)
        found += changes.between(before, self._use(before.job), asked, use)
        yield from found or ["This one asks for the same again."]

    def _cost(self, runs: Sequence[Pending], job: Job) -> Iterator[str]:
        if job.guarantee is None:
            yield (
                "Nothing is charged, because this job does not use differential privacy. That does not make"
                " it harmless: it has no proven limit on what it reveals."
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

    def _details(self, run: Pending, asked: Asked) -> str:
        page = (
            disclosures.evaluation_page(asked.job, run.hash, run.sites, max(2, self._policy.min_sites))
            if run.model
            else disclosures.page(asked.job, standing=True, sites=len(run.sites))
        )
        return "\n".join(printable(line, 100_000) for line in page.splitlines())


def _who_asks(runs: Sequence[Pending], asked: Asked) -> Section:
    who = runs[0].operator or "The coordinator"
    company = f"together with {asked.others}" if asked.others else "alone"
    if not asked.sites:
        company = "with others that the server has not yet named"
    points = [
        f"{who} asks this site, {asked.site}, to take part in a job {company}.",
        *plain_words.aim(asked),
    ]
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


def _sees_too(each: Sequence[Asked]) -> Iterator[str]:
    for asked in each[1:]:
        yield from plain_words.who_sees(asked)


def _data(asked: Asked, use: Use) -> Iterator[str]:
    data = asked.job.data
    for name, text in data.derive.items():
        yield f"It works out {printable(name)} for each row, as: {printable(text, len(text))}"
    if data.where:
        yield f"It takes only the rows where: {printable(data.where, len(data.where))}"
    if use.fault:
        yield (
            f"{use.name} could not be read for this job: {use.fault}. The rows and columns that it would"
            " use are not known, so ask whoever runs this site before you decide."
        )
        return
    people = f"of {use.people:,} people" if use.people < use.rows else "each taken to be one person"
    yield f"{counted(use.rows, 'row')} of {use.name}, {people}."
    if (columns := use.columns) is None:
        yield "Each is an image or another sample. The whole of it is used, with its label."
        return
    outcome, used, doubtful, unused = (listed(names, len(names)) for names in columns)
    yield from [f"The outcome: {outcome}."] * bool(outcome)
    if asked.scores_only:
        yield f"The columns that the model was trained on, from among: {used or 'none'}."
    else:
        yield f"{counted(len(columns.used), 'other column')}: {used or 'none'}."
    if doubtful:
        yield (
            f"Left out, as they look like names, IDs, dates or free text: {doubtful}. Such a column is used"
            " after all if most sites' files hold plain numbers or categories under its name."
        )
    if unused:
        yield f"Not used: {unused}."
