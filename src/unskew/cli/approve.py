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
    job: Annotated[
        str | None,
        typer.Argument(
            metavar="[HASH]", help="The hash to approve, or a job's id or number for all of its runs."
        ),
    ] = None,
    refuse: Annotated[
        bool, typer.Option("--refuse", help="Refuse it instead, even if it is running.")
    ] = False,
    name: Annotated[str, typer.Option(help="Who decides, for the record. Default: this account.")] = "",
    reason: Annotated[str, typer.Option(help="Why, for the record at this site.")] = "",
    send_reason: Annotated[
        bool, typer.Option("--send-reason", help="With --refuse: also tell the coordinator the reason.")
    ] = False,
    share_scores: Annotated[
        bool,
        typer.Option("--share-scores", help="For scoring a finished model: tell this site's own scores."),
    ] = False,
    details: Annotated[
        bool, typer.Option("--details", help="In the list, add what `explain` says of each job.")
    ] = False,
) -> None:
    """At a standing site: show the jobs that wait for approval, or approve one."""
    from unskew.client.standing.approvals import Approvals, Decision

    decision = Decision(
        refused=refuse, name=name, reason=reason, sends_reason=send_reason, share_scores=share_scores
    )
    if job is None:
        if decision != Decision():
            raise InputError("Give the job's hash too. `unskew approve --out DIR` lists the jobs that wait.")
        return _list(out, details)
    if details:
        raise InputError("--details is for the list, and a hash would approve the job. Leave one out.")
    if send_reason and not (refuse and reason):
        raise InputError("--send-reason goes with --refuse and --reason.")
    runs = (approvals := Approvals(out)).named(job)
    approvals.answer(runs, decision)
    for warning in () if refuse else dict.fromkeys(text for run in runs for text in run.warnings):
        say(f"warning: {printable(warning, 2000)}")
    for run in runs:
        say(f"{'Refused' if refuse else 'Approved'} job {run.key}, with the hash {run.hash}.")


def _list(out: Path, details: bool) -> None:
    from unskew.client.standing.approval_page import Pages, grouped
    from unskew.client.standing.approvals import Approvals
    from unskew.protos.parcels import id_of

    if not (waiting := Approvals(out).waiting()):
        return say("No job waits for approval.")
    pages, flag = Pages(out), f"--out {shlex.quote(str(out))}"
    for runs in grouped(waiting):
        print(pages.of(runs).text(details=details), end="\n\n")
        print(*(f"To approve: unskew approve {run.hash} {flag}" for run in runs), sep="\n", end="\n\n")
    for id_ in dict.fromkeys(id_of(run.key) for run in waiting if run.key != id_of(run.key)):
        print(f"Job {id_} is a comparison. To approve all its runs: unskew approve {id_} {flag}")
    say(
        "Add --name and --reason for the record, or --refuse to refuse."
        + " --details shows more." * (not details)
    )
