"""One site's predictions beside its outcomes. They never leave it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray
from scipy import special

from unskew.analyses.fits.likelihoods import LINKS, Cox, Glm, Likelihood
from unskew.analyses.study import Floats, Ints, PeopleRows, Seat
from unskew.analyses.validation.scheme import Scheme
from unskew.tasks.survival import Survival
from unskew.tasks.task import Task, outputs_in_batches

if TYPE_CHECKING:
    from unskew.data.raw import RawData
    from unskew.data.samples import Samples

Columns = dict[str, NDArray[Any]]  # each has an entry for each row

_FARTHEST = 30.0  # of a network's output, on the link's scale


def columns_of(
    scheme: Scheme, raw: RawData, eta: Floats, y: Floats, expected: Floats, time: Floats
) -> Columns:
    """`eta` is the prediction on the link's scale, and `expected` on the outcome's."""
    members = np.array([np.ones(len(raw), bool), *(own.of(raw) for own in scheme.subgroups)]).T
    found: Columns = {"eta": eta, "y": y, "expected": expected, "time": time, "members": members}
    return found if (whose := raw.groups()) is None else found | {"whose": whose}


def of_model(
    scheme: Scheme, task: Task, module: torch.nn.Module, parts: Sequence[tuple[RawData, Samples]]
) -> bytes:
    """A trained model's predictions for rows and their samples, as a site keeps them."""
    found = [_of_part(scheme, task, module, *part) for part in parts if len(part[0])]
    found = found or [columns_of(scheme, parts[0][0], *np.zeros((4, 0)))]
    return safetensors.numpy.save(
        {name: np.ascontiguousarray(np.concatenate([own[name] for own in found])) for name in found[0]}
    )


def _of_part(scheme: Scheme, task: Task, module: torch.nn.Module, raw: RawData, samples: Samples) -> Columns:
    _, answers, truths = (torch.cat(own) for own in zip(*outputs_in_batches(module, samples), strict=True))
    outputs = task.calibrated(answers).nan_to_num(0.0, 0.0, 0.0)
    targets, time = truths.cpu().double().numpy(), np.zeros(len(raw))
    if scheme.family == "binomial":
        chosen = outputs.argmax(1) if scheme.score == "accuracy" else torch.ones(len(raw), dtype=torch.long)
        others = outputs.scatter(1, chosen[:, None], -torch.inf).logsumexp(1)
        outputs, y = outputs.gather(1, chosen[:, None]) - others[:, None], 1.0 * (targets == chosen.numpy())
    elif isinstance(task, Survival):
        time, y = targets[:, 0], targets[:, 1]
    else:
        y = targets[:, 0]
    eta = outputs[:, 0].numpy().clip(-_FARTHEST, _FARTHEST)
    if isinstance(task, Survival):
        return columns_of(scheme, raw, eta, y, (np.exp(eta) * task.expected(time)).clip(1e-9, 50), time)
    return columns_of(scheme, raw, eta, y, special.expit(eta) if scheme.family == "binomial" else eta, time)


@dataclass(frozen=True, eq=False)
class Predictions(PeopleRows):
    scheme: Scheme
    seat: Seat
    columns: Columns

    @classmethod
    def loaded(cls, scheme: Scheme, seat: Seat, kept: bytes) -> Predictions:
        return cls(scheme, seat, safetensors.numpy.load(kept))

    def __len__(self) -> int:
        return len(self.y)

    @property
    def eta(self) -> Floats:
        return self.columns["eta"]

    @property
    def y(self) -> Floats:
        return self.columns["y"]

    @property
    def expected(self) -> Floats:
        return self.columns["expected"]

    @property
    def time(self) -> Floats:
        return self.columns["time"]

    @property
    def is_guarded(self) -> bool:
        return self.scheme.guarded

    @cached_property
    def person(self) -> Ints | None:
        people, codes = np.unique(self.columns.get("whose", np.zeros(0)), return_inverse=True)
        return codes.astype(np.int64) if len(people) < len(codes) else None

    def of_group(self, group: int) -> Predictions:
        rows = self.columns["members"][:, group]
        return Predictions(self.scheme, self.seat, {name: own[rows] for name, own in self.columns.items()})

    def of_slope(self, centre: float | None = None) -> Likelihood:
        """In which the prediction's coefficient is the calibration slope.

        With a `centre`, the intercept there comes first. Without, this site has its own.
        """
        if self.scheme.family == "cox":
            return Cox(self.eta[:, None], self.time, self.y == 1)
        x = [self.eta] if centre is None else [np.ones(len(self)), self.eta - centre]
        return Glm(LINKS[self.scheme.family], np.column_stack(x), self.y, own_intercept=centre is None)

    def of_intercept(self) -> Likelihood:
        """In which the one coefficient is the calibration intercept."""
        ones, family = np.ones((len(self), 1)), self.scheme.family
        if family == "cox":
            return Glm(LINKS["poisson"], ones, self.y, offset=np.log(self.expected))
        return Glm(LINKS[family], ones, self.y, offset=self.eta)
