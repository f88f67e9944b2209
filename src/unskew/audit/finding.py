"""What an attack achieved, beside what chance achieves."""

from __future__ import annotations

from scipy.stats import hypergeom

from unskew.reports.audit_result import Count

TOLERATED = 0.01  # of the rows, beyond chance
_SIGNIFICANT = 0.025


class NotTried(Exception):
    """The attack does not apply. Its message says why, and quotes no data."""


def judged(
    rebuilt: int, rows: int, by_chance: int, others: int, certain: int, tolerated: float = TOLERATED
) -> Count:
    """Hits beat chance by Fisher's exact test. With few others that is blunt, so `certain` hits count too."""
    excess = rebuilt / max(rows, 1) - by_chance / max(others, 1)
    is_significant = hypergeom.sf(rebuilt - 1, rows + others, rebuilt + by_chance, rows) < _SIGNIFICANT
    shown = excess if is_significant else min(excess, certain / max(rows, 1))
    counts = {"rebuilt": rebuilt, "rows": rows, "by_chance": by_chance, "others": others}
    return Count(**counts, excess=round(excess, 6), beats_chance=shown > 0, leaks=shown > tolerated)
