"""A run's last two checkpoints, each with a checksum."""

from __future__ import annotations

import json
import logging
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from unskew import migrations
from unskew.base.files import make_folder, replacing
from unskew.errors import InputError
from unskew.migrations.runs import FIRST_CHECKPOINT_WITH_CHECKSUM
from unskew.strategies.state import State

log = logging.getLogger(__name__)

LATEST, PREVIOUS = "state.safetensors", "previous.safetensors"
FORMAT = migrations.newest("checkpoint")


@dataclass(frozen=True)
class Checkpoint:
    state: State
    beside: Mapping[str, Any]  # JSON
    metrics: int  # the length of metrics.jsonl


def exists(folder: Path) -> bool:
    return (folder / LATEST).exists() or (folder / PREVIOUS).exists()


def save(folder: Path, checkpoint: Checkpoint) -> None:
    state = checkpoint.state
    saved = {"format": FORMAT, "round": state.round, "seen": state.seen, "values": state.values}
    text = json.dumps(saved | {"metrics": checkpoint.metrics, "beside": checkpoint.beside}).encode()
    tensors = state.tensors | {"params": state.params, "buffers": state.buffers}
    tensors["json"] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    make_folder(folder)
    with replacing(folder / LATEST, keep=folder / PREVIOUS) as scratch:
        try:
            safetensors.torch.save_file(tensors, scratch, {"crc32": checksum(tensors)})
        except safetensors.SafetensorError as error:
            raise OSError(None, f"the checkpoint could not be written ({error})", str(folder)) from None


def load(folder: Path) -> Checkpoint | None:
    """The latest that is whole. A damaged one is removed, but only if the other can take its place."""
    for leftover in folder.glob(".tmp*"):  # of a save that was killed; each may be model-sized
        leftover.unlink()
    if not exists(folder):
        return None
    latest, previous = folder / LATEST, folder / PREVIOUS
    has_spare = _read(previous) is not None  # not kept: both might not fit in memory
    if found := _read(latest):
        if previous.exists() and not has_spare:
            log.warning("%s is damaged, but is not needed. Check the disk.", previous)
        return found
    if not (found := _read(previous)):
        raise InputError(
            f"{latest if latest.exists() else previous} is damaged, and there is no whole checkpoint before"
            " it. Restore it, or start afresh with another --out."
        )
    fault = "is damaged" if latest.exists() else "is missing"
    log.warning(
        "%s %s; going back to the checkpoint before it, of round %d.", latest, fault, found.state.round
    )
    latest.unlink(missing_ok=True)
    return found


def checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _read(file: Path) -> Checkpoint | None:
    """None if it is damaged or absent."""
    try:
        with safetensors.safe_open(file, "pt") as opened:
            tensors = {key: opened.get_tensor(key).clone() for key in opened.keys()}  # noqa: SIM118
            stored = (opened.metadata() or {}).get("crc32")
        if stored not in (None, checksum(tensors)):
            return None
        saved = json.loads(tensors.pop("json").numpy().tobytes())
        if saved["format"] > FORMAT:
            raise InputError(f"{file} was written by a newer unskew. Upgrade to resume it.")
        if stored is None and saved["format"] >= FIRST_CHECKPOINT_WITH_CHECKSUM:
            return None
        saved = migrations.upgraded("checkpoint", saved, file)
        params, buffers = tensors.pop("params"), tensors.pop("buffers")
        state = State(params, buffers, saved["round"], saved["seen"], tensors, saved["values"])
        return Checkpoint(state, saved["beside"], saved["metrics"])
    except (safetensors.SafetensorError, FileNotFoundError, ValueError, KeyError, TypeError):
        return None
