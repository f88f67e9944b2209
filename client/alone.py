"""What a site would get without the federation, and so what it gains."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.base.rng import seed_for, stream
from unskew.client.site import Site
from unskew.client.training.trainer import Trainer
from unskew.data.samples import Samples
from unskew.job.settle import fine_tuning, usual_passes
from unskew.strategies.lift import without_lift
from unskew.strategies.method import Method
from unskew.strategies.parts.loops import Alone
from unskew.strategies.parts.optimizers import Momentum
from unskew.strategies.state import Facts
from unskew.strategies.train import Train
from unskew.tasks import task_of
from unskew.tasks.loss import Loss, RowLoss
from unskew.tasks.measures import MEASURES
from unskew.tasks.study import thinned
from unskew.tasks.task import Task

_RESAMPLES, _FEWEST_BLOCKS, _BLOCKS = 200, 20, 100


def train_alone(
    site: Site, start: tuple[Tensor, Tensor], passes: float | None, train: Train, loss: RowLoss | None = None
) -> nn.Module:
    """Train on the site's own rows with `pooled`'s recipe, sized for them. `train` overrides its keys."""
    if (spec := site.briefing.job.model).name == "trees":
        return site.grower.alone()
    model, samples, seed = site.briefing.model, site.worker.samples, site.job.seed
    defaults = Alone().defaults(Facts(1, len(samples), 0, None, 0)) | {"momentum": Momentum().beta}
    settled = train.over(defaults)
    if tuning := fine_tuning(spec):
        settled = tuning.train(settled, train, Method.model_validate({"name": "alone"}))
    trainer = Trainer(
        model,
        samples,
        settled,
        loss or site.briefing.task.training_loss(),
        lambda name: stream(seed, "alone", name, site.name),
    )
    model.write(*start)
    model.generator.manual_seed(seed_for(seed, "alone", "dropout", site.name))
    return model.write(trainer.alone(start[0], passes or usual_passes(spec, len(samples))))


class Tallied(NamedTuple):
    """A model's tallies [blocks, length] of random blocks of rows, which are the same for every model."""

    task: Task
    blocks: NDArray[np.int64]

    @classmethod
    def of(cls, task: Task, module: nn.Module, samples: Samples) -> Tallied:
        blocks = thinned(len(samples), 1.0).tensor_split(min(len(samples), _BLOCKS))
        return cls(task, np.stack([task.tally(module, samples.only(rows)) for rows in blocks]))


def gain_intervals(*pair: Tallied) -> dict[str, float]:
    """For each score, half the 95% interval of two models' difference, by a paired bootstrap of the blocks.

    A score that too many resamples lack, as with a handful of events, is left out.
    """
    count = len(pair[0].blocks)
    gaps: dict[str, list[float]] = {measure.key: [] for measure in MEASURES[pair[0].task.name]}
    for drawn in stream(0, "gain").integers(count, size=(_RESAMPLES * (count >= _FEWEST_BLOCKS), count)):
        ours, theirs = (task.scores(blocks[drawn].sum(0)) for task, blocks in pair)
        for key, own in gaps.items():
            if ours.get(key) is not None and theirs.get(key) is not None:
                own.append(ours[key] - theirs[key])
    return {key: 1.96 * float(np.std(own)) for key, own in gaps.items() if len(own) > 0.95 * _RESAMPLES}


def beside_alone(site: Site, federated: Tallied, here: dict[str, Any]) -> dict[str, Any]:
    """`alone` and `gain` of a site's result. A lift for rare classes is no gain, so both models have it."""
    briefing, task, loss = site.briefing, site.briefing.task, None
    if not briefing.job.model.loss and (lift := without_lift(briefing.plan, briefing.schema)):
        loss = Loss(shift=torch.tensor(lift.shift, device=briefing.model.device))
        task = task_of(briefing.schema.calibrated(lift), task.own)
    at_once = briefing.job.train.micro_batch
    module = train_alone(site, briefing.fresh, None, Train(micro_batch=at_once), loss)
    alone, gains = task.score(module, site.held), {}
    reaches = gain_intervals(federated, Tallied.of(task, module, site.held))
    for measure in MEASURES[task.name]:
        if here.get(key := measure.key) is not None and alone.get(key) is not None:
            mean, reach = measure.sign * (here[key] - alone[key]), reaches.get(key)
            gains[key] = {"mean": mean, "interval": [mean - reach, mean + reach] if reach else None}
    return {"alone": alone, "gain": gains}
