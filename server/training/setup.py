"""From a census to training that can start: the model, the plan and the brief."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch

from unskew.errors import InputError
from unskew.job import Job
from unskew.job.settle import check_cohort, fine_tuning, settle
from unskew.models.checks.size import TO_SIMULATE, TO_TRAIN
from unskew.models.features import flat_model
from unskew.models.flat import FlatModel, pick_device
from unskew.models.hub.network import PROBED
from unskew.protos.requests import Brief
from unskew.queries.disclosures import charges_beside_training
from unskew.server.run.census import Census
from unskew.server.run.folder import MARK, RunFolder
from unskew.server.run.run import Run
from unskew.server.training.model import starting_model
from unskew.server.training.refit import head_of
from unskew.strategies.plan import Plan
from unskew.strategies.state import Facts
from unskew.sums.query import TrainingContext
from unskew.tasks import task_of
from unskew.tasks.own import OwnCode

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pick:
    """What the model `auto` stands for; or the run's model, to be trained `without` some sites."""

    model: str
    trial: bool = False  # whether the validation rows stay out of training
    reasons: tuple[str, ...] = ()  # none while it is only being tried
    without: tuple[str, ...] = ()
    rows: int = 0  # that the other sites then have

    @property
    def is_aside(self) -> bool:
        """Whether it cannot become the run's model, and so goes unscored."""
        return self.trial or bool(self.without)


def set_up(run: Run, pick: Pick | None, folder: RunFolder) -> tuple[TrainingContext, Brief]:
    name, without = (pick.model, pick.without) if pick else (None, ())
    name = name if run.job.model.name == "auto" else None
    job = (run.job.with_model(name, trial=pick.trial) if pick and name else run.job).without(without)
    census, schema, env = run.census, run.census.schema, run.env
    device, copies = pick_device(env.device), TO_SIMULATE if env.in_process else TO_TRAIN
    module = env.net or starting_model(job, schema, device, copies, env.warned, env.allow)
    model = flat_model(module, job.model, schema, device, as_published=job.trains_as_published)
    check_cohort(job, max(len(census.sites), job.federation.quorum or 0))
    rows = math.ceil(census.rows * (1 - job.data.validation)) if pick and pick.trial else census.rows
    plan = _plan(job, replace(census, rows=(pick and pick.rows) or rows), model, _links(run))
    plan = replace(plan, reasons=(*pick.reasons, *plan.reasons)) if pick else plan
    sizes = plan.facts.n_params, plan.facts.n_buffers
    plan = _as_begun(plan, job, folder) if folder.has_checkpoint or not run.fresh else plan
    if plan.sync_batchnorm and not env.long_lived:
        raise InputError(
            "BatchNorm across sites needs a process that lives between messages, which Flower's runtime does"
            ' not give. Use `unskew serve`, or model.norm = "group".'
        )
    run.keep_census()
    fixed = {name: tensor.cpu().contiguous().clone() for name, tensor in model.fixed().items()}
    folder.check_model(*sizes, {key: tensor for key, tensor in fixed.items() if key != PROBED})
    folder.note(plan=plan.to_json(), model=job.model.name)
    brief = Brief(
        schema=schema.to_json(),
        facts=plan.facts.to_json(),
        terms=plan.terms,
        fixed=safetensors.torch.save(fixed) if fixed else b"",
        model=name,
        trial=(pick and pick.trial) or None,
        without=list(without) or None,
    )
    task = task_of(schema, OwnCode.of(job.model, job.model.to_allow, job.folder))
    return TrainingContext(job, schema, task, plan, model, bool(brief.trial), without=without), brief


def _as_begun(plan: Plan, job: Job, folder: RunFolder) -> Plan:
    """Whatever this version would choose, a run keeps its plan. Only how often it is scored may change."""
    try:
        begun = plan.updated(folder.mark.get("plan", {}))
    except (ValueError, TypeError):
        raise InputError(f"The plan in {folder.path / MARK} is damaged. Restore that file.") from None
    return replace(begun, evaluate_every=plan.evaluate_every) if job.evaluate_every else begun


def _links(run: Run) -> dict[str, Any]:
    """The facts that a restart could change, as the run began with them. So a masked run stays masked."""
    job, env, folder = run.job, run.env, run.folder
    if run.fresh and not folder.has_checkpoint:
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
    is_new = not (job.model.starts_warm or fine_tuning(job.model))
    if is_new and (facts.is_table or schema.input_shape != (1,)):
        facts = replace(facts, width=math.prod(schema.input_shape))
    facts = replace(facts, charged=(*(schema.charged or ()), *charges_beside_training(job)))
    return settle(job, replace(facts, classes_per_site=schema.classes_per_site, can_refit=can_refit, **links))
