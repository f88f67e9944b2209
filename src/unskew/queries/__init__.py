"""Every sum that a server can ask of a site. Importing a `Query` here is what makes sites know it."""

from typing import Any

from unskew.analyses.queries import STATISTICS
from unskew.queries.baseline import BaselineSums as BaselineSums
from unskew.queries.branches import Branches as Branches
from unskew.queries.curve import CurveSums as CurveSums
from unskew.queries.refit import RefitMoments as RefitMoments
from unskew.queries.refit import RefitTrials as RefitTrials
from unskew.queries.scores import Hits as Hits
from unskew.queries.scores import NoisyScores as NoisyScores
from unskew.queries.scores import Scores as Scores
from unskew.queries.scores import TrialLosses as TrialLosses
from unskew.queries.scores import ValidationScores as ValidationScores
from unskew.queries.study import CalibrationTrials as CalibrationTrials
from unskew.queries.study import ReportSums as ReportSums
from unskew.queries.validation import ModelMeasure as ModelMeasure
from unskew.queries.validation import Predict as Predict
from unskew.strategies.rounds.boosting import BinCounts as BinCounts
from unskew.strategies.rounds.boosting import Histograms as Histograms
from unskew.strategies.rounds.masked import MeanUpdate as MeanUpdate
from unskew.strategies.rounds.noised import ClippedStep as ClippedStep
from unskew.strategies.rounds.summed import Step as Step
from unskew.sums import query

QUERIES: dict[str, type[query.Query[Any]]] = {
    found.kind: found
    for found in [*globals().values(), *STATISTICS]
    if isinstance(found, type) and hasattr(found, "kind")
}
