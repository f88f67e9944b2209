"""Objectives: how a site reshapes its cross-entropy, class by class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, field_validator

from unskew.base.lazy import torch
from unskew.base.settings import Part, Slot
from unskew.errors import InputError
from unskew.tasks.loss import Loss

if TYPE_CHECKING:
    from unskew.strategies.parts.criterion import Criterion, Visit


def _times(old: torch.Tensor | None, new: torch.Tensor) -> torch.Tensor:
    return new if old is None else old * new


def _plus(old: torch.Tensor | None, new: torch.Tensor) -> torch.Tensor:
    return new if old is None else old + new


class Objective(Part):
    needs_classes = True

    def shape(self, loss: Loss, counts: torch.Tensor, prior: torch.Tensor) -> Loss:
        """`counts` [C] are the site's own; `prior` [C] is the federation's class shares."""
        raise NotImplementedError

    def needs(self) -> set[str]:
        """Which of "totals" and the fields of a site's profile this part needs."""
        return set()


class Aligned(Objective):
    """Weights each class so that the site's expected gradient follows a shared target (WoLA).

    Absent classes cannot be made up for, and the weights are not renormalised: see `coverage`.
    """

    name: str = "aligned"
    target: Literal["global", "uniform", "robust"] | tuple[NonNegativeFloat, ...] = Field(
        "global",
        description="The class shares to follow: global (the census), uniform, robust (the geometric median"
        " of the sites' shares, which they must agree to send), or a list with one share per class.",
    )
    eps: float = Field(0.001, ge=0, description="Added to the site's share; caps a weight at target / eps.")
    absent: Literal["keep", "ignore"] = Field(
        "keep",
        description="Classes that the site lacks stay in its softmax, as published, and so are pushed down;"
        " or are left out of it.",
    )

    @field_validator("target")
    @classmethod
    def _has_mass(cls, target: str | tuple[float, ...]) -> str | tuple[float, ...]:
        if isinstance(target, tuple) and sum(target) <= 0:
            raise ValueError("give at least one class a share above 0.")
        return target

    def shares(self, prior: torch.Tensor) -> torch.Tensor:
        if isinstance(self.target, tuple):
            return prior.new_tensor(self.target) / sum(self.target)
        return torch.full_like(prior, 1 / len(prior)) if self.target == "uniform" else prior

    def shape(self, loss: Loss, counts: torch.Tensor, prior: torch.Tensor) -> Loss:
        weight = torch.where(counts > 0, self.shares(prior) / (counts / counts.sum() + self.eps), 0.0)
        if self.absent == "ignore":
            loss = replace(loss, shift=_plus(loss.shift, torch.where(counts > 0, 0.0, -1e4)))
        return replace(loss, weight=_times(loss.weight, weight))

    def coverage(self, counts: torch.Tensor, prior: torch.Tensor) -> float:
        """The share of the target that lies on classes the site holds. Below 1, alignment is partial."""
        return float(self.shares(prior)[counts > 0].sum())

    def needs(self) -> set[str]:
        return {"totals"} if self.target == "global" else {"counts"} if self.target == "robust" else set()

    def discloses(self) -> tuple[str, ...]:
        return (COUNTS_IN_CLEAR,) if self.target == "robust" else ()


class Calibrated(Objective):
    """Lowers the logits of locally rare classes in training (FedLC, Zhang et al. 2022).

    The true class stays in the softmax's denominator; the paper prints it without.
    """

    name: str = "calibrated"
    tau: float = Field(1.0, ge=0, description="The margin is tau * count ** -0.25.")

    def shape(self, loss: Loss, counts: torch.Tensor, prior: torch.Tensor) -> Loss:
        return replace(loss, shift=_plus(loss.shift, -self.tau * counts.clamp(min=1e-8) ** -0.25))


class Restricted(Objective):
    """Shrinks the logits of classes the site lacks in training (FedRS, Li and Zhan 2021)."""

    name: str = "restricted"
    factor: float = Field(0.5, ge=0, le=1, description="Multiplies the logits of absent classes.")

    def shape(self, loss: Loss, counts: torch.Tensor, prior: torch.Tensor) -> Loss:
        return replace(loss, scale=_times(loss.scale, torch.where(counts > 0, 1.0, self.factor)))


class Balanced(Objective):
    """Favours classes that are rare in the whole federation (logit adjustment, Menon et al. 2021)."""

    name: str = "balanced"
    strength: float = Field(1.0, ge=0, le=2, description="0 aims at plain accuracy, 1 at balanced accuracy.")

    def shape(self, loss: Loss, counts: torch.Tensor, prior: torch.Tensor) -> Loss:
        floor = prior[prior > 0].min()
        return replace(loss, shift=_plus(loss.shift, self.strength * prior.clamp(min=floor).log()))

    def needs(self) -> set[str]:
        return {"totals"}


class LocallyBalanced(Objective):
    """Adds the log of the site's own class shares to the logits in training (balanced softmax)."""

    name: str = "locally-balanced"

    def shape(self, loss: Loss, counts: torch.Tensor, prior: torch.Tensor) -> Loss:
        return replace(loss, shift=_plus(loss.shift, (counts / counts.sum() + 1e-9).log()))


class Focal(Objective):
    """Counts a sample for less the better it is already classified (focal loss, Lin et al. 2017)."""

    name: str = "focal"
    gamma: float = Field(
        2.0, ge=0, le=10, description="A sample counts (1 - its label's probability) ** gamma."
    )

    def shape(self, loss: Loss, counts: torch.Tensor, prior: torch.Tensor) -> Loss:
        return replace(loss, bends=(*loss.bends, self))

    def bend(self, losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        miss = (-(-losses).expm1()).clamp(min=1e-12)  # at 0 a gamma below 1 has no finite derivative
        damping = miss**self.gamma
        return damping * losses, damping * (1 + self.gamma * (1 - miss) * losses / miss)


class Replacement(Objective):
    """An objective that is no cross-entropy at all. It stands alone, in rounds of local epochs."""

    memory_rows: ClassVar[int] = 0  # the server keeps [memory_rows, C] for each site

    def shape(self, loss: Loss, counts: torch.Tensor, prior: torch.Tensor) -> Loss:
        return loss

    def criterion(self, visit: Visit) -> Criterion:
        raise NotImplementedError


class Inherited(Replacement):
    """Learns a batch's classes from noisy features, and the others from the global model (BalanceFL)."""

    name: str = "inherited"
    temperature: float = Field(2.0, gt=0, le=1e6, description="Softens the logits of the other classes.")
    weight: float = Field(1.0, ge=0, le=1e6, description="How much the global model's teaching counts.")
    smoothing: float = Field(
        0.002, ge=0, le=1e6, description="The reward for a batch's summed entropy over its own classes."
    )

    def criterion(self, visit: Visit) -> Criterion:
        from unskew.strategies.parts.inheritance import Inheritance  # it needs torch

        return Inheritance(visit, self)


class GradientBalancer(Replacement):
    """Evens out, for each class, the pull of its own rows and the push of all others (Fed-GraB)."""

    name: str = "gradient-balancer"
    memory_rows = 3

    def criterion(self, visit: Visit) -> Criterion:
        from unskew.strategies.parts.gradient_balancer import Balancer  # it needs torch

        return Balancer(visit, self.name)

    def discloses(self) -> tuple[str, ...]:
        return ("each site's balance of gradients for every class, which shows the classes that it lacks",)


COUNTS_IN_CLEAR = "each site's class counts, in clear (a site must agree with `join --share-counts`)"
OBJECTIVES = Slot[Objective](
    "objective",
    Aligned,
    Calibrated,
    Restricted,
    Balanced,
    LocallyBalanced,
    Focal,
    Inherited,
    GradientBalancer,
)


def site_loss(objectives: Sequence[Objective], counts: torch.Tensor, prior: torch.Tensor, loss: Loss) -> Loss:
    for objective in objectives:
        if type(loss := objective.shape(loss, counts, prior)) is not Loss:  # the guard reads its slopes
            problem = f"the objective {objective.name} must return a plain Loss"
            raise InputError(f"Use dataclasses.replace(loss, ...), since {problem}.", public=problem)
    return loss
