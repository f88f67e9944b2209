"""Parts of the user's own, named as module:Class. Reading a job never imports one; this does, if allowed."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from pydantic import PydanticUserError

from unskew.base.settings import Part
from unskew.errors import InputError
from unskew.job.plug_ins.checks import watched
from unskew.strategies.method import SLOTS, Method
from unskew.strategies.parts.loops import LOOPS, Boosting, Loop, Noised


def imported_parts(method: Method, allow: Sequence[str], folder: Path | None) -> dict[str, type[Part]]:
    """By name, for the context of a validation. A module is looked for in `folder` first."""
    return {
        part.name: _imported(part.name, slot, allow, folder)
        for slot, part in method.parts()
        if part.is_plug_in
    }


def _imported(name: str, slot: str, allow: Sequence[str], folder: Path | None) -> type[Part]:
    from unskew.models.factory import described, imported_factory  # it needs torch

    noun, base = SLOTS[slot].noun, SLOTS[slot].base

    def refusal(problem: str) -> InputError:
        return InputError(
            f"The {noun} {name} {problem}.", public=f"the {noun} {name} could not be built here"
        )

    with imported_factory(name, allow, folder, noun, base.__name__) as found:
        if not (isinstance(found, type) and issubclass(found, base)):
            raise refusal(f"must be a subclass of unskew.strategies.{base.__name__}")
        kind = cast("type[Part]", found)
        try:
            kind.model_rebuild()  # its annotations need its module, which is forgotten after this block
        except (PydanticUserError, NameError) as error:
            raise refusal(f"has a setting that cannot be read: {described(error)}") from None
    if inspect.isabstract(kind):
        raise refusal(f"must define {', '.join(sorted(kind.__abstractmethods__))}")
    if issubclass(kind, Loop) and not _is_answered(kind):
        raise refusal("must extend a loop whose requests sites answer, such as Epochs, Gradient or Summed")
    if strays := _uncalled(kind):
        raise refusal(f"overrides no method of its base class, so {', '.join(strays)} would never be called")
    return watched(kind, slot, f"The {noun} {name}")


def _uncalled(kind: type[Part]) -> list[str]:
    """Its own methods, if none of them is one that unskew calls."""
    ours = [each for each in kind.__mro__ if each.__module__.startswith("unskew.")]
    theirs = [each for each in kind.__mro__ if issubclass(each, Part) and each not in ours]
    own = {name for each in theirs for name, value in vars(each).items() if inspect.isfunction(value)}
    own -= {"__hash__", "model_post_init"}  # pydantic's
    return [] if any(hasattr(each, name) for each in ours for name in own) else sorted(own)


def source_digest(method: Method, folder: Path) -> str:
    """Of the plug-ins' files in `folder`."""
    from unskew.models.factory import local_sources  # it needs torch

    files = sorted({file for name in method.plug_ins for file in local_sources(name, folder)})
    return hashlib.sha256(b"\0".join((folder / file).read_bytes() for file in files)).hexdigest()


def _is_answered(loop: type[Loop]) -> bool:
    """A reference has no guard, and the other two are only for what their own keys ask."""
    is_known = issubclass(loop, tuple(LOOPS.members.values()))
    return is_known and not (loop.is_reference or issubclass(loop, Boosting | Noised))
