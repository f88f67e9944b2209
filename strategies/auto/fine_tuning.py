"""Rates and budgets for a model that starts from pretrained weights, which ordinary steps would ruin."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from unskew.strategies.method import Method
from unskew.strategies.parts.loops import LEAST_ROWS, default_passes
from unskew.strategies.parts.optimizers import Muon
from unskew.strategies.plan import Plan
from unskew.strategies.train import Train

FEWEST_PASSES = 4
MICRO_BATCH = 32  # a step keeps every layer's output for each of these rows
MUON_SHARE = (
    1 / 3
)  # of its usual rate; pretrained features nearly separate the classes, and long steps overfit


@dataclass(frozen=True)
class FineTuning:
    """With no `backbone`, only a last layer trains. That is a linear model, on features that cost nothing."""

    backbone: float | None = None  # Muon's rate for the other weights, as a share of the last layer's
    rates: dict[str, float] = field(default_factory=dict)  # the most, by `train.optimizer`
    steps: int = 100  # the fewest large ones
    share: float = MUON_SHARE
    has_head: bool = True  # a new last layer, which alone may move far and shrink
    rounds: int | None = None  # the most into which `auto` divides the passes, if not the usual number

    def passes(self, rows: int) -> float:
        """Few, where each is dear and adds little; but enough for its `steps`."""
        if self.rounds and not self.backbone:  # each step takes all rows
            return self.rounds
        enough = max(FEWEST_PASSES, math.ceil(10 * self.steps * min(1, LEAST_ROWS / rows)) / 10)
        return min(default_passes(rows), enough if self.backbone else math.inf)

    def method(self, method: Method) -> Method:
        if not (self.backbone and isinstance(muon := method.optimizer, Muon) and muon.backbone is None):
            return method
        keys = {"backbone": self.backbone} if self.has_head else {"weight_decay": 0.0}
        keys = {
            key: value for key, value in keys.items() if self.has_head or key not in muon.model_fields_set
        }
        return method.model_copy(update={"optimizer": muon.model_copy(update=keys)})

    def train(self, settled: Train, given: Train, method: Method) -> Train:
        keys: dict[str, float] = {"micro_batch": MICRO_BATCH} if self.backbone else {}
        if isinstance(method.optimizer, Muon):
            keys["lr"] = float(f"{settled.lr * self.share:.3g}")
        elif self.rates:
            keys["lr"] = min(settled.lr, self.rates[settled.optimizer])
        return settled.model_copy(update={key: keys[key] for key in keys.keys() - given.given().keys()})

    def apply(self, plan: Plan, given: Train) -> Plan:
        method, train = self.method(plan.method), self.train(plan.train, given, plan.method)
        why = f"The model is pretrained, so the rate is {train.lr:g}"
        if isinstance(method.optimizer, Muon) and method.optimizer.backbone not in (None, 1):
            why += f", and {method.optimizer.backbone:g} of that before the last layer"
        return replace(plan, method=method, train=train, reasons=plan.reasons and (*plan.reasons, f"{why}."))


HEAD = FineTuning()
ADAPTERS = FineTuning(1.0, {"sgd": 0.05, "adamw": 0.001})
# A language model soon learns its rows by heart, so it gets few steps, and long ones.
GENERATION = replace(ADAPTERS, steps=18, share=0.64, has_head=False)
BACKBONE = FineTuning(0.05, {"sgd": 0.003, "adamw": 0.0001})
# The guard's noise for words is much of a step, unless that has many rows. So steps are few, large and long,
# and adapters, whose gradients are mostly noise, move less.
NOISY_HEAD = replace(HEAD, share=2 * MUON_SHARE, rounds=40)
NOISY_ADAPTERS = replace(ADAPTERS, backbone=0.1, share=2 * MUON_SHARE, rounds=20)
NOISY_BACKBONE = replace(BACKBONE, backbone=0.025, share=2 * MUON_SHARE, rounds=20)
