"""A model's `state_dict` in a safetensors file."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from unskew.base.files import replacing
from unskew.base.text import listed, printable
from unskew.errors import InputError


def write_state(path: Path, model: nn.Module) -> None:
    """Every entry under its own name and dtype. Tied weights are written once per name, as torch expects."""
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in _tensors(model).items()
    }
    with replacing(path) as scratch:
        try:
            save_file(copies, scratch, metadata={"format": "pt"})
        except SafetensorError as error:  # how the library reports a full disk
            raise OSError(f"cannot write {path}: {error}") from error


def read_state(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        remedy = (
            "A pickled checkpoint can run code, so convert it first: "
            "safetensors.torch.save_file(torch.load(path, weights_only=True), 'weights.safetensors')."
            if path.suffix in (".pt", ".pth", ".bin", ".ckpt", ".pkl")
            else "Copy it again."
        )
        raise InputError(
            f"{path} is not a readable safetensors file ({printable(str(error))}). {remedy}"
        ) from error


def misfit(model: nn.Module, state: Mapping[str, Tensor], fresh: Collection[str] = ()) -> str | None:
    """Why `state` cannot fill the model, apart from the entries in `fresh`; None when it can."""
    own = _tensors(model)
    given = {id(own[name]) for name in state if name in own}  # one name is enough for a tied weight
    missing = [
        name
        for name, tensor in own.items()
        if id(tensor) not in given and name not in fresh and not name.endswith("num_batches_tracked")
    ]
    extra = [name for name in state if name not in own]
    problems = [f"it lacks {listed(missing, 3)}"] if missing else []
    problems += [f"the model has no {listed(extra, 3)}"] if extra else []
    problems += [
        f"its {name} has shape {list(state[name].shape)} where the model has {list(tensor.shape)}"
        for name, tensor in own.items()
        if name in state and name not in fresh and state[name].shape != tensor.shape
    ][:1]
    return "; ".join(problems) or None


def fill(model: nn.Module, state: Mapping[str, Tensor], fresh: Collection[str] = ()) -> None:
    """Copy a state that fits into the model, which keeps its own dtypes, device and ties."""
    with torch.no_grad():
        for name, tensor in _tensors(model).items():
            if name in state and name not in fresh:
                tensor.copy_(state[name])


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)
    }
