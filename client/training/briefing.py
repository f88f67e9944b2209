"""What a site derives from the server's brief: the schema, the plan and the model."""

from __future__ import annotations

import math
from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import cached_property

import safetensors.torch
from torch import Tensor

from unskew.client.policy import Policy
from unskew.client.training.words import Words
from unskew.data.names import name_key
from unskew.data.schema import Schema
from unskew.errors import InputError
from unskew.job import Job
from unskew.models.build import build_model
from unskew.models.checks.size import TO_TRAIN
from unskew.models.features import HeadModel, flat_model
from unskew.models.flat import FlatModel, pick_device
from unskew.strategies.parts.loops import Summed
from unskew.strategies.plan import Plan
from unskew.strategies.rounds.downlink import ModelCopy
from unskew.sums.query import TrainingContext, stage_of
from unskew.tasks import task_of
from unskew.tasks.own import OwnCode

TEXT_INPUTS = 500  # and for any other sample whose shape is unknown
PER_SOURCE = 4
TRIALS = (None, "linear", "mlp")  # for which a site can be briefed at once. Trees are tried as the run's own


def key_for(name: str, trial: str | None) -> str:
    """In a site's store, of what it keeps for each model."""
    return stage_of(trial, trial=True) + name if trial else name


def keys_for(*names: str) -> list[str]:
    return [key_for(name, trial) for name in names for trial in TRIALS]


@dataclass(frozen=True)
class Briefing(TrainingContext):
    """The same at every site, so simulated sites share one, and take turns with its model."""

    fresh: tuple[Tensor, Tensor]  # the vectors of the model as it was built
    copy: ModelCopy  # of the global model, which summed steps move
    words: Words | None = None  # where the samples do not show it

    @property
    def inputs(self) -> int:
        """About how many numbers a row is to the weights that train."""
        width = math.prod(self.schema.input_shape)
        if self.model.is_dense:
            read = self.model.shapes[0][1]
        else:
            read = width if width > 1 or self.schema.columns else TEXT_INPUTS
        return max(1, min(read, width - self._repeated)) if self._repeated else read

    @cached_property
    def _repeated(self) -> int:
        """Derived inputs beyond a few for each column that they read. They make a row no harder to find."""
        data = self.job.data
        derived = set(map(name_key, data.derive))
        width = sum(column.width for column in self.schema.columns if name_key(column.name) in derived)
        read = (data.sources_of(derived) - derived) | {name_key(n) for n in data.derive if data.replaces(n)}
        return max(0, width - PER_SOURCE * len(read))

    @classmethod
    def build(
        cls,
        job: Job,
        schema: Schema,
        plan: Plan,
        store: MutableMapping[str, bytes],
        policy: Policy,
        own: FlatModel | None = None,
        *,
        trial: bool,
    ) -> Briefing:
        policy.check_plan(plan)
        task = task_of(schema, OwnCode.of(job.model, policy.allow, policy.folder))
        model = own or _built(job, schema, plan, task.width, policy)
        params, buffers = (vector.cpu() for vector in model.read())
        if (len(params), len(buffers)) != (plan.facts.n_params, plan.facts.n_buffers):
            raise InputError(
                f"{job.model.name} has {len(params):,} trainable weights here and {plan.facts.n_params:,} at"
                " the server. Use the same model code, and the same versions of its libraries.",
                public="its model differs from the server's",
            )
        model.write_fixed(safetensors.torch.load(fixed) if (fixed := store["fixed"]) else {})
        copy = ModelCopy(store, len(params), key_for("model", job.model.name if trial else None))
        return cls(job, schema, task, plan, model, trial, (params, buffers), copy)


def _built(job: Job, schema: Schema, plan: Plan, width: int, policy: Policy) -> FlatModel:
    module = build_model(
        job.model,
        schema.input_shape,
        width,
        job.seed,
        allow=policy.allow,
        folder=policy.folder,
        dtype=schema.dtype,
        copies=TO_TRAIN,
    )
    options = {"mixed_precision": plan.train.mixed_precision, "as_published": job.trains_as_published}
    model = flat_model(module, job.model, schema, pick_device(policy.device), **options)
    if isinstance(model, HeadModel) and plan.method.loop.bounds_rows and job.model.is_factory:
        model.most_rows = 1  # or a backbone that mixes a batch's rows would let one row move many
    on_cpu = model.device.type == "cpu"
    is_flat_cnn = job.model.name == "cnn" and schema.kind == "image"
    model.channels_last = on_cpu and is_flat_cnn and isinstance(plan.method.loop, Summed)
    return model
