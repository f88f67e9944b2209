"""The [model] section of a job file."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from unskew.base.settings import Settings, suggestion

BUILT_IN = ("linear", "mlp", "cnn", "trees", "auto")
PRETRAINED = "pretrained"

# One member of each torchvision family, keyed by how the family's names begin. Importing torchvision
# takes seconds, so a job's check stops at the family; the exact name is checked when the model is built.
_FAMILIES = {
    "alexnet": "alexnet",
    "convnext": "convnext_tiny",
    "densenet": "densenet121",
    "efficientnet": "efficientnet_b0",
    "googlenet": "googlenet",
    "inception": "inception_v3",
    "maxvit": "maxvit_t",
    "mnasnet": "mnasnet1_0",
    "mobilenet": "mobilenet_v3_small",
    "regnet": "regnet_y_400mf",
    "resnet": "resnet18",
    "resnext": "resnext50_32x4d",
    "shufflenet": "shufflenet_v2_x1_0",
    "squeezenet": "squeezenet1_1",
    "swin": "swin_t",
    "vgg": "vgg16",
    "vit": "vit_b_16",
    "wide_resnet": "wide_resnet50_2",
}


class ModelSpec(Settings):
    """Which network to train, and what it starts from."""

    name: str = Field(
        default="mlp",
        max_length=200,
        description="linear, mlp (two hidden layers of 200), cnn, trees (gradient-boosted), "
        "auto (tries linear, mlp and trees on validation rows; cnn for images), "
        "a torchvision classifier such as "
        'resnet18, or "module:factory", which is called as factory(input_shape, n_classes).',
    )
    norm: Literal["none", "group", "batch"] = Field(
        default="none",
        description="The normalisation layers of cnn: none, group or batch. For a torchvision model, group "
        "puts GroupNorm in BatchNorm's place.",
    )
    weights: str | None = Field(
        default=None,
        min_length=1,
        description="Start from an earlier run's folder (with its classes and preprocessing), a "
        'safetensors file, or "pretrained" (torchvision\'s weights). Default: random weights.',
    )
    freeze: Literal["none", "backbone"] = Field(
        default="none", description='"backbone" trains only the last linear layer.'
    )

    @property
    def is_factory(self) -> bool:
        return ":" in self.name

    @property
    def is_torchvision(self) -> bool:
        return not self.is_factory and self.name not in BUILT_IN

    def anchored(self, base: Path) -> Self:
        """With a relative `weights` path made to start at `base`."""
        if self.weights in (None, PRETRAINED):
            return self
        return self.model_copy(update={"weights": str(base.absolute() / Path(self.weights).expanduser())})

    @field_validator("name")
    @classmethod
    def _known_name(cls, name: str) -> str:
        if ":" in name:
            module, _, factory = name.partition(":")
            if module.endswith(".py") or not all(p.isidentifier() for p in (*module.split("."), factory)):
                raise ValueError(
                    f"{name!r} is not of the form module:factory; "
                    'for the function build in net.py beside the job, write "net:build".'
                )
        elif name not in BUILT_IN and not (re.fullmatch(r"\w+", name) and name.startswith(tuple(_FAMILIES))):
            raise ValueError(f"unknown model {name!r}; {suggestion(name, (*BUILT_IN, *_FAMILIES.values()))}")
        return name

    @model_validator(mode="after")
    def _keys_fit_the_model(self) -> Self:
        if self.norm == "batch" and self.is_torchvision:
            raise ValueError(
                f'{self.name} brings its own normalisation; remove `norm`, or set it to "group".'
            )
        if self.norm != "none" and not (self.name in ("cnn", "auto") or self.is_torchvision):
            raise ValueError(
                f"`norm` applies to cnn and torchvision's models, not to {self.name}; remove it."
            )
        if self.weights == PRETRAINED and not self.is_torchvision:
            raise ValueError(
                f"there are no pretrained weights for {self.name}; name a torchvision model such as "
                "resnet18, or give `weights` a run folder or a safetensors file."
            )
        return self
