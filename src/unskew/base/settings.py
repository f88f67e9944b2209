"""The base of everything a job file can set: its sections, and the named parts of a method."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, TypeVar, cast, get_args

from pydantic import BaseModel, ConfigDict, model_validator


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The remedy for an unknown word: the nearest choice, or else all of them."""
    known = list(choices)
    if nearest := difflib.get_close_matches(word.lower(), known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(known)}."


class Settings(BaseModel):
    """A frozen table of a job file. Give every field a `description`: the manual is built from them."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if isinstance(table, Mapping):
            for key, value in table.items():
                if key not in cls.model_fields:
                    if cls.model_config.get("extra") == "allow":
                        continue
                    raise ValueError(f"unknown key {key!r}; {suggestion(str(key), cls.model_fields)}")
                kind = cls.model_fields[key].annotation
                if isinstance(value, bool) and any(k in (int, float) for k in (kind, *get_args(kind))):
                    raise ValueError(f"{key} takes a number, not {str(value).lower()}.")
        return table

    def with_value(self, key: str, value: Any) -> Self:
        """A copy in which the key counts as given only if it did before."""
        copy = self.model_copy()
        copy.__dict__[key] = value
        return copy

    def chosen(self) -> dict[str, Any]:
        """The keys that were given, and not at their defaults."""
        table, plain = {}, self.model_dump(mode="json")
        for key in self.model_fields_set:
            value, field = getattr(self, key), type(self).model_fields[key]
            if value == field.get_default(call_default_factory=True):
                continue
            if not isinstance(value, Settings):
                table[key] = plain[key]
            elif inner := value.chosen():
                table[key] = inner
        return table


class Part(Settings):
    """A named piece of a method that holds both its settings and its arithmetic.

    A subclass gives `name` a default. The first line of its docstring is what `unskew methods` prints.
    """

    name: str
    needs_classes: ClassVar[bool] = False  # whether it is refused for the other tasks

    @property
    def is_plug_in(self) -> bool:
        """Whether it is the user's own, and so named as module:Class."""
        return ":" in self.name

    def chosen(self) -> dict[str, Any]:
        return super().chosen() | {"name": self.name}

    def discloses(self) -> tuple[str, ...]:
        """What the server learns because of this part, beyond the sites' updates."""
        return ()


class Unloaded(Part):
    """Stands for a plug-in whose code has not been imported, so that a job can be read without running it."""

    model_config = ConfigDict(extra="allow")

    def chosen(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    def discloses(self) -> tuple[str, ...]:
        return (
            f"whatever the code of {self.name} asks for; `explain --allow {self.name}` runs it, and says",
        )


P = TypeVar("P", bound=Part)


class Slot(Generic[P]):
    """The parts that can fill one place in a method, looked up by name."""

    def __init__(self, noun: str, *members: type[P]) -> None:
        self.noun = noun
        self.base: type[P] = next(kind for kind in members[0].__mro__ if Part in kind.__bases__)
        self.members = {member.model_fields["name"].default: member for member in members}

    def parse(self, value: object) -> P:
        """Take a part, its name, or a table with its `name` and settings."""
        if isinstance(value, tuple(self.members.values())):
            return cast(P, value)
        table = {"name": value} if isinstance(value, str) else value
        if not isinstance(table, Mapping) or not isinstance(name := table.get("name"), str):
            raise ValueError(f"give the {self.noun} by name, or as a table with a `name`; {self._all()}")
        if name not in self.members:
            raise ValueError(f"unknown {self.noun} {name!r}; {suggestion(name, self.members)}")
        return self.members[name].model_validate(table)

    def parse_any(self, value: object, loaded: Mapping[str, type[Part]]) -> P:
        """The same, or a plug-in: of its class in `loaded`, and otherwise `Unloaded`."""
        table = {"name": value} if isinstance(value, str) else value
        if isinstance(value, self.base) and value.is_plug_in:
            return value
        if not (isinstance(table, Mapping) and isinstance(name := table.get("name"), str) and ":" in name):
            return self.parse(value)
        if not re.fullmatch(r"(\w+\.)*\w+(?<!\.py):\w+", name) or len(name) > 200:
            raise ValueError(
                f"{name[:200]!r} is not of the form module:Class; for the class Mine in parts.py beside the"
                ' job, write "parts:Mine".'
            )
        return cast(P, loaded.get(name, self._unloaded).model_validate(table))

    @cached_property
    def _unloaded(self) -> type[Part]:
        keys = {"__module__": __name__, "model_config": Unloaded.model_config}
        kind = cast("type[Part]", type(f"Unloaded{self.base.__name__}", (Unloaded, self.base), keys))
        kind.__abstractmethods__ = frozenset()
        return kind

    def _all(self) -> str:
        return f"choose from {', '.join(self.members)}."
