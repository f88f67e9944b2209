"""Saving a finished model, and using it on raw data."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from unskew.base.files import write_atomically
from unskew.base.text import listed
from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.errors import InputError, UnskewError
from unskew.models.build import build_model
from unskew.models.factory import described, local_sources
from unskew.models.spec import ModelSpec
from unskew.models.state import fill, misfit, write_state
from unskew.tasks import task_of
from unskew.tasks.task import logits_in_batches
from unskew.trained.card import CODE, WEIGHTS, read_card, read_weights, write_card
from unskew.trained.inputs import labelled_with, read_input, reading_keys

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class TrainedModel:
    """A run's model with its class names and preprocessing.

    `data` is raw, as the sites held it: a path, a list of image paths, an array, a polars or pandas data
    frame, a dict of columns or a list of rows as dicts. `module` is the network itself; move it to a GPU
    and the methods run there.
    """

    module: nn.Module
    schema: Schema
    reading: DataSpec
    allow: Sequence[str] = ()

    def __repr__(self) -> str:
        return f"TrainedModel({self.schema.kind} {list(self.schema.input_shape)} -> {listed(self.classes)})"

    @property
    def classes(self) -> tuple[str, ...]:
        return self.schema.classes

    def predict(self, data: Any) -> NDArray[np.str_]:
        """The likeliest class of each row, in order; empty text where the model's output is not finite."""
        return self.likeliest(self.predict_proba(data))

    def predict_proba(self, data: Any) -> NDArray[np.float64]:
        """[n, C], in the order of `classes`."""
        samples = self._encode(self.read(data))
        probabilities = np.empty((len(samples), len(self.classes)))
        with _running():
            for indices, logits in logits_in_batches(self.module, samples):
                probabilities[indices.numpy()] = task_of(self.schema).answers(logits).numpy()
        if lost := int(np.isnan(probabilities).any(axis=1).sum()):
            log.warning("The model's output is not finite for %d of the rows, which get no prediction.", lost)
        return probabilities

    def likeliest(self, probabilities: NDArray[np.float64]) -> NDArray[np.str_]:
        """The class names for what `predict_proba` returned."""
        names = np.array(self.classes)[probabilities.argmax(axis=1)]
        return np.where(np.isnan(probabilities).any(axis=1), "", names)

    def evaluate(self, data: Any, labels: Any = None) -> dict[str, Any]:
        """The task's scores, with `classes`. Give `labels` when `data` does not hold them."""
        if labels is None:
            raw = read_input(data, self.reading, self.allow, labelled=True)
        else:
            raw = labelled_with(self.read(data), labels, self.reading)
        if raw.targets is None:
            raise InputError(f"{raw.name} comes without labels; call evaluate(data, labels).")
        samples = self._encode(raw)
        with _running():
            return {**task_of(self.schema).score(self.module, samples), "classes": list(self.classes)}

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file that holds the preprocessing and the class names too."""
        from unskew.trained.export import export_onnx  # onnx is slow to import

        export_onnx(self.module, self.schema, Path(path))

    def read(self, data: Any) -> RawData:
        """Every row of `data`, without its labels."""
        return read_input(data, self.reading, self.allow, labelled=False)

    def _encode(self, raw: RawData) -> Samples:
        samples = self.schema.encode(raw)
        # Without labels, because the warnings about those are for sites in training.
        for warning in self.schema.warnings(replace(raw, targets=None)):
            log.warning("%s", warning)
        return samples


@contextmanager
def _running() -> Iterator[None]:
    """A user's model may fail on new rows, as on a token id beyond its table."""
    try:
        yield
    except UnskewError:
        raise
    except Exception as error:
        raise InputError(f"The model failed on this data: {described(error)}.") from error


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
    shape, width = schema.input_shape, task_of(schema).width
    model = build_model(spec, shape, width, 0, allow=allow, folder=folder / CODE, dtype=schema.dtype)
    if problem := misfit(model, state):
        raise InputError(
            f"{folder / WEIGHTS} does not fit the model {spec.name}: {problem}. "
            "Use the code and files that the run was trained with."
        )
    fill(model, state)
    return TrainedModel(model.eval(), schema, reading_keys(card.data, schema), allow)
