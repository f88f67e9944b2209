"""How the sites and jobs of `status --json` are worded, in the terminal and in the console."""

from __future__ import annotations

from unskew.base.text import listed, printable
from unskew.base.wording import clock
from unskew.protos.status import JobStatus, SiteStatus
from unskew.tasks.measures import main_score


def site_state(site: SiteStatus) -> str:
    return printable(
        f"in job {site['job']}" if site["job"] else "standing by" if site["connected"] else "away"
    )


def progress(job: JobStatus) -> str:
    """As in "40%, round 40, accuracy 91.0%, 0:01:30 left, slowest: north"."""
    parts = (
        [f"run {job['run'].partition('.')[2]} of {len(job['hashes'])}"] if "." in job.get("run", "") else []
    )
    parts += ["finishing"] if job.get("finishing") else []
    parts += [f"trying {job['trial']}"] if job.get("trial") else []
    parts += [f"{job['progress']:.0%}", f"round {job['round']:,}"] if job.get("round") else []
    parts.append(main_score(job["scores"]))
    parts += [f"{clock(left)} left"] if (left := job.get("seconds_left")) else []
    parts += [f"slowest: {job['slowest']}"] if job["slowest"] and job["state"] == "running" else []
    return printable(", ".join(filter(None, parts)))


def waits(job: JobStatus) -> list[str]:
    """A line for each cause."""
    by_cause: dict[str, list[str]] = {}
    for site, cause in job["waits_for"].items():
        by_cause.setdefault(cause, []).append(site)
    return [f"waits for {listed(sites)}: {printable(cause, 400)}" for cause, sites in by_cause.items()]
