"""Curricula: which of its samples a site trains on in each local epoch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Literal

from pydantic import Field, NonNegativeInt

from unskew.base.lazy import np, torch
from unskew.base.settings import Part, Slot

# Each sample's loss and uncertainty [n], under the site's model as it is at the call.
Scorer = Callable[[], "tuple[torch.Tensor, torch.Tensor]"]


class Curriculum(Part):
    """Every sample in every epoch."""

    name: str = "all"

    def subsets(
        self, y: torch.Tensor, epochs: int, score: Scorer, rng: np.random.Generator
    ) -> Iterator[torch.Tensor]:
        """The rows of each epoch, for a site with the labels `y`."""
        for _ in range(epochs):
            yield torch.arange(len(y))

    def warming_up(self, finished: int, progress: float, losses: list[float]) -> bool:
        """Whether the sites still train on everything, given the mean loss of each warm-up round so far."""
        return False

    @property
    def watches_loss(self) -> bool:
        return False


class EasyFirst(Curriculum):
    """Starts each round on the samples the global model finds easy, and adds the rest by degrees (FedBSS)."""

    name: str = "easy-first"
    needs_classes = True
    warmup: NonNegativeInt | Literal["quarter", "auto"] = Field(
        "quarter",
        description="Rounds of plain training first: a number, a quarter of the budget, or auto (until the"
        " loss levels off, at most half the budget).",
    )
    schedule: Literal["cosine", "linear", "filter"] = Field(
        "cosine", description="How the hard samples come in; with filter they never do."
    )
    ranking: Literal["global", "local", "random"] = Field(
        "global", description="By the received model's loss, by the site's own model's each epoch, or by lot."
    )
    patience: int = Field(
        5, ge=1, description="An auto warm-up ends when this many rounds lower the mean loss by under 5%."
    )

    def subsets(
        self, y: torch.Tensor, epochs: int, score: Scorer, rng: np.random.Generator
    ) -> Iterator[torch.Tensor]:
        n = len(y)
        for epoch in range(1, epochs + 1):
            if epoch == 1 or self.ranking == "local":
                order, easy = split_at_pivot(*score())
                if self.ranking == "random":
                    order = torch.from_numpy(rng.permutation(n))
            # The guard matters: the cosine at half-way is 0.49999999999999994.
            taken = easy + math.floor(self._share(epoch / epochs) * (n - easy) + 1e-9)
            yield order[:taken].sort().values

    def _share(self, elapsed: float) -> float:
        shares = {"cosine": (1 - math.cos(math.pi * elapsed)) / 2, "linear": elapsed, "filter": 0.0}
        return shares[self.schedule]

    def warming_up(self, finished: int, progress: float, losses: list[float]) -> bool:
        if self.warmup == "quarter":
            return progress < 0.25
        if self.warmup != "auto":
            return finished < self.warmup
        k = self.patience
        level = len(losses) >= 2 * k and sum(losses[-k:]) > 0.95 * sum(losses[-2 * k : -k])
        return progress < 0.5 and not level

    @property
    def watches_loss(self) -> bool:
        return self.warmup == "auto"

    def discloses(self) -> tuple[str, ...]:
        loss = ("each site's mean loss, during the warm-up",) if self.watches_loss else ()
        return ("how many samples each site trained on, which shows how many it finds hard", *loss)


class BalancedSampler(Curriculum):
    """Draws each epoch's samples with replacement, so that the site's classes come up equally often."""

    name: str = "balanced-sampler"
    needs_classes = True

    def subsets(
        self, y: torch.Tensor, epochs: int, score: Scorer, rng: np.random.Generator
    ) -> Iterator[torch.Tensor]:
        labels = y.cpu().numpy()
        chances = 1 / np.bincount(labels)[labels]
        for _ in range(epochs):
            yield torch.from_numpy(rng.choice(len(y), len(y), p=chances / chances.sum()))


def loss_and_uncertainty(logits: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    least, most = logits.softmax(1).aminmax(dim=1)
    return torch.nn.functional.cross_entropy(logits, y, reduction="none"), 1 - (most - least)


def split_at_pivot(loss: torch.Tensor, uncertainty: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The samples by rising loss, and how many of them lead up to and include the most uncertain one."""
    order = loss.nan_to_num(math.inf, math.inf).argsort(stable=True)
    candidates = torch.where(loss.isfinite(), uncertainty, -1.0)[order]
    return order, int(candidates.argmax()) + 1


CURRICULA = Slot[Curriculum]("curriculum", Curriculum, EasyFirst, BalancedSampler)
