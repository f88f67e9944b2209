"""`unskew cancel`."""

from __future__ import annotations

from unskew.cli.operating import IdArgument, KitOption, ProxyOption, ServerOption, remote
from unskew.cli.options import say


def command(id_: IdArgument, kit: KitOption, server: ServerOption, proxy: ProxyOption = None) -> None:
    """Cancel a job on a standing server, for good: a queued, running or failed one."""
    remote(kit, server, proxy).cancel(id_)
    say(f"Job {id_} is cancelled.")
