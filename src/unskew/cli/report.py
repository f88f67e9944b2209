from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from unskew.cli.options import say


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run, a site or a comparison.")],
    out: Annotated[Path | None, typer.Option(help="The file to write. Default: RUN/report.html.")] = None,
) -> None:
    """Write a run's report.html, also while the run goes on."""
    from unskew.reports.page import write_report

    say(f"The report is in {write_report(run, out)}")
