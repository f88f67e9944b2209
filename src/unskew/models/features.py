"""When only the last layer trains, each row goes through the rest of the model once."""

from __future__ import annotations

import logging
import time
from collections.abc import MutableMapping
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.data.drawn import Drawn, Seeds
from unskew.data.raw import RawData
from unskew.data.samples import Dense, Samples, as_tensor
from unskew.data.schema import Schema
from unskew.models.build import last_linear
from unskew.models.checks.first_run import made_up_batch, placement
from unskew.models.checks.size import room_for
from unskew.models.flat import FlatModel, flattened
from unskew.models.spec import ModelSpec

log = logging.getLogger(__name__)

KEPT = "features-"  # how their keys in a site's store begin
_NEWS_EVERY = 30.0  # seconds


class HeadModel(FlatModel):
    """`module` is the last layer alone, and `encode` gives its inputs. `whole` shares its weights."""

    most_rows = 256  # that go through the backbone together

    def __init__(self, whole: nn.Module, head: nn.Linear, device: torch.device, as_published: bool) -> None:
        # The second form takes FlatModel's fast path, which rounds differently.
        super().__init__(head if as_published else nn.Sequential(nn.Flatten(), head), device)
        self.whole, self._head = whole.to(device), head

    def encode(self, schema: Schema, raw: RawData, kept: MutableMapping[str, bytes] | None = None) -> Samples:
        samples = super().encode(schema, raw)
        if isinstance(drawn := samples.inputs, Drawn) and drawn.is_random:  # no one draw stands for a row

            def load(items: NDArray[Any], seeds: Seeds) -> tuple[Tensor, Tensor | None]:
                x, y = drawn.load(items, seeds)
                return self._through(as_tensor(x)), y

            return replace(samples, inputs=replace(drawn, load=load, prefetch=False))
        if kept is None or not len(samples):
            found = self._features(samples)
        else:
            if (key := KEPT + raw.digest()[:32]) not in kept:
                kept[key] = safetensors.torch.save(self._features(samples))
            found = safetensors.torch.load(kept[key])
        return replace(samples, inputs=Dense(found["x"]), y=found.get("y", samples.y))

    def _features(self, samples: Samples) -> dict[str, Tensor]:
        """`x` and the targets `y`, which a Dataset may give only with the inputs."""
        features = torch.empty(len(samples), self._head.in_features, dtype=self._head.weight.dtype)
        if not len(samples):
            return {"x": features}
        row, targets, said = samples.take(torch.zeros(1, dtype=torch.long)), [], time.monotonic()
        batches = torch.arange(len(samples)).split(max(1, min(self.most_rows, 2**20 // row.numel())))
        for rows, (x, y) in zip(batches, samples.pairs(batches), strict=True):
            features[rows] = self._through(as_tensor(x))
            targets.append(y)
            if time.monotonic() - said > _NEWS_EVERY:
                log.info(
                    "The frozen backbone has read %s of %s rows.", f"{rows[-1] + 1:,}", f"{len(samples):,}"
                )
                said = time.monotonic()
        return {"x": features, "y": torch.cat(targets)}

    def _through(self, x: Tensor) -> Tensor:
        """The last layer's inputs, on the CPU."""
        (device, dtype), caught, found = placement(self.whole), list[Tensor](), []
        was_training = self.module.training
        self.whole.eval()
        with torch.no_grad(), self._head.register_forward_pre_hook(lambda _, args: caught.append(args[0])):
            for some in x.split(self.most_rows):
                with room_for(some):
                    self.whole(some.to(device, dtype))
                # A model that can't take a single row has been given it twice.
                found.append(caught.pop().reshape(-1, self._head.in_features)[: len(some)].cpu())
        self.module.train(was_training)
        return torch.cat(found)


def flat_model(
    module: nn.Module,
    spec: ModelSpec,
    schema: Schema,
    device: torch.device,
    *,
    mixed_precision: bool = False,
    as_published: bool = False,
) -> FlatModel:
    """A HeadModel where that computes the same. With `as_published`, only where it does so bit for bit."""
    model, head = flattened(module, device, mixed_precision), last_linear(module)
    is_frozen = spec.freeze != "none"
    if spec.step:  # only the step knows how the model is called
        model.is_dense = False
        return model
    if head is None or head is module or model.is_dense or model.buffers or schema.augment:
        return model
    if set(model.trainable) != set(head.parameters()) or (as_published and not is_frozen):
        return model
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        drawn = model.generator.get_state()
        if not _ends_in(head, module, made_up_batch(module, schema.input_shape)):
            return model
        has_dropout = not model.generator.get_state().equal(drawn)
    if has_dropout and (as_published or not is_frozen):
        return model
    return HeadModel(module, head, device, as_published)


def _ends_in(head: nn.Linear, module: nn.Module, batch: Tensor) -> bool:
    """Whether the model's outputs are those of one call of `head`, on inputs that no trained weight moves."""
    calls: list[tuple[Tensor, object]] = []
    note = head.register_forward_hook(lambda _, args, outputs: calls.append((args[0], outputs.grad_fn)))
    with torch.enable_grad(), note:
        try:
            outputs = module(batch)
        except Exception:  # it may refuse made-up rows and still take real ones
            return False
    if len(calls) != 1 or type(head) is not nn.Linear:
        return False
    inputs, last_step = calls[0]
    return outputs.grad_fn is last_step and inputs.ndim == 2 and not inputs.requires_grad
