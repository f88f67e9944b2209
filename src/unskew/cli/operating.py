"""What the operators' commands share: their flags, and how a job's state is worded."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unskew.base.text import listed, printable
from unskew.base.wording import clock
from unskew.tasks.measures import main_score

if TYPE_CHECKING:
    from unskew.client.operator.remote import Remote

IdArgument = Annotated[
    str, typer.Argument(metavar="ID", help="The job's id, or its number.", show_default=False)
]
KitOption = Annotated[Path, typer.Option(envvar="UNSKEW_KIT", help="An operator's kit.")]
ServerOption = Annotated[
    str, typer.Option(metavar="HOST:PORT", envvar="UNSKEW_SERVER", help="Where `unskew serve --stay` runs.")
]
ProxyOption = Annotated[str | None, typer.Option(metavar="URL", help="An HTTP proxy. Default: HTTPS_PROXY.")]


def remote(kit: Path, server: str, proxy: str | None) -> Remote:
    from unskew.client.operator.remote import Remote
    from unskew.kits.kit import load_kit

    return Remote(load_kit(kit, "operator"), server, proxy)


def progress(job: Mapping[str, Any]) -> str:
    """As in "40%, round 40, accuracy 91.0%, 0:01:30 left, slowest: north"."""
    parts = (
        [f"run {job['run'].partition('.')[2]} of {len(job['hashes'])}"] if "." in job.get("run", "") else []
    )
    parts += ["finishing"] if job.get("finishing") else []
    parts += [f"trying {job['trial']}"] if job.get("trial") else []
    parts += [f"{job['progress']:.0%}", f"round {job['round']:,}"] if job.get("round") else []
    parts.append(main_score(job["scores"]))
    parts += [f"{clock(job['seconds_left'])} left"] if job.get("seconds_left") else []
    parts += [f"slowest: {job['slowest']}"] if job["slowest"] and job["state"] == "running" else []
    return printable(", ".join(filter(None, parts)))


def waits(job: Mapping[str, Any]) -> list[str]:
    """A line for each cause."""
    by_cause: dict[str, list[str]] = {}
    for site, cause in job["waits_for"].items():
        by_cause.setdefault(cause, []).append(site)
    return [f"waits for {listed(sites)}: {printable(cause, 400)}" for cause, sites in by_cause.items()]
