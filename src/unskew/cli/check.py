"""`unskew check`."""

from pathlib import Path
from typing import Annotated

import typer

from unskew.cli.options import DeviceOption, PolicyOption, SiteAllowOption, export_proxy, say


def command(
    kit: Annotated[Path, typer.Option(help="This site's kit.")],
    server: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where `unskew serve` is running.")],
    data: Annotated[str, typer.Option(metavar="PATH", help="This site's data.")],
    proxy: Annotated[
        str | None,
        typer.Option(metavar="URL", help="An HTTP CONNECT proxy. Default: HTTPS_PROXY, less NO_PROXY."),
    ] = None,
    allow: SiteAllowOption = None,
    accept: Annotated[
        str | None, typer.Option(metavar="HASH", help="The job's hash, which one with expressions needs.")
    ] = None,
    device: DeviceOption = "auto",
    policy_file: PolicyOption = None,
) -> None:
    """Check that a site is ready to join.

    It tests the proxy, connection, certificate, versions, clock, policy, data and model. The server must be
    running. Nothing derived from the data is sent, and the site does not join.
    """
    from unskew.kits.ckks_keys import context_of
    from unskew.kits.kit import load_kit

    loaded = load_kit(kit, "site")
    context_of(loaded.ckks)
    export_proxy(proxy)

    from unskew.client.policy import Policy
    from unskew.client.preflight import preflight

    failed, policy = False, Policy(accept, allow=tuple(allow or ()), device=device).under(policy_file)
    for finding in preflight(loaded, server, data, proxy=proxy, policy=policy):
        say(f"{finding.status:<8} {finding.check:<12} {finding.text}")
        failed |= finding.status == "FAILED"
    if failed:
        raise typer.Exit(2)
    say(f"{loaded.name} is ready to join.")
