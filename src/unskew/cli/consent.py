"""`unskew consent`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from unskew.base.text import listed
from unskew.cli.options import say


def command(
    kit: Annotated[Path, typer.Option(help="This site's kit.")],
    sites: Annotated[str, typer.Option(metavar="A,B", help="All the sites of the job that waits for this.")],
    out: Annotated[Path | None, typer.Option(help="The file to write. Default: NAME.consent.")] = None,
) -> None:
    """Agree that one-job runs over these sites may show this site's totals.

    Beside an earlier job that had one site more or less, they do. Hand the file to the sites, for
    `join --consent`. A standing site consents with `approve`.
    """
    from unskew.client.guards.exposure import write_consent
    from unskew.kits.kit import load_kit
    from unskew.kits.names import check_site_names

    own, names = load_kit(kit, "site"), sorted({name.strip() for name in sites.split(",")})
    check_site_names(names)
    write_consent(own, names, out := out or Path(f"{own.name}.consent"))
    say(
        f"{out} says that jobs over {listed(names, len(names))} may show the class counts, feature statistics"
        f" and gradients of {own.name}. Send it to those sites."
    )
