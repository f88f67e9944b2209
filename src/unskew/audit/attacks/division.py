"""A first-layer unit's weight gradient over its bias gradient is a mean of rows (Phong et al. 2018)."""

from __future__ import annotations

import torch
from torch import Tensor

from unskew.audit.attacks.attack import OnTrace
from unskew.audit.fitting.network import Shapes, layers
from unskew.audit.recording import Trace
from unskew.audit.viewpoint import Viewpoint
from unskew.reports.audit_result import Count

_WORK = 1e11  # products, to mark the guesses


def quotients(vector: Tensor, shapes: Shapes) -> Tensor:
    first = layers(vector, shapes[:2])[0]
    return (first[:, :-1] / first[:, -1:])[first[:, -1] != 0]


class Division(OnTrace):
    name, title = "division", "Division"
    how = (
        "Divides two numbers of a sum, or of one site's update, by each other. Where a single row stirred"
        " that part of the model, the answer is the row."
    )

    def on(self, trace: Trace, view: Viewpoint) -> Count:
        seen, population = view.gradients(trace), trace.population
        most = max(1, int(view.effort * _WORK / population.rows.numel() / trace.shapes[0][0]))
        some = seen[:: -(-len(seen) // most)]
        return population.marked(torch.cat([quotients(one.vector, trace.shapes) for one in some]), view.site)
