"""Where a hub model's files are: in a folder of this machine, or fetched because the operator allowed it."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from unskew.base.text import printable
from unskew.errors import InputError
from unskew.models.spec import ModelSpec, is_allowed

log = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
MODULES, SENTENCES, PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
ANSWER_SECONDS = 20.0  # for the requests on which the hub's client would wait for ever

# All that is ever fetched: no code, and no format that can hold any.
_FILES = [
    *(WEIGHTS, "model-*.safetensors", f"{WEIGHTS}.index.json", "config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "*.model"),
    *("vocab.txt", "vocab.json", "merges.txt", MODULES, SENTENCES, PROMPTS, "*Pooling/config.json"),
    *("chat_template.jinja", "generation_config.json"),
]


def locate(spec: ModelSpec, allow: Sequence[str], folder: Path | None) -> Path:
    """`allow` may give a folder to use in the hub's place, as NAME=FOLDER. Paths start at `folder`."""
    name, base = spec.name, folder or Path()
    if not is_allowed(name, allow):
        raise InputError(
            f"The model {name} is fetched only if you allow it: add --allow {name}.",
            public=f"the model {name} is not allowed here (--allow {name})",
        )
    copies = [entry.removeprefix(f"{name}=") for entry in allow if entry.startswith(f"{name}=")]
    source = copies[0] if copies else name.partition(":")[2]
    if not (path := base / Path(source).expanduser()).is_dir():
        if copies or source.startswith((".", "/", "~")) or source.count("/") > 1:
            raise unusable(name, f"is not in {path.absolute()}, which is no folder. {_own_copy(name)}")
        path = _fetched(spec, source)
    if not ((path / WEIGHTS).is_file() or _has_safe_shards(name, path)):
        raise unusable(
            name,
            f"has no {WEIGHTS} in {path}. Other formats are never read, since a pickle can run code;"
            " convert the weights to safetensors",
        )
    return path


def _has_safe_shards(name: str, folder: Path) -> bool:
    """transformers unpickles any file in the index whose name does not end in .safetensors."""
    index = folder / f"{WEIGHTS}.index.json"
    shards = read_config(name, index).get("weight_map") if index.is_file() else None
    return isinstance(shards, dict) and all(str(shard).endswith(".safetensors") for shard in shards.values())


def read_config(name: str, path: Path) -> dict[str, Any]:
    try:
        if isinstance(config := json.loads(path.read_bytes()), dict):
            return config
    except (OSError, ValueError, RecursionError):
        pass
    raise unusable(name, f"has no readable {path.name} in {path.parent}; copy all of the model's files")


def unusable(name: str, problem: str) -> InputError:
    return InputError(f"The model {name} {problem}.", public=f"the model {name} could not be loaded here")


def _fetched(spec: ModelSpec, source: str) -> Path:
    """Into the hub's own cache, which serves when the hub can't be reached."""
    from huggingface_hub import constants, get_session, snapshot_download

    repository, _, revision = source.partition("@")
    if spec.hub == "timm" and "/" not in repository:
        repository = _timm_repository(spec.name, repository)
    fetch = partial(snapshot_download, repository, revision=revision or None, allow_patterns=_FILES)
    constants.HF_HUB_DISABLE_TELEMETRY = True  # the caller may have imported the client before unskew
    try:
        if _bound_the_wait not in (hooks := get_session().event_hooks["request"]):
            hooks.append(_bound_the_wait)
        return Path(fetch())
    except Exception as error:  # the client passes on whatever its HTTP library raises
        cause = printable(str(error).strip().partition("\n")[0], 200)
        with suppress(OSError, ValueError):
            cached = Path(fetch(local_files_only=True))
            log.info("The hub can't be reached (%s), so %s comes from its cache.", cause, spec.name)
            return cached
        problem = f"is no folder here, and could not be fetched from the Hugging Face Hub ({cause})"
        raise unusable(spec.name, f"{problem}. Check the name. {_own_copy(spec.name)}") from error


def _bound_the_wait(request: Any) -> None:
    limits = request.extensions["timeout"].items()
    request.extensions["timeout"] = {stage: seconds or ANSWER_SECONDS for stage, seconds in limits}


def _timm_repository(name: str, short: str) -> str:
    """timm's own models are all under one account. A name without a tag means the default weights."""
    if "." in short:
        return f"timm/{short}"
    import timm

    if not (timm.is_model(short) and (config := timm.get_pretrained_cfg(short)) and config.hf_hub_id):
        raise unusable(name, "is no folder here, and timm has no weights of that name")
    return str(config.hf_hub_id)


def _own_copy(name: str) -> str:
    return f"Without the hub, a site gives its own copy with --allow {name}=FOLDER"
