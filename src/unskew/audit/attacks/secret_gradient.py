"""Picking a planted secret out of the sums, by how well each candidate's gradient fits them.

The other rows' gradients drown it, but they crowd into few directions. So each matrix's gradient is whitened
on both sides first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from unskew.audit.attacks.attack import RowAttack
from unskew.audit.finding import NotTried
from unskew.audit.fitting.matrices import Matrices
from unskew.audit.observations import Observation, at_server, at_site
from unskew.audit.planted import DECOYS, holding, secrets
from unskew.audit.recording import Trace
from unskew.audit.viewpoint import Viewpoint
from unskew.job import Job
from unskew.reports.audit_result import Count

SURE = 5.0  # deviations above the other candidates, at which one would top a million such
_ROUNDS, _CHEAP_ROUNDS = 12, 100  # of a run, at an effort of 1; the second where only a last layer trains
# Of the mean variance, for the wide side and the narrow: the more noise there is, the less it pays to whiten.
_FLOORS = ((0.02, 1e-3), (0.3, 1e-3), (5.0, 1e-3), (1.0, 1.0))

Round = dict[str | None, Observation]  # as the server and the attacking site see it
_scores = WeakKeyDictionary[Trace, dict[str | None, Tensor]]()  # both need the same gradients


class SecretGradient(RowAttack):
    name, title, unit = "secret_gradient", "A secret in the sums", "secret"
    how = (
        f"Plants a name or a code in one text. Then works out what each of {DECOYS + 1} such secrets would"
        " have added to the sums, and sees whether the true one stands out."
    )

    def __call__(self, view: Viewpoint) -> Count:
        if not view.run.job.data.text:
            raise NotTried("The job has no column of text.")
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
    """Of the candidates, the true one first; for each attacker that sees the planted row."""
    if (trace := view.run.final) not in _scores:
        most = max(1, round((_CHEAP_ROUNDS if trace.is_dense else _ROUNDS) * view.effort))
        runs = (trace, *view.repeats(trace))
        rounds = [seen for run in runs for seen in _seen(run, view.run.largest)[-most:]]
        _scores[trace] = _scored(trace, rounds, list(_candidates(trace, view.run.job))) if rounds else {}
    return _scores[trace]


def _seen(trace: Trace, site: str) -> list[Round]:
    """Those that the planted row is in. In the last, the other rows are learnt, and add least."""
    rounds = defaultdict[int, Round](dict)
    for who, seen in ((None, at_server(trace.sent)), (site, at_site(trace.sent, site))):
        for one in filter(trace.has_planted, seen):
            rounds[one.round][who] = one
    return [rounds[number] for number in sorted(rounds)]


def _candidates(trace: Trace, job: Job) -> Iterator[tuple[Tensor, Tensor]]:
    """The planted row with each secret, as the model takes it."""
    row, first = trace.sites[str(trace.planted_at)].raw.take(np.arange(1)), torch.arange(1)
    for secret in secrets(job):
        samples = trace.flat.encode(trace.schema, holding(row, secret, job))
        yield samples.take(first), samples.y


def _scored(
    trace: Trace, rounds: Sequence[Round], candidates: Sequence[tuple[Tensor, Tensor]]
) -> dict[str | None, Tensor]:
    """Rounds are whitened together as far as they fit, since the same rows drown the secret in each."""
    if any(x.equal(candidates[0][0]) for x, _ in candidates[1:]):
        raise NotTried("The model's tokeniser cannot tell the secrets apart.")
    last, sums = rounds[-1][None], defaultdict[str | None, Tensor](lambda: torch.zeros(()))
    matrices = Matrices(trace, last.model, last.terms[0].loss, [x for x, _ in candidates])
    for start in range(0, len(rounds), matrices.stacked):
        some = rounds[start : start + matrices.stacked]
        gradients = [matrices.gradients(seen[None], candidates) for seen in some]
        for who in {who for seen in some for who in seen}:
            pairs = [(own, seen[who]) for own, seen in zip(gradients, some, strict=True) if who in seen]
            made = (torch.cat(each, 1) for each in zip(*(own for own, _ in pairs), strict=True))
            sent = map(torch.cat, zip(*(matrices.of(one.vector) for _, one in pairs), strict=True))
            sums[who] = sums[who] + torch.stack([*map(_match, made, sent, matrices.variances)])
    return {who: _combined(own) for who, own in sums.items()}


def _match(gradients: Tensor, seen: Tensor, variances: Tensor) -> Tensor:
    """[floors, candidates, 1 + candidates]: each whitened gradient times the sum, and times the others."""
    both, found = torch.cat([seen[None], gradients]).flatten(1).double(), []
    for wide, narrow in _FLOORS:
        spread = (seen / (variances + wide)).double() @ seen.T.double() / seen.shape[1]
        sizes = spread.diag()
        spread = spread + torch.diag(narrow * (sizes + sizes.mean()) / 2 + 1e-30)
        weighed = spread.inverse() @ (gradients / (variances + wide)).double()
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
