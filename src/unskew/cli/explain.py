from __future__ import annotations

from unskew.cli.options import JobArgument, SetOption


def command(job_file: JobArgument, overrides: SetOption = None) -> None:
    """Say what a job discloses and to whom, with its hash."""
    from unskew.job import Job, disclosures

    print(disclosures.page(Job.load(job_file, overrides or ())))
