"""A text encoder of transformers. A text's features are its tokens' last hidden states, pooled."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from unskew.base.text import printable
from unskew.data.raw import RawData
from unskew.data.samples import Samples, Texts
from unskew.data.schema import Schema
from unskew.errors import InputError
from unskew.models.checks.first_run import INPUT
from unskew.models.hub import hf
from unskew.models.hub.files import SENTENCES, read_config, unusable
from unskew.models.hub.network import Backbone
from unskew.models.hub.pooling import SAVED, Pooling
from unskew.models.hub.tokens import PAD, PROBES, Tokens, alike

log = logging.getLogger(__name__)

MOST_TOKENS = 512  # of one text


class TextModel(Backbone):
    """Takes token ids [n, length], filled up with PAD."""

    def __init__(self, name: str, folder: Path, width: int) -> None:
        config = hf.configuration(name, folder)
        if not hasattr(config, "vocab_size"):
            raise unusable(name, "does not read text, and this data is not images; choose another model")
        if config.is_encoder_decoder:
            raise unusable(name, "has a decoder too; choose an encoder, such as BERT or MiniLM")
        config.use_cache = False
        net = hf.pretrained(AutoModel, name, folder, config, fresh="pooler.")
        pooling = Pooling.read(name, folder, config)
        super().__init__(name, net, "head", config.hidden_size * len(pooling.modes), width)
        self.tokenizer, self.pooling = _tokenizer(name, folder, net), pooling
        self._skipped = pooling.skipped(self.tokenizer)
        if isinstance(pooler := getattr(net, "pooler", None), nn.Module):
            pooler.requires_grad_(False)
        setattr(self, INPUT, torch.long)

    def features(self, x: Tensor) -> Tensor:
        lengths, order = (x != PAD).sum(1).sort(descending=True, stable=True)
        parts = [self._pooled(x[order[rows], :length]) for rows, length in alike(lengths.tolist())]
        return torch.cat(parts)[order.argsort()]

    def _pooled(self, ids: Tensor) -> Tensor:
        mask = ids != PAD
        ids = ids.masked_fill(~mask, self.tokenizer.pad_token_id or 0)
        hidden: Tensor = self.net(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        return self.pooling(hidden, mask.sum(1), self._skipped)

    def encode(self, schema: Schema, raw: RawData) -> Samples:
        samples = schema.encode(raw)
        if not isinstance(samples.inputs, Texts):
            problem = f"{self.name} reads text; name the column that holds it in data.text"
            raise InputError(f"{problem}.", public=problem)
        tokens, most = self._tokens(samples.inputs.texts), self.tokenizer.model_max_length
        if (cut := int((tokens.lengths == most).sum())) > len(samples) / 20:
            log.warning("%s: %d texts are cut to their first %d tokens.", printable(raw.name), cut, most)
        return replace(samples, inputs=tokens)

    def _tokens(self, texts: Sequence[str]) -> Tokens:
        def rows() -> Iterator[list[int]]:
            for start in range(0, len(texts), 1024):
                batch = list(map(self.pooling.prepared, texts[start : start + 1024]))
                found = self.tokenizer(batch, truncation=True)["input_ids"]
                yield from (ids or [self.tokenizer.pad_token_id or 0] for ids in found)

        return Tokens.of(rows())

    def probes(self) -> Tensor:
        return self._tokens(PROBES).fetch(torch.arange(len(PROBES)))

    def identity(self) -> bytes:
        return json.dumps(
            [self.tokenizer.model_max_length, sorted(self.tokenizer.get_vocab().items())]
        ).encode()

    def as_exported(self, schema: Schema) -> Schema:
        raise InputError(
            "An ONNX file can't hold a text model's tokeniser. The run folder itself loads without unskew,"
            " with transformers' AutoModel and AutoTokenizer; docs/reference/pretrained.md shows how."
        )

    def save(self, folder: Path, classes: Sequence[str]) -> None:
        net: Any = self.net
        head = {f"{self.head_name}.{key}": value for key, value in self.plain_head().state_dict().items()}
        if self.pooling != Pooling():
            setattr(net.config, SAVED, self.pooling.model_dump(mode="json"))
        hf.save(net, folder, classes, net.state_dict() | head)
        self.tokenizer.save_pretrained(folder)


def _tokenizer(name: str, folder: Path, net: Any) -> Any:
    """It cuts texts at the length that the model was trained on, and is saved to do the same."""
    tokenizer = AutoTokenizer.from_pretrained(folder, config=net.config, **hf.LOCAL)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise unusable(name, f"has no vocabulary in {folder}; copy the tokeniser's files too")
    limits = [MOST_TOKENS, tokenizer.model_max_length, _positions(net)]
    if (file := folder / SENTENCES).is_file():
        limits.append(read_config(name, file).get("max_seq_length"))
    tokenizer.model_max_length = min(limit for limit in limits if isinstance(limit, int) and limit > 0)
    tokenizer.padding_side = "right"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _positions(net: Any) -> int | None:
    """How many tokens fit. RoBERTa and its kin number them from after the padding's place in the table."""
    tables = (layer for name, layer in net.named_modules() if name.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    places: int | None = getattr(net.config, "max_position_embeddings", None)
    return places - padding - 1 if places and padding is not None else places
