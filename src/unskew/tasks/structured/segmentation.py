"""Segmentation: it trains on patches, and scores and predicts whole scans, through sliding windows.

A tally has the rows, those whose outputs are not finite, and the summed loss. Then come, for the mean over a
scan's structures and for each structure, the summed Dice and the scans that it is defined for.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.base.files import make_folder
from unskew.data.samples import Samples
from unskew.data.scans.formats import as_stored, write_mask
from unskew.data.scans.loading import Patches, WholeScan, resized
from unskew.data.targets.segmentation import Masks
from unskew.errors import InputError
from unskew.models.build import placement
from unskew.models.checks.size import room_for
from unskew.tasks.loss import RowLoss
from unskew.tasks.structured.structured import Structured
from unskew.tasks.sums import MAX_LOSS, WORDS, numbers, ratio, summed
from unskew.tasks.task import OutputColumn, evaluating

_OVERLAP = 0.25  # of neighbouring windows
_SMOOTH = 1.0  # voxels, so that a patch without a structure has a gradient of ordinary size


@dataclass(frozen=True)
class DiceAndEntropy(RowLoss):
    """The soft Dice loss of the structures, plus the voxels' mean cross-entropy."""

    width: int

    def rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        from monai.losses import DiceLoss

        if outputs.shape != (wanted := (len(y), self.width, *y.shape[1:])):
            problem = f"gives shape {list(outputs.shape)}, and segmentation needs {list(wanted)}"
            raise InputError(
                f"The model {problem}: a logit for each class and voxel.", public=f"the model {problem}"
            )
        logs, y = outputs.log_softmax(1), y.long()
        dice = DiceLoss(False, to_onehot_y=True, reduction="none", smooth_nr=_SMOOTH, smooth_dr=_SMOOTH)
        entropy = -logs.gather(1, y[:, None])
        losses: Tensor = dice(logs.exp(), y[:, None]).flatten(1).mean(1) + entropy.flatten(1).mean(1)
        return losses


@dataclass(frozen=True)
class Segmentation(Structured):
    target: Masks
    window: tuple[int, ...]

    name = "segmentation"

    @property
    def width(self) -> int:
        return len(self.target.labels)

    def loss(self) -> RowLoss:
        return DiceAndEntropy(self.width)

    @property
    def tally_length(self) -> int:
        return WORDS * (3 + 2 * self.width)

    def tally_batch(self, outputs: Tensor, targets: Tensor) -> NDArray[np.int64]:
        losses = self.loss().rows(outputs, targets)
        dice = torch.stack(
            [_dice(z.max(0).indices, y, self.width) for z, y in zip(outputs, targets, strict=True)]
        )
        means = (part for own in (dice.nanmean(1), *dice.T) for part in (own.nan_to_num(0.0), own.isfinite()))
        lost = ~losses.isfinite()
        return summed(torch.ones_like(losses), lost, losses.masked_fill(lost, MAX_LOSS), *means).numpy()

    def tallies(self, model: nn.Module, samples: Samples) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        total, own = np.zeros(self.tally_length, np.int64), np.zeros(self.own.tally_length, np.int64)
        for whole, logits in self._logits(model, samples):
            assert whole.mask is not None
            total += self.tally_batch(logits[None], whole.mask[None])
            own += self.own.tally_batch(logits[None], whole.mask[None])
        return total, own

    def scores(self, tally: NDArray[np.int64]) -> dict[str, Any]:
        rows, lost, loss, *pairs = numbers(tally)
        dice, *each = map(ratio, pairs[::2], pairs[1::2])
        return {
            "dice": dice,
            "dice_by_class": dict(zip(self.target.labels[1:], each, strict=True)),
            "loss": ratio(loss, rows),
            "rows": int(max(rows, 0)),
            "non_finite": int(max(lost, 0)),
        }

    def predicted(self, model: nn.Module, samples: Samples) -> Iterator[NDArray[np.uint8]]:
        return (as_stored(_mask(whole, z), whole.scan) for whole, z in self._logits(model, samples))

    def written(self, model: nn.Module, samples: Samples, out: Path | None) -> list[OutputColumn]:
        if out is None:
            raise InputError("A segmentation writes a mask for each scan; add --out FOLDER.")
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(
                f"{out} is in use, and masks replace no files. Give --out a new or an empty folder."
            )
        stems = _stems([row.paths[0] for row in _patches(samples).items])
        files, counts = [], []
        for stem, (whole, logits) in zip(stems, self._logits(model, samples), strict=True):
            files.append(file := out / (stem + whole.scan.mask_suffix))
            make_folder(file.parent)
            write_mask(mask := _mask(whole, logits), whole.scan, file)
            counts.append(np.bincount(mask.ravel(), minlength=self.width))
        sizes = zip(self.target.labels[1:], np.transpose(counts)[1:], strict=True)
        return [
            OutputColumn("mask", np.array(list(map(str, files)))),
            *(OutputColumn(f"voxels_{n}", v, "d") for n, v in sizes),
        ]

    def _logits(self, model: nn.Module, samples: Samples) -> Iterator[tuple[WholeScan, Tensor]]:
        """[width, ...] on each scan's own grid."""
        from monai.inferers import sliding_window_inference

        (device, dtype), patches = placement(model), _patches(samples)
        options = {"mode": "gaussian", "overlap": _OVERLAP, "sw_device": device, "device": "cpu"}
        for whole in map(patches.whole, patches.items):
            with evaluating(model), torch.no_grad(), room_for(x := whole.x[None].to(dtype)):
                logits = sliding_window_inference(x, self.window, patches.most_rows or 1, model, **options)
                logits = resized(logits[0].float(), whole.scan.size)
            yield whole, logits


def _patches(samples: Samples) -> Patches:
    assert isinstance(samples.inputs, Patches)
    return samples.inputs


def _mask(whole: WholeScan, logits: Tensor) -> NDArray[np.uint8]:
    if not logits.isfinite().all():
        raise InputError(f"The model's output is not finite for {whole.scan.path}, so it gets no mask.")
    return logits.max(0).indices.byte().numpy()


def _dice(found: Tensor, truth: Tensor, width: int) -> Tensor:
    """Of each structure; NaN for one that is neither there nor found."""
    pairs = (truth.flatten().long() * width + found.flatten()).bincount(minlength=width**2).view(width, width)
    return (2 * pairs.diagonal().double() / (pairs.sum(0) + pairs.sum(1)))[1:]


def _stems(paths: list[str]) -> list[str]:
    """Each path from the folder that holds them all, without its suffix, and different from the others."""
    paths = [os.path.normpath(path) for path in paths]
    top = os.path.commonpath([Path(path).parent for path in paths])
    stems: dict[str, None] = {}
    for path in map(Path, paths):
        stem = path if path.is_dir() else Path(str(path).removesuffix(".gz"))
        name = str(
            (stem.with_suffix("") if path.is_file() and stem.suffix[1:].isalpha() else stem).relative_to(top)
        )
        while name in stems:
            name += f"-{len(stems) + 1}"
        stems[name] = None
    return list(stems)
