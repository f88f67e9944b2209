"""Server optimisers: how a round's combined update moves the global model. Buffers bypass them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pydantic import Field

from unskew.base.lazy import torch
from unskew.base.settings import Part, Slot
from unskew.strategies.parts.newton_schulz import orthogonalised
from unskew.strategies.parts.steppers import BETAS, adam_direction
from unskew.strategies.state import Cohort, State


class Optimizer(Part):
    """Applies the update as it is."""

    name: str = "sgd"
    lr: float = Field(1.0, gt=0, le=1e6, description="The server's rate, a factor on the step.")

    def step(self, state: State, cohort: Cohort, rate: float) -> None:
        """`rate` is the learning rate if the update is a gradient, and 1 if the sites have applied it."""
        state.params.sub_(self.direction(state, cohort), alpha=rate * self.lr)

    def direction(self, state: State, cohort: Cohort) -> torch.Tensor:
        return cohort.delta

    def can_coast(self, state: State) -> bool:
        """Whether a step with no update would still move the model."""
        return "velocity" in state.tensors and getattr(self, "beta", getattr(self, "beta1", 1)) > 0

    def output(self, state: State) -> torch.Tensor:
        """The parameters to score and to save."""
        return state.params


class Momentum(Optimizer):
    """Adds up the rounds' updates with decay (FedAvgM, Hsu et al. 2019)."""

    name: str = "momentum"
    beta: float = Field(0.9, ge=0, lt=1, description="The decay. Steps grow by 1 / (1 - beta).")
    nesterov: bool = Field(True, description="Look one step ahead; false is the heavy ball.")

    def direction(self, state: State, cohort: Cohort) -> torch.Tensor:
        velocity = state.vector("velocity")
        torch.add(cohort.delta, velocity, alpha=self.beta, out=velocity)
        return cohort.delta.add(velocity, alpha=self.beta) if self.nesterov else velocity


class Adam(Optimizer):
    """Scales each coordinate by its recent size, without bias correction (FedAdam, Reddi et al. 2021)."""

    name: str = "adam"
    lr: float = Field(0.01, gt=0, le=1e6, description="The server's rate: about how far a weight moves.")
    beta1: float = Field(0.9, ge=0, lt=1, description="Decay of the mean.")
    beta2: float = Field(0.99, ge=0, lt=1, description="Decay of the mean square.")
    tau: float = Field(0.001, gt=0, description="Added to the root mean square.")

    def direction(self, state: State, cohort: Cohort) -> torch.Tensor:
        mean = state.vector("velocity").lerp_(cohort.delta, 1 - self.beta1)
        square = state.vector("square", self.tau**2)
        self._track(square, cohort.delta.square())
        return mean / square.sqrt().add_(self.tau)

    def _track(self, square: torch.Tensor, fresh: torch.Tensor) -> None:
        square.lerp_(fresh, 1 - self.beta2)


class Yogi(Adam):
    """Adam whose scale changes by bounded steps (FedYogi, Reddi et al. 2021)."""

    name: str = "yogi"

    def _track(self, square: torch.Tensor, fresh: torch.Tensor) -> None:
        square.addcmul_(fresh, (square - fresh).sign_(), value=-(1 - self.beta2))


class AdamW(Optimizer):
    """torch's AdamW (Loshchilov and Hutter 2019) on the sites' gradients; `train.optimizer` selects it."""

    name: str = "adamw"
    weight_decay: float = Field(0.01, ge=0, description="A step shrinks the weights by this times the rate.")

    def direction(self, state: State, cohort: Cohort) -> torch.Tensor:
        state.values["adamw steps"] = count = state.values.get("adamw steps", 0) + 1
        step = adam_direction(cohort.delta, state.vector("velocity"), state.vector("square"), count, BETAS)
        return step.add_(state.params, alpha=self.weight_decay)


class Extrapolation(Optimizer):
    """Lengthens the step when the sites' updates cancel out (FedExP, Jhunjhunwala et al. 2023).

    The model that is scored and saved is the mean of the last two.
    """

    name: str = "extrapolation"
    eps: float = Field(0.001, gt=0, description="Bounds the step when the mean update is near zero.")

    def direction(self, state: State, cohort: Cohort) -> torch.Tensor:
        state.tensors["last-params"] = state.params.clone()
        stretch = cohort.mean_square / (2 * (float(cohort.delta.square().sum()) + self.eps))
        return cohort.delta * max(1.0, stretch)

    def output(self, state: State) -> torch.Tensor:
        return (state.params + state.tensors.get("last-params", state.params)) / 2


class Muon(Optimizer):
    """Moves each weight matrix equally in all the directions of its momentum (Muon, Jordan et al. 2024).

    That suits few, large batches. Biases and other vectors take Adam's step.
    """

    name: str = "muon"
    lr: float = Field(
        0.03, gt=0, le=1e6, description="The server's rate; a weight moves about a fifth of it."
    )
    beta: float = Field(0.6, ge=0, lt=1, description="Decay of the Nesterov momentum.")
    weight_decay: float = Field(0.5, ge=0, description="A step shrinks each matrix by this times the rate.")
    backbone: float | None = Field(
        None,
        ge=0,
        description="For fine-tuning: layers before the last take this share of the rate, and don't shrink.",
    )

    def direction(self, state: State, cohort: Cohort) -> torch.Tensor:
        state.values["muon steps"] = count = state.values.get("muon steps", 0) + 1
        sizes = [math.prod(shape) for shape in state.shapes]
        velocity = state.vector("velocity").mul_(self.beta).add_(cohort.delta)
        model = state.params if state.origin is None else state.origin
        vectors = (velocity, cohort.delta, model, out := torch.empty_like(velocity))
        rates = self._rates(state.shapes)
        pieces = zip(state.shapes, *(vector.split(sizes) for vector in vectors), strict=True)
        for i, (shape, momentum, delta, weights, step) in enumerate(pieces):
            gain, decay = rates[i]
            if len(shape) > 1 and len(delta):
                ahead = delta.add(momentum, alpha=self.beta).view(shape[0], -1)
                torch.mul(orthogonalised(ahead).reshape(-1), gain * max(ahead.shape) ** 0.5, out=step)
                step.add_(weights, alpha=decay)
            else:
                square = state.tensors.setdefault(f"square/{i}", torch.zeros_like(delta))
                spread = (square.lerp_(delta.square(), 1 - 0.95) / (1 - 0.95**count)).sqrt_().add_(1e-8)
                torch.div(momentum * (gain * (1 - self.beta) / (1 - self.beta**count)), spread, out=step)
        return out

    def _rates(self, shapes: Sequence[tuple[int, ...]]) -> list[tuple[float, float]]:
        """Each tensor's gain and decay. Over a backbone, the last layer moves as if it were alone."""
        matrices = [i for i, shape in enumerate(shapes) if len(shape) > 1]
        first = matrices[-1] if matrices and self.backbone is not None else 0
        own = (0.2 * _lone_layer_gain(shapes[first:]), self.weight_decay)
        return [(0.2 * (self.backbone or 0.0), 0.0)] * first + [own] * (len(shapes) - first)


def _lone_layer_gain(shapes: Sequence[tuple[int, ...]]) -> float:
    """In a deep network the layers' steps multiply. A model of one matrix needs longer ones, at any width."""
    matrices = [shape for shape in shapes if len(shape) > 1]
    return 50 / math.sqrt(max(matrices[0][0], math.prod(matrices[0][1:]))) if len(matrices) == 1 else 1.0


OPTIMIZERS = Slot[Optimizer]("optimizer", Optimizer, Momentum, Adam, Yogi, AdamW, Extrapolation, Muon)
