"""The server's side of a validation: from the measures' totals to figures with intervals."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
from scipy import special

from unskew.analyses.fits.likelihoods import LINKS
from unskew.analyses.results import (
    Basis,
    CalibrationCurve,
    DecisionCurve,
    Interval,
    Performance,
    PooledInterval,
    Validation,
)
from unskew.analyses.study import ENOUGH, Floats, Z
from unskew.analyses.validation.measures import (
    THRESHOLDS,
    Calibrations,
    GroupSizes,
    Line,
    Measure,
    Performances,
    SiteScores,
    coefficients_of,
)
from unskew.analyses.validation.scheme import Scheme
from unskew.analyses.validation.scores import Ratio, transformed

Ask = Callable[[Measure], Floats]  # the total over all sites, in the measure's shape
Back = Callable[[float], float]  # from the scale on which a figure is about normal

_MOST_POOLINGS, _MOST_LINES = 15, 10
_BANDS = 10


def validate(ask: Ask, scheme: Scheme, basis: Basis) -> Validation:
    measure = Performances(tickets=GroupSizes.tickets(ask(GroupSizes()), scheme))
    sums, above = np.split(ask(measure), [11 * scheme.groups])
    passed = {at: own for at, own in enumerate(sums.reshape(-1, 11)) if measure.passed(scheme)[at]}
    lines = _calibrations(ask, scheme, measure.tickets, passed)
    found = {at: _performance(own, *lines.get(at, (None, None)), scheme) for at, own in passed.items()}
    subgroups: dict[str, dict[str, Performance | None]] = {}
    for at, own in enumerate(scheme.subgroups, 1):
        subgroups.setdefault(own.column, {})[own.level] = found.get(at)
    curves = np.column_stack([sums[[0, 6, 7]], above.reshape(3, -1)]) if len(above) and 0 in passed else None
    return Validation(
        validated_on=basis,
        score_name=scheme.score,
        performance=found.get(0),
        subgroups=subgroups,
        decision_curve=None if curves is None else _decisions(curves),
        calibration_curve=None if curves is None else _bands(curves),
        new_site=_new_site(ask, scheme) if scheme.new_site else None,
    )


def _back(scheme: Scheme) -> tuple[Back, Back, Back]:
    """For the score, the slope and the intercept."""
    score: Back = (lambda value: -math.expm1(min(value, 50))) if scheme.score == "r2" else special.expit
    return score, float, lambda value: value * scheme.unit


def _ends(mean: float, reach: float, back: Back) -> tuple[float, float]:
    low, high = sorted(float(back(mean + side * reach)) for side in (-1, 1))
    return low, high


def _interval(found: tuple[float, float] | None, back: Back) -> Interval | None:
    """From an estimate and its variance."""
    if not found:
        return None
    low, high = _ends(found[0], Z * math.sqrt(found[1]), back)
    return Interval(estimate=back(found[0]), low=low, high=high)


def _performance(sums: Floats, slope: Interval | None, level: Interval | None, scheme: Scheme) -> Performance:
    observed = None if scheme.family == "gaussian" else transformed(Ratio(*sums[6:]), is_share=False)
    return Performance(
        about_rows=5 * round(sums[0] / 5),
        score=_interval(transformed(Ratio(*sums[1:6]), bool(scheme.outcomes)), _back(scheme)[0]),
        observed_over_expected=_interval(observed, lambda value: math.exp(min(value, 50))),
        slope=slope,
        intercept=level,
    )


def _calibrations(
    ask: Ask, scheme: Scheme, tickets: tuple[int, ...], groups: Mapping[int, Floats]
) -> dict[int, tuple[Interval | None, Interval | None]]:
    """Each group's slope and intercept, by Newton's method and with the sandwich's errors, if it has them."""
    centres = {at: _centre(sums[7] / max(sums[0], 1), scheme) for at, sums in groups.items()}
    guesses, used = (
        {at: np.array([0.0, centre, 1.0]) for at, centre in centres.items()},
        coefficients_of(scheme),
    )
    found, (_, slope, level) = {}, _back(scheme)
    for _ in range(_MOST_LINES):
        lines = {
            at: Line(intercept=a, height=b, slope=c, centre=centres[at]) for at, (a, b, c) in guesses.items()
        }
        totals = ask(Calibrations(tickets=tickets, lines=lines)) if lines else np.zeros(0)
        for at in lines:
            step, variances = np.zeros((2, 3))
            step[used], variances[used] = _newton(totals[at][:, used][np.r_[True, used, used]])
            if (variances[used] > 0).all() and (np.abs(step) <= 0.005 + 0.3 * np.sqrt(variances)).all():
                first, _, last = zip((guesses.pop(at) + step).tolist(), variances.tolist(), strict=True)
                found[at] = _interval(last, slope), _interval(first if used[0] else None, level)
            else:
                guesses[at] += step if scheme.family == "gaussian" else _shortened(step)
    return found


def _centre(mean: float, scheme: Scheme) -> float:
    """About the usual prediction, on the link's scale."""
    if scheme.family == "gaussian":
        return float(mean)
    most = 1 - 1e-3 if scheme.family == "binomial" else np.inf
    return 0.0 if scheme.family == "cox" else float(LINKS[scheme.family].inverse(np.clip(mean, 1e-3, most)))


def _newton(sums: Floats) -> tuple[Floats, Floats]:
    """The step and its variances. Noise has left the matrices a little askew."""
    information, meat = ((own + own.T) / 2 for own in np.split(sums[1:], 2))
    bread = np.linalg.pinv(information, hermitian=True)
    return bread @ sums[0], np.diag(bread @ meat @ bread).clip(min=0) * (np.diag(bread) > 0)


def _shortened(step: Floats) -> Floats:
    """A model that is far too sure has little information where it stands, and would overshoot."""
    return np.append(step[:1].clip(-1.5, 1.5), step[1:] / max(1.0, *np.abs(step[1:]) / (1.5, 0.5)))


def _decisions(above: Floats) -> DecisionCurve:
    """From the rows, outcomes and risks above 0 and above each threshold. It ends where noise takes over."""
    thresholds = THRESHOLDS[: max(np.count_nonzero(above[0, 1:] >= ENOUGH), 2)]
    (flagged, events, _), odds = above[:, : len(thresholds) + 1] / above[0, 0], thresholds / (1 - thresholds)
    model, everybody = (events[at] - (flagged[at] - events[at]) * odds for at in (slice(1, None), 0))
    return DecisionCurve(
        thresholds=thresholds.tolist(), model=model.round(4).tolist(), everybody=everybody.round(4).tolist()
    )


def _bands(above: Floats) -> CalibrationCurve | None:
    """From the same, in bands of a tenth of the rows or more."""
    cuts, least = [0], max(ENOUGH, above[0, 0] / _BANDS)
    for at, rows in enumerate(above[0]):
        if min(above[0, cuts[-1]] - rows, rows) >= least:
            cuts.append(at)
    rows, events, risks = -np.diff(above[:, cuts], append=0)
    if rows.min() < 1:
        return None
    predicted, observed = ((own / rows).clip(0, 1).round(3).tolist() for own in (risks, events))
    return CalibrationCurve(rows=rows.round().astype(int).tolist(), predicted=predicted, observed=observed)


def _new_site(ask: Ask, scheme: Scheme) -> dict[str, PooledInterval | None]:
    """By random effects: REML, with Hartung and Knapp's interval. None for what under three sites have."""
    variances = np.zeros(3)
    for _ in range(_MOST_POOLINGS):
        count, w, wy, wyy, *squared = ask(SiteScores(variances=tuple(variances.tolist()))).T
        (ww, wwy, wwyy), used, enough = np.array(squared) * 1e3, variances, count > 2.5
        mean = wy / (w := np.where(enough, w, 1.0))
        change = np.where(enough, (wwyy - 2 * mean * wwy + mean**2 * ww - w) / ww.clip(min=1e-300) + 1 / w, 0)
        variances = (variances + change).clip(min=0)
        if (np.abs(variances - used) <= 1e-3 * (used + 1 / w)).all():
            break
    # A few sites may agree by luck, which must not make the mean surer than their own errors allow.
    spread = ((wyy - mean * wy) / (count - 1).clip(min=1)).clip(min=1) / w
    names = [scheme.score, "slope", *["intercept"] * scheme.has_level]
    found = zip(names, enough, _back(scheme), count.round(), mean, spread, used, strict=False)
    return {name: _pooled(*own) if fine else None for name, fine, *own in found}


def _pooled(back: Back, count: float, mean: float, spread: float, between: float) -> PooledInterval:
    low, high = _ends(mean, special.stdtrit(count - 1, 0.975) * math.sqrt(spread), back)
    reach = special.stdtrit(count - 2, 0.975) * math.sqrt(between + spread)
    return PooledInterval(
        estimate=back(mean), low=low, high=high, range=_ends(mean, reach, back), sites=int(count)
    )
