"""The [model] section of a job file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from unskew.base.settings import Settings, suggestion
from unskew.data.spec import DEFAULT_COLLATE, DataSpec

BUILT_IN = ("linear", "mlp", "cnn", "unet", "scattering", "trees", "auto")
PRETRAINED = "pretrained"
HUBS = ("hf", "timm")
TEXT_MODEL = "hf:sentence-transformers/all-MiniLM-L6-v2"  # small, and good at English when frozen
CAUSAL_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"  # small enough to try on a CPU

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


def _names_code(name: str) -> bool:
    module, _, function = name.partition(":")
    return not module.endswith(".py") and all(part.isidentifier() for part in (*module.split("."), function))


def is_allowed(name: str, allow: Sequence[str]) -> bool:
    """A hub model may also be allowed as NAME=FOLDER, which says where this machine has it."""
    entries = [allow] if isinstance(allow, str) else allow
    return any(entry == name or entry.startswith(f"{name}=") for entry in entries)


class ModelSpec(Settings):
    """Which network to train, and what it starts from."""

    name: str = Field(
        default="mlp",
        max_length=400,
        description="linear, mlp (two hidden layers of 200), cnn, unet (for segmentation), "
        "scattering (a linear layer on fixed image features), trees (gradient-boosted), "
        "auto (tries linear, mlp and trees on validation rows; cnn for images), "
        "a torchvision classifier such as "
        'resnet18, a pretrained "hf:NAME" (transformers) or "timm:NAME" from the Hugging Face Hub or a '
        'folder, or "module:factory", which is called as factory(input_shape, n_classes).',
    )
    norm: Literal["none", "group", "batch", "frozen"] = Field(
        default="none",
        description="The normalisation layers of cnn: none, group or batch. For a torchvision model, group "
        "puts GroupNorm in BatchNorm's place, frozen keeps BatchNorm's statistics as they start, and batch "
        "trains them. There the method auto takes group by default, or frozen with `weights`.",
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
    lora: int | None = Field(
        None, ge=1, le=1024, description="Train only adapters of this rank, and the last linear layer."
    )
    train_embeddings: bool = Field(
        False,
        description="Train a text model's embedding tables too. Their gradients show the server which words "
        "the sites' texts hold.",
    )
    loss: str | None = Field(
        None,
        max_length=200,
        description='Your own, as "module:function". It is called as loss(outputs, targets), and returns one '
        "value for each row.",
    )
    step: str | None = Field(
        None,
        max_length=200,
        description='Your own training step, as "module:function". It is called as step(model, batch), and '
        "returns one loss for each row. `metrics` are then called in the same way.",
    )
    metrics: dict[Annotated[str, Field(max_length=50)], Annotated[str, Field(max_length=200)]] = Field(
        default_factory=dict,
        max_length=20,
        description="Functions like `loss`, by name. The mean of each over the scored rows is reported.",
    )

    _is_module: bool = PrivateAttr(False)  # whether there is an hf.py or timm.py that the name means
    _image_side: int | None = PrivateAttr(None)
    _task: str | None = PrivateAttr(None)
    _collate: str | None = PrivateAttr(None)

    @property
    def hub(self) -> str | None:
        """One of HUBS, for a pretrained model of that library."""
        prefix, colon, _ = self.name.partition(":")
        return prefix if colon and prefix in HUBS and not self._is_module else None

    @property
    def starts_warm(self) -> bool:
        """Whether `weights` names any that the model does not bring itself."""
        return self.weights is not None and not (self.hub and self.weights == PRETRAINED)

    @property
    def image_side(self) -> int | None:
        """`data.image_size`, if the job gives it."""
        return self._image_side

    @property
    def any_outputs(self) -> bool:
        """Whether the task lets a row's outputs have any shape."""
        return self._task in ("custom", "segmentation")

    @property
    def generates(self) -> bool:
        return self._task == "generation"

    @property
    def segments(self) -> bool:
        return self._task == "segmentation"

    @property
    def has_own_size(self) -> bool:
        """Whether the size of its input is found, unless the job gives `data.image_size`."""
        return bool(self.hub) or self.segments

    @property
    def needs_monai(self) -> bool:
        return self.name == "unet" or self.segments

    @property
    def collate(self) -> str | None:
        """`data.collate`, if that is the user's own."""
        return self._collate

    @property
    def code(self) -> tuple[str, ...]:
        """The user's functions, each as module:name."""
        names = (
            self.name if self.is_factory else None,
            self.loss,
            self.step,
            self.collate,
            *self.metrics.values(),
        )
        return tuple(dict.fromkeys(filter(None, names)))

    @property
    def to_allow(self) -> tuple[str, ...]:
        """What a site runs or fetches only if its operator has allowed that name."""
        return (*[self.name] * bool(self.hub), *self.code)

    @property
    def is_factory(self) -> bool:
        return ":" in self.name and not self.hub

    @property
    def is_torchvision(self) -> bool:
        return ":" not in self.name and self.name not in BUILT_IN

    @property
    def has_batch_norm(self) -> bool:
        """As torchvision builds it."""
        lacks = self.name.startswith(("alexnet", "convnext", "squeezenet", "swin", "vgg", "vit"))
        return self.is_torchvision and (not lacks or self.name.endswith("_bn"))

    def anchored(self, base: Path) -> Self:
        """With a relative `weights` path made to start at `base`."""
        if self.weights in (None, PRETRAINED):
            return self
        return self.model_copy(update={"weights": str(base.absolute() / Path(self.weights).expanduser())})

    def name_from_anywhere(self, folder: Path) -> str:
        """A hub model's name, with an absolute path if it means a folder there."""
        path = folder / Path(self.name.partition(":")[2]).expanduser()
        return f"{self.hub}:{path.resolve()}" if path.is_dir() else self.name

    def placed(self, folder: Path, data: DataSpec) -> Self:
        """As it reads beside `data` and in `folder`, where a module's name wins over a hub's."""
        module, _, function = self.name.partition(":")
        files = (folder / f"{module}.py", folder / module / "__init__.py") if module in HUBS else ()
        spec = self.model_copy()
        spec._is_module = function.isidentifier() and any(file.is_file() for file in files)
        spec._task, is_given = data.task, "image_size" in data.model_fields_set
        spec._image_side = data.image_size if spec.has_own_size and is_given else None
        spec._collate = None if data.collate == DEFAULT_COLLATE else data.collate
        return spec

    @field_validator("name")
    @classmethod
    def _known_name(cls, name: str) -> str:
        module, colon, factory = name.partition(":")
        if colon and module in HUBS:
            if not (factory.strip() and factory.isprintable()) or "=" in factory:
                raise ValueError(
                    f"{name!r} needs a name on the Hugging Face Hub, or a folder, after the colon."
                )
        elif colon:
            if not _names_code(name):
                raise ValueError(
                    f"{name!r} is not of the form module:factory; "
                    'for the function build in net.py beside the job, write "net:build".'
                )
        elif name not in BUILT_IN and not (re.fullmatch(r"\w+", name) and name.startswith(tuple(_FAMILIES))):
            raise ValueError(f"unknown model {name!r}; {suggestion(name, (*BUILT_IN, *_FAMILIES.values()))}")
        return name

    @model_validator(mode="after")
    def _functions(self) -> Self:
        for name in (*self.metrics.values(), *(own for own in (self.loss, self.step) if own is not None)):
            if not _names_code(name):
                raise ValueError(
                    f"{name!r} is not of the form module:function; "
                    'for the function dice in net.py beside the job, write "net:dice".'
                )
        if not all(name.strip() and name.isprintable() for name in self.metrics):
            raise ValueError("each of `metrics` needs a name that can be printed.")
        return self

    @model_validator(mode="after")
    def _keys_fit_the_model(self) -> Self:
        if self.norm == "frozen" and not self.is_torchvision:
            raise ValueError(f'norm = "frozen" is for torchvision\'s models, not for {self.name}; remove it.')
        if self.norm != "none" and not (self.name in ("cnn", "auto") or self.is_torchvision):
            raise ValueError(
                f"`norm` applies to cnn and torchvision's models, not to {self.name}; remove it."
            )
        if self.lora and (self.freeze != "none" or self.train_embeddings):
            other = "train_embeddings" if self.train_embeddings else "freeze"
            raise ValueError(
                f"`lora` already says what trains: adapters and the last layer; remove `{other}`."
            )
        if self.step and not self.is_factory:
            raise ValueError(
                '`step` calls a model of your own; set `name` to its factory, such as "net:build".'
            )
        if self.step and (self.loss or self.lora):
            remedy = (
                "`loss`, since the step gives the losses"
                if self.loss
                else "`lora`; add adapters in the factory"
            )
            raise ValueError(f"with `step`, remove {remedy}.")
        if self.train_embeddings and self.freeze != "none":
            raise ValueError("`freeze` keeps the embeddings as they are; remove it or `train_embeddings`.")
        if self.weights == PRETRAINED and not (self.is_torchvision or self.hub):
            raise ValueError(
                f"there are no pretrained weights for {self.name}; name a torchvision model such as "
                "resnet18, or give `weights` a run folder or a safetensors file."
            )
        return self
