"""An app's rows as a site's. They stay in its Dataset, and the site knows their positions and labels."""

from __future__ import annotations

from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from unskew.data.arrays import Arrays, array_labels
from unskew.data.datasets.factory import owners_in
from unskew.data.drawn import VALUES_AT_ONCE, Drawn, Seeds
from unskew.data.labels import Labels
from unskew.data.samples import Inputs
from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.flower.handler import Handler, misuse
from unskew.flower.layout import Layout
from unskew.flower.model import NO_SEED, Look, LoopModel
from unskew.protos.payload import Body
from unskew.tasks.task import evaluating

FOUND = "app rows"  # its key in a site's store


@dataclass(frozen=True, eq=False)
class Positions(Arrays):
    """`x` [n, 1] are positions in the Dataset. The net gets `width` numbers for each."""

    width: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    def inputs(self, schema: Schema) -> Inputs:
        return Drawn(
            self.x[:, 0], _with_seeds, is_random=True, most_rows=max(1, VALUES_AT_ONCE // self.width)
        )


def _with_seeds(positions: NDArray[Any], seeds: Seeds = None) -> tuple[Tensor, None]:
    seeds = np.full(len(positions), NO_SEED) if seeds is None else seeds
    return torch.from_numpy(np.stack([positions, seeds], 1)), None


class Found(Body):
    """What one pass over all rows has shown. Only the loop knows where an item has its label."""

    layout: Layout
    labels: list[int]  # zeros, if there are no classes
    width: int  # 1 if rows differ in size


class AppData:
    """The app's model and rows. Each runs the train function only when it is first needed."""

    def __init__(self, handler: Handler, store: MutableMapping[str, bytes]) -> None:
        self._handler, self._store = handler, store

    @cached_property
    def _model(self) -> LoopModel:
        return LoopModel(self._handler)

    @property
    def model(self) -> LoopModel:
        model, layout = self._model, self.found.layout
        model.has_classes, model.has_own_loss = bool(layout.classes), layout.has_own_loss
        return model

    @cached_property
    def found(self) -> Found:
        if FOUND not in self._store:
            self._store[FOUND] = _first_look(self._model).model_dump_json().encode()
        return Found.model_validate_json(self._store[FOUND])

    def rows(self, spec: DataSpec) -> Positions:
        source, at, y = self._model.source, _positions(self._model.loader), np.array(self.found.labels)
        if len(at) != len(y):
            raise misuse("its loader has another number of rows than when the run began")
        labels = array_labels(source.name, y, None, spec) if spec.has_classes else Labels.numbers(y)
        groups = None if (owners := owners_in(source)) is None else owners[at]
        return Positions(
            source.name, labels, at[:, None], is_raw=True, group_keys=groups, width=self.found.width
        )


def _positions(loader: DataLoader[Any]) -> NDArray[np.int64]:
    if isinstance(loader.dataset, IterableDataset) or type(loader.batch_sampler) is not BatchSampler:
        raise misuse(
            "the method picks the batches, so its loader needs a Dataset with a length, and a batch_size"
        )
    if type(sampler := loader.batch_sampler.sampler) is SubsetRandomSampler:
        at = np.unique(np.asarray(sampler.indices, np.int64))
    elif type(sampler) in (RandomSampler, SequentialSampler):
        at = np.arange(len(loader.dataset))  # type: ignore[arg-type]
    else:
        raise misuse(
            f"the method picks the batches, and would ignore its loader's {type(sampler).__name__}; remove"
            " that, and choose the rows with torch.utils.data.Subset"
        )
    if not len(at):
        raise misuse("its loader has no rows")
    return at


def _first_look(model: LoopModel) -> Found:
    rows, labels, widths = _with_seeds(_positions(model.loader))[0], list[int](), set[int]()
    with evaluating(model.module):
        for batch in rows.split(model.loader.batch_size or 1):
            classes = _classes(look := model.look(batch))
            labels += look.targets.tolist() if classes else [0] * len(batch)
            widths.add(look.inputs)
    if classes and not 0 <= min(labels) <= max(labels) < classes:
        raise misuse(f"its labels must count from 0 to {classes - 1}, as the net's outputs do")
    layout = Layout.of(model, classes, has_own_loss=not (classes and _is_cross_entropy(look)))
    width = widths.pop()
    return Found(layout=layout, labels=labels, width=max(width, 2) if width and not widths else 1)


def _classes(look: Look) -> int:
    y, outputs = look.targets, look.outputs
    are_labels = isinstance(y, Tensor) and y.shape == outputs.shape[:1] and not y.is_floating_point()
    return outputs.shape[1] if are_labels and outputs.ndim == 2 and outputs.shape[1] > 1 else 0


def _is_cross_entropy(look: Look) -> bool:
    """By trial, which also knows NLLLoss after log_softmax. Made-up rows show weights and smoothing."""
    classes, generator = look.outputs.shape[1], torch.Generator().manual_seed(0)
    y = torch.arange(classes) if classes <= 1000 else torch.randperm(classes, generator=generator)[:1000]
    made_up = (3 * torch.randn(len(y), classes, generator=generator)).log_softmax(1)
    trials = (look.outputs.float(), look.targets), (made_up.to(look.outputs.device), y.to(look.targets))
    return all(torch.allclose(look.model.criterion(z, y), cross_entropy(z, y.long())) for z, y in trials)
