from __future__ import annotations

import shutil
import signal
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from unskew.cli.options import DeviceOption, JobArgument, OutOption, SetOption, say, table
from unskew.errors import Stopped


def command(
    job_file: JobArgument,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B",
            help="The methods. One may carry keys of its own, as in fedavg:train.lr=0.1."
            " Default: fedavg and the job's.",
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(help="How many seeds, counted up from the job's.")] = 3,
    out: OutOption = None,
    overrides: SetOption = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="First choose each method's learning rate on validation rows.")
    ] = False,
    vary: Annotated[
        str | None, typer.Option(metavar="KEY=A,B", help="Repeat it all for each value of one job key.")
    ] = None,
    pooled: Annotated[bool, typer.Option(help="Add the reference of all the data in one place.")] = True,
    alone: Annotated[bool, typer.Option(help="Add the reference of each site by itself.")] = True,
    jobs: Annotated[
        int | None, typer.Option(help="Runs at a time. Default: one for each core, at most 8.")
    ] = None,
    device: DeviceOption = "auto",
) -> None:
    """Run several methods on the same splits and budget, and say which is best."""
    from unskew.comparison import compare
    from unskew.comparison.folder import default_folder
    from unskew.job import Job

    job = Job.load(job_file, overrides or ())
    out = out or default_folder(job)
    yardsticks = [name for name, wanted in (("pooled", pooled), ("alone", alone)) if wanted]
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    summary = compare(
        job,
        methods or ["fedavg", job.method.name],
        out,
        seeds=seeds,
        tune=tune,
        vary=vary,
        yardsticks=yardsticks,
        jobs=jobs,
        device=device,
    )
    _show(summary)
    say(f"The comparison is in {out}; open its report.html")


def _stop(number: int, frame: object) -> None:
    raise Stopped("Stopped. The same command carries on.")


def _show(stored: Mapping[str, Any]) -> None:
    from unskew.reports.standings import ComparisonSummary, failures, standings

    summary = ComparisonSummary.model_validate(stored)
    for standing in standings(summary):
        say("")
        for part in _parts([standing.headers, *standing.rows]):
            table(part[0], part[1:], standing.title or None)
        say(standing.verdict)
    say("")
    for line in (*failures(summary), *summary.notes):
        say(line)


def _parts(lines: list[list[str]]) -> list[list[list[str]]]:
    """On a terminal that is too narrow for the table, the costs go below the scores."""
    width = sum(max(map(len, column)) + 3 for column in zip(*lines, strict=True))
    if not sys.stderr.isatty() or width <= shutil.get_terminal_size().columns or "passes" not in lines[0]:
        return [lines]
    cut = lines[0].index("passes")
    return [[line[:cut] for line in lines], [[line[0], *line[cut:]] for line in lines]]
