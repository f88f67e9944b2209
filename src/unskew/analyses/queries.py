"""Every sum of an analysis, in the order in which `explain` tells of them."""

from typing import Any

from unskew.analyses.curves import steps
from unskew.analyses.describe import counts, moments
from unskew.analyses.disclosure import overlap
from unskew.analyses.fits import fit, screening, sums
from unskew.analyses.statistic import Statistic
from unskew.analyses.validation import of_fit

STATISTICS: tuple[type[Statistic[Any]], ...] = (
    *(overlap.Levels, overlap.Overlap, overlap.CohortHeadcount),
    *(
        counts.CellSizes,
        counts.CellCounts,
        moments.Ranks,
        moments.SpreadGate,
        moments.Capped,
        moments.Dominance,
    ),
    *(moments.MomentSums, steps.EventRanks, steps.StepSizes, steps.Events),
    *(steps.AtRisk, steps.LogRank, screening.OverlapAndScreen, screening.TermProfile, screening.Limits),
    *(sums.NewtonStep, sums.Sandwich, sums.Trend, fit.Anchor),
    *(of_fit.Sketch, of_fit.FitMeasure),
)
