"""From a job and some connected sites to a run that can start: census, model, plan and members."""

from __future__ import annotations

import json
import logging
import math
from collections import deque
from collections.abc import Callable, Collection, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch

from unskew.data.raw import RawData
from unskew.data.read import read_test
from unskew.data.schema import Schema
from unskew.data.spec import BUILT_IN
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.settle import check_cohort, settle
from unskew.kits.kit import Kit
from unskew.models.checks.size import TO_SIMULATE, TO_TRAIN
from unskew.models.features import flat_model
from unskew.models.flat import FlatModel, pick_device
from unskew.models.hub.network import PROBED
from unskew.protos.requests import Brief, Hello, stage_of
from unskew.server.run.census import Census, take_census
from unskew.server.run.exchange import Again, DirectCalls, GridExchange
from unskew.server.run.folder import RunFolder
from unskew.server.run.members import Members
from unskew.server.run.model import starting_model
from unskew.server.run.refit import head_of
from unskew.server.transport.grid import SiteGrid
from unskew.strategies.plan import Plan
from unskew.strategies.rounds.aggregate import AttackHook
from unskew.strategies.state import Facts
from unskew.trained.warm_start import starting_rules, starting_schema

log = logging.getLogger(__name__)

Publish = Callable[[Path, dict[str, Any]], None]  # gets the run folder and the result, before result.json


@dataclass(frozen=True)
class Environment:
    """Where a job runs. Only a simulation has `direct_calls`, `attack`, `attackers` and `honest_share`."""

    grid: SiteGrid
    kit: Kit
    test: RawData | None
    expected: Callable[[], tuple[str, ...]]  # the sites to wait for
    barred: Callable[[], frozenset[str]] = frozenset
    device: str = "auto"
    long_lived: bool = True  # whether a site's process lives from one message to the next
    in_process: bool = False  # whether the sites and their kits end with this process
    direct_calls: DirectCalls | None = None
    attack: AttackHook | None = None
    attackers: frozenset[str] = field(default_factory=frozenset)
    honest_share: float = 1.0  # of the rows
    breaches: deque[tuple[str, str]] = field(default_factory=deque)  # site and cause, outside any reply
    warned: Collection[str] = ()  # of the model, before the sites joined
    allow: Sequence[str] = ()  # a standing server's `--allow`, which may say where it has a hub's model
    publish: Publish = lambda folder, result: None
    watch_trial: Callable[[dict[str, Any]], None] = lambda line: (
        None
    )  # its metrics, with the model as `trial`


@dataclass(frozen=True)
class Setup:
    job: Job  # with the edition that the sites were told, and the model that `auto` has taken
    test: RawData | None
    census: Census
    plan: Plan
    model: FlatModel
    members: Members
    fresh: bool  # whether the census was taken just now


@dataclass(frozen=True)
class Counted:
    """What all the models of a run have in common."""

    job: Job  # as the sites were told it
    test: RawData | None
    census: Census
    hello: Hello
    links: dict[str, Any]
    kept: MutableMapping[str, bytes]
    fresh: bool


@dataclass(frozen=True)
class Pick:
    """What the model `auto` stands for."""

    model: str
    trial: bool = False  # whether the validation rows stay out of training
    reasons: tuple[str, ...] = ()  # none while it is only being tried


def count(
    job: Job, env: Environment, exchange: GridExchange, folder: RunFolder, kept: MutableMapping[str, bytes]
) -> Counted:
    """`kept` holds the census for later starts."""
    fresh, test = "census" not in kept, env.test
    if fresh:
        _set_terms(env.grid, job, rules_matter=folder.started or bool(starting_rules(job.model)))
        sites = exchange.presence.wait_for_any(job.federation.sites, env.expected)
        if job.data.rules > 1 and any(env.grid.outdated.get(site) for site in sites):
            log.info("A site runs unskew 0.1, so everyone reads files by that version's rules.")
            job = job.under(replace(job.edition, reading=1))
            folder.note(edition=vars(job.edition))
            test = read_test(job.data, allow=[job.data.test or ""]) if job.has_test else None
    # Where a site of 0.1 could take part, none is named, so that its greeting still holds once it upgrades.
    edition = vars(job.edition) if job.data.rules > 1 or job.needs_newer() else None
    hello = Hello(run=folder.mark["id"], job=job.to_wire(), edition=edition)
    census = _count(job, exchange, sites, hello, kept) if fresh else _recall(kept["census"])
    _set_terms(env.grid, job, rules_matter=not _is_arrays(job, census.schema))
    return Counted(job, test, census, hello, _links(job, env, folder, fresh), kept, fresh)


def set_up(
    counted: Counted, pick: Pick | None, env: Environment, exchange: GridExchange, folder: RunFolder
) -> Setup:
    job = counted.job.with_model(pick.model, trial=pick.trial) if pick else counted.job
    census, schema, kept = counted.census, counted.census.schema, counted.kept
    device, copies = pick_device(env.device), TO_SIMULATE if env.in_process else TO_TRAIN
    module = starting_model(job, schema, device, copies, env.warned, env.allow)
    model = flat_model(module, job.model, schema, device, as_released=not job.needs_newer())
    check_cohort(job, max(len(census.sites), job.federation.quorum or 0))
    rows = math.ceil(census.rows * (1 - job.data.validation)) if pick and pick.trial else census.rows
    plan = _plan(job, replace(census, rows=rows), model, counted.links)
    plan = replace(plan, reasons=(*pick.reasons, *plan.reasons)) if pick else plan
    if plan.sync_batchnorm and not env.long_lived:
        raise InputError(
            "BatchNorm across sites needs a process that lives between messages, which Flower's runtime does"
            ' not give. Use `unskew serve`, or model.norm = "group".'
        )
    if "census" not in kept:
        kept["census"] = json.dumps(
            {"schema": schema.to_json(), "sites": census.sites, "rows": census.rows}
        ).encode()
    fixed = {name: tensor.cpu().contiguous().clone() for name, tensor in model.fixed().items()}
    folder.check_model(
        plan.facts.n_params, plan.facts.n_buffers, {k: t for k, t in fixed.items() if k != PROBED}
    )
    brief = Brief(
        schema=schema.to_json(),
        facts=plan.facts.to_json(),
        fixed=safetensors.torch.save(fixed) if fixed else b"",
        model=pick.model if pick else None,
        trial=(pick and pick.trial) or None,
    )
    exchange.stage = stage_of(job.model.name, trial=bool(brief.trial))
    members = Members(exchange, plan, census, counted.hello, brief, kept)
    return Setup(job, counted.test, census, plan, model, members, counted.fresh)


def _set_terms(grid: SiteGrid, job: Job, *, rules_matter: bool) -> None:
    grid.reading = job.data.rules
    reads_otherwise = rules_matter and job.data.rules > 1
    grid.refuse_outdated(job.needs_newer() or ("its rules for reading files" if reads_otherwise else ""))


def _is_arrays(job: Job, schema: Schema) -> bool:
    """Image files would have been resized to `data.image_size`."""
    resized = schema.kind == "image" and schema.input_shape[1:] == (job.data.image_size,) * 2
    return job.data.source in BUILT_IN or not (schema.kind == "table" or resized)


def _count(
    job: Job, exchange: GridExchange, sites: list[str], hello: Hello, kept: MutableMapping[str, bytes]
) -> Census:
    if job.needs_newer():  # a site of 0.1 would take the number for a part of the run's identity
        hello = hello.model_copy(update={"sites": len(sites)})
    least = exchange.needed(job.federation.sites or len(sites)) if job.guarantee else 1
    while True:
        try:
            census = take_census(exchange, sites, hello, kept, least)
        except Again:
            continue
        return replace(census, schema=starting_schema(job.model, census.schema))


def _recall(stored: bytes) -> Census:
    values = json.loads(stored)
    return Census(Schema.from_json(values["schema"]), values["sites"], values["rows"])


def _links(job: Job, env: Environment, folder: RunFolder, fresh: bool) -> dict[str, Any]:
    """The facts that a restart could change, as the run began with them. So a masked run stays masked."""
    if fresh and not folder.has_checkpoint:
        links = {"small_quorum": (job.federation.quorum or 3) < 3, "long_lived": env.long_lived}
        folder.note(links=links if job.needs_newer() else {})
    return dict(folder.mark.get("links", {}))


def _plan(job: Job, census: Census, model: FlatModel, links: dict[str, Any]) -> Plan:
    params, buffers = model.read()
    schema, norm = census.schema, bool(model.norms)
    facts = Facts(
        len(census.sites),
        census.rows,
        len(schema.classes) or 1,
        schema.counts,
        len(params),
        len(buffers),
        norm,
    )
    try:
        can_refit = not schema.target and bool(head_of(model, facts.n_classes))
    except InputError:
        if job.method.refit:
            raise
        can_refit = False
    if job.needs_newer():
        facts = replace(facts, convolves=any(len(shape) > 2 for shape in model.shapes))
        columns = schema.kind == "table" and not schema.text
        facts = replace(facts, is_table=columns and schema.task != "custom")
    facts = replace(facts, charged=schema.charged or ())
    return settle(job, replace(facts, classes_per_site=schema.classes_per_site, can_refit=can_refit, **links))
