"""How one job differs from an earlier one, as far as that bears on a site's consent."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unskew.base.text import listed
from unskew.client.standing.holdings import Use
from unskew.client.standing.plain_words import Asked


def between(before: Asked, used: Use, now: Asked, uses: Use) -> Iterator[str]:
    if before.job.purpose != now.job.purpose:
        yield "Its purpose is another."
    if before.does != now.does:
        yield f"This one {now.does}, and that one {before.does}."
    if before.sites and now.sites:
        yield from _moved(before.sites, now.sites, "New sites", "Sites that no longer take part")
    if not (used.fault or uses.fault):
        yield from _of_data(used, uses)
    yield from _of_protection(before, now)
    old, new = (dict(_flat(asked.job.to_table())) for asked in (before, now))
    changed = [key for key in new | old if old.get(key) != new.get(key) and key not in ("title", "purpose")]
    if changed:
        yield f"Settings that differ (the details have their values): {listed(changed, 30)}."


def _flat(table: Mapping[str, Any], section: str = "") -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        yield from _flat(value, f"{section}{key}.") if isinstance(value, dict) else [(section + key, value)]


def _moved(before: Sequence[str], now: Sequence[str], added: str, dropped: str) -> Iterator[str]:
    for lead, names, others in (added, now, set(before)), (dropped, before, set(now)):
        if found := [name for name in names if name not in others]:
            yield f"{lead}: {listed(found, len(found))}."


def _of_data(before: Use, now: Use) -> Iterator[str]:
    if (before.name, before.rows) != (now.name, now.rows):
        then = f"{before.rows:,} of {before.name}"
        yield f"It uses {now.rows:,} rows of {now.name}, where that job would today use {then}."
    if before.columns and now.columns:
        if before.columns.outcome != now.columns.outcome:
            was, is_now = (listed(use.outcome) or "none" for use in (before.columns, now.columns))
            yield f"The outcome is {is_now}, and was {was}."
        old, new = ([*use.outcome, *use.used] for use in (before.columns, now.columns))
        yield from _moved(old, new, "Columns that are newly used", "Columns that are no longer used")


def _of_protection(before: Asked, now: Asked) -> Iterator[str]:
    if before.does == now.does and before.is_summed != now.is_summed:
        yield (
            "More protection: this site's figures go into sums with other sites', which they did not then."
            if now.is_summed
            else "Less protection: this site's figures no longer go into sums with other sites'."
        )
    if before.job.is_guarded != now.job.is_guarded:
        yield (
            "More protection: the guard is on."
            if now.job.is_guarded
            else "Less protection: the guard is off."
        )
    old, new = (asked.job.guarantee and asked.job.guarantee.epsilon for asked in (before, now))
    if old and not new:
        yield "Less protection: it has no proven limit (differential privacy), which that job had."
    elif new and not old:
        yield "More protection: it has a proven limit (differential privacy), which that job lacked."
    elif old and new and old != new:
        yield f"{'Less' if new > old else 'More'} protection: ε is {new:g}, not {old:g}."
