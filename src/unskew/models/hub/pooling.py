"""How a text's hidden states become its features: as the model's files for sentence-transformers say."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, ValidationError
from torch import Tensor

from unskew.base.settings import Settings
from unskew.models.hub.files import MODULES, PROMPTS, SENTENCES, read_config, unusable

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

SAVED = "text_pooling"  # its key in the config.json of a finished run
_FLAGS: dict[str, Mode] = {  # of older sentence-transformers, in the order in which it joins the results
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Pooling(Settings):
    """The layers that such a model has after its pooling give way to the new head."""

    modes: tuple[Mode, ...] = Field(default=("mean",), min_length=1)
    prompt: str = ""
    include_prompt: bool = True
    lower_case: bool = False

    @classmethod
    def read(cls, name: str, folder: Path, config: Any) -> Self:
        try:
            return cls.model_validate(getattr(config, SAVED, None) or _published(name, folder))
        except ValidationError:
            raise unusable(
                name, "pools its tokens in a way that unskew lacks; choose another model"
            ) from None

    def prepared(self, text: str) -> str:
        return (self.prompt + text).lower() if self.lower_case else self.prompt + text

    def skipped(self, tokenizer: Any) -> int:
        """How many of a text's first tokens count for nothing."""
        if self.include_prompt or not self.prompt:
            return 0
        ids = tokenizer(self.prepared(""))["input_ids"]
        return len(ids) - (ids[-1] in tokenizer.all_special_ids)

    def __call__(self, hidden: Tensor, lengths: Tensor, skipped: int) -> Tensor:
        """From [n, tokens, width], padded at the right, to [n, modes * width]."""
        first, last = (lengths - 1).clamp(max=skipped), lengths - 1
        return torch.cat([_pooled(mode, hidden, first, last) for mode in self.modes], 1)


def _pooled(mode: Mode, hidden: Tensor, first: Tensor, last: Tensor) -> Tensor:
    if mode in ("cls", "lasttoken"):
        return hidden[torch.arange(len(hidden), device=hidden.device), first if mode == "cls" else last]
    places = torch.arange(hidden.shape[1], device=hidden.device)
    mask = ((first[:, None] <= places) & (places <= last[:, None]))[..., None]
    if mode == "max":
        return hidden.masked_fill(~mask, -torch.inf).amax(1)
    weights = mask * (places[:, None] + 1) if mode == "weightedmean" else mask
    total = weights.sum(1)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _published(name: str, folder: Path) -> dict[str, Any]:
    if not any((folder / file).is_file() for file in (MODULES, SENTENCES, PROMPTS)):
        return {}
    try:
        modules = json.loads((folder / MODULES).read_bytes())
        paths = [Path(module["path"]).name for module in modules if module["type"].endswith(".Pooling")]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        problem = f"has no readable {MODULES} in {folder} to say how it pools; copy all of the model's files"
        raise unusable(name, problem) from None
    layer = read_config(name, folder / paths[0] / "config.json") if paths else {}
    prompts, sentences = (
        read_config(name, folder / file) if (folder / file).is_file() else {} for file in (PROMPTS, SENTENCES)
    )
    modes = layer.get("pooling_mode") or [mode for flag, mode in _FLAGS.items() if layer.get(flag)] or "mean"
    return {
        "modes": [modes] if isinstance(modes, str) else modes,
        "prompt": (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or "",
        "include_prompt": layer.get("include_prompt", True),
        "lower_case": bool(sentences.get("do_lower_case")),
    }
