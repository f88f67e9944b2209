"""`unskew approve`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from unskew.base.text import printable
from unskew.cli.options import say
from unskew.errors import InputError


def command(
    out: Annotated[Path, typer.Option(help="The --out of this site's `unskew join --stay`.")],
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[HASH]", help="The hash to approve, or a job's id or number for all of its runs."
        ),
    ] = None,
    refuse: Annotated[
        bool, typer.Option("--refuse", help="Refuse it instead, even if it is running.")
    ] = False,
    share_scores: Annotated[
        bool,
        typer.Option("--share-scores", help="For scoring a finished model: tell this site's own scores."),
    ] = False,
) -> None:
    """At a standing site: list the jobs that wait for approval, or approve one."""
    from unskew.client.standing.approvals import Approvals
    from unskew.protos.parcels import id_of

    approvals, flag = Approvals(out), f"--out {shlex.quote(str(out))}"
    if name is None:
        if refuse or share_scores:
            raise InputError("Give the job's hash too. `unskew approve --out DIR` lists the jobs that wait.")
        for run in (waiting := approvals.waiting()):
            lines = [f"Job {run.key}" + (run.operator and f", from {run.operator}"), *run.page.splitlines()]
            lines += [
                *(f"WARNING: {text}" for text in run.warnings),
                f"To approve: unskew approve {run.hash}",
            ]
            print("\n".join(printable(line, 100_000) for line in lines), f"{flag}\n")
        for id_ in dict.fromkeys(id_of(run.key) for run in waiting if run.key != id_of(run.key)):
            print(f"Job {id_} is a comparison. To approve all its runs: unskew approve {id_} {flag}")
        if not waiting:
            say("No job waits for approval.")
        return
    runs = approvals.named(name)
    if share_scores and not all(run.evaluates for run in runs):
        raise InputError("--share-scores is for scoring a finished model, and this job trains one.")
    approvals.answer(runs, refuse=refuse, share_scores=share_scores)
    for warning in () if refuse else dict.fromkeys(text for run in runs for text in run.warnings):
        say(f"warning: {printable(warning, 2000)}")
    for run in runs:
        say(f"{'Refused' if refuse else 'Approved'} job {run.key}, with the hash {run.hash}.")
