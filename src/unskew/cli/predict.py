"""`unskew predict`, and the arguments that it shares with `evaluate` and `export`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from unskew.base.files import replacing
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
    typer.Option(metavar="MODULE:NAME", help="Let this Python code run: the model, or a loss or metric."),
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
TimeZoneOption = Annotated[
    str | None,
    typer.Option(
        metavar="ZONE", help="Where times that are stored in UTC were taken, such as Europe/Berlin."
    ),
]
DiffersOption = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Take this column, though it is far from training's. Repeatable."),
]
LocalOption = Annotated[
    bool, typer.Option("--local", help="From a site's folder: use the model as recalibrated to its rows.")
]
ThresholdOption = Annotated[
    float | None,
    typer.Option(
        metavar="P",
        help="Predict the second of two classes, or a label, from this probability up.",
    ),
]


def command(
    run: RunArgument,
    data: DataArgument,
    proba: Annotated[bool, typer.Option("--proba", help="Add each class's probability.")] = False,
    threshold: ThresholdOption = None,
    at: Annotated[
        str | None, typer.Option(metavar="T,T", help="Survival: add the chance of no event by these times.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Copy an input column, such as an ID. Repeatable."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.npz",
            help="Write the array `outputs` in the CSV's place; for segmentation, a folder of masks.",
        ),
    ] = None,
    local: LocalOption = False,
    allow: AllowOption = None,
    decimal: DecimalOption = None,
    date_order: DateOrderOption = None,
    time_zone: TimeZoneOption = None,
    differs: DiffersOption = None,
) -> None:
    """Print CSV: a row for each input, in order, with its class and confidence, or its task's answer."""
    import numpy as np

    from unskew.tasks.structured.structured import Structured
    from unskew.tasks.task import ExtraColumns
    from unskew.trained.csv_output import prediction_lines

    asked, model = (
        ExtraColumns(proba, _times(at)),
        load_model(run, allow, decimal, date_order, threshold, time_zone, differs, local),
    )
    if out and not isinstance(model.task, Structured):
        _check_archive(out, data, has_options=at is not None or bool(keep) or threshold is not None)
    if proba and not model.task.gives_probabilities:
        raise InputError(f"--proba is for classes and labels, and this model is for {model.schema.task}.")
    task = model.survival_task(asked.at) if asked.at else model.task
    raw = model.read(data)
    kept = [(name, raw.column(name)) for name in dict.fromkeys(keep or ())]
    if raw.ids is not None:
        kept.insert(0, ("path", raw.ids))
    if isinstance(task, Structured):
        return print_lines(prediction_lines(kept, model.written(raw, out), np.zeros(len(raw), bool)))
    answers = model.answers(raw)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as scratch, scratch.open("wb") as file:
            np.savez(file, outputs=answers.astype(np.float32))
        return
    print_lines(
        prediction_lines(
            kept,
            task.columns(answers, asked),
            np.asarray(np.isnan(answers).reshape(len(answers), -1).any(axis=1)),
        )
    )


def _check_archive(out: Path, data: str, *, has_options: bool) -> None:
    if out.suffix != ".npz" or out.resolve() == Path(data).resolve():
        raise InputError(
            "--out takes the name of an .npz file other than the data. For CSV, redirect the output."
        )
    if has_options:
        raise InputError(
            "--out writes only the model's answers, so it cannot have --at, --keep or --threshold. For those,"
            " leave it out and redirect the CSV."
        )


def _times(at: str | None) -> list[float]:
    try:
        return [] if at is None else list(dict.fromkeys(float(time) for time in at.split(",")))
    except ValueError:
        raise InputError("--at takes numbers with commas between, as in --at 365,730.") from None


def load_model(
    run: Path,
    allow: list[str] | None,
    decimal: str | None,
    date_order: str | None,
    threshold: float | None,
    time_zone: str | None = None,
    differs: list[str] | None = None,
    local: bool = False,
) -> TrainedModel:
    from unskew.data.spec import is_zone
    from unskew.trained.model import load

    if decimal not in (None, ".", ","):
        raise InputError("--decimal is a point or a comma.")
    if date_order not in (None, "dmy", "mdy", "ymd"):
        raise InputError("--date-order is dmy, mdy or ymd.")
    if time_zone and not is_zone(time_zone):
        raise InputError("--time-zone is a name such as UTC, Europe/Berlin or America/New_York.")
    model = load(run, allow or (), local=local)
    model = model if threshold is None else model.with_threshold(threshold)
    flags = {"decimal": decimal, "date_order": date_order, "time_zone": time_zone}
    given: dict[str, object] = {key: value for key, value in flags.items() if value}
    given["differs"] = (*model.reading.differs, *(differs or ()))
    return replace(model, reading=model.reading.model_copy(update=given))


def print_lines(lines: Iterable[str]) -> None:
    """To standard output as UTF-8, whatever the locale. The reader may stop early, as `head` does."""
    try:
        sys.stdout.buffer.writelines(f"{line}\n".encode(errors="backslashreplace") for line in lines)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
