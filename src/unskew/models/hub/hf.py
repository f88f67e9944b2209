"""Reading a folder with transformers: its own classes and safetensors only, with no further download."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import logging

from unskew.base.text import listed, printable
from unskew.models.hub.files import read_config, unusable

LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}

# With these a configuration could have transformers fetch and run code, or read weights from elsewhere.
_UNSAFE = ("auto_map", "custom_pipelines", "transformers_weights")


@contextmanager
def quiet() -> Iterator[None]:
    """transformers reports every new head as a fault, and draws progress bars."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def configuration(name: str, folder: Path) -> Any:
    keys = read_config(name, folder / "config.json")
    if "architecture" in keys and "pretrained_cfg" in keys:
        raise unusable(name, f"is one of timm's; write timm:{name.partition(':')[2]}")
    if (kind := str(keys.pop("model_type", ""))) not in transformers.CONFIG_MAPPING:
        raise unusable(
            name,
            f"is of the type {printable(kind)!r}, which this version of transformers lacks. Code that comes"
            " with a model is never run; upgrade transformers, or choose another model",
        )
    if "quantization_config" in keys or (folder / "adapter_config.json").exists():
        raise unusable(name, "is quantised or an adapter; give a whole model in floating point")
    return transformers.AutoConfig.for_model(kind, **_harmless(keys))


def _harmless(keys: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _harmless(value) if isinstance(value, dict) else value
        for key, value in keys.items()
        if key not in _UNSAFE and "_implementation" not in key and not key.startswith("_")
    }


def pretrained(auto_class: Any, name: str, folder: Path, config: Any, *, fresh: str) -> Any:
    """Only the layers whose names hold `fresh` may be missing from the files. They are set to zero."""
    net, report = auto_class.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **LOCAL,
    )
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if lacking := sorted(key for key in absent if fresh not in key):
        raise unusable(name, f"has no weights that fit {listed(lacking, 3)}; choose another model")
    for key, weight in net.named_parameters():
        if key in absent:
            torch.nn.init.zeros_(weight)
    return net


def save(net: Any, folder: Path, classes: Sequence[str], state: dict[str, torch.Tensor]) -> None:
    if classes:
        net.config.id2label = dict(enumerate(classes))
        net.config.label2id = {name: index for index, name in enumerate(classes)}
    with quiet():
        net.save_pretrained(folder, state_dict=state, max_shard_size=2**62)
