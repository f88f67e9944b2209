"""What only a person can check of a job. A site takes it by `--accept`, or after `unskew approve`."""

from __future__ import annotations

from collections.abc import Iterator

from unskew.base.text import listed
from unskew.client.singling_out import overruling, unusual_gaps
from unskew.job import Job


def doubts(job: Job) -> Iterator[tuple[str, str]]:
    """What the server is told that a site does not take, and why not."""
    if job.analysis and job.analysis.overlap:
        yield (
            "analysis.overlap",
            "The job sets analysis.overlap. Its people may differ from an earlier analysis's by one to four,"
            " whose values whoever has both results could work out.",
        )
    if job.leaves_sites_out:
        yield (
            "validation.new_site",
            "The job sets validation.new_site, which shows the server figures of single sites: their scores"
            " and, if it trains, roughly what each adds to the sums.",
        )
    if job.data.expressions:
        yield (
            "a job's expressions",
            f"The job chooses rows or makes columns by expressions ({listed(job.data.expressions)}). Approve"
            " only if none is written to single out a person.",
        )
    if counts_people(job) and (values := unusual_gaps(job.data)):
        yield (
            "such values in data.missing",
            f"data.missing lists {listed(values)}, which is no usual code for a gap. Like an expression, a"
            " value that one person has can single that person out.",
        )


def doubt_on_people(job: Job) -> str:
    """For an officer, who is asked before the rows are read. The rows show whether it is so."""
    if not (counts_people(job) and (how := overruling(job.data))):
        return ""
    return (
        f"The job {how}, so the guard might count one person's rows as several people. Approve only if it"
        " keeps each person's rows together, or if each row here is another person."
    )


def counts_people(job: Job) -> bool:
    return job.is_guarded and not job.guarantee
