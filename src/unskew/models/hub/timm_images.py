"""An image classifier of timm."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from torch import Tensor

from unskew.models.hub.files import WEIGHTS, read_config, unusable
from unskew.models.hub.images import ImageModel
from unskew.models.state import fill, misfit, read_state, write_state


class TimmModel(ImageModel):
    def __init__(self, name: str, folder: Path, width: int, side: int | None) -> None:
        """`side` replaces the size that the model was trained at, if it can take another."""
        config = read_config(name, folder / "config.json")
        if "model_type" in config and "architecture" not in config:
            raise unusable(name, f"is one of transformers'; write hf:{name.partition(':')[2]}")
        net: Any = timm.create_model(f"local-dir:{folder}", pretrained=False, num_classes=width)
        super().__init__(name, net, net.get_classifier(), width)
        state = read_state(folder / WEIGHTS)
        state = {key: value for key, value in state.items() if not key.startswith(f"{self.head_name}.")}
        if problem := misfit(net, state):
            raise unusable(name, f"has a {WEIGHTS} that does not fit its config.json: {problem}")
        fill(net, state)
        settings = resolve_model_data_config(net)
        if side and not net.pretrained_cfg.get("fixed_input_size"):
            settings["input_size"] = (3, side, side)
        self._config, self._settings, self._transform = config, settings, create_transform(**settings)

    def transform(self, image: Image.Image) -> Tensor:
        pixels: Tensor = self._transform(image)
        return pixels

    def _run(self, images: Tensor) -> Tensor:
        features: Tensor = self.net(images)
        return features

    def save(self, folder: Path, classes: Sequence[str]) -> None:
        with self._with_head():
            write_state(folder / WEIGHTS, self.net)
        labels = {"num_classes": self.head.out_features} | ({"label_names": list(classes)} if classes else {})
        settings = _without(self._config.get("pretrained_cfg", {}), "label", "test_") | self._settings
        config = _without(self._config, "label") | labels
        config["pretrained_cfg"] = settings | {"num_classes": self.head.out_features}
        config["model_args"] = _without(self._config.get("model_args") or {}, "num_classes")
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def _without(keys: dict[str, Any], *prefixes: str) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if not key.startswith(prefixes)}
