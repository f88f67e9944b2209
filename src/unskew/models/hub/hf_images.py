"""An image classifier of transformers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModelForImageClassification

from unskew.models.hub import hf
from unskew.models.hub.files import unusable
from unskew.models.hub.images import ImageModel


class HfImageModel(ImageModel):
    def __init__(self, name: str, folder: Path, width: int) -> None:
        config = hf.configuration(name, folder)
        if not (folder / "preprocessor_config.json").is_file():
            raise unusable(name, "has no preprocessor_config.json, so takes no images; choose another model")
        config.num_labels = width
        net = hf.pretrained(AutoModelForImageClassification, name, folder, config, fresh="classifier.")
        heads = [layer for layer in net.classifier.modules() if isinstance(layer, nn.Linear)]
        super().__init__(name, net, heads[0] if len(heads) == 1 else None, width)
        self.processor = AutoImageProcessor.from_pretrained(folder, config=config, **hf.LOCAL)

    def transform(self, image: Image.Image) -> Tensor:
        pixels: Tensor = self.processor(image, return_tensors="pt")["pixel_values"][0]
        return pixels

    def _run(self, images: Tensor) -> Tensor:
        features: Tensor = self.net(pixel_values=images).logits
        return features

    def save(self, folder: Path, classes: Sequence[str]) -> None:
        with self._with_head():
            hf.save(self.net, folder, classes, self.net.state_dict())
        self.processor.save_pretrained(folder)
