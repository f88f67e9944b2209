"""What a person sees while a run goes on, and when it ends."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from unskew.cli.options import say, table
from unskew.text import listed, printable

PLAIN_SECONDS = 5.0
MOST_CLASSES = 30


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}%"


def size(n_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 1000:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:,.1f} TB"


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class _Status:
    def __init__(self) -> None:
        self._first: tuple[float, float] | None = None  # a resumed run starts part of the way
        self.accuracy = ""

    def text(self, line: Mapping[str, Any]) -> str:
        now, progress = time.monotonic(), line["progress"]
        since, start = self._first = self._first or (now, progress)
        left = (
            f", {clock((now - since) * (1 - progress) / (progress - start))} left"
            if start < progress < 1
            else ""
        )
        sites = (
            f", {len(line['sites'])} of {line['connected']} connected sites" if "connected" in line else ""
        )
        return f"round {line['round']:,}{sites}{self.accuracy}{left}"


@contextmanager
def progress_display() -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields a function to call with each round's metrics: a bar on a terminal, else a line now and then."""
    status, due, draw = _Status(), 0.0, None
    with ExitStack() as stack:

        def watch(line: Mapping[str, Any]) -> None:
            nonlocal due, draw
            if "accuracy" in line:
                status.accuracy = f", accuracy {percent(line['accuracy'])}"
            if time.monotonic() < due and line["progress"] < 1:
                return
            if sys.stderr.isatty():
                draw = draw or _bar(stack)
                draw(line["progress"], status.text(line))
            else:
                say(f"{line['progress']:4.0%} {status.text(line)}")
            due = time.monotonic() + (0.1 if draw else PLAIN_SECONDS)

        yield watch


def _bar(stack: ExitStack) -> Callable[[float, str], None]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = BarColumn(30), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    bar = stack.enter_context(Progress(*columns, console=Console(file=sys.__stderr__), transient=True))
    task = bar.add_task("", total=1)
    return lambda progress, text: bar.update(task, completed=progress, description=text)


def summarise(result: Mapping[str, Any], out: Path) -> None:
    recall = list(result["recall"].items())
    if recall:
        shown = recall if len(recall) <= MOST_CLASSES else sorted(recall, key=lambda item: item[1])[:10]
        title = None if shown is recall else f"The 10 weakest of {len(recall)} classes"
        table(["class", "recall"], [(name, percent(share)) for name, share in shown], title)
    interval = result.get("accuracy_interval")
    spread = f" (95% interval {percent(interval[0])} to {percent(interval[1])})" if interval else ""
    auc = f", AUC {result['auc']:.3f}" if result.get("auc") is not None else ""
    scores = f"accuracy {percent(result['accuracy'])}{spread}, balanced {percent(result['balanced_accuracy'])}{auc}"
    say(f"{result['method']}: {scores}, on {result['scored_on']}")
    if len(by_site := result.get("site_accuracy", {})) > 1:
        worst = min(by_site, key=by_site.get)
        say(f"Worst site: {printable(worst)}, {percent(by_site[worst])}")
    if result["rejected"]:
        say("Rejected: " + listed(f"{site} ({count:,})" for site, count in result["rejected"].items()))
    cost = f"{size(result['bytes_up'])} up, {size(result['bytes_down'])} down, {result['seconds']:,.1f} s"
    say(f"{result['rounds']:,} rounds, {result['passes']:.3g} passes, {cost}. The run is in {out}")
