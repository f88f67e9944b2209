from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from unskew.cli.options import DeviceOption, JobArgument, OutOption, SetOption
from unskew.cli.watching import TensorBoardOption, progress_display, summarise


def command(
    job_file: JobArgument,
    kit: Annotated[Path, typer.Option(help="The server's kit, from `unskew provision`.")],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The address to listen on.")
    ] = "0.0.0.0:8443",
    out: OutOption = None,
    overrides: SetOption = None,
    device: DeviceOption = "auto",
    tensorboard: TensorBoardOption = None,
) -> None:
    """Coordinate a job for the sites that join."""
    from unskew.job import Job

    job = Job.load(job_file, overrides or ())

    from unskew.kits.kit import load_kit

    server_kit = load_kit(kit, "server")

    from unskew.reports.page import leave_report
    from unskew.server.run.folder import default_folder
    from unskew.server.serve import serve

    out = out or default_folder(job, "serve")
    with progress_display(tensorboard, out) as watch:
        result = serve(job, server_kit, listen, out, device=device, watch=watch, publish=leave_report)
    summarise(result, out)
