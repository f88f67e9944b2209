"""Who learns what from a job, derived from the queries that it asks and from what its parts declare."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from unskew.analyses.validation import measures
from unskew.base.text import listed, printable
from unskew.base.wording import joined
from unskew.data.names import name_key
from unskew.dp.charges import OWN_BUDGET
from unskew.job.epsilon import cautions
from unskew.job.job import Job
from unskew.job.prospect import Prospect
from unskew.job.reading.overrides import parse
from unskew.queries import QUERIES
from unskew.queries.census import ExactCensus, GuardedCensus, NoisyCensus
from unskew.strategies.auto.dp_sgd import pace
from unskew.sums.query import Disclosed, Query
from unskew.tasks.measures import MEASURES

if TYPE_CHECKING:
    from unskew.data.raw import RawData
    from unskew.data.tables.table import Table
    from unskew.strategies.plan import Plan

_LAYER_STATISTICS = "with BatchNorm, each site's mean and variance at every such layer, in every step"
_FETCHED = "from huggingface.co unless it has a copy, only with --allow; weights and settings, never code"
_UNLESS = (
    "each site's own updates instead, if the server starts with fewer than three sites or a quorum under 3;"
    " privacy.secure_aggregation = true rules that out"
)
_GUARDED = (
    "The guard: this site puts noise under every gradient and update, whatever the server asks.",
    "That is measured against known attacks (`unskew audit`), and is no proof. No differential privacy: it"
    " does not stop a server that forges requests, or hide whether a known person took part.",
)
_UNGUARDED = (
    "No guard: the server can rebuild rows from the sums, and the model's files can hold rare cells.",
    "No differential privacy: nothing limits what the sums and the model can show of a row.",
)


def listed_for(run: Prospect) -> list[type[Disclosed]]:
    """The census and the queries that the job asks, and that a site would answer."""
    known: list[type[Disclosed]] = [ExactCensus, GuardedCensus, NoisyCensus, *QUERIES.values()]
    asked = [each for each in known if each.is_asked(run)]
    return [each for each in asked if each.has_charge() or not run.job.guarantee]


def charges_beside_training(job: Job) -> list[str]:
    """Those of the job's queries that the budget must keep room for, as it does for the census."""
    queries = [each for each in listed_for(Prospect(job)) if issubclass(each, Query)] if job.guarantee else []
    return [query.charge() for query in queries if query.charge() not in OWN_BUDGET]


def to_server(job: Job, plan: Plan | None = None, *, sites: int = 0) -> list[str]:
    """Given no settled `plan`, the worst case over all that the job leaves open, among that many `sites`."""
    run, lines = Prospect(job, plan, sites), list[str]()
    for each in listed_for(run):
        is_noised = job.guarantee and issubclass(each, Query) and each.states_bound()
        lines += [f"with noise, {line}" if is_noised else line for line in each.lines(run)]
    if job.analysis:
        own = ["each site's own columns, with their types and units"]
        if job.analysis.name != "describe":
            own = ["which of the analysis's columns are wholly empty at a site of twenty people or more"]
        return list(dict.fromkeys([*lines, *own]))
    unsummed = ["when each site answers, and whether it refuses or cannot read its data"]
    return list(dict.fromkeys([*lines, *(unsummed if job.guarantee else _of_single_sites(run))]))


def _of_single_sites(run: Prospect) -> Iterator[str]:
    """What the server learns from replies that are no part of a sum."""
    job = run.job
    if not run.masked:
        shown = "mix of labels" if job.data.has_classes else "usual outcomes"
        yield _UNLESS if run.may_mask else f"each site's updates, from which its {shown} can be estimated"
    if job.data.classes or any("size" in method.needs() for method in run.methods):
        yield "each site's number of training rows"
    if job.model.train_embeddings:
        whose = "the sites' texts hold" if run.may_mask else "each site's texts hold"
        yield f"which words {whose} in each round, and their lengths, from the embeddings' updates"
    for method in run.methods:
        parts = [part for _, part in method.parts() if job.data.has_classes or not part.needs_classes]
        yield from (line for part in parts for line in part.discloses())
        if method.loop.shares_batch and run.batch_norm:
            yield "BatchNorm's running statistics, over all sites" if run.masked else _LAYER_STATISTICS
    if job.holds_back:
        main = MEASURES[job.data.task_name][0].title
        rows = "its held-back rows" + ", if they are twenty people's" * job.is_guarded
        level = "and whether the model's answers are too low or too high there"
        yield f"each site's {main} on {rows}, {level}, unless it declines with `join --no-score`"


def _columns(job: Job, raw: RawData | None) -> str:
    if raw is not None and raw.kind != "table":
        return f"every sample, of shape {list(raw.shape)}, and its label"
    if job.analysis and (raw is None or job.data.is_described):
        named = [*job.data.target_columns, *job.data.use]
        less = f" but {listed(job.data.ignore, len(job.data.ignore))}" * bool(job.data.ignore)
        every = f"every column{less}; IDs and free text are left out"
        return f"of a table, {listed(named, len(named)) or every}"
    if raw is not None:
        return _own_columns(job, cast("Table", raw))
    data, targets = job.data, job.data.target_columns
    label = (
        f"the label {listed(targets, len(targets))}"
        if targets
        else "the column named label, or else the last"
    )
    if data.text:
        return f"of a table, {label}, and the text in {listed([data.text])}; no other column"
    if data.files:
        beside = listed(data.use, len(data.use)) or "no other column"
        return f"of a table, {label}, the whole of each file in {listed(data.files, 16)}, and {beside}"
    unused = [*data.ignore, *filter(None, [data.group or None])]
    less = f" but {listed(unused, len(unused))}" if unused else ""
    named = [name for name in data.use or data.columns or () if name not in (*targets, *unused)]
    used = listed(named, len(named)) if named else f"every other column{less}"
    dates = f", and any dates but {listed(data.dates, len(data.dates))}," if data.dates else ""
    unused_kinds = f"IDs and free text{dates}" if dates else "IDs, dates and free text"
    return f"of a table, {label}, and {used}; {unused_kinds} are left out"


class ColumnUse(NamedTuple):
    """What a job does with each column of one site's table."""

    outcome: list[str]
    used: list[str]
    doubtful: list[str]  # they look like IDs, dates or free text here, and the other sites have a vote
    unused: list[str]


def _own_columns(job: Job, table: Table) -> str:
    outcome, used, *_ = columns_of(job, table)
    unused = [name for name in table.names if name not in (*outcome, *used)]
    return (
        f"the label {listed(outcome, len(outcome))}, and the columns {listed(used, len(used)) or '(none)'}"
        f"\nNot used: {listed(unused, len(unused)) or 'no column'}"
    )


def columns_of(job: Job, table: Table) -> ColumnUse:
    if job.guarantee:
        from unskew.dp.layout import set_aside

        home = [name for name in table.features if set_aside(name, job.data)]
    else:
        from unskew.data.raw import REASONS

        home = [name for name, role in table.roles.items() if role in REASONS]
    outcome = list(dict.fromkeys(filter(None, (*map(table.find, job.data.target_columns), table.label))))
    read = set(map(name_key, (*job.data.expression_columns, *job.data.files, job.data.text or "")))
    read |= set(map(name_key, job.validation.columns if job.validation else ()))
    read |= {name_key(name) for name in table.features if name not in home}
    used = [name for name in table.names if name_key(name) in read and name not in outcome]
    doubtful = [] if job.guarantee else [name for name in table.names if name in home and name not in used]
    return ColumnUse(
        outcome, used, doubtful, [n for n in table.names if n not in (*outcome, *used, *doubtful)]
    )


def to_sites(task: str = "classification", *, noised: bool = False, batch_norm: bool = True) -> list[str]:
    if noised:
        return [
            "the same noisy totals, with names; the global model of each round; and the final scores",
            "the names of the other sites",
        ]
    return [
        f"the pooled totals, with names; a {'class or ' * (task == 'classification')}category that one site"
        " alone holds shows about its count",
        *["the pooled events and time at risk, by interval of time"] * (task == "survival"),
        "the names of the other sites, the global model of each round, and the final scores",
        "the report's curves and tables over all scored rows, and which columns matter",
        *["where sites share a batch through BatchNorm, the batch's mean and variance at every such layer"]
        * batch_norm,
    ]


def analysis_to_sites(job: Job) -> list[str]:
    matrix = "a fit's coefficients at each step" + ", and with noise its information matrix" * bool(
        job.validation and job.validation.new_site
    )
    return [
        "the census's pooled totals, with names, and the names of the other sites",
        "which figures are withheld, and the result",
        *[matrix] * bool(job.analysis and job.analysis.is_fit),
    ]


def _protection(job: Job) -> list[str]:
    if job.analysis and not job.is_guarded:
        return ["Nothing: with privacy.guard = false, a figure may be that of one person."]
    if job.analysis:
        return [
            "Five people over all sites stand behind each figure, and this site checks the proof of that.",
            "WARNING: analysis.overlap lets its people differ from an earlier analysis's by one to four,"
            " who could then be found by subtraction."
            if job.analysis.overlap
            else "It is refused if its people differ from an earlier analysis's by one to four.",
            "Exact figures are not differential privacy: three analyses together may show a person.",
        ]
    if (promise := job.guarantee) is None:
        return [*(_GUARDED if job.is_guarded else _UNGUARDED), "A masked sum is not differential privacy."]
    epsilon, unit = (
        promise.epsilon,
        f"one {printable(job.data.group or '')}'s rows" if promise.unit == "group" else "one row",
    )
    sure = 100 * (1 + promise.delta * math.exp(-epsilon)) / (1 + math.exp(-epsilon))
    rate, steps = pace(job.method, promise, job.passes, job.rounds)
    plan = f"at most {steps:,} steps, each on a random {rate:.0%} of the {promise.unit}s"
    if "batch_size" in job.train.given():
        plan = f"steps on about {job.train.batch_size:,} random {promise.unit}s"
    return [
        f"Differential privacy, ε = {epsilon:g} and δ = {promise.delta:g}, for {unit} at this site.",
        "It covers all of the above together, and the model, whatever is later done with it.",
        f"Using or not using {unit} changes the chance of any outcome by a factor of at most"
        f" {math.exp(min(epsilon, 700)):.3g}, plus δ.",
        f"Someone who knows all other rows and starts at even odds guesses right at most"
        f" {min(sure, 100):.3g}% of the time.",
        *(
            ["A person with several rows is protected less; privacy.unit changes that."]
            * (promise.unit == "row")
        ),
        f"Training takes {plan}. It does not hide what is true of many rows.",
        *(f"Warning: {caution}" for caution in cautions(promise)),
    ]


def _trust(job: Job) -> list[str]:
    lines = ["the provisioner, who made the kits and could make up sites", "this site's own machine and code"]
    if (promise := job.guarantee) is None:
        return [*lines, "the server, to follow the protocol and to keep site kits off its machine"]
    return [
        *lines,
        f"all but {promise.colluders} of the other sites, to add their noise and keep it secret",
        "not the server: this site counts, clips and noises its own answers, whatever it is asked",
    ]


def page(job: Job, raw: RawData | None = None, *, standing: bool = False, sites: int = 0) -> str:
    """All that a job discloses among that many `sites`. With a site's own data, it names the columns."""
    method, sites = job.method, sites or job.federation.sites or 0
    recipe = ", ".join(f"{slot} {part.name}" for slot, part in method.parts())
    passes = f"{job.passes:g} passes" if job.passes else "the default number of passes"
    budget = passes if job.rounds is None else f"{job.rounds:,} rounds"
    if job.guarantee:
        recipe, budget = "DP-SGD on summed steps", "the steps below"
    elif method.name == "auto":
        recipe = "worst case; the census decides"
    others = to_sites(job.data.task_name, noised=bool(job.guarantee), batch_norm=Prospect(job).batch_norm)
    head = [f"Method:   {method.name} ({recipe})", f"Model:    {job.model.name}, for {budget}"]
    if job.analysis:
        head, others = [f"Analysis: {job.analysis.name}, which trains no network"], analysis_to_sites(job)
    if sites == 2:
        others.append("with two sites, this site's own totals and updates: the other subtracts its part")
    lines = [
        f"Job hash: {job.hash}",
        *head,
        f"Data:     {_columns(job, raw)}",
        *(f"          {key} = {printable(text, len(text))}" for key, text in job.data.expressions.items()),
        f"Keys set: {', '.join(_keys(parse(job.to_wire(), 'The job'))) or 'none'}",
        f"Code run at a site: {_code(job)}",
        *[f"Fetched by a site: {job.model.name}, {_FETCHED}"] * bool(job.model.hub),
        "",
        "No row leaves a site; sums over its rows do.",
        "The server learns:",
        *(f"  - {line}" for line in to_server(job, sites=sites)),
        *["  - with one site, every pooled figure is that site's own"] * (sites == 1),
        "The other sites learn:",
        *(f"  - {line}" for line in others),
        "",
        "What protects a row:",
        *(f"  - {line}" for line in _protection(job)),
        "Whom this site must trust:",
        *(f"  - {line}" for line in _trust(job)),
        *([] if standing else ["", f"To run this job and no other: unskew join --accept {job.hash} ..."]),
    ]
    return "\n".join(lines)


def _keys(table: Mapping[str, Any], section: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _keys(value, f"{section}{key}.")
        else:
            yield printable(f"{section}{key} = {json.dumps(value, ensure_ascii=False)}", 120)


def evaluation_page(job: Job, hash_: str, sites: Sequence[str], fewest: int) -> str:
    """The same, for scoring a finished model at a standing site that joins sums of `fewest` sites or more."""
    subgroups = job.validation.columns if job.validation else ()
    pooled = "the sites' pooled confusion matrix or errors, and score histograms"
    if 0 < len(sites) < fewest:  # on the server's word, so the page still says what more sites would mean
        pooled = f"nothing pooled while the job asks only {listed(sites)}; with {fewest} or more, {pooled}"
    else:
        pooled += ", as one masked sum"
    lines = [
        f"Job hash: {hash_}",
        f"Scores a finished {job.model.name} on all of this site's rows, and trains nothing.",
        "Data:     the label, and the columns that the model was trained on",
        *(f"          and for subgroups, {printable(name)}" for name in subgroups),
        f"Code run at a site: {_code(job)}",
        "",
        "The server learns:",
        f"  - {pooled}",
        *(f"  - {line}" for line in (measures.disclosures(job.validation) if job.validation else ())),
        "  - this site's own scores only if `approve` or `join` is given --share-scores; beside the pooled",
        "    ones, those also tell it about the other sites together",
        "",
        "No row leaves a site. Whoever submits the job chooses the model, and so what its errors show of the",
        "pooled rows. A masked sum is not differential privacy.",
    ]
    return "\n".join(lines)


def _code(job: Job) -> str:
    names = job.code
    return f"your copy of {joined(names)}, only with --allow" if names else "none beside unskew"
