"""Saving a finished model, and using it on raw data."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray
from torch import nn

from unskew.base.files import make_folder, write_atomically
from unskew.base.text import listed, printable
from unskew.census.scales import other_white
from unskew.data.names import name_key
from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.data.schema import Calibration, Schema
from unskew.data.spec import DataSpec
from unskew.data.tables.review import review
from unskew.errors import InputError, UnskewError
from unskew.models.adapters import merged
from unskew.models.build import build_model
from unskew.models.factory import described, local_sources
from unskew.models.hub.loading import reopen, save_files
from unskew.models.hub.network import HubModel, encoded
from unskew.models.spec import ModelSpec
from unskew.models.state import fill, misfit, write_state
from unskew.models.trees import Trees
from unskew.tasks import task_of
from unskew.tasks.own import OwnCode
from unskew.tasks.structured.structured import Structured
from unskew.tasks.survival import Survival
from unskew.tasks.task import OutputColumn, Task, all_outputs
from unskew.trained.card import CARD, CODE, WEIGHTS, read_card, read_weights, write_card
from unskew.trained.formula import Formula, with_gaps
from unskew.trained.inputs import labelled_with, read_input, reading_keys
from unskew.trained.local import LOCAL, localised

if TYPE_CHECKING:
    from unskew.models.hub.causal import CausalModel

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
    own: Callable[[], OwnCode] = OwnCode  # only `evaluate` imports the job's loss and metrics

    def __repr__(self) -> str:
        answer = listed(self.schema.classes) or self.schema.task
        return f"TrainedModel({self.schema.kind} {list(self.schema.input_shape)} -> {answer})"

    @property
    def task(self) -> Task:
        return task_of(self.schema)

    @property
    def classes(self) -> tuple[str, ...]:
        """Or the labels of a multi-label model."""
        return self.schema.target.names

    def with_threshold(self, threshold: float) -> TrainedModel:
        """The same model, which predicts the second of two classes, or a label, from this probability up."""
        if not self.schema.target.takes_threshold:
            has = f"{'has' if self.classes else 'is for'} {self.schema.target.title}"
            raise InputError(f"A threshold needs two classes or multi-label, and this model {has}.")
        if not 0 < threshold < 1:
            raise InputError(f"A threshold is a probability above 0 and below 1, and {threshold:g} is not.")
        own = self.schema.calibration or Calibration(shift=(0.0,) * self.task.width)
        return replace(self, schema=self.schema.calibrated(own.model_copy(update={"threshold": threshold})))

    def predict(self, data: Any) -> NDArray[Any]:
        """For each row, in order: its class, its number, its risk, or a 0 or 1 for each label.

        A class is empty text where the model's output is not finite. A response is text, and a mask an array
        whose axes are as SimpleITK or Pillow reads its scan.
        """
        if isinstance(task := self.task, Structured):
            samples = self._encode(self.read(data))
            with _running():
                return np.fromiter(task.predicted(self.module, samples), object, len(samples))
        return self.likeliest(self.answers(data))

    def predict_proba(self, data: Any) -> NDArray[np.float64]:
        """[n, C], in the order of `classes`."""
        if not self.task.gives_probabilities:
            raise InputError(
                f"A model for {self.schema.task} gives no probabilities of classes; use predict."
            )
        return self.answers(data)

    def predict_survival(self, data: Any, at: Sequence[float]) -> NDArray[np.float64]:
        """[n, len(at)]: the chance that the event has not happened by each of these times."""
        return self.survival_task(at).survival(self.answers(data), at)

    def survival_task(self, at: Sequence[float]) -> Survival:
        """The task, if it can answer for these times."""
        if not isinstance(task := self.task, Survival):
            raise InputError(f"Only a survival model predicts for a time, and this one is for {task.name}.")
        if not all(0 <= time < math.inf for time in at):
            raise InputError("Times count from 0, in the unit of data.time.")
        return task

    def answers(self, data: Any) -> NDArray[np.float64]:
        """[n, k]: the probabilities, numbers or risks behind `predict`."""
        if isinstance(task := self.task, Structured):
            raise task.no_numbers()
        samples = self._encode(raw := self.read(data))
        with _running():
            outputs = all_outputs(self.module, samples, task.width)
        answers = task.answers(outputs).nan_to_num(math.nan, math.nan, math.nan).numpy()
        if lost := int(np.isnan(answers).any(axis=tuple(range(1, answers.ndim))).sum()):
            log.warning("The model's output is not finite for %d of the rows, which get no prediction.", lost)
        answers[self._unanswerable(raw)] = math.nan
        return answers

    def _unanswerable(self, raw: RawData) -> NDArray[np.bool_]:
        """A fit has seen no row with a gap in a term, and makes no value up."""
        if not isinstance(self.module, Formula):
            return np.zeros(len(raw), bool)
        if (gaps := with_gaps(self.schema, raw)).any():
            log.warning("%d of the rows have a gap in a term of the fit, and get no prediction.", gaps.sum())
        return gaps

    def answerable(self, raw: RawData) -> RawData:
        return raw.take(~gaps) if (gaps := self._unanswerable(raw)).any() else raw

    def written(self, raw: RawData, out: Path | None) -> list[OutputColumn]:
        """The columns that `unskew predict` prints of masks, which go into `out`, or of responses."""
        samples = self._encode(raw)
        with _running():
            return cast(Structured, self.task).written(self.module, samples, out)

    def likeliest(self, probabilities: NDArray[np.float64]) -> NDArray[Any]:
        """The predictions for what `predict_proba` or `answers` returned."""
        return self.task.predictions(probabilities)

    def evaluate(self, data: Any, labels: Any = None) -> dict[str, Any]:
        """The task's scores, with `classes`. Give `labels` when `data` does not hold them."""
        if labels is None:
            raw = read_input(data, self.reading, self.allow, labelled=True)
        else:
            raw = labelled_with(self.read(data), labels, self.reading)
        if raw.targets is None:
            raise InputError(f"{raw.name} comes without labels; call evaluate(data, labels).")
        samples, task = self._encode(self.answerable(raw)), task_of(self.schema, self.own())
        with _running():
            return {**task.score(self.module, samples), "classes": list(self.classes)}

    def tallies(self, raw: RawData) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The sums behind `evaluate`, which add up across sites: the task's, and the job's own metrics'."""
        samples, task = self._encode(raw), task_of(self.schema, self.own())
        with _running():
            return task.tallies(self.module, samples)

    def export(self, path: str | os.PathLike[str]) -> list[str]:
        """Write an ONNX file that holds the preprocessing too. Returns the names of its outputs."""
        from unskew.trained.export import export_onnx  # onnx is slow to import

        if self.reading.collate:
            raise InputError(
                "A model that is trained by model.step takes batches of its own form, which an ONNX file "
                "can't hold. Export `unskew.load(RUN).module` with torch.onnx."
            )
        if self.schema.files and (
            self.schema.depth != 8 or self.schema.columns or self.schema.task == "segmentation"
        ):
            raise InputError(
                "An ONNX file can't hold how this model's scans are read and resampled; use predict."
            )
        inputs = {name_key(column.name) for column in self.schema.file_columns}
        for name, text in self.reading.derive.items():
            if name_key(name) in inputs and self.reading.replaces(name):
                raise InputError(
                    f"An ONNX file takes derived columns as inputs, so its {printable(name)!r} would be "
                    f"taken for the file's, and not for {printable(text, 60)}. Give that column a new name "
                    "in data.derive."
                )
        schema = self.module.as_exported(self.schema) if isinstance(self.module, HubModel) else self.schema
        return export_onnx(self.module, schema, Path(path))

    def read(self, data: Any) -> RawData:
        """Every row of `data`, without its labels."""
        return read_input(data, self.reading, self.allow, labelled=False)

    def _encode(self, raw: RawData) -> Samples:
        if white := other_white(self.schema, raw):
            raise InputError(
                f"{raw.name}: its pixels run to {white}, and the model's ran to {self.schema.white:g} in "
                "training. Scale them alike."
            )
        samples = encoded(self.module, self.schema, raw)
        # Without labels, because the warnings about those are for sites in training.
        for warning in review(self.schema, replace(raw, targets=None)):
            log.warning("%s", warning)
        return samples


@contextmanager
def _running() -> Iterator[None]:
    """A user's model may fail on new rows, as on a token id beyond its table."""
    try:
        yield
    except (UnskewError, OSError):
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
    make_folder(folder)
    with merged(model):
        if isinstance(model, HubModel):
            save_files(model, folder, schema.classes)
        else:
            write_state(folder / WEIGHTS, model)
    if source_folder is not None:
        copy_code(spec.code, source_folder, folder)
    write_card(folder, spec, data, schema)


def copy_code(names: Sequence[str], source_folder: Path, folder: Path) -> None:
    for source in {file for name in names for file in local_sources(name, source_folder)}:
        make_folder((folder / CODE / source).parent)
        write_atomically(folder / CODE / source, (source_folder / source).read_bytes())


def load(folder: str | os.PathLike[str], allow: Sequence[str] = (), *, local: bool = False) -> TrainedModel:
    """The model in a server's or a site's run folder. A module:factory is run only if `allow` names it.

    With `local`, a site's folder gives the model as it was recalibrated to that site's rows.
    """
    folder = Path(folder)
    card = read_card(folder)
    spec, schema = card.model.model_copy(update={"lora": None}), card.schema  # adapters are stored merged
    if schema.is_blind:
        raise InputError(
            f"{folder} is a blind server's folder: it has the weights, but no class names or preprocessing. "
            "Use a site's folder (the --out of `unskew join`), which has all three."
        )
    state, schema = read_weights(folder, card), localised(folder, schema) if local else schema
    shape, width = schema.input_shape, task_of(schema).width
    own = partial(OwnCode.of, spec, allow, folder / CODE)
    if spec.generates:  # the folder has only its adapters
        tuned = cast("CausalModel", build_model(card.model, shape, width, 0, allow=allow))
        tuned.load_adapters(state, folder)
        return TrainedModel(tuned.eval(), schema, reading_keys(card.data, schema), allow, own)
    if Formula.holds(state):
        formula = Formula(state).eval()
        if formula.is_relative and (folder / LOCAL).exists():  # the site's own level is a part of the fit
            schema = localised(folder, card.schema)
        elif formula.is_relative:
            log.warning(
                "In this fit each site has a level of its own, which stays in that site's folder. These"
                " answers are around a rough level for all."
            )
        return TrainedModel(formula, schema, reading_keys(card.data, schema), allow)
    if spec.hub:
        return TrainedModel(
            reopen(spec, folder, shape, width, state), schema, reading_keys(card.data, schema), allow, own
        )
    model = build_model(spec, shape, width, 0, allow=allow, folder=folder / CODE, dtype=schema.dtype)
    if problem := model.take_state(state) if isinstance(model, Trees) else misfit(model, state):
        raise InputError(
            f"{folder / WEIGHTS} does not fit the model {spec.name}: {problem}. "
            "Use the code and files that the run was trained with."
        )
    if schema.calibration and len(schema.calibration.shift) != width:
        raise InputError(
            f"{folder / CARD} is damaged: its calibration does not fit. Copy the run folder again."
        )
    fill(model, state)
    return TrainedModel(model.eval(), schema, reading_keys(card.data, schema), allow, own)
