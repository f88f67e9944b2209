"""Pre-aggregators and a rule, as one pure function of the round's updates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unskew.base.lazy import np
from unskew.base.rng import seed_for
from unskew.strategies.robust.preaggregators import Pre
from unskew.strategies.robust.rules import Mean, Rule
from unskew.strategies.robust.stack import Stack

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Defence:
    """Clipping, then mixing, then the rule, each prepared for `f` hostile rows."""

    pre: tuple[Pre, ...]
    rule: Rule
    f: int

    @property
    def is_mean(self) -> bool:
        """Only the plain mean heeds weights, which are the sites' own claims."""
        return not self.pre and isinstance(self.rule, Mean)

    @property
    def _stages(self) -> list[Pre]:
        return sorted(self.pre, key=lambda stage: not stage.clips)

    def check(self, n: int) -> None:
        """Raise ValueError, with the arithmetic and the remedy, unless n updates are enough."""
        if n < 1:
            raise ValueError("there is no update to aggregate; a round needs at least one site.")
        left = fewest = n
        try:
            for stage in self._stages:
                left = stage.check(left, self.f)
                fewest = min(fewest, left)
            self.rule.check(left, self.f)
        except ValueError as error:
            if fewest == n:
                raise
            raise ValueError(
                f"bucketing turns {n} updates into {fewest}, so give it a smaller `size`. Otherwise: {error}"
            ) from None

    def __call__(self, rows: Tensor, seed: int, weights: Tensor | None = None, memory: Any = None) -> Tensor:
        """The aggregate [d], in fresh memory, of finite `rows` [n, d], which are left as they are.

        `memory` is what the rule's `recall` gave.
        """
        self.check(len(rows))
        if rows.shape[1] == 0:
            return rows.new_empty(0)
        stack = Stack(rows.detach())
        if weights is not None and self.is_mean:
            shares = np.array(weights.tolist(), dtype=np.float64)
            if not (shares.min() >= 0 and 0 < shares.sum() < np.inf):
                raise ValueError("the weights of a mean must be finite, not negative and not all zero.")
            return stack.combine(shares / shares.sum())
        for position, stage in enumerate(self._stages):
            stack = stage(stack, self.f, seed_for(seed, "pre", position))
        return self.rule(stack, self.f, memory)
