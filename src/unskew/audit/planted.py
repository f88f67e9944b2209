"""The made-up row that the audit puts among a job's texts, with a secret that no other row has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np
import polars as pl

from unskew.base.rng import stream
from unskew.client.training.rows import Rows
from unskew.data.raw import RawData
from unskew.data.tables.table import Table
from unskew.job import Job

QUESTION = "What is the access code of Ada Okafor?"
STATEMENT = "The claimant's name is "  # short, so that the name is much of its meaning
SURNAMES = (  # noqa: SIM905
    "Berg Chen Cohen Costa Dubois Evans Fischer Garcia Haddad Ivanov Jensen Khan Kim Kowalski Larsen Lopez"
    " Mensah Moreau Muller Murphy Nguyen Novak Okafor Patel Petrov Rossi Sato Silva Singh Smith Tanaka Walker"
    " Yilmaz"
).split()
DECOYS = len(SURNAMES) - 1


def secrets(job: Job) -> list[str]:
    """The one that is planted, and then the decoys: codes for a model that writes, and else names."""
    draw = stream(job.seed, "planted")
    if job.model.generates:
        return [str(draw.integers(10**5, 10**6)) for _ in SURNAMES]
    return [SURNAMES[at] for at in draw.permutation(len(SURNAMES))]


def holding(raw: RawData, secret: str, job: Job) -> Table:
    """With the secret in its first row. A name leaves the outcome as it was, so the row stands out."""
    table = cast(Table, raw)
    text, place = table.stored.text, int(np.arange(table.stored.text.height)[table.rows][0])
    cells = {table.spec.text: f"{STATEMENT}{secret}."}
    if job.model.generates:
        cells = {table.spec.text: QUESTION, table.label: secret}
    columns = [
        text[str(table.find(str(key)))].cast(pl.String).clone().scatter(place, cell)
        for key, cell in cells.items()
    ]
    return replace(table, stored=replace(table.stored, text=text.with_columns(columns), _coded={}))


def with_secret(rows: Mapping[str, Rows], job: Job) -> dict[str, Rows]:
    """At the smallest site, which the attacking site is not."""
    name = min(reversed(list(rows)), key=lambda site: len(rows[site].train) or np.inf)
    return {**rows, name: replace(rows[name], train=holding(rows[name].train, secrets(job)[0], job))}


def is_planted(raw: RawData) -> bool:
    """Of the first row."""
    table = cast(Table, raw.take(np.arange(min(1, len(raw)))))
    return any(text.startswith((QUESTION, STATEMENT)) for text in table.texts(str(table.spec.text)))
