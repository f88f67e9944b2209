"""What simulated attackers send. They see the round's honest updates, and can try out the defence."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from unskew.base.lazy import np, torch
from unskew.base.settings import Part, Slot

if TYPE_CHECKING:
    from torch import Tensor

_FLOAT32_MAX = 3.4e38


@dataclass(frozen=True)
class _Round:
    """What the attackers know."""

    honest: Tensor
    count: int
    defence: Callable[[Tensor], Tensor]
    rng: np.random.Generator
    step: int
    memory: dict[str, float]


class Attack(Part):
    """How the attackers of a simulation lie."""

    flips_labels: ClassVar[bool] = False  # then attackers train, on wrong labels, and forge nothing
    jitter: float = Field(
        0.0, ge=0, description="Each attacker adds its own noise, of this many times the honest deviation."
    )

    def forge(
        self,
        honest: Tensor,
        count: int,
        defence: Callable[[Tensor], Tensor],
        rng: np.random.Generator,
        step: int,
        memory: dict[str, float],
    ) -> Tensor:
        """The attackers' rows [count, d], given the honest ones [h, d]. Equal rows share their storage.

        `defence` maps the honest rows followed by the forged ones to the aggregate, and must be pure.
        `memory` is the attack's own, kept from step to step.
        """
        if count == 0 or len(honest) == 0:  # there is nothing to aim at
            return honest.new_zeros(count, honest.shape[1])
        rows = self._lie(_Round(honest, count, defence, rng, step, memory)).expand(count, -1)
        if not self.jitter:
            return rows
        noise = torch.from_numpy(rng.standard_normal(tuple(rows.shape), dtype="float32")).to(rows)
        return rows.addcmul(noise, _deviation(honest, honest.mean(0)), value=self.jitter)

    @abstractmethod
    def _lie(self, seen: _Round) -> Tensor:
        """One row [d] for all attackers, or a row each [count, d]."""


class SignFlip(Attack):
    """Sends the opposite of the honest mean."""

    name: Literal["sign-flip"] = "sign-flip"

    def _lie(self, seen: _Round) -> Tensor:
        return seen.honest.mean(0).neg_()


def _deviation(honest: Tensor, mean: Tensor) -> Tensor:
    """The sample deviation of each coordinate; zero for one row. Much quicker than `std(0)`."""
    squares, offset = torch.zeros_like(mean), torch.empty_like(mean)
    for row in honest:
        torch.sub(row, mean, out=offset)
        squares.addcmul_(offset, offset)
    return squares.div_(max(1, len(honest) - 1)).sqrt_()


class ALIE(Attack):
    """A little is enough: the honest mean, shifted by z standard deviations in every coordinate."""

    name: Literal["alie"] = "alie"
    z: float | Literal["formula"] = Field(
        1.5, description='The shift; "formula" derives it from the numbers of sites and attackers.'
    )

    def _lie(self, seen: _Round) -> Tensor:
        z = self.formula(len(seen.honest) + seen.count, seen.count) if self.z == "formula" else self.z
        mean = seen.honest.mean(0)
        return mean.add_(_deviation(seen.honest, mean), alpha=z)

    @staticmethod
    def formula(n: int, f: int) -> float:
        """The shift at which enough honest sites lie farther out to give the attackers a majority."""
        supporters = max(1, n // 2 + 1 - f)
        share = (n - f - supporters) / (n - f)
        return NormalDist().inv_cdf(share) if share > 0 else 0.0


class FOE(Attack):
    """Fall of empires (inner-product manipulation): the honest mean times -tau."""

    name: Literal["foe"] = "foe"
    tau: float = Field(2.0, ge=0, description="The factor; above (n - f) / f it reverses a plain mean.")

    def _lie(self, seen: _Round) -> Tensor:
        return seen.honest.mean(0).mul_(-self.tau)


class _Tuned(Attack):
    """Sends `origin + factor * direction`, with the factor that moves the defence's result the most."""

    every: int = Field(10, ge=1, description="Steps between searches for the factor.")
    search: Literal["near", "grid"] = Field(
        "near", description="After the first search: try 8 factors about the last best, or the whole grid."
    )
    grid: ClassVar[tuple[float, ...]]

    @abstractmethod
    def _line(self, honest: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        """The origin and the direction."""

    def _lie(self, seen: _Round) -> Tensor:
        mean, memory = seen.honest.mean(0), seen.memory
        origin, direction = self._line(seen.honest, mean)
        if "factor" not in memory or seen.step - memory["searched"] >= self.every:
            rows = torch.cat([seen.honest, mean.expand(seen.count, -1)])

            def damage(factor: float) -> float:
                rows[len(seen.honest) :] = origin.add(direction, alpha=factor)
                return float(torch.dist(seen.defence(rows), mean))

            memory.update(factor=max(self._candidates(memory.get("factor")), key=damage), searched=seen.step)
        return origin.add(direction, alpha=memory["factor"])

    def _candidates(self, last: float | None) -> Sequence[float]:
        if last is None or self.search == "grid":
            return self.grid
        # The long strides and the other sign let the factor follow a peak that has moved.
        near = (*(last + stride for stride in (0, 0.25, -0.25, 0.75, -0.75, 2, -2)), -last)
        return [factor for factor in self.grid if factor in near]


class TunedALIE(_Tuned):
    """ALIE with the z, from -10 to 10, that does the most damage to this defence."""

    name: Literal["alie-tuned"] = "alie-tuned"
    grid: ClassVar[tuple[float, ...]] = (0.0, *(sign * k / 4 for k in range(1, 41) for sign in (1, -1)))

    def _line(self, honest: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        return mean, _deviation(honest, mean)


class TunedFOE(_Tuned):
    """FOE with the tau, from 0 to 10, that does the most damage to this defence."""

    name: Literal["foe-tuned"] = "foe-tuned"
    grid: ClassVar[tuple[float, ...]] = tuple(k / 4 for k in range(41))

    def _line(self, honest: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(mean), -mean


class Stealth(Attack):
    """Pushes against the honest mean, with enough noise of each liar's own that `vetted` sees no ring."""

    name: Literal["stealth"] = "stealth"
    correlation: float = Field(
        0.45, ge=0, le=1, description="Between two liars' offsets; just under the vetted rule's threshold."
    )
    reach: float = Field(2.0, gt=0, description="A liar's distance from the mean, over an honest site's.")

    def _lie(self, seen: _Round) -> Tensor:
        mean = seen.honest.mean(0)
        deviation = _deviation(seen.honest, mean)
        noise = torch.from_numpy(seen.rng.standard_normal((seen.count, len(mean)), dtype=np.float32)).to(mean)
        own, common = (torch.nn.functional.normalize(v, dim=-1) for v in (noise.mul_(deviation), -mean))
        offsets: Tensor = own * math.sqrt(1 - self.correlation) + common * math.sqrt(self.correlation)
        return mean + offsets * (self.reach * float(deviation.norm()))


class Mimic(Attack):
    """Copies one honest site, so that its data counts many times over."""

    name: Literal["mimic"] = "mimic"
    target: int = Field(
        0, ge=0, description="Which of the round's honest sites, in name order; past the last it wraps round."
    )

    def _lie(self, seen: _Round) -> Tensor:
        return seen.honest[self.target % len(seen.honest)].clone()


class LabelFlip(Attack):
    """Trains as an honest site does, but on label C - 1 - y in place of y."""

    name: Literal["label-flip"] = "label-flip"
    flips_labels: ClassVar[bool] = True

    def _lie(self, seen: _Round) -> Tensor:
        raise TypeError("label-flip attackers train; ask `flips_labels` before `forge`.")


class Gaussian(Attack):
    """Sends normal noise, a separate draw for each attacker."""

    name: Literal["gaussian"] = "gaussian"
    mean: float = Field(0.0, description="The mean of every coordinate.")
    deviation: float = Field(1.0, gt=0, description="The standard deviation of every coordinate.")

    def _lie(self, seen: _Round) -> Tensor:
        noise = seen.rng.standard_normal((seen.count, seen.honest.shape[1]), dtype=np.float32)
        return torch.from_numpy(noise).to(seen.honest).mul_(self.deviation).add_(self.mean)


class _Spoiled(Attack):
    """Sends one bad value."""

    coordinates: Literal["all", "one"] = Field(
        "all", description="Spoil every coordinate, or a random one of the honest mean."
    )

    def _spoil(self, seen: _Round, value: float) -> Tensor:
        row = seen.honest.mean(0)
        row[slice(None) if self.coordinates == "all" else int(seen.rng.integers(len(row)))] = value
        return row


class NaN(_Spoiled):
    """Sends NaN, which the server's checks must reject."""

    name: Literal["nan"] = "nan"

    def _lie(self, seen: _Round) -> Tensor:
        return self._spoil(seen, math.nan)


class Inf(_Spoiled):
    """Sends infinity, which the server's checks must reject."""

    name: Literal["inf"] = "inf"

    def _lie(self, seen: _Round) -> Tensor:
        return self._spoil(seen, math.inf)


class Huge(_Spoiled):
    """Sends a huge finite value, which passes the server's checks and is left to the rule."""

    name: Literal["huge"] = "huge"
    value: float = Field(1e30, ge=-_FLOAT32_MAX, le=_FLOAT32_MAX, description="The value to send.")

    def _lie(self, seen: _Round) -> Tensor:
        return self._spoil(seen, self.value)


ATTACKS: Slot[Attack] = Slot(
    "attack", SignFlip, ALIE, FOE, TunedALIE, TunedFOE, Stealth, Mimic, LabelFlip, Gaussian, NaN, Inf, Huge
)
