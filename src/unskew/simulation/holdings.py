"""Who holds what, laid out to fit a terminal."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from unskew.base.text import printable

MOST_SITES = 24
_LONGEST_CLASS = 16

Holdings = Mapping[str, Mapping[str, int]]


def holdings_table(
    holdings: Holdings, attackers: Collection[str], width: int
) -> tuple[list[str], list[list[str]]]:
    """Headers and rows: a column per class if that fits in `width`, else each site's commonest classes.

    Of many sites only the first and the last are listed. The last row adds up all the honest ones.
    """
    honest = [counts for name, counts in holdings.items() if name not in attackers]
    lines = [(f"{name} (attacker)" if name in attackers else name, own) for name, own in holdings.items()]
    if len(lines) > MOST_SITES:
        lines[MOST_SITES - 6 : -4] = [(f"… {len(lines) - MOST_SITES + 2:,} more", {})]
    total = {name: sum(counts[name] for counts in honest) for name in honest[0]}
    lines.append(("all honest" if attackers else "all", total))

    headers = ["site", "rows", *(printable(name, _LONGEST_CLASS) for name in total)]
    rows = [_cells(name, counts, [f"{n:,}" if n else "·" for n in counts.values()]) for name, counts in lines]
    rows = [row + [""] * (len(headers) - len(row)) for row in rows]
    widths = [max(map(len, column)) + 3 for column in zip(headers, *rows, strict=True)]
    if sum(widths) < width:
        return headers, rows
    room = width - sum(widths[:2]) - len("classes") - 7
    rows = [_cells(name, counts, _summary(counts, room)) for name, counts in lines]
    return ["site", "rows", "classes", "commonest (class: rows)"], [
        row + [""] * (4 - len(row)) for row in rows
    ]


def _cells(name: str, counts: Mapping[str, int], rest: list[str]) -> list[str]:
    return [name, f"{sum(counts.values()):,}", *rest] if counts else [name]


def _summary(counts: Mapping[str, int], room: int) -> list[str]:
    held = sorted((name for name, n in counts.items() if n), key=lambda name: -counts[name])
    shares = [f"{printable(name, _LONGEST_CLASS)}: {counts[name]:,}" for name in held[: max(room // 6, 1)]]
    while len(shares) > 1 and len(", ".join(shares)) + len(", …") > room:
        shares.pop()
    return [str(len(held)), ", ".join(shares + ["…"] * (len(shares) < len(held)))]
