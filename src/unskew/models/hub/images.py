"""What the image classifiers of timm and of transformers share: how rows become their input."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from unskew.data.images.decoding import photograph
from unskew.data.images.rows import Images
from unskew.data.raw import RawData
from unskew.data.samples import Inputs, Lazy, Samples
from unskew.data.schema import Schema
from unskew.models.hub.files import unusable
from unskew.models.hub.network import Backbone

if TYPE_CHECKING:
    from unskew.data.scans.rows import Scans


class ImageModel(Backbone):
    """Takes what `transform` gives. Images of another size, or grey ones, are stretched to that."""

    def __init__(self, name: str, net: nn.Module, head: object, width: int) -> None:
        """`head` is the library's last layer, which is taken out."""
        head_name = next((path for path, layer in net.named_modules() if layer is head), None)
        if not (head_name and isinstance(head, nn.Linear | nn.Conv2d) and head.bias is not None):
            raise unusable(name, "does not end in one linear layer; choose another model")
        net.set_submodule(head_name, nn.Identity())
        super().__init__(name, net, head_name, head.weight[0].numel(), width)
        self._head_shape = head.weight.shape

    @abstractmethod
    def transform(self, image: Image.Image) -> Tensor:
        """The model's own preprocessing, from a colour image of any size to [3, H, W]."""

    @abstractmethod
    def _run(self, images: Tensor) -> Tensor: ...

    @cached_property
    def _black(self) -> Tensor:
        return self.transform(Image.new("RGB", (32, 32), "black"))

    def features(self, x: Tensor) -> Tensor:
        if x.shape[2:] != (size := self._black.shape[1:]):
            x = nn.functional.interpolate(x, size, mode="bilinear")
        return self._run(x.expand(-1, 3, -1, -1)).flatten(1)

    def encode(self, schema: Schema, raw: RawData) -> Samples:
        samples = schema.encode(raw)
        if not _are_photographs(schema):
            return samples
        if isinstance(raw, Images) and raw.is_bytes:
            return replace(samples, inputs=Lazy(raw.paths, self._files, None, prefetch=True))
        if schema.files:
            paths = cast("Scans", raw).paths[:, 0]
            return replace(
                samples, inputs=Lazy(paths, self._files, None), augment=cast("Scans", raw).spec.augment
            )
        return replace(samples, inputs=_Mapped(samples.inputs, partial(self._arrays, schema)))

    def _files(self, paths: NDArray[Any]) -> NDArray[Any]:
        return self._batch([photograph(path) for path in paths]).numpy()

    def _arrays(self, schema: Schema, standardised: Tensor) -> Tensor:
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (schema.mean, schema.std))
        pixels = ((standardised * std + mean) * (255 / schema.white)).round().clamp(0, 255).byte()
        return self._batch(list(map(Image.fromarray, pixels.expand(-1, 3, -1, -1).movedim(1, 3).numpy())))

    def _batch(self, images: Sequence[Image.Image]) -> Tensor:
        return torch.stack([self.transform(image) for image in images]) if images else self._black[None][:0]

    def probes(self) -> Tensor:
        """Clouds of colour, with detail at every scale as photographs have it."""
        rng, images = np.random.RandomState(0), []  # the one generator whose draws NumPy will never change
        for _ in range(4):
            layers = [rng.randn(side, side, 3).repeat(64 // side, 0).repeat(64 // side, 1) for side in _SIDES]
            images.append(Image.fromarray((120 + 28 * np.sum(layers, 0)).clip(0, 255).astype(np.uint8)))
        return self._batch(images)

    def as_exported(self, schema: Schema) -> Schema:
        """Pixels that are already resized and cropped as the model wants them."""
        if not _are_photographs(schema):
            return schema
        black, white = self._black[:, 0, 0], self.transform(Image.new("RGB", (32, 32), "white"))[:, 0, 0]
        std = schema.white / (white - black).double()
        scaling = {"mean": tuple((-black * std).tolist()), "std": tuple(std.tolist())}
        return schema.model_copy(update={"input_shape": tuple(self._black.shape), **scaling})

    @contextmanager
    def _with_head(self) -> Iterator[None]:
        head = self.plain_head()
        head.weight = nn.Parameter(head.weight.view(self._head_shape))
        self.net.set_submodule(self.head_name, head)
        try:
            yield
        finally:
            self.net.set_submodule(self.head_name, nn.Identity())


_SIDES = (2, 4, 8, 16, 32)


def _are_photographs(schema: Schema) -> bool:
    """Pixels that fit into 8 bits. Scans and measurements keep their precision and the census's scaling."""
    white, channels = schema.white, zip(schema.mean, schema.std, strict=True)
    in_range = all(0 <= mean <= white and white / 50 <= std <= white / 2 for mean, std in channels)
    return bool(schema.mean) and schema.depth != 16 and (schema.depth == 8 or in_range)


@dataclass(frozen=True, eq=False)
class _Mapped(Inputs):
    inputs: Inputs
    function: Callable[[Tensor], Tensor]

    def fetch(self, indices: Tensor) -> Tensor:
        return self.function(self.inputs.fetch(indices))

    def joined(self, others: Sequence[Self]) -> Self:
        return replace(self, inputs=self.inputs.joined([other.inputs for other in others]))
