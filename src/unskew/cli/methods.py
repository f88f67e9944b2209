from __future__ import annotations

import textwrap
from typing import Annotated

import typer

from unskew.errors import InputError


def command(
    name: Annotated[str | None, typer.Argument(help="A method or a part, to see its settings.")] = None,
) -> None:
    """List the methods and their parts, and when each helps."""
    from unskew.base.settings import suggestion
    from unskew.job import reference

    lines = reference.overview() if name is None else reference.about(name)
    if name is not None and not lines:
        raise InputError(f"There is no method or part {name!r}; {suggestion(name, reference.names())}")
    for line in lines:
        indent = " " * (len(line) - len(line.lstrip()) + 4)
        print(textwrap.fill(line, 110, subsequent_indent=indent))
