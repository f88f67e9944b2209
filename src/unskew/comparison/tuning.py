"""The same small search for every method: its learning rate, scored on validation rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from unskew.reports.standings import Tuning
from unskew.tasks.measures import BALANCED, Measure

STEP = 3.0
MOST_STEPS = 3  # from the default, either way

# Takes rates, None for the method's default. Gives each one's rate and score, None where there is none.
Scorer = Callable[[Sequence[float | None]], Sequence[tuple[float | None, float | None]]]


def search(score: Scorer, judged: Measure = BALANCED) -> Tuning | None:
    """Try the default, a third and three times it, then step outward while the best is at an edge.

    A tie goes to the rate nearer the default. None if the method fails before it has a rate.
    """
    ((default, first),) = score([None])
    if default is None:
        return None
    scores, steps = {0: first}, [-1, 1]
    rates = {step: float(f"{default * STEP**step:.3g}") for step in range(-MOST_STEPS, MOST_STEPS + 1)}
    rates[0] = default
    while steps:
        found = score([rates[step] for step in steps])
        scores |= {step: value for step, (_, value) in zip(steps, found, strict=True)}
        best = _best(scores, judged.sign)
        beyond = [best - 1] if best == min(scores) else [best + 1] if best == max(scores) else []
        steps = [step for step in beyond if step in rates]
    return Tuning(
        default=default,
        chosen=None if scores[best] is None else rates[best],
        at_edge=bool(beyond),
        tried=[{"lr": rates[step], judged.key: scores[step]} for step in sorted(scores)],
    )


def _best(scores: Mapping[int, float | None], sign: int) -> int:
    """If every rate has diverged, the lowest is the one to go on from."""
    sound = {step: sign * score for step, score in scores.items() if score is not None}
    return max(sound, key=lambda step: (sound[step], -abs(step), -step)) if sound else min(scores)
