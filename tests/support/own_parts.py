"""Parts of a user's own, for every slot. Most do what a built-in one does, in other words."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from unskew.strategies import Correction, Curriculum, Epochs, Objective, Optimizer, Pre, Rule, Weighting
from unskew.tasks.loss import Loss

Path(__file__).with_name("imported").touch()


class HeavyBall(Optimizer):
    beta: float = 0.5
    kind: Literal["plain"] = "plain"

    def direction(self, state, cohort):
        return state.vector("ball").mul_(self.beta).add_(cohort.delta)


class Pull(Correction):
    def direction(self, grad, params, start, steer):
        grad += 0.5 * (params - start)


class Sized(Weighting):
    def weights(self, cohort, facts):
        return {site: own.size / sum(each.size for each in cohort.values()) for site, own in cohort.items()}

    def needs(self):
        return {"size"}

    def discloses(self):
        return ("the phase of the moon",)


class Middle(Rule):
    def __call__(self, stack, f, memory=None):
        return stack.dense().quantile(0.5, dim=0).float()


class Blend(Pre):
    def matrix(self, stack, f, seed):
        return np.full((len(stack), len(stack)), 1 / len(stack))


class Doubled(Objective):
    factor: float = 2.0

    def shape(self, loss, counts, prior):
        return replace(loss, weight=torch.full_like(prior, self.factor))


class Everything(Curriculum):
    def subsets(self, y, epochs, score, rng):
        return (torch.arange(len(y)) for _ in range(epochs))


class TwoSites(Epochs):
    def rounds(self, usual):
        class Rounds(usual):
            def cohort(self, state, federation):
                return federation.sites()[:2]

        return Rounds


class Loud(Correction):
    def direction(self, grad, params, start, steer):
        grad *= 1024


class Unmeasured(Objective):
    def shape(self, loss, counts, prior):
        @dataclass(frozen=True)
        class Quiet(Loss):
            def lengths(self, outputs, slope):
                return torch.zeros(len(outputs))

        return Quiet()


class Reference(Epochs):
    is_reference = True


class Unfinished(Rule):
    pass


class Returns(Correction):
    def direction(self, grad, params, start, steer):
        return grad + params - start


class Misspelt(Correction):
    def directions(self, grad, params, start, steer):
        grad += params - start


class Scalar(Rule):
    def __call__(self, stack, f, memory=None):
        return stack.dense().median()


class Selfish(Optimizer):
    def direction(self, state, cohort):
        self.last = cohort.delta
