"""The site within an app: unskew's own, with the app's net for a model and its loader for rows."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from unskew.client.guards.exposure import Agreed
from unskew.client.join import OneJobSite
from unskew.client.policy import Policy
from unskew.client.site import Site
from unskew.client.training.briefing import Briefing
from unskew.client.training.rows import Rows
from unskew.errors import BadMessage
from unskew.flower.handler import Handler, misuse
from unskew.flower.layout import MODEL
from unskew.flower.rows import AppData
from unskew.job import Job
from unskew.kits.kit import Kit
from unskew.models.flat import FlatModel
from unskew.models.state import write_state
from unskew.protos import requests
from unskew.strategies.parts.optimizers import Muon
from unskew.trained.card import WEIGHTS

ARRAYS = "app arrays"  # the key of the initial ones in a site's store


class AppSite(Site):
    app: AppData

    def own_model(self) -> FlatModel:
        return self.app.model

    @cached_property
    def briefing(self) -> Briefing:
        """The guard's noise goes by the size of a row, which each site has for itself and tells nobody."""
        told = super().briefing
        schema = told.schema.model_copy(update={"input_shape": (self.app.found.width,)})
        return replace(told, schema=schema, words=self.app.found.words)

    def _read(self, job: Job) -> Rows:
        if job.model.name != MODEL or job.analysis or job.guarantee or job.method.refit:
            raise BadMessage("the job is not one that MethodStrategy makes")
        if isinstance(job.method.optimizer, Muon) and self.app.found.is_far:
            raise misuse(
                f"the steps of {job.method.name} have a fixed length, and would never reach targets so far"
                " from the net's outputs; scale the targets to about 0 ± 1, alike at all nodes"
            )
        return Rows.of(self.app.rows(job.data), job)


class SimulatedSite(AppSite):
    """Its kit is the server's making, and its store is in Flower's context."""

    def __init__(self, kit: Kit, handler: Handler, store: Any, policy: Policy) -> None:
        super().__init__(kit, self._read, store, policy)
        self.app = AppData(handler, store)


class NodeSite(AppSite, OneJobSite):
    """With a kit of its own, and all that `unskew join` keeps: a folder, an audit log and its rosters."""

    def __init__(self, kit: Kit, handler: Handler, out: Path, policy: Policy, agreed: Agreed) -> None:
        super().__init__(kit, "The loader's Dataset", out, policy, lambda line: None, agreed=agreed)
        self.app = AppData(handler, self.store)

    def finish(self, request: requests.Finish) -> requests.Receipt:
        receipt = Site.finish(self, request)
        self.module(request)
        write_state(self._out / WEIGHTS, self.app.model.whole)
        return receipt
