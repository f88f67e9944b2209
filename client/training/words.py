"""Whether a site's rows are made of words, of which one person alone may have some."""

from __future__ import annotations

import math

import torch
from torch import nn

from unskew.data.samples import Samples
from unskew.data.schema import Schema

UNLEARNT = 15  # the fewest exposures that words count as: until an odd row is learnt, each tells more
WORD_INPUTS = 45  # times their root, the noise for words is the most that BatchNorm's sums get on any rows
_VOCABULARY, _SPARSE, _LOOKED_AT = 100, 0.9, 64  # the fewest inputs of a bag of words; its empty share; rows


def reads_words(schema: Schema, model: nn.Module, samples: Samples) -> bool:
    """A column of text, anything but images that goes through an embedding table, or a bag of words."""
    if schema.text or schema.kind == "image":
        return bool(schema.text)
    has_table = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())
    return has_table or _is_sparse(schema, samples)


def _is_sparse(schema: Schema, samples: Samples) -> bool:
    """Five people stand behind each input of a table, and a volume is only empty at its edges."""
    shape = schema.input_shape
    if schema.columns or len(shape) > 2 or math.prod(shape) < _VOCABULARY or len(samples) < 2:
        return False
    x = samples.pair(torch.arange(len(samples))[:: -(-len(samples) // _LOOKED_AT)])[0]
    return isinstance(x, torch.Tensor) and float((x == x.median(0).values).float().mean()) > _SPARSE
