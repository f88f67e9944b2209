"""The `unskew` command. Each subcommand is a module here, and imports what is heavy only when it runs."""

from __future__ import annotations

import logging
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from unskew import __version__
from unskew.base import repeats
from unskew.base.text import printable
from unskew.cli.help import Command, Group
from unskew.cli.options import say
from unskew.errors import Stopped, UnskewError

COMMANDS = (
    *("init", "simulate", "compare", "methods", "split", "audit"),  # on one machine
    *("provision", "enrol", "serve", "join", "check", "explain", "consent"),  # a federation
    *("submit", "status", "cancel", "fetch", "approve", "console"),  # a standing one
    *("predict", "evaluate", "export", "report"),  # a finished run
)
_BAD_PATH = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
_EVENTS = ("unskew.client.transport.connection", "unskew.server.run.exchange")  # lost links and deadlines


class _Lines(logging.Handler):
    """Timed log lines on standard error. A warning shows once, unless it tells of an event that may recur."""

    def __init__(self) -> None:
        super().__init__()
        self._last_trace: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.exc_info:
            trace = logging.Formatter().formatException(record.exc_info).splitlines()
            if trace != self._last_trace:  # simulated sites fail alike
                text = "\n".join([f"{text}:", *(printable(line, 1000) for line in trace)])
            self._last_trace = trace
        if record.levelno >= logging.WARNING:
            if not (record.name.startswith(_EVENTS) or repeats.is_new(text)):
                return
            text = f"warning: {text}"
        say(f"{logging.Formatter().formatTime(record, '%Y-%m-%d %H:%M:%S')} {text}")


def _version(wanted: bool) -> None:
    if wanted:
        print(f"unskew {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Federated learning that still works when the sites' data is skewed."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=Group,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_root)
    for name in COMMANDS:
        app.command(name, cls=Command)(import_module(f"unskew.cli.{name}").command)
    return app


def main() -> None:
    os.umask(0o077)  # for what libraries write too
    log = logging.getLogger("unskew")
    log.handlers, log.propagate = [_Lines()], False
    log.setLevel(logging.INFO)
    try:
        build_app()(prog_name="unskew")
    except UnskewError as error:
        say(str(error) if isinstance(error, Stopped) else f"error: {error}")
        sys.exit(error.exit_code)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        say(f"error: {where}{error.strerror or error}. Mend that and run the same command again.")
        sys.exit(2 if isinstance(error, _BAD_PATH) else 1)
