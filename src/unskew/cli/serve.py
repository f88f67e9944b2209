from __future__ import annotations

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from unskew.cli.options import (
    DeviceOption,
    DryRunOption,
    MegabitsOption,
    OutOption,
    RoundTripOption,
    SetOption,
    print_json,
)
from unskew.cli.watching import TensorBoardOption, progress_display, summarise
from unskew.data.limits import MAX_ROWS
from unskew.errors import InputError

_NO_KIT = "Give the server's kit with --kit; `unskew provision` makes it."


def command(
    job_file: Annotated[
        Path | None, typer.Argument(metavar="JOB", help="The job file (TOML). None with --stay.")
    ] = None,
    kit: Annotated[Path | None, typer.Option(help="The server's kit, from `unskew provision`.")] = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The address to listen on.")
    ] = "0.0.0.0:8443",
    out: OutOption = None,
    overrides: SetOption = None,
    dry_run: DryRunOption = False,
    megabits: MegabitsOption = 100,
    round_trip: RoundTripOption = 40,
    rows: Annotated[
        int | None, typer.Option(min=1, max=MAX_ROWS, help="With --dry-run: the rows of all sites together.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(help="With --dry-run: a sample of rows like the sites'.")
    ] = None,
    device: DeviceOption = "auto",
    tensorboard: TensorBoardOption = None,
    stay: Annotated[
        bool, typer.Option("--stay", help="Run submitted jobs one at a time, each into a folder under --out.")
    ] = False,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="With --stay: code (MODULE:FACTORY) or a hub's model that jobs may name; add =FOLDER for "
            "the server's own copy of such a model.",
        ),
    ] = None,
    allow_path: Annotated[
        list[Path] | None,
        typer.Option(help="With --stay: a file or folder here that jobs may name as test set or weights."),
    ] = None,
    max_upload: Annotated[
        int | None,
        typer.Option(metavar="MB", min=0, help="With --stay: the most that a job carries. Default: 2000."),
    ] = None,
) -> None:
    """Coordinate a job for the sites that join, or with --stay one submitted job after another."""
    if stay:
        if job_file or overrides or dry_run or rows or data or tensorboard:
            raise InputError(
                "A standing server takes no job of its own. Start it bare, and use `unskew submit`."
            )
        _stay(kit, listen, out or Path("runs", "standing"), device, allow or [], allow_path or [], max_upload)
    if allow or allow_path or max_upload is not None:
        raise InputError("--allow, --allow-path and --max-upload bound submitted jobs; add --stay.")
    if job_file is None:
        raise InputError("Give a job file, or --stay to run the jobs that operators submit.")

    from unskew.job import Job

    job = Job.load(job_file, overrides or ())

    from unskew.kits.kit import load_kit

    server_kit = load_kit(kit, "server") if kit else None
    if dry_run:
        from unskew.simulation.dry_run import dry_run_for_sites, timed

        return print_json(timed(dry_run_for_sites(job, server_kit, rows, data, device), megabits, round_trip))
    if rows or data:
        raise InputError("--rows and --data are for --dry-run; a real run reads only the sites' own data.")
    if server_kit is None:
        raise InputError(_NO_KIT)

    from unskew.reports.page import leave_report
    from unskew.server.run.folder import default_folder
    from unskew.server.serve import serve

    out = out or default_folder(job, "serve")
    with progress_display(tensorboard, out) as watch:
        result = serve(job, server_kit, listen, out, device=device, watch=watch, publish=leave_report)
    summarise(result, out)


def _stay(
    kit: Path | None,
    listen: str,
    out: Path,
    device: str,
    code: list[str],
    paths: list[Path],
    upload: int | None,
) -> NoReturn:
    from unskew.kits.kit import load_kit

    if kit is None:
        raise InputError(_NO_KIT)
    server_kit = load_kit(kit, "server")
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"--allow-path {missing[0]} does not exist.")

    from unskew.comparison.served import ServedComparison
    from unskew.reports.page import leave_report
    from unskew.server.standing.stay import stay
    from unskew.server.standing.work import DEFAULT_UPLOAD, Permissions

    allowance = Permissions(ServedComparison, code, paths, DEFAULT_UPLOAD if upload is None else upload)
    stay(server_kit, listen, out, allowance, device, leave_report)
