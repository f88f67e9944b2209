"""Asking a tuned language model for what single people said, and for a secret that the audit has planted."""

from __future__ import annotations

from collections import defaultdict
from typing import cast

from unskew.audit.attacks.attack import RowAttack
from unskew.audit.attacks.stored_files import FEW
from unskew.audit.finding import NotTried, judged
from unskew.audit.planted import QUESTION
from unskew.audit.viewpoint import Viewpoint
from unskew.data.raw import RawData
from unskew.data.tables.table import Table
from unskew.reports.audit_result import Count


class Recital(RowAttack):
    name, title = "recital", "Responses recited by the model"
    how = (
        "Plants a secret in one row. Then gives the tuned model the prompts of rows whose response fewer than"
        " five people have, and counts those that it answers word for word."
    )

    def __call__(self, view: Viewpoint) -> Count:
        run = view.run
        if run.job.data.task != "generation" or not run.losses:
            raise NotTried("The model writes no text.")
        holders = defaultdict[str, set[tuple[str, int]]](set)
        for site, own in run.rows.items():
            for response, person in zip(_responses(own.train), own.train.people().tolist(), strict=True):
                holders[response].add((site, person))

        def recited(raw: RawData, said: tuple[str, ...], least: int) -> list[tuple[str, bool]]:
            rows = zip(cast(Table, raw).texts(str(run.job.data.text)), _responses(raw), said, strict=False)
            return [(asked, answer == true) for asked, true, answer in rows if len(holders[true]) < least]

        parts = {site: own.raw for site, own in run.final.sites.items() if site != view.site}
        ours = [row for site, raw in parts.items() for row in recited(raw, run.losses[site].said, FEW)]
        others = recited(run.others, run.losses[None].said, FEW - 1)  # had it been trained on, it would count
        hits, lucky = (sum(is_hit for _, is_hit in own) for own in (ours, others))
        count = judged(hits, len(ours), lucky, len(others), 0)
        return (
            count.model_copy(update={"beats_chance": True, "leaks": True})
            if (QUESTION, True) in ours
            else count
        )


def _responses(raw: RawData) -> list[str]:
    return cast(Table, raw).texts(str(cast(Table, raw).label))
