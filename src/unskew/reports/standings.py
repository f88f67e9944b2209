"""A comparison's tables, as text. The terminal and the report show the same ones."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unskew.base.text import printable
from unskew.base.wording import duration, percent, size

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Standing:
    title: str
    headers: list[str]
    rows: list[list[str]]
    methods: Mapping[str, Row]  # in the order of `rows`
    verdict: str
    winner: str | None


def known(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def mean(values: Sequence[float | None]) -> float | None:
    return statistics.fmean(found) if (found := known(values)) else None


def standings(summary: Mapping[str, Any]) -> list[Standing]:
    """One table, or one for each swept value and then, over attacks, the worst case."""
    sweep = summary["sweep"]
    cases = {f"{sweep['key']} = {value}": case for value, case in sweep["cases"].items()} if sweep else {}
    if not sweep or sweep["worst_case"]:
        cases["Each method under its worst attack" if sweep else ""] = summary
    return [_standing(printable(title), case, summary["baseline"]) for title, case in cases.items()]


def _standing(title: str, case: Mapping[str, Any], baseline: str) -> Standing:
    def place(item: tuple[str, Row]) -> tuple[bool, bool, float]:
        scores = item[1]["balanced_accuracy"]
        return item[1]["yardstick"], None in scores, -(mean(scores) or 0)

    methods = dict(sorted(case["methods"].items(), key=place))
    cells = [_cells(label, row, baseline) for label, row in methods.items()]
    headers = [header for header in cells[0] if any(own[header] for own in cells)]
    rows = [[own[header] for header in headers] for own in cells]
    return Standing(title, headers, rows, methods, case["verdict"], case["winner"])


def _cells(label: str, row: Row, baseline: str) -> dict[str, str]:
    rounds, passes, up, down, seconds = (
        mean(row[key]) for key in ("rounds", "passes", "bytes_up", "bytes_down", "seconds")
    )
    failed, federated = sum(map(bool, row["errors"])), not row["yardstick"]
    return {
        "method": printable(label) + ("" if federated else " (reference)"),
        "worst attack": row.get("worst_attack") or "",
        "accuracy, %": spread(row["accuracy"]),
        "balanced, %": spread(row["balanced_accuracy"]),
        f"balanced vs {printable(baseline, 24)} (95%)": _difference(row["difference"]["balanced_accuracy"]),
        "tuned lr": f"{row['tuning']['chosen']:g}" if row["tuning"] and row["tuning"]["chosen"] else "",
        "passes": "" if passes is None else f"{passes:.3g}",
        "rounds": f"{rounds:,.0f}" if federated and rounds is not None else "",
        "sent": size(up + down) if federated and up is not None and down is not None else "",
        "time": "" if seconds is None else duration(seconds),
        "failed": f"{failed} of {len(row['errors'])}" if failed else "",
    }


def spread(scores: Sequence[float | None]) -> str:
    """Mean and sample deviation, in points."""
    if not (found := [100 * score for score in known(scores)]):
        return "-"
    return f"{statistics.fmean(found):.1f}" + (f" ± {statistics.stdev(found):.1f}" if len(found) > 1 else "")


def _difference(gap: Mapping[str, Any] | None) -> str:
    if gap is None:
        return ""
    ends = " to ".join(f"{100 * end:+.1f}" for end in gap["interval"] or ())
    return f"{100 * gap['mean']:+.1f}" + (f" ({ends})" if ends else "")


def failures(summary: Mapping[str, Any]) -> list[str]:
    """A line for each method and cause, with the seeds that it struck."""
    sweep, seeds = summary["sweep"], dict[tuple[str, str], list[str]]()
    cases = {f", {sweep['key']}={v}": case for v, case in sweep["cases"].items()} if sweep else {"": summary}
    for where, case in cases.items():
        for label, row in case["methods"].items():
            for seed, error in zip(summary["seeds"], row["errors"], strict=True):
                if error:
                    seeds.setdefault((printable(label + where), error), []).append(str(seed))
    return [f"{name} failed on seed {', '.join(own)}: {error}" for (name, error), own in seeds.items()]


def tried(tuning: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{step['lr']:g}: {'failed' if (score := step['balanced_accuracy']) is None else percent(score)}"
        for step in tuning["tried"]
    )
