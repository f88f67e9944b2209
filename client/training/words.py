"""Whether a site's rows are made of words, of which one person alone may have some."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from unskew.data.samples import Samples
from unskew.data.schema import Schema
from unskew.models.checks.first_run import placement

log = logging.getLogger(__name__)

Words = Literal["none", "everywhere", "here"]  # "here" rests on this site's rows, and others may find none

UNLEARNT = 15  # the fewest exposures that words count as: until an odd row is learnt, each tells more
WORD_INPUTS = 45  # times their root, the noise for words is the most that BatchNorm's sums get on any rows
_VOCABULARY, _SPARSE, _LOOKED_AT = 100, 0.9, 64  # the fewest inputs of a bag of words; its empty share; rows
_STROKES, _SIDE = 0.25, 8  # in a picture, the least correlation of a line with the next; the shortest line


def words_of(schema: Schema, model: nn.Module, samples: Samples) -> Words:
    """Five people stand behind each input of a table, and images and volumes are never words."""
    if schema.text:
        return "everywhere"
    if schema.columns or not len(samples) or (len(schema.input_shape) > 2 and schema.dtype != "int64"):
        return "none"
    count = 1 if schema.input_shape == (1,) else _LOOKED_AT
    return words_in(model, [samples.pair(spread(len(samples), count))[0]])


def spread(rows: int, most: int) -> Tensor:
    return torch.arange(0, rows, math.ceil(rows / most))


def words_in(model: nn.Module, inputs: Sequence[object]) -> Words:
    """By what the model gets for a batch. An embedding table counts only if that could index it."""
    tensors = [x for x in inputs if isinstance(x, Tensor) and x.ndim]
    is_known = tensors and all(isinstance(x, Tensor | int | float | None) for x in inputs)
    flat = [x.detach().to_dense() for x in tensors if x.ndim <= 3 or x.dtype == torch.int64]
    types = [placement(model)[1], *(x.dtype for x in flat)]
    has_table = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())
    if has_table and not (is_known and all(kind.is_floating_point for kind in types)):
        return "everywhere"
    if has_table and flat and not any(x.frac().any() for x in flat):
        why = "whole numbers, and the model has an embedding table"
    elif any(_is_bag(x.reshape(len(x), -1)) for x in flat):
        why = "nine tenths empty, like a bag of words"
    else:
        return "none"
    log.info("This site's rows are %s. The guard takes them for words, and adds far more noise.", why)
    return "here"


def _is_bag(x: Tensor) -> bool:
    """A thin drawing is as empty, but each of its lines is like the next."""
    if x.shape[1] < _VOCABULARY or x.is_complex():
        return False
    filled = (x.float() != x.float().median(0).values).float()
    if filled.mean() >= 1 - _SPARSE:
        return False
    by_lag = torch.fft.irfft(torch.fft.rfft(filled - filled.mean(0)).abs().square().sum(0), x.shape[1])
    return bool(by_lag[_SIDE:-_SIDE].max() < _STROKES * by_lag[0])
