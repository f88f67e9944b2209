"""`unskew predict`, and the arguments that it shares with `evaluate` and `export`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

RunArgument = Annotated[
    Path, typer.Argument(metavar="RUN", help="The server's or a site's run folder.", show_default=False)
]
DataArgument = Annotated[
    str,
    typer.Argument(
        metavar="DATA",
        help="Raw data: a table, an .npz file, an image or a folder of images; or a built-in set's name, "
        "for its test split.",
        show_default=False,
    ),
]
AllowOption = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE:FACTORY", help="Let this Python code, which builds the model, run."),
]


def command(
    run: RunArgument,
    data: DataArgument,
    proba: Annotated[bool, typer.Option("--proba", help="Add each class's probability.")] = False,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Copy an input column, such as an ID. Repeatable."),
    ] = None,
    allow: AllowOption = None,
) -> None:
    """Print CSV: a row for each input, in order, with its predicted class and the confidence."""
    from unskew.trained.csv_output import prediction_lines
    from unskew.trained.model import load

    model = load(run, allow or ())
    raw = model.read(data)
    kept = [(name, raw.column(name)) for name in dict.fromkeys(keep or ())]
    if raw.ids is not None:
        kept.insert(0, ("path", raw.ids))
    probabilities = model.predict_proba(raw)
    shown = model.classes if proba else ()
    print_lines(prediction_lines(kept, model.likeliest(probabilities), probabilities, shown))


def print_lines(lines: Iterable[str]) -> None:
    """To standard output as UTF-8, whatever the locale. The reader may stop early, as `head` does."""
    try:
        sys.stdout.buffer.writelines(f"{line}\n".encode(errors="backslashreplace") for line in lines)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
