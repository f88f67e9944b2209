"""From the runs' results to the figures of compare.json, and a verdict that claims no more than they show."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

from unskew.base.wording import joined
from unskew.reports.standings import Difference, MethodRuns, Ranking
from unskew.tasks.measures import BALANCED, Measure, compared, judged_by


def paired(
    ours: Sequence[float | None], theirs: Sequence[float | None], grain: float = 0.0
) -> Difference | None:
    """The mean difference over the seeds that both finished, with its 95% Student's t interval.

    The deviation is at least `grain`, the worth of one scored row. On a small test set, a few seeds often
    differ by the very same rows, and the interval would shrink to nothing.
    """
    from scipy.special import stdtrit

    gaps = [a - b for a, b in zip(ours, theirs, strict=True) if a is not None and b is not None]
    if len(gaps) < 2:
        return Difference(mean=gaps[0], interval=None) if gaps else None
    mean, deviation = statistics.fmean(gaps), max(statistics.stdev(gaps), grain)
    reach = float(stdtrit(len(gaps) - 1, 0.975)) * deviation / math.sqrt(len(gaps))
    return Difference(mean=mean, interval=[mean - reach, mean + reach])


def case_of(rows: Mapping[str, MethodRuns], baseline: str, task: str = "classification") -> Ranking:
    """One table: the rows with their differences from the baseline, and what they show."""
    grain = max((1 / count for row in rows.values() for count in row.rows if count), default=0.0)
    methods, judged = {}, judged_by(task)
    grains = {measure: 0.0 if measure.kind == "amount" else grain for measure in compared(task)}
    for label, row in rows.items():
        gaps = {
            m.key: None if label == baseline else paired(row.scores(m), rows[baseline].scores(m), grains[m])
            for m in grains
        }
        methods[label] = row.model_copy(update={"difference": gaps})
    rivals = {label: row.scores(judged) for label, row in rows.items() if not row.yardstick}
    winner, verdict = judge(rivals, grains[judged], judged)
    return Ranking(methods=methods, winner=winner, verdict=verdict)


def worst_rows(
    cases: Mapping[str, Mapping[str, MethodRuns]], judged: Measure = BALANCED
) -> dict[str, MethodRuns]:
    """Each method under the attack that hurts it most. One that breaks a run is worse than any score."""

    def standing(row: MethodRuns) -> tuple[int, float]:
        return -row.scores(judged).count(None), judged.sign * sum(
            score or 0.0 for score in row.scores(judged)
        )

    worst = {}
    for label in next(iter(cases.values())):
        _, attack = min((standing(rows[label]), attack) for attack, rows in cases.items())
        row = cases[attack][label]
        worst[label] = row.model_copy(update={"worst_attack": None if row.yardstick else attack})
    return worst


def judge(
    scores: Mapping[str, Sequence[float | None]], grain: float = 0.0, judged: Measure = BALANCED
) -> tuple[str | None, str]:
    """A winner finished every seed, and is ahead of each other method that did by more than the interval."""
    whole = {
        label: [judged.sign * s for s in own if s is not None]
        for label, own in scores.items()
        if None not in own
    }
    failed = [label for label in scores if label not in whole]
    aside = f" Not ranked, for want of a score on every seed: {joined(failed)}." if failed else ""
    if not whole:
        return None, f"There is no method to rank.{aside}"
    leader, *rest = sorted(whole, key=lambda label: -statistics.fmean(whole[label]))
    score, seeds = (
        f"{judged.shown(judged.sign * statistics.fmean(whole[leader]))} {judged.title}",
        len(whole[leader]),
    )
    if not rest:
        return None, f"{leader} reaches {score}, with no rival to rank it against.{aside}"
    if seeds == 1:
        return (
            None,
            f"One seed cannot tell a difference from noise, so there is no verdict; use --seeds 3.{aside}",
        )
    found = {label: paired(whole[leader], whole[label], grain) for label in rest}
    gaps = {label: (gap.mean, *gap.interval) for label, gap in found.items() if gap and gap.interval}
    close = [label for label in rest if gaps[label][1] <= 0]
    rival = (close or rest)[0]
    gap_shown, low, high = map(judged.bare, gaps[rival])
    lead = (
        f"{gap_shown}{' points' * (judged.kind == 'share')} ahead of {rival} (95% interval {low} to {high})"
    )
    if not close:
        return leader, f"{leader} wins with {score} over {seeds} seeds, {lead}.{aside}"
    beaten = [label for label in rest if label not in close]
    clear = f" It is clearly ahead of {joined(beaten)}." if beaten else ""
    return None, (
        f"There is no clear winner: the difference between {leader} and {joined(close, 'or')} is within"
        f" noise over {seeds} seeds. {leader} has {score}, {lead}.{clear}{aside}"
    )
