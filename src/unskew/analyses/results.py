"""What each analysis puts in result.json. A figure that is withheld is None."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

ALL = "all"  # the group of everybody
OTHER, MISSING = "(other)", "(missing)"  # the levels too rare to be named, and the rows with a gap
INTERCEPT = "intercept"


class StudyRecord(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Flow(StudyRecord):
    """How the sites' rows became those of the figures. A count of one to four is None."""

    outside: int | None  # that do not meet `data.where`
    eligible: int | None
    left_out: int | None  # for a gap, or for a level of `by` with too few people
    thinned: bool = False  # whether a few more were left out at random, so that no earlier release subtracts
    analysed: int


class AnalysisResult(StudyRecord):
    sites: list[str]
    rows: int
    flow: Flow
    clusters: int | None = None  # the people, if some have several rows. A fit's errors then allow for that
    notes: list[str] = []


class NumberSummary(StudyRecord):
    """Of a column of numbers. With `approximate`, the mean and sd carry the noise that hides `missing`."""

    missing: int | None
    mean: float | None
    sd: float | None
    quartiles: tuple[float, float, float] | None
    approximate: bool = False


class DateSummary(StudyRecord):
    """The same of a column of dates, in ISO form. Dates that spread over days have no time of day."""

    missing: int | None
    mean: str | None
    sd_days: float | None
    quartiles: tuple[str, str, str] | None
    approximate: bool = False


class Frequencies(StudyRecord):
    missing: int | None
    levels: dict[str, int | None]


Summary = Frequencies | NumberSummary | DateSummary


class GroupSummary(StudyRecord):
    rows: int
    columns: dict[str, Summary]


class TableOne(AnalysisResult):
    analysis: Literal["describe"] = "describe"
    by: str | None
    groups: dict[str, GroupSummary]
    ungrouped: dict[
        str, GroupSummary
    ]  # the rows whose `by` is rare or missing, if they are five people or more
    inventory: dict[str, dict[str, str]]  # by site, each column's type
    left_out: dict[str, str]  # by column, why it has no figures


class Curve(StudyRecord):
    """Each list has a value for each time. `at_risk` are still followed after it, and without the event."""

    rows: int
    times: list[float]
    survival: list[float]
    low: list[float]
    high: list[float]
    at_risk: list[int]
    events: list[int]  # since the time before
    median: float | None
    approximate: bool  # whether `at_risk` carries the noise that hides a few censored people


class Curves(AnalysisResult):
    analysis: Literal["kaplan-meier"] = "kaplan-meier"
    by: str | None
    time: str
    groups: dict[str, Curve]
    logrank_p: float | None


class Interval(StudyRecord):
    estimate: float
    low: float
    high: float


class Coefficient(StudyRecord):
    """On the link's scale, with its 95% interval. All is None for one that cannot be estimated."""

    estimate: float | None = None
    se: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None


class EffectCurve(StudyRecord):
    """A spline's effect at each of some `values`, against its `reference`, on the link's scale."""

    reference: float
    values: list[float]
    estimate: list[float]
    low: list[float]
    high: list[float]


class ChiSquared(StudyRecord):
    chi2: float
    df: int
    p: float


class PooledInterval(Interval):
    """The mean over sites by random effects, and in `range` the 95% prediction interval for a new site."""

    range: tuple[float, float]
    sites: int


class Performance(StudyRecord):
    """`score` compares rows within their site. The calibration `intercept` is that at a slope of 1."""

    about_rows: int
    score: Interval | None
    observed_over_expected: Interval | None
    slope: Interval | None
    intercept: Interval | None


class DecisionCurve(StudyRecord):
    """The net benefit of acting on the risks above each threshold, and of acting on everybody."""

    thresholds: list[float]
    model: list[float]
    everybody: list[float]


class CalibrationCurve(StudyRecord):
    """For each band of the risk, about how many rows it has, their mean risk and their rate."""

    rows: list[int]
    predicted: list[float]
    observed: list[float]


# The rows that a fit was made from; each site's, by a model without it; rows that the sites held back; the
# server's test set; or all of the sites' rows, by a finished model.
Basis = Literal["fitted", "left-out", "held-back", "test", "all"]


class Validation(StudyRecord):
    """What [validation] adds to a result. `score_name` is the key of the ranking score, such as auc."""

    validated_on: Basis | None = None
    score_name: Literal["auc", "c_index", "r2", "accuracy"] | None = None
    performance: Performance | None = None
    subgroups: dict[str, dict[str, Performance | None]] | None = None
    decision_curve: DecisionCurve | None = None
    calibration_curve: CalibrationCurve | None = None
    new_site: dict[str, PooledInterval | None] | None = None


class FitResult(Validation, AnalysisResult):
    analysis: Literal["glm", "cox"]
    family: Literal["binomial", "gaussian", "poisson", "cox"]
    outcome: str
    site_effects: bool
    about_events: int | None = None
    coefficients: dict[str, Coefficient]
    reference: dict[str, str]
    knots: dict[str, list[float]]
    splines: dict[str, EffectCurve] = {}  # by term, of those that are no product
    tests: dict[str, ChiSquared]  # Wald's, of each term as a whole
    deviance: float
    proportional_hazards: dict[str, ChiSquared] | None = None


AnyFinding = TableOne | Curves | FitResult
FINDING: TypeAdapter[AnyFinding] = TypeAdapter(
    Annotated[AnyFinding, Field(discriminator="analysis")], config=ConfigDict(defer_build=True)
)
