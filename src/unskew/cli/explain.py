from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import typer

from unskew.cli.options import JobArgument, PolicyOption, SetOption


def command(
    job_file: JobArgument,
    overrides: SetOption = None,
    policy_file: PolicyOption = None,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="This site's data, to name the columns that are used.")
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Run this part (module:Class), to say what it asks for. Repeatable."
        ),
    ] = None,
) -> None:
    """Say what a job uses, what leaves a site, who sees it and what protects it, with the job's hash.

    With a policy, it also says whether this site would refuse the job, and what budget it has left.
    """
    from unskew.client.policy import Policy
    from unskew.job import Job
    from unskew.job.guard import check_new

    job, policy, raw = Job.load(job_file, overrides or ()), Policy().under(policy_file), None
    policy = replace(policy, allow=(*policy.allow, *(allow or ())), folder=job.folder)
    if allow or set(job.method.plug_ins) <= set(policy.allow):
        job = job.with_plug_ins(policy.allow)
    check_new(job)

    from unskew.queries import disclosures  # torch takes seconds, and a mistake should not wait for it

    if data:
        from unskew.data.read import read_data

        raw = read_data(data, job.data, allow=[data])
    print(disclosures.page(job, raw) + policy.standing(job, raw=raw))
