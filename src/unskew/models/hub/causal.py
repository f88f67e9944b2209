"""A causal language model of transformers, of which only adapters train, travel and are stored."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from unskew.base.text import printable
from unskew.data.raw import RawData
from unskew.data.samples import Samples, Texts
from unskew.data.schema import Schema
from unskew.data.tables.table import Table
from unskew.errors import InputError
from unskew.models.adapters import add_adapters
from unskew.models.checks.first_run import INPUT
from unskew.models.hub import hf
from unskew.models.hub.files import WEIGHTS, unusable
from unskew.models.hub.network import HubModel
from unskew.models.hub.tokens import PAD, PROBES, Tokens, alike

log = logging.getLogger(__name__)

MOST_TOKENS = 2048  # of a prompt and its response
_AT_ONCE = 4096  # tokens whose activations are held together
_IN_PEFT = "base_model.model."  # how the names in its files begin
_BASE = "base_sha256"


def _flipped(ids: Tensor) -> Tensor:
    """Marks a prompt's ids, or undoes that: they become negative, and none becomes PAD."""
    return -2 - ids


class CausalModel(HubModel):
    """Takes token ids [n, length], a prompt's `_flipped` and then its response's, filled up with PAD.

    Gives [n, 2]: the summed cross-entropy of each response's tokens, and their number.
    """

    def __init__(self, name: str, folder: Path) -> None:
        config = hf.configuration(name, folder)
        if config.is_encoder_decoder or any("ForMaskedLM" in kind for kind in config.architectures or ()):
            raise unusable(name, "is no causal language model; choose one such as SmolLM2, Qwen or GPT-2")
        super().__init__(name, hf.pretrained(AutoModelForCausalLM, name, folder, config, fresh="\0"))
        self.tokenizer = AutoTokenizer.from_pretrained(folder, config=config, **hf.LOCAL)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids) or self.tokenizer.eos_token is None:
            raise unusable(
                name, f"has no vocabulary with an end of text in {folder}; copy the tokeniser's files"
            )
        self._most = min(MOST_TOKENS, getattr(config, "max_position_embeddings", None) or MOST_TOKENS)
        setattr(self, INPUT, torch.long)

    def adapt(self, rank: int) -> None:
        """The first block gets none: its gradients would be sums of the very tokens' embeddings."""
        net: Any = self.net.requires_grad_(False)
        add_adapters(
            net, net.get_output_embeddings(), rank, torch.ones(1, 2, dtype=torch.long), first_block=False
        )

    def forward(self, x: Tensor) -> Tensor:
        lengths, order = (x != PAD).sum(1).sort(descending=True, stable=True)
        parts = [self.losses(x[order[rows], :length]) for rows, length in alike(lengths.tolist())]
        return torch.cat(parts)[order.argsort()]

    def losses(self, x: Tensor) -> Tensor:
        """In one pass. Padding comes last, where no token attends to it.

        Only the responses' places go through the last layer, whose logits are most of the memory.
        """
        ids, wanted = torch.where(x < PAD, _flipped(x), x).clamp(min=0)[:, :-1], x[:, 1:]
        counts, head = wanted >= 0, cast(Any, self.net).get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, given: (given[0][counts][None], *given[1:])):
            logits = self.net(input_ids=ids, use_cache=False).logits
        logits = logits[counts] if logits.shape[:2] == counts.shape else logits.squeeze(0)
        losses = nn.functional.cross_entropy(logits.float(), wanted[counts], reduction="none")
        by_place = losses.new_zeros(wanted.shape).masked_scatter(counts, losses)
        return torch.stack([by_place.sum(1), counts.sum(1)], 1)

    def respond(self, x: Tensor, most: int) -> list[str]:
        """Each prompt's response, by the likeliest token at every step, and of at most so many."""
        prompts, net = [_flipped(row[row < PAD]) for row in x], cast(Any, self.net)
        ids = nn.utils.rnn.pad_sequence(prompts, True, PAD, "left").to(net.device)
        ending = self._ids([self._texts("a", "")[1]], False)[0]
        ends = [
            self.tokenizer.eos_token_id,
            *[id for id in ending if id in self.tokenizer.all_special_ids][:1],
        ]
        with hf.quiet(), torch.no_grad():
            found = net.generate(
                input_ids=ids.clamp(min=0),
                attention_mask=(ids != PAD).long(),
                max_new_tokens=min(most, self._most - ids.shape[1]),
                do_sample=False,
                eos_token_id=ends,
                pad_token_id=ends[0],
            )
        texts = self.tokenizer.batch_decode(found[:, ids.shape[1] :], skip_special_tokens=True)
        return [text.strip() for text in texts]

    def encode(self, schema: Schema, raw: RawData) -> Samples:
        samples = schema.encode(raw)
        assert isinstance(samples.inputs, Texts) and isinstance(raw, Table)
        responses = raw.texts(raw.label) if raw.label and raw.targets else [""] * len(raw)
        tokens = self.tokens(samples.inputs.texts, responses)
        if cut := int((tokens.lengths == self._most).sum()):
            log.warning("%s: %d rows are cut to %d tokens.", printable(raw.name), cut, self._most)
        longest = int(tokens.lengths.max()) if len(raw) else 1
        return replace(samples, inputs=replace(tokens, most_rows=max(1, _AT_ONCE // longest)))

    def tokens(self, prompts: Sequence[str], responses: Sequence[str]) -> Tokens:
        return Tokens.of(self._rows(prompts, responses))

    def _rows(self, prompts: Sequence[str], responses: Sequence[str]) -> Iterator[list[int]]:
        """Of too long a row, the prompt loses its beginning, and the response keeps half of the room."""
        is_plain = not self.tokenizer.chat_template  # a template brings its own special tokens
        for start in range(0, len(prompts), 1024):
            texts = list(map(self._texts, prompts[start : start + 1024], responses[start : start + 1024]))
            asked, answered = zip(*texts, strict=True)
            pairs = zip(self._ids(asked, is_plain), self._ids(answered, False), strict=True)
            for (prompt, response), given in zip(pairs, responses[start : start + 1024], strict=True):
                room = min(len(response), self._most // 2) if given else self._most // 2
                prompt = prompt[room - self._most :]
                yield [-2 - id for id in prompt] + response[: self._most - len(prompt)]

    def _ids(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        with hf.quiet():
            ids: list[list[int]] = self.tokenizer(list(texts), add_special_tokens=special)["input_ids"]
        return ids

    def _texts(self, prompt: str, response: str) -> tuple[str, str]:
        """As the model's chat template writes a user's turn, and the assistant's up to its end."""
        tokenizer = self.tokenizer
        if not tokenizer.chat_template:
            return f"{prompt}\n", response + tokenizer.eos_token
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        asked = tokenizer.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
        whole = tokenizer.apply_chat_template(turns, tokenize=False)
        return asked, whole[len(asked) :] if whole.startswith(asked) else response + tokenizer.eos_token

    def probes(self) -> Tensor:
        return self.tokens(PROBES, PROBES[::-1]).fetch(torch.arange(len(PROBES)))

    def features(self, x: Tensor) -> Tensor:
        return self.forward(x)

    def identity(self) -> bytes:
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        return json.dumps([self._most, self.tokenizer.chat_template, vocabulary]).encode()

    def as_exported(self, schema: Schema) -> Schema:
        raise InputError("A language model is not exported. Its run folder is an adapter, which peft loads.")

    def save(self, folder: Path, classes: Sequence[str]) -> None:
        """peft's two files, and the same weights with the hash of the model that they belong to."""
        state = {name: weight.cpu().contiguous() for name, weight in self._adapters().items()}
        save_file(state | {_BASE: self.seal()["sha256"]}, folder / WEIGHTS)
        save_file({_IN_PEFT + name: t for name, t in state.items()}, folder / "adapter_model.safetensors")
        config = cast(Any, self.net).peft_config["default"]
        base = self.name.partition(":")[2].partition("@")
        keys = {"base_model_name_or_path": base[0], "revision": base[2] or None, "task_type": "CAUSAL_LM"}
        replace(config, **keys, inference_mode=True).save_pretrained(folder)

    def load_adapters(self, state: Mapping[str, Tensor], folder: Path) -> None:
        """From the weights that `save` wrote."""
        if _BASE not in state or state[_BASE].tolist() != self.seal()["sha256"].tolist():
            raise InputError(
                f"The adapters in {folder} were trained on another copy of {self.name}. Give that one, with "
                f"--allow {self.name}=FOLDER."
            )
        theirs = {name: weight for name, weight in state.items() if name != _BASE}
        if {name: t.shape for name, t in theirs.items()} != {n: t.shape for n, t in self._adapters().items()}:
            raise InputError(f"The adapters in {folder} have another rank; set model.lora as in that run.")
        set_peft_model_state_dict(self.net, theirs)

    def _adapters(self) -> dict[str, Tensor]:
        return dict(get_peft_model_state_dict(self.net, save_embedding_layers=False))
