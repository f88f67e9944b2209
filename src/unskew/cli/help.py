"""Plain help and usage errors, the same with every pairing of typer and click that Flower allows."""

from __future__ import annotations

import click
from typer.core import TyperArgument, TyperCommand, TyperGroup
from typer.utils import get_params_from_function

from unskew.errors import InputError


class Command(TyperCommand):
    def get_help(self, ctx: click.Context) -> str:
        assert self.callback
        declared = get_params_from_function(self.callback)
        for parameter in self.params:
            if isinstance(parameter, TyperArgument) and parameter.name:  # click 8.5 clears an argument's help
                parameter.help = declared[parameter.name].default.help
        return super().get_help(ctx).replace("\\[", "[")  # typer escapes for rich, though it is not in use

    def get_short_help_str(self, limit: int = 45) -> str:
        """The whole first sentence, which click then wraps to the terminal."""
        return super().get_short_help_str(limit=1000)

    def format_arguments(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Typer lists them with the options; click 8.5 would list them again."""


class Group(TyperGroup):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:  # typer and click would each add a suggestion
            from unskew.base.settings import suggestion

            raise InputError(f"There is no command {cmd_name!r}; {suggestion(cmd_name, self.commands)}")
        return self.commands[cmd_name]
