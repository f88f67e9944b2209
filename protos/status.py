"""What a standing server says of its sites and jobs, as `status --json` prints it."""

from typing import Required, TypedDict


class SiteStatus(TypedDict):
    name: str
    connected: bool
    job: str | None


class RunStatus(TypedDict, total=False):
    """Only a job that has the hub has all of these."""

    state: Required[str]
    waits_for: Required[dict[str, str]]  # why, by site
    scores: Required[dict[str, float]]
    slowest: Required[str | None]
    run: str
    finishing: bool
    trial: str | None
    round: int | None
    progress: float
    seconds_left: int | None
    curve: list[dict[str, float]]


class JobStatus(RunStatus):
    id: str
    title: str
    operator: str
    methods: list[str]
    seeds: int
    evaluate: bool
    hashes: list[str]
    sites: list[str]
    submitted: str
    started: str | None
    ended: str | None
    reason: str
    resumable: bool


class ServerStatus(TypedDict):
    format: int
    sites: list[SiteStatus]
    jobs: list[JobStatus]
