"""Weightings: how much each site's update counts in a mean."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import Field

from unskew.base.settings import Part, Slot
from unskew.strategies.state import Facts, Profile
from unskew.strategies.train import Train


class Weighting(Part):
    """Every site counts the same."""

    name: str = "uniform"

    def weights(self, cohort: Mapping[str, Profile], facts: Facts) -> dict[str, float]:
        """Sums to one."""
        return _normalised(dict.fromkeys(cohort, 1.0))

    def rate_factor(self, profile: Profile, facts: Facts, train: Train) -> float:
        """Scales one site's learning rate."""
        return 1.0

    def needs(self) -> set[str]:
        return set()


class BySize(Weighting):
    """In proportion to the site's rows."""

    name: str = "size"

    def weights(self, cohort: Mapping[str, Profile], facts: Facts) -> dict[str, float]:
        return _normalised({site: float(profile.size) for site, profile in cohort.items()})

    def needs(self) -> set[str]:
        return {"size"}


class ByRarity(Weighting):
    """A softmax of how much each site holds of the classes that are off balance (FedWCM)."""

    name: str = "rarity"
    needs_classes = True
    score: Literal["deficit", "abs"] = Field(
        "deficit",
        description="deficit scores only classes below an even share; abs, as published, scores the gap"
        " either way, and so favours holders of the commonest class.",
    )
    temperature: float | None = Field(
        None, gt=0, description="Of the softmax. Default: 1 / (classes * imbalance)."
    )
    imbalance: float | None = Field(
        None, ge=0, le=2, description="Default: the summed gap between the pooled shares and even ones."
    )
    sizes: bool = Field(
        False, description="Also weight by size, and even out the sites' learning rates by steps (FedWCM-X)."
    )

    def site_score(self, counts: Sequence[int], prior: Sequence[float]) -> float:
        gaps = [1 / len(prior) - share for share in prior]
        gaps = [abs(gap) if self.score == "abs" else max(gap, 0.0) for gap in gaps]
        return sum(gap * count for gap, count in zip(gaps, counts, strict=True)) / sum(counts)

    def gap(self, facts: Facts) -> float:
        if self.imbalance is not None:
            return self.imbalance
        return sum(abs(1 / facts.n_classes - share) for share in facts.prior)

    def weights(self, cohort: Mapping[str, Profile], facts: Facts) -> dict[str, float]:
        sharpness = 1 / self.temperature if self.temperature else facts.n_classes * self.gap(facts)
        top = max(profile.score for profile in cohort.values())
        return _normalised(
            {
                site: math.exp(max((profile.score - top) * sharpness, -50))
                * (profile.size if self.sizes else 1)
                for site, profile in cohort.items()
            }
        )

    def rate_factor(self, profile: Profile, facts: Facts, train: Train) -> float:
        if not self.sizes:
            return 1.0
        return min(train.steps(math.ceil(facts.rows / facts.sites)) / train.steps(profile.size), 10.0)

    def needs(self) -> set[str]:
        return {"totals", "score", "size"}

    def discloses(self) -> tuple[str, ...]:
        return ("a rarity score per site, to three digits; with few classes that fixes the site's counts",)


def _normalised(weights: dict[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {site: weight / total for site, weight in weights.items()}


WEIGHTINGS = Slot[Weighting]("weighting", Weighting, BySize, ByRarity)
