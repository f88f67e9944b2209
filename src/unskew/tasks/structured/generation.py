"""Generation: a causal language model learns each prompt's response.

The model's outputs are, for each row, the summed cross-entropy of its response's tokens, and their number. A
tally has the rows, those whose outputs are not finite, and the sums of those two.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.data.samples import Samples
from unskew.data.targets.generation import Responses
from unskew.errors import InputError
from unskew.tasks.loss import RowLoss, lengths_by_loss
from unskew.tasks.structured.structured import Structured
from unskew.tasks.sums import WORDS, numbers, ratio, summed
from unskew.tasks.task import OutputColumn

if TYPE_CHECKING:
    from unskew.models.hub.causal import CausalModel

_WORST = 50.0  # the loss of a token, if the output is not finite
_LEAST_ROOM, _ROOM = 64, 4  # a response may have so many tokens, or so many times the usual number


@dataclass(frozen=True)
class TokenLoss(RowLoss):
    """Every token counts alike, as in pooled training. A response of `usual` length gets their mean."""

    usual: int

    def rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs[:, 0] / self.usual

    def shown(self, outputs: Tensor, losses: Tensor) -> Tensor:
        return outputs[:, 0] / outputs[:, 1]

    def lengths(self, outputs: Tensor, slope: Tensor) -> Tensor:
        return lengths_by_loss(outputs, slope)


@dataclass(frozen=True)
class Generation(Structured):
    target: Responses

    name = "generation"

    @property
    def width(self) -> int:
        return 2

    def loss(self) -> RowLoss:
        return TokenLoss(self.target.tokens)

    @property
    def tally_length(self) -> int:
        return 4 * WORDS

    def tally_batch(self, outputs: Tensor, targets: Tensor) -> NDArray[np.int64]:
        losses, tokens = outputs.T
        lost = ~losses.isfinite()
        return summed(
            torch.ones_like(losses), lost, torch.where(lost, _WORST * tokens, losses), tokens
        ).numpy()

    def scores(self, tally: NDArray[np.int64]) -> dict[str, Any]:
        rows, lost, total, tokens = numbers(tally)
        loss = ratio(total, tokens)
        perplexity = None if loss is None else math.exp(min(loss, _WORST))
        return {
            "loss": loss,
            "perplexity": perplexity,
            "rows": int(max(rows, 0)),
            "non_finite": int(max(lost, 0)),
        }

    def predicted(self, model: nn.Module, samples: Samples) -> Iterator[str]:
        most = max(_LEAST_ROOM, _ROOM * self.target.tokens)
        for prompts in samples.batches(torch.arange(len(samples)).split(samples.inputs.most_rows or 1)):
            yield from cast("CausalModel", model).respond(prompts, most)

    def written(self, model: nn.Module, samples: Samples, out: Path | None) -> list[OutputColumn]:
        if out:
            raise InputError("The responses are printed as CSV; leave --out out, and redirect the output.")
        return [OutputColumn("response", np.array(list(self.predicted(model, samples)), dtype=object))]
