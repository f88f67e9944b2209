from __future__ import annotations

from typing import Annotated

import typer

from unskew.cli.options import (
    DeviceOption,
    DryRunOption,
    JobArgument,
    MegabitsOption,
    OutOption,
    RoundTripOption,
    SetOption,
    print_json,
)
from unskew.cli.watching import TensorBoardOption, progress_display, summarise


def command(
    job_file: JobArgument,
    out: OutOption = None,
    overrides: SetOption = None,
    processes: Annotated[
        bool, typer.Option("--processes", help="Start a real server, and a process per site, on loopback.")
    ] = False,
    dry_run: DryRunOption = False,
    megabits: MegabitsOption = 100,
    round_trip: RoundTripOption = 40,
    device: DeviceOption = "auto",
    tensorboard: TensorBoardOption = None,
) -> None:
    """Train with all sites on this machine."""
    from unskew.job import Job

    job = Job.load(job_file, overrides or ())
    if dry_run:
        from unskew.simulation import dry_run as rehearsal

        return print_json(rehearsal.timed(rehearsal.dry_run(job, device), megabits, round_trip))

    from unskew.server.run.folder import default_folder
    from unskew.simulation.processes import simulate_processes
    from unskew.simulation.run import simulate

    out = out or default_folder(job, "processes" if processes else "simulate")
    with progress_display(tensorboard, out) as watch:
        result = (simulate_processes if processes else simulate)(job, out, device=device, watch=watch)
    summarise(result, out)
