"""`unskew fetch`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from unskew.cli.operating import IdArgument, KitOption, ProxyOption, ServerOption, remote
from unskew.cli.options import say


def command(
    id_: IdArgument,
    kit: KitOption,
    server: ServerOption,
    out: Annotated[Path | None, typer.Option(help="The folder to write. Default: runs/ID.")] = None,
    proxy: ProxyOption = None,
) -> None:
    """Copy a finished job's model, result and report from a standing server."""
    link = remote(kit, server, proxy)
    id_ = link.whole_id(id_)  # or refused, before any folder is named after it
    link.fetch(id_, out := out or Path("runs", id_))
    say(f"Job {id_} is in {out}")
