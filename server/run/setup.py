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
from unskew.data.schema import Schema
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
from unskew.server.run.folder import MARK, RunFolder
from unskew.server.run.members import Members
from unskew.server.run.model import starting_model
from unskew.server.run.refit import head_of
from unskew.server.transport.grid import SiteGrid
from unskew.strategies.plan import Plan
from unskew.strategies.rounds.aggregate import AttackHook
from unskew.strategies.state import Facts
from unskew.trained.warm_start import starting_schema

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
    job: Job  # with the model that `auto` has taken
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
    hello = Hello(run=folder.mark["id"], job=job.to_wire(), defaults=job.defaults)
    fresh = "census" not in kept
    census = _count(job, env, exchange, hello, kept) if fresh else _recall(kept["census"])
    return Counted(job, census, hello, _links(job, env, folder, fresh), kept, fresh)


def set_up(
    counted: Counted, pick: Pick | None, env: Environment, exchange: GridExchange, folder: RunFolder
) -> Setup:
    job = counted.job.with_model(pick.model, trial=pick.trial) if pick else counted.job
    census, schema, kept = counted.census, counted.census.schema, counted.kept
    device, copies = pick_device(env.device), TO_SIMULATE if env.in_process else TO_TRAIN
    module = starting_model(job, schema, device, copies, env.warned, env.allow)
    model = flat_model(module, job.model, schema, device, as_published=job.trains_as_published)
    check_cohort(job, max(len(census.sites), job.federation.quorum or 0))
    rows = math.ceil(census.rows * (1 - job.data.validation)) if pick and pick.trial else census.rows
    plan = _plan(job, replace(census, rows=rows), model, counted.links)
    plan = replace(plan, reasons=(*pick.reasons, *plan.reasons)) if pick else plan
    sizes = plan.facts.n_params, plan.facts.n_buffers
    plan = _as_begun(plan, job, folder) if folder.has_checkpoint or not counted.fresh else plan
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
    folder.check_model(*sizes, {key: tensor for key, tensor in fixed.items() if key != PROBED})
    folder.note(plan=plan.to_json(), model=job.model.name)
    brief = Brief(
        schema=schema.to_json(),
        facts=plan.facts.to_json(),
        terms=plan.terms,
        fixed=safetensors.torch.save(fixed) if fixed else b"",
        model=pick.model if pick else None,
        trial=(pick and pick.trial) or None,
    )
    exchange.stage = stage_of(job.model.name, trial=bool(brief.trial))
    members = Members(exchange, plan, census, counted.hello, brief, kept)
    return Setup(job, env.test, census, plan, model, members, counted.fresh)


def _as_begun(plan: Plan, job: Job, folder: RunFolder) -> Plan:
    """Whatever this version would choose, a run keeps its plan. Only how often it is scored may change."""
    try:
        begun = plan.updated(folder.mark.get("plan", {}))
    except (ValueError, TypeError):
        raise InputError(f"The plan in {folder.path / MARK} is damaged. Restore that file.") from None
    return replace(begun, evaluate_every=plan.evaluate_every) if job.evaluate_every else begun


def _count(
    job: Job, env: Environment, exchange: GridExchange, hello: Hello, kept: MutableMapping[str, bytes]
) -> Census:
    sites = exchange.presence.wait_for_any(job.federation.sites, env.expected)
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
        folder.note(links=links)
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
        can_refit = bool(schema.classes and head_of(model, facts.n_classes))
    except InputError:
        if job.method.refit:
            raise
        can_refit = False
    facts = replace(facts, convolves=any(len(shape) > 2 for shape in model.shapes))
    facts = replace(facts, is_table=schema.kind == "table" and not schema.text and schema.target.has_width)
    facts = replace(facts, charged=schema.charged or ())
    return settle(job, replace(facts, classes_per_site=schema.classes_per_site, can_refit=can_refit, **links))
