"""A line of the table that the benchmarks print."""

from __future__ import annotations

from dataclasses import dataclass

HEAD = "| Work | unskew | Beside | Result | Target | Met |\n|---|---|---|---|---|---|"


@dataclass(frozen=True)
class Line:
    work: str
    ours: str
    other: str
    result: str
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        verdict = {True: "yes", False: "**no**", None: ""}[self.met]
        return f"| {' | '.join((self.work, self.ours, self.other, self.result, self.target, verdict))} |"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.{int(seconds < 0.1)}f} ms"


def faster(work: str, ours: float, peer: str, theirs: float, least: float | None = None) -> Line:
    ratio = theirs / ours
    goal = (f"{least:g}×", ratio >= least) if least else ()
    return Line(
        work, duration(ours), f"{peer}: {duration(theirs)}", f"{ratio:,.{2 * (ratio < 100)}f}× as fast", *goal
    )


def costlier(work: str, ours: float, floor: str, theirs: float, most: float | None = None) -> Line:
    ratio = ours / theirs
    goal = (f"at most {most:g}×", ratio <= most) if most else ()
    return Line(work, duration(ours), f"{floor}: {duration(theirs)}", f"{ratio:.2f}× the time", *goal)
