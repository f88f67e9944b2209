"""What the operators' commands share: their flags, and the link to the server."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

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
