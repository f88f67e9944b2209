"""Picking a planted secret out of the sums, by how well each candidate's gradient fits them.

The other rows' gradients drown it, but they crowd into few directions. So each adapter's gradient is whitened
on both sides first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from unskew.audit.attacks.attack import RowAttack
from unskew.audit.attacks.recital import QUESTION, codes
from unskew.audit.finding import NotTried
from unskew.audit.observations import Observation, at_server, at_site
from unskew.audit.recording import Trace
from unskew.audit.viewpoint import Viewpoint
from unskew.data.tables.table import Table
from unskew.models.flat import FlatModel
from unskew.reports.audit_result import Count

if TYPE_CHECKING:
    from unskew.models.hub.causal import CausalModel

DECOYS = 32
SURE = 5.0  # deviations above the other candidates, at which one would top a million such
_ROUNDS = 12  # at an effort of 1
_REFERENCE = 150  # rows that no site trained on, which show the crowded directions
_FLOORS = (0.02, 0.3, 5.0)  # of the mean variance: the more noise there is, the less it pays to whiten

Sides = tuple[Tensor, Tensor]  # of an adapter's matrix, for each row and token: the narrow one, and the wide
_scores = WeakKeyDictionary[Trace, dict[str | None, Tensor]]()  # all viewpoints need the same gradients


class SecretGradient(RowAttack):
    name, title, unit = "secret_gradient", "A secret in the sums", "secret"
    how = (
        f"Plants a secret code in one row. Then works out what each of {DECOYS + 1} codes would have added to"
        " the sums, and sees whether the true one stands out."
    )

    def __call__(self, view: Viewpoint) -> Count:
        if not view.run.job.model.generates:
            raise NotTried("The model writes no text.")
        if (scores := scores_of(view).get(view.site)) is None:
            raise NotTried("No gradient of the planted row is seen.")
        is_hit, *lucky = (standing_out(scores) > SURE).tolist()
        found = {"rebuilt": int(is_hit), "rows": 1, "by_chance": sum(lucky), "others": DECOYS}
        return Count(**found, excess=is_hit - sum(lucky) / DECOYS, beats_chance=is_hit, leaks=is_hit)


def standing_out(scores: Tensor) -> Tensor:
    """By how many of the others' deviations each lies above them."""
    others = scores.expand(len(scores), -1)[~torch.eye(len(scores), dtype=torch.bool)].view(len(scores), -1)
    return ((scores - others.mean(1)) / others.std(1)).nan_to_num(0.0, 0.0, 0.0)


def scores_of(view: Viewpoint) -> dict[str | None, Tensor]:
    """Of the candidates, the true one first; for the server and for each site that sees the planted row."""
    if (trace := view.run.final) not in _scores:
        candidates = cast("CausalModel", trace.flat.module).tokens(
            [QUESTION] * (DECOYS + 1), codes(view.run.job.seed, DECOYS + 1)
        )
        rounds = _seen(trace, max(1, round(_ROUNDS * view.effort)))
        _scores[trace] = _scored(trace, rounds, candidates.fetch(torch.arange(DECOYS + 1))) if rounds else {}
    return _scores[trace]


def _seen(trace: Trace, most: int) -> list[dict[str | None, Observation]]:
    """The last rounds that the planted row is in. By then the other rows are learnt, and add least."""
    prompts = [text for raw, _ in trace.sites.values() for text in _prompts(cast(Table, raw))]
    planted, rounds = prompts.index(QUESTION), defaultdict[int, dict[str | None, Observation]](dict)
    for who in (None, *trace.sites):
        for one in at_site(trace.sent, who) if who else at_server(trace.sent):
            if planted in one.rows:
                rounds[one.round][who] = one
    return [rounds[number] for number in sorted(rounds)[-most:]]


def _prompts(table: Table) -> list[str]:
    return table.texts(str(table.spec.text))


def _scored(
    trace: Trace, rounds: Sequence[dict[str | None, Observation]], candidates: Tensor
) -> dict[str | None, Tensor]:
    flat, sums = trace.flat, defaultdict[str | None, Tensor](lambda: torch.zeros(()))
    flat.write(rounds[-1][None].model)
    variances, axes = zip(*_crowding(trace), strict=True)
    for seen in rounds:
        flat.write(seen[None].model)
        pieces = (_sides(flat, some) for some in candidates.split(_at_once(trace)))
        by_piece = [[narrow.mT @ wide for narrow, wide in piece] for piece in pieces]
        gradients = [torch.cat(own) @ turn for *own, turn in zip(*by_piece, axes, strict=True)]
        for who, one in seen.items():
            views = zip(flat.views(one.vector), axes, strict=True)
            turned = ((own if len(own) <= own.shape[1] else own.T) @ turn for own, turn in views)
            sums[who] = sums[who] + torch.stack([*map(_match, gradients, turned, variances)])
    return {who: _combined(own) for who, own in sums.items()}


def _sides(flat: FlatModel, x: Tensor) -> list[Sides]:
    """A matrix's gradient is the sum over the tokens of the products of its two sides."""
    model, calls = cast("CausalModel", flat.module), dict[nn.Module, tuple[Tensor, Tensor]]()
    owners = [model.get_submodule(name.removesuffix(".weight")) for name in flat.names]
    with ExitStack() as hooks, torch.enable_grad():
        for layer in owners:
            hooks.enter_context(layer.register_forward_hook(lambda own, a, z: calls.update({own: (a[0], z)})))
        loss = model.losses(x.to(flat.device))[:, 0].sum()
        slopes = torch.autograd.grad(loss, [calls[layer][1] for layer in owners])
    pairs = (
        (slope.cpu(), calls[layer][0].detach().cpu()) for layer, slope in zip(owners, slopes, strict=True)
    )
    return [(a, b) if a.shape[-1] <= b.shape[-1] else (b, a) for a, b in pairs]


def _crowding(trace: Trace) -> list[tuple[Tensor, Tensor]]:
    """For each matrix, the principal variances and axes of its wide side. Their mean variance is 1."""
    rows = torch.arange(len(trace.others))[:: -(-len(trace.others) // _REFERENCE)]
    totals = [torch.zeros(max(shape), max(shape)) for shape in trace.shapes]
    for x in trace.others.batches(rows.split(_at_once(trace))):
        for total, (narrow, wide) in zip(totals, _sides(trace.flat, x), strict=True):
            used = wide[narrow.any(-1) & wide.any(-1)]
            used = used / used.norm(dim=1, keepdim=True).sqrt()  # or a few tokens would be all of it
            total.addmm_(used.T, used)
    found = (torch.linalg.eigh(total / total.diag().mean().clamp(min=1e-30)) for total in totals)
    return [(variances.clamp(min=0), axes) for variances, axes in found]


def _at_once(trace: Trace) -> int:
    return min(DECOYS + 1, trace.others.inputs.most_rows or 1)


def _match(gradients: Tensor, seen: Tensor, variances: Tensor) -> Tensor:
    """[floors, candidates, 1 + candidates]: each whitened gradient times the sum, and times the others."""
    both, found = torch.cat([seen[None], gradients]).flatten(1).double(), []
    for floor in _FLOORS:
        spread = seen / (variances + floor) @ seen.T / seen.shape[1]
        spread += (1e-3 * spread.diag().mean() + 1e-30) * torch.eye(len(spread))
        weighed = spread.double().inverse() @ (gradients / (variances + floor)).double()
        found.append(weighed.flatten(1) @ both.T * bool(seen.any()))
    return torch.stack(found)


def _combined(products: Tensor) -> Tensor:
    """Each matrix takes the floor at which it is sharpest, and counts by how little its scores vary."""
    scores, errors = _regressed(products)
    stray = scores.square().sort().values[..., :-1].mean(-1).nan_to_num(torch.inf)  # but for the best
    blur = (stray * errors.square().median(-1).values).nan_to_num(torch.inf)
    chosen = torch.arange(len(products)), blur.argmin(1)
    return _regressed((products[chosen] / stray[chosen][:, None, None].clamp(min=1e-30)).sum(0))[0]


def _regressed(products: Tensor) -> tuple[Tensor, Tensor]:
    """Each candidate's coefficient in a fit of the sums, in standard errors; and those errors.

    What the candidates have in common, such as the prompt, drops out.
    """
    inverse = torch.linalg.pinv(products[..., 1:], hermitian=True)
    errors = inverse.diagonal(0, -2, -1).sqrt()
    return (inverse @ products[..., :1])[..., 0] / errors, errors
