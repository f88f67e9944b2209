from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from unskew.cli.options import DeviceOption, DryRunOption, JobArgument, OutOption, SetOption, print_json
from unskew.cli.watching import TensorBoardOption, progress_display, summarise
from unskew.data.limits import MAX_ROWS
from unskew.errors import InputError


def command(
    job_file: JobArgument,
    kit: Annotated[Path | None, typer.Option(help="The server's kit, from `unskew provision`.")] = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The address to listen on.")
    ] = "0.0.0.0:8443",
    out: OutOption = None,
    overrides: SetOption = None,
    dry_run: DryRunOption = False,
    rows: Annotated[
        int | None, typer.Option(min=1, max=MAX_ROWS, help="With --dry-run: the rows of all sites together.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(help="With --dry-run: a sample of rows like the sites'.")
    ] = None,
    device: DeviceOption = "auto",
    tensorboard: TensorBoardOption = None,
) -> None:
    """Coordinate a job for the sites that join."""
    from unskew.job import Job

    job = Job.load(job_file, overrides or ())

    from unskew.kits.kit import load_kit

    server_kit = load_kit(kit, "server") if kit else None
    if dry_run:
        from unskew.simulation.dry_run import dry_run_for_sites

        return print_json(dry_run_for_sites(job, server_kit, rows, data, device))
    if rows or data:
        raise InputError("--rows and --data are for --dry-run; a real run reads only the sites' own data.")
    if server_kit is None:
        raise InputError("Give the server's kit with --kit; `unskew provision` makes it.")

    from unskew.reports.page import leave_report
    from unskew.server.run.folder import default_folder
    from unskew.server.serve import serve

    out = out or default_folder(job, "serve")
    with progress_display(tensorboard, out) as watch:
        result = serve(job, server_kit, listen, out, device=device, watch=watch, publish=leave_report)
    summarise(result, out)
