"""`unskew export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from unskew.base.text import listed, printable
from unskew.base.wording import joined
from unskew.cli.options import say
from unskew.cli.predict import AllowOption, LocalOption, RunArgument, ThresholdOption
from unskew.errors import InputError


def command(
    run: RunArgument,
    file_format: Annotated[str, typer.Option("--format", metavar="onnx", help="The kind of file.")] = "onnx",
    out: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Where to write it. Default: RUN/model.onnx.")
    ] = None,
    local: LocalOption = False,
    allow: AllowOption = None,
    threshold: ThresholdOption = None,
) -> None:
    """Write a model that runs without unskew, from raw columns or pixels to predictions."""
    if file_format.lower() != "onnx":
        raise InputError(
            f"There is no format {printable(file_format)!r}; use --format onnx. For PyTorch, "
            "model.safetensors in the run folder is the model's state_dict."
        )
    from unskew.trained.model import load

    model = load(run, allow or (), local=local)
    model = model if threshold is None else model.with_threshold(threshold)
    out = out or run / "model.onnx"
    gives = joined([f"`{name}`" for name in model.export(out)])
    schema = model.schema
    takes = f"the columns {listed(column.name for column in schema.file_columns)}"
    if schema.kind != "table":
        takes = f"unscaled samples of shape {list(schema.input_shape)}"
    say(f"Wrote {out}. It takes {takes}, and gives {gives}.")
