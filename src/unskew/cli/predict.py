"""`unskew predict`, and the arguments that it shares with `evaluate` and `export`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from unskew.errors import InputError

if TYPE_CHECKING:
    from unskew.trained.model import TrainedModel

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
DecimalOption = Annotated[
    str | None,
    typer.Option(
        metavar=".|,", help="The table's decimal mark. Default: training's, unless the file shows another."
    ),
]
DateOrderOption = Annotated[
    str | None,
    typer.Option(
        metavar="dmy|mdy", help="Whether 01/02/2024 has the day or the month first. Default: training's."
    ),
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
    decimal: DecimalOption = None,
    date_order: DateOrderOption = None,
) -> None:
    """Print CSV: a row for each input, in order, with its predicted class and the confidence."""
    from unskew.trained.csv_output import prediction_lines

    model = load_model(run, allow, decimal, date_order)
    raw = model.read(data)
    kept = [(name, raw.column(name)) for name in dict.fromkeys(keep or ())]
    if raw.ids is not None:
        kept.insert(0, ("path", raw.ids))
    probabilities = model.predict_proba(raw)
    shown = model.classes if proba else ()
    print_lines(prediction_lines(kept, model.likeliest(probabilities), probabilities, shown))


def load_model(
    run: Path, allow: list[str] | None, decimal: str | None, date_order: str | None
) -> TrainedModel:
    from unskew.trained.model import load

    if decimal not in (None, ".", ","):
        raise InputError("--decimal is a point or a comma.")
    if date_order not in (None, "dmy", "mdy", "ymd"):
        raise InputError("--date-order is dmy, mdy or ymd.")
    model = load(run, allow or ())
    given = {key: value for key, value in {"decimal": decimal, "date_order": date_order}.items() if value}
    return replace(model, reading=model.reading.model_copy(update=given))


def print_lines(lines: Iterable[str]) -> None:
    """To standard output as UTF-8, whatever the locale. The reader may stop early, as `head` does."""
    try:
        sys.stdout.buffer.writelines(f"{line}\n".encode(errors="backslashreplace") for line in lines)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
