"""A user's own model, named as module:factory. Nothing here runs unless the operator allowed that name."""

from __future__ import annotations

import ast
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

from torch import nn

from unskew.base.text import printable
from unskew.errors import InputError
from unskew.models.spec import ModelSpec

_BASE_CLASSES = ("lightning", "pytorch_lightning")  # whose own versions of such methods do nothing


class OtherWidth(InputError):
    """A refusal that another number of classes might not have met."""


def call_factory(
    name: str, input_shape: tuple[int, ...], n_classes: int, allow: Sequence[str], folder: Path | None
) -> nn.Module:
    with imported_factory(name, allow, folder) as factory:
        try:
            model = factory(input_shape, n_classes)
        except (Exception, SystemExit) as error:
            problem = f"failed when called with {input_shape, n_classes}: {described(error)}"
            raise refusal(name, problem, OtherWidth) from error
    if not isinstance(model, nn.Module):
        raise refusal(name, f"returned {type(model).__name__}; it must return a torch.nn.Module")
    return model


def refuse_uncalled(model: nn.Module, spec: ModelSpec) -> None:
    """A method that says how the model trains, as a Lightning module's do, must not be silently ignored."""
    remedies = {
        "configure_optimizers": "The server takes the steps: choose them with train.optimizer and train.lr",
        "optimizer_step": "The server takes the steps",
    }
    if not spec.step:
        remedies = {"training_step": "Call it from model.step, with one loss for each row"} | remedies
    for name, remedy in remedies.items():
        method = getattr(model, name, None)
        if callable(method) and str(getattr(method, "__module__", "")).partition(".")[0] not in _BASE_CLASSES:
            problem = f"has a method {name}, which unskew would never call"
            raise InputError(
                f"The model {spec.name} {problem}. {remedy}. To go without it, set `model.{name} = None` in "
                "the factory.",
                public=f"the model {spec.name} {problem}",
            )


@contextmanager
def imported_factory(
    name: str,
    allow: Sequence[str],
    folder: Path | None,
    role: str = "model",
    takes: str = "input_shape, n_classes",
) -> Iterator[Callable[..., object]]:
    """From `folder` if its module is there, and else from the import path."""
    if name not in ([allow] if isinstance(allow, str) else allow):
        message = f"The {role} {name} is Python code, which runs only if you allow it: add --allow {name}."
        raise InputError(message, public=f"the {role} {name} is not allowed here (--allow {name})")
    module_name, _, function = name.partition(":")
    refuse = partial(refusal, role=role)
    with _importing_from(folder, local_sources(name, folder)):
        try:
            module = importlib.import_module(module_name)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
                place = f"put {module_name.replace('.', '/')}.py in {folder}, or " if folder else ""
                raise refuse(name, f"has no module {module_name}; {place}install it") from error
            raise refuse(name, f"could not be imported: {described(error)}") from error
        if not callable(factory := getattr(module, function, None)):
            raise refuse(name, f"names no function: define {function}({takes}) in {module_name}")
        yield factory


def refusal(name: str, problem: str, kind: type[InputError] = InputError, role: str = "model") -> InputError:
    return kind(f"The {role} {name} {problem}.", public=f"the {role} {name} could not be built here")


def described(error: BaseException) -> str:
    """The exception and the last line of the user's code that it passed through, in place of a traceback."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(("<", str(Path(__file__).parents[1])))
        and not {"torch", "importlib"} & set(Path(frame.filename).parts)
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {printable(str(error), 300)}{place}"


def local_sources(name: str, folder: Path | None) -> list[Path]:
    """The factory's file and the files it imports, as far as they lie in `folder`; relative to it.

    Found by reading the code, not by running it. Empty for a module that comes from the import path.
    """
    found: list[Path] = []
    waiting = [name.partition(":")[0]]
    while folder is not None and waiting:
        parts = waiting.pop().split(".")
        for depth in range(1, len(parts) + 1):
            stem = Path(*parts[:depth])
            for file in (stem / "__init__.py", Path(f"{stem}.py")):
                if file not in found and (folder / file).is_file():
                    found.append(file)
                    waiting += _imports(folder / file, file.parent.parts)
    return found


def _imports(file: Path, package: tuple[str, ...]) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # importing it reports the cause
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, (*base, node.module, alias.name))) for alias in node.names)


@contextmanager
def _importing_from(folder: Path | None, sources: Sequence[Path]) -> Iterator[None]:
    """Import `sources` afresh and forget them after, so that two folders may each hold their own net.py."""
    if folder is None or not sources:
        yield
        return
    tops = {source.parts[0].removesuffix(".py") for source in sources}

    def withdraw() -> dict[str, ModuleType]:
        return {key: sys.modules.pop(key) for key in list(sys.modules) if key.partition(".")[0] in tops}

    hidden, bytecode, entry = withdraw(), sys.dont_write_bytecode, str(folder.absolute())
    sys.dont_write_bytecode = True
    sys.path.insert(0, entry)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(entry)
        sys.dont_write_bytecode = bytecode
        withdraw()
        sys.modules.update(hidden)
