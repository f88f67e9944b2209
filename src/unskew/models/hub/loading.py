"""From a folder to a hub model, and back. Only the library that the model needs is imported."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from unskew.base.files import move_file
from unskew.base.text import printable
from unskew.errors import InputError, UnskewError
from unskew.models.extras import require_extras
from unskew.models.hub.files import unusable
from unskew.models.hub.network import Backbone, HubModel
from unskew.models.spec import ModelSpec


def open_model(spec: ModelSpec, folder: Path, input_shape: tuple[int, ...], width: int) -> HubModel:
    """With a head of zeros, or for generation with new adapters."""
    is_image = len(input_shape) == 3 and input_shape[0] in (1, 3)
    if not is_image and (spec.hub == "timm" or len(input_shape) > 1):
        problem = (
            f"{spec.name} takes {'text or ' * (spec.hub == 'hf')}grey or colour images, and this data is not"
        )
        raise InputError(f'{problem}; set model.name = "mlp".', public=problem)
    try:
        model = _opened(spec, folder, width, is_image)
        model.measure()
    except (UnskewError, MemoryError):
        raise
    except Exception as error:  # the libraries fail in many ways on files that are not quite theirs
        cause = printable(str(error).strip().partition("\n")[0], 300)
        raise unusable(spec.name, f"can't be used from {folder} ({type(error).__name__}: {cause})") from error
    return model


def _opened(spec: ModelSpec, folder: Path, width: int, is_image: bool) -> HubModel:
    if spec.hub == "timm":
        from unskew.models.hub.timm_images import TimmModel

        return TimmModel(spec.name, folder, width, spec.image_side)
    from unskew.models.hub import hf

    with hf.quiet():
        if spec.generates:
            from unskew.models.hub.causal import CausalModel

            return CausalModel(spec.name, folder)
        if is_image:
            from unskew.models.hub.hf_images import HfImageModel

            return HfImageModel(spec.name, folder, width)
        from unskew.models.hub.text import TextModel

        return TextModel(spec.name, folder, width)


def reopen(
    spec: ModelSpec, folder: Path, input_shape: tuple[int, ...], width: int, state: Mapping[str, Tensor]
) -> Backbone:
    """A finished run's model, whose weights are `state`. It needs nothing from the hub."""
    require_extras(spec)
    with torch.random.fork_rng(devices=[]):
        model = open_model(spec, folder, input_shape, width)
    if not (isinstance(model, Backbone) and load_head(model, state)):
        raise unusable(spec.name, f"has no head for {width} outputs in {folder}; copy the run folder again")
    return model.eval()


def load_head(model: Backbone, state: Mapping[str, Tensor]) -> bool:
    """From what `save_files` wrote. False if that has no head of this shape."""
    weight, bias = (state.get(f"{model.head_name}.{key}") for key in ("weight", "bias"))
    if weight is None or bias is None or weight.flatten(1).shape != model.head.weight.shape:
        return False
    with torch.no_grad():
        model.head.weight.copy_(weight.flatten(1) / model.gain)
        model.head.bias.copy_(bias)
    return True


def save_files(model: HubModel, folder: Path, classes: Sequence[str]) -> None:
    """Each file appears whole or not at all."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        try:
            model.save(Path(scratch), classes)
        except SafetensorError as error:  # how the library reports a full disk
            raise OSError(f"cannot write the model to {folder}: {error}") from error
        for file in Path(scratch).iterdir():
            if file.is_file():
                move_file(file, folder / file.name)
