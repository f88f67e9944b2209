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

from unskew.client.training.words import Words, spread, words_in
from unskew.data.arrays import Arrays, array_labels
from unskew.data.datasets.factory import owners_in
from unskew.data.drawn import VALUES_AT_ONCE, Drawn, Seeds
from unskew.data.labels import Labels
from unskew.data.raw import mixed
from unskew.data.samples import Inputs
from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.flower.handler import Handler, misuse
from unskew.flower.layout import ArrayLayout, LossKind
from unskew.flower.model import NO_SEED, Look, LoopModel
from unskew.protos.payload import Body
from unskew.tasks.task import evaluating

_TRIED = 8  # rows on which a criterion is tried
_FAR = 10.0
FOUND = "app rows"  # its key in a site's store


@dataclass(frozen=True, eq=False)
class Positions(Arrays):
    """`x` [n, 1] are positions in the Dataset. The net gets about `width` numbers for each."""

    width: int = 1

    def row_keys(self) -> NDArray[np.uint64]:
        """A position alone would be the same row in every data set of a node."""
        assert self.targets is not None
        return mixed(
            self.fingerprints() ^ mixed(self.targets.codes.astype(np.uint64) + np.uint64(self.width << 32))
        )

    def inputs(self, schema: Schema) -> Inputs:
        return Drawn(
            self.x[:, 0], _with_seeds, is_random=True, most_rows=max(1, VALUES_AT_ONCE // self.width)
        )


def _with_seeds(positions: NDArray[Any], seeds: Seeds = None) -> tuple[Tensor, None]:
    seeds = np.full(len(positions), NO_SEED) if seeds is None else seeds
    return torch.from_numpy(np.stack([positions, seeds], 1)), None


class Found(Body):
    """What one pass over all rows has shown. Only the loop knows where an item has its label."""

    layout: ArrayLayout
    labels: list[int]  # zeros, if there are no classes
    width: int  # the fewest numbers that the net has got for a row; 1 if that is unknown
    is_far: bool  # whether its targets are numbers far from the net's first outputs
    words: Words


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
        model.has_classes, model.has_own_loss = bool(layout.classes), layout.loss != "cross-entropy"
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
    if type(sampler := loader.batch_sampler.sampler) in (SubsetRandomSampler, list, range):
        at = np.unique(np.asarray(getattr(sampler, "indices", sampler), np.int64))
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
    rows, labels, widths = _with_seeds(_positions(model.loader))[0], list[int](), list[int]()
    with evaluating(model.module):
        classes = (first := model.look(rows[:_TRIED])).classes
        some = rows[spread(len(rows), max(_TRIED, model.loader.batch_size or 1))]
        words = words_in(model.whole, model.look(some).inputs)
        for batch in rows.split(model.loader.batch_size or 1):
            look = model.look(batch)
            labels += look.targets.tolist() if classes else [0] * len(batch)
            widths.append(sum(x.numel() for x in look.inputs if isinstance(x, Tensor)) // len(batch))
            if (broken := look.outputs.reshape(len(batch), -1).isnan().any(1)).any():
                problem = "the net's outputs are NaN for one of its rows; look for a gap in the data"
                raise InputError(
                    f"Item {int(batch[broken.cpu()][0, 0])} of the Dataset: {problem}.", public=problem
                )
    layout = ArrayLayout.of(model, classes, _loss_kind(first, classes))
    width = max(min(widths), 2) if all(widths) else 1
    return Found(layout=layout, labels=labels, width=width, is_far=_is_far(first), words=words)


def _is_far(look: Look) -> bool:
    y = look.targets
    is_alike = isinstance(y, Tensor) and y.is_floating_point() and y.numel() == look.outputs.numel()
    return is_alike and float((y.reshape(-1) - look.outputs.reshape(-1)).abs().median()) > _FAR


def _loss_kind(look: Look, classes: int) -> LossKind:
    """By trial, which also knows NLLLoss after log_softmax. Made-up rows show weights and smoothing."""
    criterion, trials = look.model.criterion, [(look.outputs.float(), look.targets)]
    if classes:
        generator = torch.Generator().manual_seed(0)
        y = torch.randperm(classes, generator=generator)[:100]
        made_up = (3 * torch.randn(len(y), classes, generator=generator)).log_softmax(1)
        trials.append((made_up.to(look.outputs.device), y.to(look.targets)))
        if all(torch.allclose(criterion(z, y), cross_entropy(z, y.long())) for z, y in trials):
            return "cross-entropy"
    try:
        found = [(criterion(z, y), torch.stack([*map(criterion, z.split(1), y.split(1))])) for z, y in trials]
    except Exception:  # the app's code, which may need several rows, or targets that are no tensor
        return "other"
    if all(torch.allclose(whole, each.mean(), rtol=1e-3) for whole, each in found):
        return "mean"
    if all(torch.allclose(whole, each.sum(), rtol=1e-3) for whole, each in found):
        raise misuse(
            "the method's rate is for a batch's mean loss, and its criterion is a sum; use reduction=\"mean\""
        )
    return "other"
