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
    from unskew.protos.parcels import is_id, whole_id

    link = remote(kit, server, proxy)
    if id_.isdigit() or not is_id(id_):  # completed or refused, before any folder is named after it
        id_ = whole_id(id_, filter(is_id, (job["id"] for job in link.status(id_ or " ")["jobs"])))
    link.fetch(id_, out := out or Path("runs", id_))
    say(f"Job {id_} is in {out}")
