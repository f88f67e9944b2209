"""Write the pages of docs/reference that follow from the code. `make docs` runs this."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from pkgutil import resolve_name

import click
import disclosures
import typer

from unskew import migrations
from unskew.cli import COMMANDS, build_app
from unskew.job import reference
from unskew.job.reference import markdown_table

HOME = Path(__file__).parents[1] / "docs" / "reference"
WRITTEN = "Written from the code by `make docs`."

# What is limited, and the constant that limits it.
LIMITS = {
    "Data": {
        "Rows, over all sites": "data.limits:MAX_ROWS",
        "Classes": "data.limits:MAX_CLASSES",
        "Labels of a multi-label job": "data.targets.multi_label:MAX_LABELS",
        "Columns of a table, or features of an array": "data.limits:MAX_COLUMNS",
        "Categories in a column": "data.limits:MAX_CATEGORIES",
        "Inputs of a table, with its categories spread out": "data.limits:MAX_FEATURES",
        "Bytes in the name of a class, column or category": "data.limits:MAX_NAME_BYTES",
        "The size of a number": "data.limits:MAX_MAGNITUDE",
        "Numbers in one sample": "data.limits:MAX_INPUTS",
        "Pixels in an image file": "data.limits:MAX_IMAGE_PIXELS",
        "`data.image_size`": "data.limits:MAX_IMAGE_SIDE",
        "Labels in a mask, with the background": "data.limits:MAX_MASK_LABELS",
        "Characters in an SQL expression": "data.expressions:MAX_LENGTH",
    },
    "Jobs and models": {
        "Bytes in a job file": "job.reading.overrides:MAX_JOB_BYTES",
        "Terms of a fit": "analyses.spec:MOST_TERMS",
        "Columns in one term's product": "analyses.terms:MOST_FACTORS",
        "Parameters of a fit": "analyses.fits.screening:MOST_PARAMETERS",
        "The depth of a tree": "trees.forest:MOST_DEPTH",
        "Inputs of the last layer, with `method.refit`": "strategies.refit:MAX_INPUTS",
    },
    "Federations": {
        "Sites": "secagg.encrypted.ckks:MAX_SITES",
        "Sites in `simulate --processes`": "simulation.processes:MAX_PROCESSES",
        "Names of classes and categories in a census": "secagg.survey:MAX_WORDS",
        "Ciphertexts in one encrypted sum": "secagg.encoding:MAX_BLOCKS",
        "Jobs in a queue": "server.standing.operators:MOST_QUEUED",
        "Runs in a submitted comparison": "server.standing.work:MOST_RUNS",
        "Files that a submitted job carries": "protos.parcels:MOST_FILES",
    },
}
STORED = {
    "run": "`run.json`",
    "checkpoint": "`checkpoint/`",
    "comparison": "A comparison's `identity.json`",
    "model": "`model.json`",
}


def limits() -> str:
    lines = ["# Limits and format numbers", "", f"{WRITTEN} What is larger than this is refused."]
    lines += ["", "Tables and arrays must also fit in memory. Means are kept to 2^-48, so rescale a column"]
    lines += ["that varies by less than about 1e-12."]
    for title, named in LIMITS.items():
        rows = [(what, _number(int(resolve_name(f"unskew.{name}")))) for what, name in named.items()]
        lines += ["", f"## {title}", "", *markdown_table(("What", "At most"), rows)]
    rows = [(STORED.get(kind, f"`{kind}`"), str(migrations.newest(kind))) for kind in migrations.STEPS]
    lines += [
        "",
        "## Stored formats",
        "",
        "A file in an earlier format opens, and one in a later is refused.",
    ]
    return "\n".join([*lines, "", *markdown_table(("File", "`format`"), rows), ""])


def _number(value: int) -> str:
    return f"2^{value.bit_length() - 1}" if value > 2**20 and value.bit_count() == 1 else f"{value:,}"


def commands() -> str:
    known = typing.cast(click.Group, typer.main.get_command(build_app())).commands
    lines = ["# Commands", "", f"{WRITTEN} `unskew COMMAND --help` prints the same.", ""]
    lines += [" · ".join(f"[{name}](#{name})" for name in COMMANDS)]
    for name in COMMANDS:
        lines += ["", f"## {name}", "", inspect.cleandoc(known[name].help or "").replace("\b\n", "")]
        if rows := list(_parameters(known[name])):
            lines += ["", *markdown_table(("Give", "Default", "Meaning"), rows)]
    return "\n".join(lines).replace("\\[", "[") + "\n"


def _parameters(command: click.Command) -> Iterator[tuple[str, str, str]]:
    context = click.Context(command)
    command.get_help(context)  # which gives the arguments their help
    for each in command.params:
        if getattr(each, "hidden", False):
            continue
        if each.param_type_name == "argument":
            words = [each.metavar or str(each.name).upper()]
        else:
            value = (
                [] if getattr(each, "is_flag", False) else [each.metavar or each.type.name.split()[0].upper()]
            )
            words = [", ".join([*each.opts, *each.secondary_opts]), *value]
        is_plain = each.default in (None, "") or isinstance(each.default, bool)
        default = "Required" if each.required else "" if is_plain else f"`{each.default}`"
        variable = f" Also `${each.envvar}`." if each.envvar else ""
        yield f"`{' '.join(words)}`", default, f"{getattr(each, 'help', None) or ''}{variable}"


PAGES: dict[str, Callable[[], str]] = {
    "keys.md": reference.markdown,
    "commands.md": commands,
    "limits.md": limits,
    "disclosures.md": disclosures.page,
}

if __name__ == "__main__":
    for name, write in PAGES.items():
        (HOME / name).write_text(write(), "utf-8")
