"""The arguments and the ways of printing that the commands share."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from unskew.base.text import printable

JobArgument = Annotated[Path, typer.Argument(metavar="JOB", help="The job file (TOML).", show_default=False)]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a job key, as in method.name=wola. Repeatable."),
]
OutOption = Annotated[
    Path | None, typer.Option("--out", help="The folder to write, or to resume. Default: one under runs/.")
]
PolicyOption = Annotated[
    Path | None, typer.Option("--policy", metavar="FILE", help="This site's standing rules (TOML).")
]
SiteAllowOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="Let the job run this code (module:function) or use this pretrained model (hf:NAME, "
        "timm:NAME; add =FOLDER for your own copy). Repeatable.",
    ),
]
DeviceOption = Annotated[
    str, typer.Option(envvar="UNSKEW_DEVICE", help="auto (CUDA if there is one), cpu, cuda or cuda:N.")
]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Train nothing; print the rounds, bytes, memory and recipe as JSON.")
]
MegabitsOption = Annotated[
    float, typer.Option(min=0.001, help="With --dry-run: the speed of each site's link, in Mbit/s.")
]
RoundTripOption = Annotated[float, typer.Option(min=0, help="With --dry-run: the link's round trip, in ms.")]


def export_proxy(url: str | None) -> None:
    """For the libraries that fetch a pretrained model."""
    if url:
        os.environ["https_proxy"] = url if "://" in url else f"http://{url}"


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def say(text: str) -> None:
    with suppress(OSError):  # a log on a full disk must not end a run
        print(text, file=sys.stderr, flush=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Print a table to standard error. Cells stay text, whatever markup they hold."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, title=title and Text(title), title_justify="left")
    for header in headers:
        grid.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(str(cell), 600)) for cell in row))
    Console(stderr=True, width=None if sys.stderr.isatty() else 160).print(grid)
