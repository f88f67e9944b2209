"""What all pretrained models share, and a backbone under a new linear head."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from unskew.errors import BadMessage, InputError

if TYPE_CHECKING:
    from unskew.data.raw import RawData
    from unskew.data.samples import Samples
    from unskew.data.schema import Schema

PROBED = "probed features"  # the one entry of a seal that rounding may change
_SAME_FEATURES = 0.02  # of their length; other processors and library versions differ by far less


class HubModel(nn.Module, ABC):
    """A pretrained `net`, which every party has a copy of, and checks by its seal.

    It is always in evaluation mode: BatchNorm keeps its published statistics, which skewed sites would
    otherwise pull apart, and there is no dropout.
    """

    def __init__(self, name: str, net: nn.Module) -> None:
        super().__init__()
        self.name, self.net, self.gain = name, net.eval(), 1.0
        self._seal: dict[str, Tensor] = {}

    @abstractmethod
    def features(self, x: Tensor) -> Tensor:
        """[n, k]"""

    @abstractmethod
    def encode(self, schema: Schema, raw: RawData) -> Samples:
        """`schema.encode`, through the model's own tokeniser or image preprocessing."""

    @abstractmethod
    def probes(self) -> Tensor:
        """A few made-up inputs, prepared as real ones are."""

    @abstractmethod
    def save(self, folder: Path, classes: Sequence[str]) -> None:
        """The files that the model's own library loads."""

    @abstractmethod
    def as_exported(self, schema: Schema) -> Schema:
        """The schema of the input that an ONNX file of this model takes."""

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def identity(self) -> bytes:
        """What must be the same everywhere, beside the weights."""
        return b""

    def measure(self) -> None:
        """Set the gain and make the seal, while the backbone is as it was published."""
        with torch.no_grad():
            features = self.features(self.probes())
        if not features.isfinite().all():
            raise InputError(f"The model {self.name} gives NaN or infinite features; copy its files again.")
        self.gain = float(f"{1 / max(float(features.square().mean().sqrt()), 1e-6):.2g}")
        # By value and not by name or file, which change from one version of a library to the next.
        parts = sorted(
            hashlib.sha256(p.detach().contiguous().numpy().data).digest() for p in self._published()
        )
        digest = hashlib.sha256(b"".join([*parts, self.identity()])).digest()
        self._seal = {"sha256": torch.tensor(list(digest), dtype=torch.uint8), PROBED: features.mean(0)}

    def _published(self) -> list[Tensor]:
        """Without a pooler, which is never used and which some copies lack."""
        state = self.net.state_dict().items()
        return [t for key, t in state if t.is_floating_point() and not key.startswith("pooler.")]

    @property
    def sha256(self) -> str:
        return bytes(self._seal["sha256"].tolist()).hex()

    def seal(self) -> dict[str, Tensor]:
        """What the server sends in the frozen weights' place."""
        return self._seal | {"gain": torch.tensor(self.gain, dtype=torch.float64)}

    def check_seal(self, theirs: Mapping[str, Tensor]) -> None:
        """Refuse to go on with another model than the server's, and take the server's gain."""
        ours = self.seal()
        if theirs.keys() != ours.keys() or theirs["gain"].ndim or not 0 < float(theirs["gain"]) <= 1e6:
            raise BadMessage("the server's brief does not describe a pretrained model")
        if theirs["sha256"].tolist() != ours["sha256"].tolist():
            raise self._differs(f"other weights or another vocabulary (SHA-256 {self.sha256[:16]}…)")
        near = _SAME_FEATURES * ours[PROBED].norm()
        if theirs[PROBED].shape != ours[PROBED].shape or not ((theirs[PROBED] - ours[PROBED]).norm() <= near):
            raise self._differs("the same weights but other settings or preprocessing")
        self.gain = float(theirs["gain"])

    def _differs(self, what: str) -> InputError:
        return InputError(
            f"This site's copy of {self.name} has {what} than the server's. Use the same files as the server,"
            f" with --allow {self.name}=FOLDER, or have the job name a revision, as NAME@REVISION.",
            public="its copy of the pretrained model differs from the server's",
        )


class Backbone(HubModel):
    """head(features(x) * gain), where `gain` brings features to about 1, so that one rate suits them all."""

    def __init__(self, name: str, net: nn.Module, head_name: str, features: int, width: int) -> None:
        """`head_name` is where the head goes in `net` when the model is saved."""
        super().__init__(name, net)
        self.head_name, self.head = head_name, nn.Linear(features, width)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.features(x) * self.gain)
        return outputs

    def train(self, mode: bool = True) -> Self:
        self.head.train(mode)
        return super().train(mode)

    def plain_head(self) -> nn.Linear:
        """The head for features as the library gives them."""
        head = nn.Linear(self.head.in_features, self.head.out_features, device="meta")
        head.load_state_dict({"weight": self.head.weight * self.gain, "bias": self.head.bias}, assign=True)
        return head


def encoded(model: nn.Module, schema: Schema, raw: RawData) -> Samples:
    """The rows as any model takes them."""
    return model.encode(schema, raw) if isinstance(model, HubModel) else schema.encode(raw)
