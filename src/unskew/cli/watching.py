"""What a person sees while a run goes on, and when it ends."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from unskew.base.forecast import Forecast
from unskew.base.text import listed, printable
from unskew.base.wording import clock, counted, percent, size
from unskew.cli.options import say, table
from unskew.reports.board import tensorboard
from unskew.tasks.measures import main_score, measures_of, off_levels, own_metrics, site_scores

PLAIN_SECONDS = 5.0
MOST_CLASSES = 30

Watch = Callable[[Mapping[str, Any]], None]
TensorBoardOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Also write each round's metrics here, for TensorBoard.")
]


class _Status:
    def __init__(self) -> None:
        self._forecast = Forecast()
        self._score = ""

    def hear(self, line: Mapping[str, Any]) -> None:
        self._forecast.hear(line["progress"])
        if score := main_score(line):
            self._score = f", {score}"

    def text(self, line: Mapping[str, Any]) -> str:
        """The most wanted comes first, since a narrow terminal cuts the end."""
        left = self._forecast.seconds_left(line["progress"])
        text = f"round {line['round']:,}"
        if left is not None and line["progress"] < 1:
            text += f", {clock(left)} left"
        if "connected" in line:
            text += f", {counted(line['connected'], 'site')} connected"
        text += self._score
        for trouble in ("late", "rejected"):
            text += f", {trouble}: {listed(line[trouble], 2)}" if trouble in line else ""
        return text


@contextmanager
def progress_display(board: Path | None = None, out: Path | None = None) -> Iterator[Watch]:
    """Yields a function to call with each round's metrics: a bar on a terminal, else a line now and then.

    With `board`, the metrics also go to TensorBoard, under the name of the run folder `out`.
    """
    status, due, draw = _Status(), 0.0, None
    terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    with ExitStack() as stack:
        record = stack.enter_context(tensorboard(_events(board, out))) if board and out else None

        def watch(line: Mapping[str, Any]) -> None:
            nonlocal due, draw
            status.hear(line)
            if record:
                record(line)
            if time.monotonic() < due and line["progress"] < 1:
                return
            if terminal:
                draw = draw or _bar(stack)
                draw(line["progress"], status.text(line))
            else:
                say(f"{line['progress']:4.0%} {status.text(line)}")
            due = time.monotonic() + (0.1 if terminal else PLAIN_SECONDS)

        yield watch


def _events(board: Path, out: Path) -> Path:
    """A folder for each run, so that several can share one TensorBoard."""
    run = out.resolve()
    return board if board.resolve().is_relative_to(run) else board / run.name


def _bar(stack: ExitStack) -> Callable[[float, str], None]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = BarColumn(12), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    bar = stack.enter_context(Progress(*columns, console=Console(file=sys.__stderr__), transient=True))
    task = bar.add_task("", total=1)
    return lambda progress, text: bar.update(task, completed=progress, description=text)


def _scores(result: Mapping[str, Any]) -> str:
    if "accuracy" not in result:
        return ", ".join(f"{m.title} {m.shown(result.get(m.key))}" for m in measures_of(result))
    interval = result.get("accuracy_interval")
    spread = f" (95% interval {percent(interval[0])} to {percent(interval[1])})" if interval else ""
    auc = f", AUC {result['auc']:.3f}" if result.get("auc") is not None else ""
    balanced = percent(result["balanced_accuracy"])
    return f"accuracy {percent(result['accuracy'])}{spread}, balanced {balanced}{auc}"


def summarise_analysis(result: Mapping[str, Any], out: Path) -> None:
    from unskew.analyses.results import FINDING
    from unskew.reports.analysis import page

    headers, rows = page.main_table(finding := FINDING.validate_python(result))
    if len(headers) <= 6:
        table(
            [*map(printable, headers)],
            [[printable(str(cell)) for cell in row] for row in rows],
        )
    for line in (page.heading(finding) + ".", *page.sentences(finding), *finding.notes):
        say(printable(line, 2000))
    say(f"The result is in {out}" + "; open its report.html" * (out / "report.html").exists())


def summarise(result: Mapping[str, Any], out: Path) -> None:
    if "analysis" in result:
        return summarise_analysis(result, out)
    recall = list(result.get("recall", {}).items())
    if recall:
        shown = recall if len(recall) <= MOST_CLASSES else sorted(recall, key=lambda item: item[1])[:10]
        title = None if shown is recall else f"The 10 weakest of {len(recall)} classes"
        table(["class", "recall"], [(name, percent(share)) for name, share in shown], title)
    own = "".join(f", {name} {mean}" for name, mean in own_metrics(result).items())
    say(f"{result['method']}: {_scores(result)}{own}, on {result['scored_on']}")
    if len(by_site := site_scores(result)) > 1:
        worst, score = next(iter(by_site.items()))
        measure = measures_of(result)[0]
        say(f"Worst site: {printable(worst)}, {measure.shown(score)} ({measure.title})")
    for sentence in off_levels(result):
        say(sentence)
    if "epsilon" in (spent := result.get("privacy", {})):
        say(f"Privacy spent: ε = {spent['epsilon']:g} and δ = {spent['delta']:g} for each {spent['unit']}")
    if result["rejected"]:
        say("Rejected: " + listed(f"{site} ({count:,})" for site, count in result["rejected"].items()))
    cost = f"{size(result['bytes_up'])} up, {size(result['bytes_down'])} down, {result['seconds']:,.1f} s"
    say(f"{result['rounds']:,} rounds, {result['passes']:.3g} passes, {cost}. The run is in {out}")
