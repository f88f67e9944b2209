"""`unskew status`."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from unskew.base.text import printable
from unskew.cli.operating import KitOption, ProxyOption, ServerOption, remote
from unskew.client.operator.status import progress, site_state, waits
from unskew.protos.status import ServerStatus

LAST_ENDED = 10


def command(
    kit: KitOption,
    server: ServerOption,
    id_: Annotated[str | None, typer.Argument(metavar="[ID]", help="Show only this job.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with `sites` and `jobs`.")] = False,
    proxy: ProxyOption = None,
) -> None:
    """Show a standing server's sites and jobs, and whom a job waits for."""
    report = remote(kit, server, proxy).status(id_ or "")
    print(json.dumps(report, indent=1) if as_json else "\n".join(_lines(report)))


def _lines(report: ServerStatus) -> list[str]:
    lines, jobs = ["Sites"], report["jobs"]
    width = max((len(site["name"]) for site in report["sites"]), default=0)
    for site in report["sites"]:
        lines.append(printable(f"  {site['name']:<{width}}  {site_state(site)}"))
    hidden = [job for job in jobs if job["ended"]][:-LAST_ENDED]
    lines.append("Jobs" if jobs else "No job has been submitted.")
    lines += [f"  {len(hidden):,} earlier ones are listed by --json"] * bool(hidden)
    for job in (job for job in jobs if job not in hidden):
        lines.append(
            printable(f"  {job['id']}  {job['state']:<9}  {job['title']}, from {job['operator']}", 400)
        )
        details = (progress(job), printable(job["reason"], 2000), *waits(job))
        lines += [f"      {line}" for line in details if line]
    return lines
