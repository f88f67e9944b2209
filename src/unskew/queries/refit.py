"""The two means of a refit, over the inputs of the model's last linear layer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn

from unskew.census.guarded.figures import Blur
from unskew.data.samples import Samples
from unskew.models.build import last_linear
from unskew.queries.scores import OfModel
from unskew.queries.scoring import blur_for, covered
from unskew.secagg.blind.counts import FIVE
from unskew.strategies import refit
from unskew.strategies.rounds.masked import WeightedMean
from unskew.sums.layouts import MeanLayout
from unskew.sums.query import Context, Total
from unskew.sums.share import Share
from unskew.tasks.task import logits_in_batches

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData
    from unskew.job.prospect import Prospect


def _inputs(module: nn.Module, samples: Samples) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Batches of the last layer's inputs (with a 1 for its bias), the model's logits, and the labels."""
    layer, caught = last_linear(module), list[Tensor]()
    assert layer is not None
    with layer.register_forward_pre_hook(lambda _, args: caught.append(args[0])):
        for rows, logits in logits_in_batches(module, samples):
            h = caught[-1].cpu().double().reshape(len(rows), layer.in_features)
            caught.clear()
            yield (
                h if layer.bias is None else torch.cat([h, h.new_ones(len(h), 1)], 1),
                logits,
                samples.y[rows],
            )


class _RefitMean(OfModel[tuple[Tensor, tuple[str, ...]]], WeightedMean[tuple[Tensor, tuple[str, ...]]]):
    """It reads as a matrix, and the sites that are in it."""

    reveals: ClassVar[str] = (
        "pooled moments of the last layer's inputs, by class, and scores on validation rows"
    )

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return any(method.refit for method in run.methods)

    @property
    def purpose(self) -> str:
        return self.name().replace("_", "/")

    def shape(self, context: Context) -> tuple[int, int]:
        raise NotImplementedError

    def layout(self, context: Context) -> MeanLayout:
        rows, columns = self.shape(context)
        return MeanLayout(rows * columns)

    def read(self, total: Total, context: Context) -> tuple[Tensor, tuple[str, ...]]:
        return torch.from_numpy(total.values).view(self.shape(context)), total.sites


def _class_weights(site: SiteData) -> Tensor:
    return refit.class_weights(torch.tensor(site.briefing.plan.facts.counts, dtype=torch.float64))


class RefitMoments(_RefitMean):
    kind = "evaluate.refit_moments"

    def shape(self, context: Context) -> tuple[int, int]:
        layer = last_linear(context.training.model.module)
        assert layer is not None
        width = layer.in_features + (layer.bias is not None)
        return width, width + layer.out_features

    def share(self, site: SiteData) -> Share:
        total, weights = torch.zeros(self.shape(site.briefing), dtype=torch.float64), _class_weights(site)
        lengths = []
        for h, _, y in _inputs(self.module(site), site.worker.samples):
            total += refit.moments(h, y, weights)
            lengths.append(weights[y] * (h.square().sum(1) + 1))
        influence = site.worker.influence(torch.arange(len(site.worker.samples)), torch.cat(lengths))
        return self.weighted(
            Share(total.numpy(), influence=influence._replace(exposures=2))
        )  # it is symmetric


class RefitTrials(_RefitMean):
    """How the trained head, and then each of `heads`, does on the validation rows."""

    kind = "evaluate.refit_trials"

    heads: Tensor

    def shape(self, context: Context) -> tuple[int, int]:
        return 1 + len(self.heads), refit.trial_width(context.training.plan.facts.n_classes)

    def share(self, site: SiteData) -> Share:
        total, weights = torch.zeros(self.shape(site.briefing), dtype=torch.float64), _class_weights(site)
        rows, job = site.fitting[1], site.job
        if job.is_guarded:  # no class counts for more than one with five validation rows does
            weights = weights.clamp(max=job.data.validation / (FIVE * len(weights)))
        for h, logits, y in _inputs(self.module(site), site.encode(rows)):
            total += refit.trial(torch.cat([logits[None], h @ self.heads]), y, weights)
        if job.is_guarded:
            total = _over_classes(total, weights, blur_for(site, rows))
        share = covered(site, total.numpy(), rows, job.data.validation)
        return replace(self.weighted(share), covered=share.covered)


def _over_classes(trials: Tensor, weights: Tensor, blur: Blur) -> Tensor:
    """Weighted hits and rows, in the first class's place. Noise keeps them from being read apart."""
    hits, losses, rows = trials.split([len(weights), len(refit.SCALES), len(weights)], 1)
    deviation = 0.3 * weights.median() * blur.people.most_rows / math.sqrt(max(blur.sites - 1, 1))
    sums = torch.cat([hits @ weights[:, None], losses, rows @ weights[:, None]], 1)
    sums += deviation * torch.from_numpy(blur.normal("refit", sums.numpy(), sums.numel())).view_as(sums)
    sums[:, -1] = sums[0, -1]
    blank = torch.zeros_like(hits[:, 1:])
    return torch.cat([sums[:, :1], blank, sums[:, 1:], blank], 1)
