"""`unskew console`."""

from __future__ import annotations

import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from unskew.cli.operating import ProxyOption
from unskew.cli.options import say
from unskew.errors import InputError, Stopped


def command(
    out: Annotated[Path | None, typer.Option(help="At a site: the --out of its `join --stay`.")] = None,
    kit: Annotated[Path | None, typer.Option(envvar="UNSKEW_KIT", help="For an operator: the kit.")] = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", envvar="UNSKEW_SERVER", help="For an operator: the server."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Default: a free one.", show_default=False)] = 0,
    listen: Annotated[
        str, typer.Option(metavar="HOST", help="The address to listen on. Any but loopback needs TLS.")
    ] = "127.0.0.1",
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A certificate (PEM) with this machine's names.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its key (PEM).")] = None,
    proxy: ProxyOption = None,
) -> None:
    """Serve web pages for a standing site's officer, or for an operator, and print their secret link."""
    if out is None and not (kit and server):
        raise InputError("Give --out DIR at a site, or --kit and --server for an operator.")
    if (tls_cert is None) != (tls_key is None):
        raise InputError("Give --tls-cert and --tls-key together.")

    from unskew.console.listening import Tls, listening

    with ExitStack() as stack:
        tls = Tls(tls_cert, tls_key) if tls_cert and tls_key else None
        listener = stack.enter_context(listening(listen, port, tls))
        if out is None and kit and server:
            from unskew.client.operator.remote import Remote
            from unskew.console.operator import operator_app
            from unskew.kits.kit import load_kit

            loaded = load_kit(kit, "operator")
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="unskew-console-")))
            app = operator_app(
                Remote(loaded, server, proxy), loaded.name, Path.cwd(), scratch, listener.access
            )
        else:
            from unskew.console.site import site_app

            app = site_app(out or Path(), listener.access)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _stop)
        print(listener.access.link, flush=True)
        say("Open that link in a browser. Whoever has it can act for you, until Ctrl-C stops the console.")
        listener.server(app).run([listener.socket])


def _stop(number: int, frame: object) -> None:
    raise Stopped("The console has stopped, and its link with it. Jobs go on without it.")
