from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from unskew.cli.options import DeviceOption, JobArgument, SetOption, say, table


def command(
    job_file: JobArgument,
    out: Annotated[Path, typer.Option(help="The folder for audit.json and report.html.", show_default=False)],
    overrides: SetOption = None,
    effort: Annotated[
        float, typer.Option(help="How long the attacks try. 1 takes a few minutes, and 0.1 is a quick look.")
    ] = 1.0,
    runs: Annotated[int, typer.Option(help="Train this often with other seeds, and attack all at once.")] = 1,
    keep_view: Annotated[
        bool,
        typer.Option("--keep-view", help="Also write view.safetensors: the server's sums, and the rows."),
    ] = False,
    device: DeviceOption = "auto",
) -> None:
    """Try to rebuild your rows from what the server and a site would get."""
    from unskew.job import Job

    job = Job.load(job_file, overrides or ())

    from unskew.audit.run import audit
    from unskew.reports import audit_page
    from unskew.reports.analysis import audit as analysis_page
    from unskew.reports.page import REPORT

    result = audit(job, out, effort=effort, runs=runs, keep_view=keep_view, device=device)
    tried, page = result.attacks.values(), analysis_page if result.analysis else audit_page
    if result.analysis:
        headers, rows = [*analysis_page.HEADERS], [[one.title, *analysis_page.cells(one)] for one in tried]
    else:
        headers = ["Attack", "By the server", "By the largest site"]
        rows = [[one.title, *(audit_page.cell(one, who)[1] for who in ("server", "site"))] for one in tried]
    table(headers, rows + [[one.title, "Not tried", "Not tried"] for one in result.not_tried.values()])
    say(" ".join([f"{page.headline(result)}.", *page.sentences(result)]))
    say(f"The page is {out / REPORT}.")
