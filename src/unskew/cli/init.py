"""`unskew init`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from unskew.base.files import write_atomically
from unskew.cli.options import say
from unskew.errors import InputError


def command(
    data: Annotated[
        list[str],
        typer.Argument(
            metavar="DATA...",
            help="A table, an .npz file, an image folder or a built-in set; several paths, one per site;"
            " or the folder of a `describe` job.",
            show_default=False,
        ),
    ],
    label: Annotated[
        str | None,
        typer.Option(help="The column to predict, or A,B,C for multi-label. Default: the likeliest."),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            help="classification, regression, survival, multi-label, segmentation or generation. "
            "Default: the likeliest."
        ),
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="For survival: how long each row was followed.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Names for the columns of a table with no header.")
    ] = None,
    text: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Learn from this column of free text, and no other.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which data set of a site's data file to read.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The job file to write; - prints it.")] = Path("job.toml"),
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a commented job file for your data."""
    from unskew.job.init.from_description import described_job, result_in
    from unskew.job.init.starter import starter_job

    printing = str(out) == "-"
    out = out / "job.toml" if out.is_dir() else out
    if not printing and out.exists():
        if out.resolve() in {Path(path).resolve() for path in data}:
            raise InputError(f"{out} is the data itself. Choose another --out.")
        if not force:
            raise InputError(f"{out} already exists. Choose another --out, or pass --force to replace it.")
    names = [name.strip() for name in columns.split(",")] if columns else None
    if described := result_in(data[0]):
        if data[1:] or columns or text or dataset:
            raise InputError("With the result of `describe`, give only --label, --time and --task.")
        starter = described_job(described, label=label, task=task, time=time)
    else:
        starter = starter_job(
            data, out.parent, label=label, columns=names, task=task, time=time, text=text, dataset=dataset
        )
    if printing:
        print(starter.text, end="")
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, starter.text)
    verb = "submit" if described else "simulate"
    say(f"Wrote {out} for {starter.summary}. Read it, then run: unskew {verb} {shlex.quote(str(out))}")
