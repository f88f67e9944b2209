"""`unskew split`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from unskew.cli.options import JobArgument, SetOption, say, table


def command(
    job: JobArgument,
    out: Annotated[
        Path | None, typer.Option(help="The folder to write.", show_default="runs/JOB-split")
    ] = None,
    overrides: SetOption = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that are in the way.")] = False,
) -> None:
    """Write each simulated site's data as a file, with a job for `serve`, and show who holds what."""
    from unskew.job import Job

    loaded = Job.load(job, overrides or ())

    from unskew.simulation.deal import deal
    from unskew.simulation.holdings import MOST_SITES, holdings_table
    from unskew.simulation.write import INDEX, JOB, write_split

    out = out or Path("runs") / f"{job.stem}-split"
    dealt = deal(loaded)
    files = write_split(loaded, out, dealt=dealt, force=force)
    width = shutil.get_terminal_size().columns if sys.stderr.isatty() else 120
    table(*holdings_table(dealt.holdings(), dealt.attackers, width))
    sizes = {len(raw) for raw in dealt.sites.values()}
    if len(files) > MOST_SITES and len(sizes) > 1:
        say(f"Sites hold {min(sizes):,} to {max(sizes):,} rows.")
    test = "" if dealt.test is None else f", {len(dealt.test):,} test rows"
    say(f"Wrote {len(files):,} site files{test} and {JOB} to {out}; {INDEX} has every count.")
    if len(files) <= MOST_SITES:
        say(f"Next: unskew provision --host HOST --sites {','.join(files)} --out kits")
        say(f"      unskew serve {shlex.quote(str(out / JOB))} --kit kits/server --listen HOST:PORT")
