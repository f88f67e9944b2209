"""`unskew submit`."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from unskew.base.text import printable
from unskew.cli.operating import KitOption, ProxyOption, ServerOption, remote
from unskew.cli.options import SetOption, say
from unskew.client.operator.status import progress, waits
from unskew.errors import InputError, RunError, Stopped

if TYPE_CHECKING:
    from unskew.client.operator.remote import Remote

POLL_SECONDS, PLAIN_SECONDS = 0.5, 5.0


def command(
    kit: KitOption,
    server: ServerOption,
    job_file: Annotated[
        Path | None, typer.Argument(metavar="JOB", help="The job file (TOML). Optional with --evaluate.")
    ] = None,
    overrides: SetOption = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Follow the job, and exit with 0 if it is done.")
    ] = False,
    methods: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Compare these methods, as `compare` takes them.")
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=1, max=32, help="With --methods: runs of each. A verdict takes 3.")
    ] = 1,
    evaluate: Annotated[
        str | None,
        typer.Option(
            metavar="RUN",
            help="Score this finished model on the sites' rows: a folder, or a job's id or number.",
        ),
    ] = None,
    sites: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Ask only these sites. Default: all.")
    ] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="ID", help="Have this failed job go on, at no new privacy charge.")
    ] = None,
    proxy: ProxyOption = None,
) -> None:
    """Queue a job on a standing server, with its test set and starting weights, and print its id."""
    link = remote(kit, server, proxy)
    if resume is not None:
        if job_file or overrides or methods or evaluate or sites or seeds > 1:
            raise InputError("--resume takes the job as it was submitted, so only --wait goes with it.")
        return _queued(link, link.resume(resume), wait=wait)
    if job_file is None and not evaluate:
        raise InputError("Give a job file, --evaluate RUN or --resume ID.")
    if (methods and evaluate) or (seeds > 1 and not methods):
        raise InputError("--seeds goes with --methods, and --evaluate with neither.")

    from unskew.client.operator.submission import evaluation, training
    from unskew.comparison.entries import labels_of
    from unskew.job import Job

    job = (
        Job.load(job_file, overrides or ())
        if job_file
        else Job.from_table({}).with_overrides(overrides or ())
    )
    asked = [site.strip() for option in sites or () for site in option.split(",") if site.strip()]
    if evaluate:
        with tempfile.TemporaryDirectory() as scratch:
            id_ = link.submit(*evaluation(_folder_of(evaluate, link, Path(scratch)), job, asked))
    else:
        id_ = link.submit(*training(job, labels_of(methods or ()), seeds, asked))
    _queued(link, id_, wait=wait)


def _queued(link: Remote, id_: str, *, wait: bool) -> None:
    print(id_, flush=True)
    if wait:
        _follow(link, id_)


def _folder_of(run: str, link: Remote, scratch: Path) -> Path:
    from unskew.protos.parcels import is_id

    if Path(run).exists() or not (is_id(run) or run.isdigit()):
        return Path(run)
    link.fetch(link.whole_id(run), scratch)
    if (scratch / "compare.json").exists():
        raise InputError(f"Job {run} is a comparison. Fetch it, and give --evaluate a folder in its runs/.")
    return scratch


def _follow(link: Remote, id_: str) -> None:
    """Through restarts of the server too."""
    said, due = "", 0.0
    try:
        while True:
            try:
                (job,) = link.status(id_)["jobs"]
            except RunError as error:
                state, figures = f"{error} Trying again until it answers.", ""
            else:
                if job["ended"]:
                    break
                state, figures = "; ".join([printable(job["state"]), *waits(job)]), progress(job)
            if (state != said and not figures) or ((state != said or figures) and time.monotonic() > due):
                say("; ".join(filter(None, [state, figures])))
                said, due = state, time.monotonic() + PLAIN_SECONDS
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        raise Stopped(f"Job {id_} goes on. `unskew status` shows it, and `unskew cancel` ends it.") from None
    reason = printable(job["reason"], 2000)
    if job["state"] != "done":
        reason += f" Once that is mended: unskew submit --resume {id_}" * job["resumable"]
        raise RunError(f"Job {id_} {'failed' if job['state'] == 'failed' else 'was cancelled'}: {reason}")
    score = progress(job)
    say(" ".join(filter(None, [f"Job {id_} is done{score and ': '}{score}.", reason])))
    say(f"To get it: unskew fetch {id_}")
