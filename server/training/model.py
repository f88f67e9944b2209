"""The server's model: tried as soon as its input is known, and built with its starting weights."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from unskew.census.layout import InputLayout
from unskew.data.raw import RawData
from unskew.data.schema import Schema
from unskew.data.spec import BUILT_IN
from unskew.errors import InputError
from unskew.job import Job
from unskew.models.build import build_model
from unskew.models.checks.size import TO_TRAIN
from unskew.models.extras import require_extras
from unskew.models.factory import OtherWidth, imported_factory
from unskew.models.hub.files import locate
from unskew.models.hub.network import HubModel
from unskew.models.trial import try_model
from unskew.tasks import task_of
from unskew.tasks.own import OwnCode
from unskew.trained.warm_start import load_start

log = logging.getLogger(__name__)


def starting_model(
    job: Job,
    schema: Schema,
    device: torch.device,
    copies: int,
    warned: Collection[str],
    allow: Sequence[str] = (),
) -> nn.Module:
    """`copies` is as for `build_model`. Warnings in `warned` were given already.

    `allow` may give a folder for a hub's model, as NAME=FOLDER.
    """
    for warning in _tried(job, schema, device, copies):
        if warning not in warned:
            log.warning("%s", warning)
    module = _built(job, schema, copies, job.seed, allow)
    if isinstance(module, HubModel):
        log.info("The SHA-256 of %s, which every site must match, is %s.", job.model.name, module.sha256)
    load_start(module, job.model, partial(_built, job, schema, 0, job.seed + 1, allow))
    return module


def try_early(job: Job, test: RawData | None, device: torch.device, allow: Sequence[str] = ()) -> list[str]:
    """Before any site has joined, as far as the job and the test set tell. Returns the warnings it logs.

    A fault that may come from a wrong guess at the sites' data is only a warning.
    """
    if job.model.is_factory:
        with imported_factory(job.model.name, [job.model.name], job.folder):
            pass
    require_extras(job.model)
    OwnCode.of(job.model, job.model.to_allow, job.folder)
    if job.model.hub:
        locate(job.model, (*allow, *job.model.to_allow), job.folder)
    if (schema := _foreseen(job, test)) is None:
        return []
    try:
        warnings = _tried(job, schema, device, TO_TRAIN)
        if not job.model.is_factory:
            _built(job, schema, TO_TRAIN, job.seed, allow)
    except InputError as error:
        knows_shape = test is not None and (
            test.kind != "images" or "image_size" in job.data.model_fields_set
        )
        knows_classes = job.data.classes or (job.data.test or job.data.source) in BUILT_IN
        if knows_shape and (knows_classes or not isinstance(error, OtherWidth)):
            raise
        warnings = [
            f"{error} Unless the sites' data has another shape or other classes, that will stop the run."
        ]
    for warning in warnings:
        log.warning("%s", warning)
    return warnings


def _foreseen(job: Job, test: RawData | None) -> Schema | None:
    """Only the census settles a table's width or a task's targets. An earlier run brings its own schema."""
    given = (3, job.data.image_size, job.data.image_size) if "image_size" in job.data.model_fields_set else ()
    shape = given if test is None else test.shape
    if not shape or not job.data.has_classes or (job.model.weights and Path(job.model.weights).is_dir()):
        return None
    n_classes = max(2, len(job.data.classes or (test.class_counts() if test is not None else ())))
    classes, dtype = tuple(map(str, range(n_classes))), None if test is None else test.dtype
    return Schema(kind=InputLayout(shape).kind, classes=classes, input_shape=shape, dtype=dtype)


def _built(job: Job, schema: Schema, copies: int, seed: int, allow: Sequence[str] = ()) -> nn.Module:
    shape, width, allow = schema.input_shape, task_of(schema).width, (*allow, *job.model.to_allow)
    return build_model(
        job.model, shape, width, seed, allow=allow, folder=job.folder, dtype=schema.dtype, copies=copies
    )


def _tried(job: Job, schema: Schema, device: torch.device, copies: int) -> list[str]:
    if not job.model.is_factory or job.model.step or job.rounds == 0:  # which never trains it
        return []
    build = partial(_built, job, schema, copies, job.seed)
    return try_model(build, job.model.name, schema, task_of(schema).width, device)
