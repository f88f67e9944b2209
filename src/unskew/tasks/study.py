"""What the report says of a finished model. All of it follows from one sum over the scored rows."""

from __future__ import annotations

import itertools
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, JsonValue
from torch import Tensor, nn

from unskew.base.rng import stream
from unskew.data.samples import Dense, Samples
from unskew.data.schema import Calibration, NumberColumn, Schema
from unskew.tasks import task_of
from unskew.tasks.measures import MEASURES
from unskew.tasks.sums import MAX_LOSS, WORDS, numbers, ratio, summed
from unskew.tasks.task import Task, all_outputs

MOST_COLUMNS = 500  # whose importance is measured

_PASSES = 60_000  # of one row through the model, over all sites and columns
_AT_ONCE = 2**21  # input values

Text = Annotated[str, Field(max_length=1000)]
Scores = Annotated[dict[Text, float | None], Field(max_length=100)]
Table = Annotated[dict[Text, Annotated[list[float | None], Field(max_length=1000)]], Field(max_length=10)]


class Study(BaseModel):
    """As study.json holds it, and as the sites are sent it."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    format: Literal[1] = 1
    scored_on: Text
    rows: int = 0
    scores: Scores
    metrics: Scores = Field(default_factory=dict)  # the job's own
    trivial: Scores = Field(default_factory=dict)
    tables: dict[Text, Table] = Field(default_factory=dict, max_length=10)
    importance: dict[Text, float] = Field(default_factory=dict, max_length=MOST_COLUMNS)
    calibration: Calibration | None = None
    validation: dict[Text, JsonValue] = Field(default_factory=dict, exclude_if=lambda found: not found)

    @classmethod
    def of(cls, schema: Schema, scores: dict[str, Any], total: NDArray[np.int64] | None = None) -> Study:
        """Without the summed `study_tally`, it has only the scores."""
        keys = [*(measure.key for measure in MEASURES[schema.task]), "threshold"]
        fields: dict[str, Any] = {"scores": {key: scores[key] for key in keys if key in scores}}
        fields["metrics"] = scores.get("metrics", {})
        if total is not None and scores.get("rows"):
            task = task_of(schema)
            tally, (usual, *shuffled) = total[: task.tally_length], numbers(total[task.tally_length :])
            rises = {
                name: ratio(loss - usual, usual)
                for name, loss in zip(_columns(schema), shuffled, strict=True)
            }
            fields["importance"] = {name: round(rise, 5) for name, rise in rises.items() if rise is not None}
            fields |= {"trivial": task.trivial(tally), "tables": task.tables(tally)}
        where = scores["scored_on"][:1000]
        return cls(scored_on=where, rows=scores.get("rows", 0), calibration=schema.calibration, **fields)

    @classmethod
    def of_tally(cls, schema: Schema, scores: dict[str, Any], tally: NDArray[np.int64] | None) -> Study:
        """From the task's whole tally alone, which does not say which columns matter."""
        study, task = cls.of(schema, scores), task_of(schema)
        if tally is None or not (scores.get("rows") and schema.target.has_width):
            return study
        return study.model_copy(update={"trivial": task.trivial(tally), "tables": task.tables(tally)})


def _columns(schema: Schema) -> dict[str, list[int]]:
    """The inputs that each column of the sites' files gives. A date gives those of all its parts."""
    inputs, places = dict[str, list[int]](), itertools.count()
    for column in schema.columns:
        name = (isinstance(column, NumberColumn) and column.part_of) or column.name
        inputs.setdefault(name, []).extend(itertools.islice(places, column.width))
    return inputs if len(inputs) <= MOST_COLUMNS and not schema.files else {}


def study_length(schema: Schema) -> int:
    return task_of(schema).tally_length + WORDS * (1 + len(_columns(schema)))


def study_tally(
    schema: Schema,
    model: nn.Module,
    samples: Samples,
    all_rows: float,
    tally: NDArray[np.int64] | None = None,
) -> NDArray[np.int64]:
    """The task's whole tally; then the summed loss of some rows, as they are and with each column shuffled.

    `all_rows` is about how many the sites score together. A site has made the `tally` by its own rules.
    """
    task, columns = task_of(schema), _columns(schema)
    losses = torch.zeros(1 + len(columns), 0)
    if columns and len(samples):
        some = thinned(len(samples), max(200, _PASSES // len(columns)) / max(all_rows, 1))
        losses = _shuffled_losses(task, model, samples.take(some).cpu(), samples.y[some], columns)
    return np.concatenate([task.tally(model, samples) if tally is None else tally, summed(*losses)])


def thinned(rows: int, share: float) -> Tensor:
    """About this share of the row numbers, and at least two."""
    return torch.from_numpy(stream(0, "thinned").permutation(rows)[: max(2, round(rows * share))])


def _shuffled_losses(
    task: Task, model: nn.Module, x: Tensor, y: Tensor, columns: dict[str, list[int]]
) -> Tensor:
    """[1 + columns, n]. The rows come in random order, so each takes the value of the one before."""
    owners, losses = torch.zeros(x.shape[1], dtype=torch.long), []
    for number, places in enumerate(columns.values()):
        owners[places] = number
    for chosen in torch.arange(-1, len(columns)).split(max(1, _AT_ONCE // x.numel())):
        inputs = torch.where(owners == chosen[:, None, None], x.roll(1, 0), x).flatten(0, 1)
        targets = torch.cat([y] * len(chosen))
        outputs = all_outputs(model, Samples(Dense(inputs), targets), task.width)
        losses.append(task.loss().rows(task.calibrated(outputs), targets).view(len(chosen), -1))
    return torch.cat(losses).nan_to_num(MAX_LOSS).clamp(max=MAX_LOSS)
