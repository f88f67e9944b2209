"""[validation] of a trained model: each site keeps its predictions, and the measures are summed over them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import ValidationError

from unskew.analyses.study import Floats
from unskew.analyses.validation.measures import MEASURE, Measure, disclosures
from unskew.analyses.validation.predictions import Predictions, of_model
from unskew.analyses.validation.scheme import Scheme
from unskew.errors import BadMessage
from unskew.protos import census_pb2 as pb
from unskew.queries.scores import OfModel
from unskew.queries.study import calibrated
from unskew.secagg.handshake import Peers, parse
from unskew.sums.layouts import Reals, Whole
from unskew.sums.query import Context, Query, Total
from unskew.sums.share import Share
from unskew.tasks import task_of

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData
    from unskew.job.prospect import Prospect

PREDICTIONS = "predictions"  # in a site's store


class Predict(OfModel[None]):
    """Nothing is summed. A site that the model was trained without keeps its predictions for all its rows.

    If the job leaves no site out, each keeps those for its held-back rows.
    """

    kind, one_roster = "evaluate.predict", True
    reveals: ClassVar[str] = (
        "for validation.new_site: all the sums of training again, up to five times, each time without one"
        " site or a fifth of them. Their differences show roughly what those sites add, under the usual noise"
    )

    calibration: str | None = None

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return bool(run.job.validation and run.methods)

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        return [cls.reveals] * run.job.leaves_sites_out

    def layout(self, context: Context) -> Whole:
        return Whole(1)

    def share(self, site: SiteData) -> Share:
        if site.name in site.briefing.without or not site.job.leaves_sites_out:
            parts = [(site.held_rows, site.held)]
            if site.briefing.without:
                trained, judging = site.fitting
                parts += [(trained, site.worker.samples), (judging, site.encode(judging))]
            task = task_of(calibrated(site.briefing, self.calibration))
            site.store[PREDICTIONS] = of_model(Scheme.of_model(site.briefing), task, self.module(site), parts)
        return Share(np.zeros(1, np.int64), public=True, covered=True)

    def read(self, total: Total, context: Context) -> None:
        return None


class ModelMeasure(Query[Floats]):
    """All of a run's have one purpose, and so one roster."""

    kind, one_roster = "evaluate.measure", True

    measure: str

    @classmethod
    def of(cls, measure: Measure) -> ModelMeasure:
        return cls(measure=measure.model_dump_json())

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return Predict.is_asked(run)

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        return disclosures(run.job.validation) if run.job.validation else ()

    @property
    def _measure(self) -> Measure:
        try:
            return MEASURE.validate_json(self.measure)
        except ValidationError:
            raise BadMessage("its measure is malformed") from None

    def layout(self, context: Context) -> Reals:
        return Reals(math.prod(self._measure.shape(Scheme.of_model(context))))

    def share(self, site: SiteData) -> Share:
        if PREDICTIONS not in site.store:
            raise BadMessage("this site has no predictions to validate")
        seat = site.seat(Peers.of(parse(pb.Roster, self.roster or b"")).names)
        rows = Predictions.loaded(Scheme.of_model(site.context), seat, site.store[PREDICTIONS])
        return Share(self._measure.values(rows).ravel(), covered=True)

    def read(self, total: Total, context: Context) -> Floats:
        return total.values.reshape(self._measure.shape(Scheme.of_model(context)))
