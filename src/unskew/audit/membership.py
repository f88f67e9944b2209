"""Whether the final model's loss tells the rows that it trained on from others (Yeom et al. 2018)."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from unskew.audit.finding import NotTried
from unskew.audit.recording import Losses
from unskew.audit.viewpoint import Viewpoint
from unskew.reports.audit_result import MembershipResult

_FEWEST = 10  # rows on each side
_SHUFFLES = 200


def _standing(losses: Tensor, classes: Tensor) -> Tensor:
    """The share of its class that has a higher loss than each row, with ties counted half."""
    standing = torch.zeros(len(losses), dtype=torch.float64)
    for label in classes.unique():
        own = losses[classes == label]
        ordered = own.sort().values
        below = torch.searchsorted(ordered, own) + torch.searchsorted(ordered, own, right=True)
        standing[classes == label] = 1 - below.double() / (2 * len(own))
    return standing


def _auc(standing: Tensor, members: int) -> float:
    """Of the first `members` against the rest, by the sum of ranks."""
    return 0.5 + float(standing[:members].mean() - standing[members:].mean())


def membership(view: Viewpoint) -> MembershipResult:
    parts = [own for site, own in view.run.losses.items() if site not in (None, view.site)]
    if not parts or min(members := sum(len(own.losses) for own in parts), len(view.run.others)) < _FEWEST:
        raise NotTried(f"It needs {_FEWEST} rows that were trained on, and as many that were not.")
    parts.append(view.run.losses[None])
    pooled = Losses(torch.cat([own.losses for own in parts]), torch.cat([own.classes for own in parts]))
    standing, generator = (
        _standing(pooled.losses.nan_to_num(math.inf), pooled.classes),
        view.generator("members"),
    )
    shuffles = (torch.randperm(len(standing), generator=generator) for _ in range(_SHUFFLES))
    chance = torch.tensor([_auc(standing[order], members) for order in shuffles]).quantile(0.95)
    auc, by_chance = round(_auc(standing, members), 4), round(float(chance), 4)
    return MembershipResult(auc=auc, by_chance=by_chance, rows=members, others=len(standing) - members)
