"""Starting from weights that exist: an earlier run's, a file's, or torchvision's."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn

from unskew.base.text import listed
from unskew.data.names import name_key
from unskew.errors import InputError
from unskew.models.adapters import merged
from unskew.models.build import last_linear
from unskew.models.hub.loading import load_head, reopen
from unskew.models.hub.network import Backbone, HubModel
from unskew.models.spec import PRETRAINED, ModelSpec
from unskew.models.state import fill, misfit, read_state
from unskew.trained import card

if TYPE_CHECKING:
    from unskew.data.schema import Schema
    from unskew.data.spec import DataSpec
    from unskew.models.hub.causal import CausalModel

log = logging.getLogger(__name__)

_AUXILIARY = ("aux1.", "aux2.", "AuxLogits.")  # heads that GoogLeNet and Inception are built without
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")


def load_start(model: nn.Module, spec: ModelSpec, reseeded: Callable[[], nn.Module] | None = None) -> None:
    """Fill a new model from `spec.weights`. A head that is absent or of another width stays fresh.

    `reseeded` builds it from another seed, which shows what a factory leaves to chance.
    """
    with merged(model):
        if isinstance(model, HubModel):
            _go_on_from_run(model, spec)
        elif spec.weights is not None:
            _load(model, spec, _starting_state(spec, spec.weights))
        elif spec.freeze == "backbone" or spec.lora:
            other = reseeded() if spec.is_factory and reseeded else None
            with merged(other or nn.Identity()):
                _warn_of_random_layers(model, other, "lora" if spec.lora else "freeze")


def _go_on_from_run(model: HubModel, spec: ModelSpec) -> None:
    """Only weights that train reach the sites, so the earlier run's frozen ones must be the same as ours."""
    if spec.weights in (None, PRETRAINED):
        return
    if not (folder := _existing(str(spec.weights))).is_dir():
        raise InputError(f"model.weights: {spec.name} brings its own; give a run folder, or remove the key.")
    saved = _earlier_run(folder, spec)
    if not isinstance(model, Backbone):
        return cast("CausalModel", model).load_adapters(card.read_weights(folder, saved), folder)
    width = model.head.out_features
    earlier = reopen(
        saved.model, folder, saved.schema.input_shape, width, state := card.read_weights(folder, saved)
    )
    theirs = earlier.net.state_dict()
    for name, own in model.net.state_dict(keep_vars=True).items():
        if (
            name not in theirs
            or theirs[name].shape != own.shape
            or not (own.requires_grad or own.equal(theirs[name]))
        ):
            raise InputError(
                f"model.weights: {folder} has another backbone than {spec.name}, and frozen weights never"
                f' travel. Set model.name = "{spec.hub}:{folder}" too; each site then uses its own copy.'
            )
    fill(model.net, theirs)
    load_head(model, state)


def _load(model: nn.Module, spec: ModelSpec, state: dict[str, Tensor]) -> None:
    if spec.is_torchvision:
        state = {name: tensor for name, tensor in state.items() if not name.startswith(_AUXILIARY)}
        state = _without_statistics(state, spec) if spec.norm == "group" else state
    fresh = _head(model)
    if spec.weights != PRETRAINED and not _has_other_head(state, fresh):  # ImageNet's classes are not ours
        fresh = {}
    if problem := misfit(model, state, fresh):
        raise InputError(
            f"model.weights: {spec.weights} does not fit {spec.name} on this data: {problem}. "
            "Give weights of the same model and input size, or remove the key."
        )
    if broken := next((name for name, tensor in state.items() if tensor.isnan().any()), None):
        raise InputError(f"model.weights: {spec.weights} has NaN in {broken}; start from other weights.")
    fill(model, state, fresh)
    if fresh:
        log.warning("The starting weights have no last layer for these classes, so that layer starts fresh.")


def starting_schema(spec: ModelSpec, schema: Schema) -> Schema:
    """`schema`, changed so that the starting weights get the input they were trained on."""
    if spec.weights is None:
        return schema
    if spec.weights != PRETRAINED:
        path = _existing(spec.weights)
        if path.is_dir():
            return schema.adopt(_earlier_run(path, spec).schema)
        if card.belongs_to_a_run(path):
            return schema
    if not spec.is_torchvision or len(schema.input_shape) != 3:
        return schema
    from unskew.models.zoo import expected_scaling  # torchvision takes seconds to import

    return schema.with_scaling(*expected_scaling(spec.name))


def _warn_of_random_layers(model: nn.Module, other: nn.Module | None, key: str) -> None:
    """A factory may load weights of its own, and `linear` has no backbone."""
    frozen = {name: p for name, p in model.named_parameters() if not p.requires_grad and p.ndim > 1}
    others = dict(other.named_parameters()) if other is not None else {}
    if random := [name for name, p in frozen.items() if name not in others or not p.equal(others[name])]:
        part = "the backbone" if len(random) == len(frozen) else f"part of the backbone ({listed(random, 3)})"
        log.warning("model.%s is set and model.weights is not, so %s stays random.", key, part)


def starting_defaults(spec: ModelSpec, data: DataSpec) -> dict[str, Any]:
    """The keys under which the scaling of the run that `spec.weights` goes on from holds."""
    earlier = _starting_card(spec)
    keys = earlier.data.scale_keys if earlier else {}
    other = {key: value for key, value in keys.items() if getattr(data, key) != value}
    for key in other.keys() & data.model_fields_set:
        raise InputError(f"model.weights: the earlier run has another data.{key}; remove that key.")
    return {f"data.{key}": value for key, value in other.items()}


def default_norm(spec: ModelSpec, method: str) -> dict[str, str]:
    """BatchNorm across sites costs two exchanges a layer in every step, so `auto` does without."""
    if not spec.has_batch_norm or "norm" in spec.model_fields_set:
        return {}
    if (earlier := _starting_card(spec)) and earlier.model.norm == "group":
        return {"model.norm": "group"}
    return {"model.norm": "frozen" if spec.weights else "group"} if method == "auto" else {}


def check_columns(spec: ModelSpec, data: DataSpec) -> None:
    """The run that `spec.weights` goes on from brings its columns, so the job must read them all."""
    columns = earlier.schema.file_columns if (earlier := _starting_card(spec)) else ()
    for key, names in (("data.ignore", data.ignore), ("data.group", [data.group or ""])):
        if lost := [column.name for column in columns if name_key(column.name) in map(name_key, names)]:
            raise InputError(
                f"model.weights: the earlier run uses the column {listed(lost)}, which {key} leaves out."
                f" Take it out of {key}, or remove model.weights to train afresh without it."
            )
    if data.use and (lost := [c.name for c in columns if name_key(c.name) not in map(name_key, data.use)]):
        raise InputError(
            f"model.weights: the earlier run uses the column {listed(lost)}; add it to data.use."
        )


def _starting_card(spec: ModelSpec) -> card.Card | None:
    folder = Path(str(spec.weights))
    is_run = spec.weights not in (None, PRETRAINED) and (folder / card.CARD).is_file()
    return card.read_card(folder) if is_run else None


def _starting_state(spec: ModelSpec, weights: str) -> dict[str, Tensor]:
    if weights == PRETRAINED:
        from unskew.models.zoo import pretrained_state

        return pretrained_state(spec.name)
    path = _existing(weights)
    return card.read_weights(path, _earlier_run(path, spec)) if path.is_dir() else read_state(path)


def _without_statistics(state: dict[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    """Weights that were trained with BatchNorm, for the same network with GroupNorm."""
    kept = {name: tensor for name, tensor in state.items() if not name.endswith(_STATISTICS)}
    if len(kept) < len(state):
        problem = "The starting weights were trained with BatchNorm, and give other features with GroupNorm"
        if spec.freeze == "backbone":
            raise InputError(f"{problem}. Remove model.norm: a frozen BatchNorm is safe on skewed data.")
        log.warning("%s until training has adapted them.", problem)
    return kept


def _existing(weights: str) -> Path:
    if not Path(weights).exists():
        raise InputError(
            f'model.weights: {weights} does not exist; give a run folder, a safetensors file or "pretrained".'
        )
    return Path(weights)


def _earlier_run(folder: Path, spec: ModelSpec) -> card.Card:
    earlier = card.read_card(folder)
    was = earlier.model
    if earlier.schema.is_blind:
        raise InputError(
            f"model.weights: {folder} is a blind server's folder, without class names or preprocessing; "
            "give a site's folder."
        )
    may_be_alike = was.hub == spec.hub and (
        was.hub or was.is_factory or spec.is_factory or spec.name == "auto"
    )
    same_layers = was.norm == spec.norm or (spec.is_torchvision and "group" not in (was.norm, spec.norm))
    if not may_be_alike and not (was.name == spec.name and same_layers):
        norm = f' and model.norm = "{was.norm}"' if was.name == "cnn" or was.norm != spec.norm else ""
        raise InputError(f'model.weights: {folder} holds another model; set model.name = "{was.name}"{norm}.')
    return earlier


def _head(model: nn.Module) -> dict[str, Tensor]:
    """The entries of the layer that gives the logits: the last linear one, or SqueezeNet's convolution."""
    weighted = [layer for layer in model.modules() if next(layer.parameters(recurse=False), None) is not None]
    head = last_linear(model) or weighted[-1]
    own = {id(parameter) for parameter in head.parameters(recurse=False)}
    return {name: p for name, p in model.named_parameters(remove_duplicate=False) if id(p) in own}


def _has_other_head(state: Mapping[str, Tensor], head: Mapping[str, Tensor]) -> bool:
    """True for no head at all, or one that differs in the number of classes alone."""
    pairs = [(state[name].shape, own.shape) for name, own in head.items() if name in state]
    return all(theirs[:1] != ours[:1] and theirs[1:] == ours[1:] for theirs, ours in pairs)
