"""Saving a finished model, and using it on raw data."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.files import write_atomically
from unskew.models.build import build_model
from unskew.models.factory import local_sources
from unskew.models.spec import ModelSpec
from unskew.models.state import fill, misfit, write_state
from unskew.trained.card import CODE, WEIGHTS, read_card, read_weights, write_card


@dataclass(frozen=True)
class TrainedModel:
    """A run's model with its class names and preprocessing."""

    module: nn.Module
    schema: Schema
    data: DataSpec


def save_model(
    folder: Path,
    model: nn.Module,
    spec: ModelSpec,
    schema: Schema,
    data: DataSpec,
    *,
    source_folder: Path | None = None,
) -> None:
    """Write the weights, a module:factory's files from `source_folder`, and last the card that names them."""
    folder.mkdir(parents=True, exist_ok=True)
    write_state(folder / WEIGHTS, model)
    if spec.is_factory and source_folder is not None:
        for source in local_sources(spec.name, source_folder):
            (folder / CODE / source).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / CODE / source, (source_folder / source).read_bytes())
    write_card(folder, spec, data, schema)


def load(folder: str | os.PathLike[str], allow: Sequence[str] = ()) -> TrainedModel:
    """The model in a server's or a site's run folder. A module:factory is run only if `allow` names it."""
    folder = Path(folder)
    card = read_card(folder)
    spec, schema = card.model, card.schema
    if schema.is_blind:
        raise InputError(
            f"{folder} is a blind server's folder: it has the weights, but no class names or preprocessing. "
            "Use a site's folder (the --out of `unskew join`), which has all three."
        )
    state = read_weights(folder, card)
    model = build_model(spec, schema.input_shape, len(schema.classes), 0, allow=allow, folder=folder / CODE)
    if problem := misfit(model, state):
        raise InputError(
            f"{folder / WEIGHTS} does not fit the model {spec.name}: {problem}. "
            "Use the code and files that the run was trained with."
        )
    fill(model, state)
    return TrainedModel(model.eval(), schema, card.data)
