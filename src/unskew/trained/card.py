"""model.json: all that is needed, beside the weights, to rebuild a model and feed it raw data."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from unskew import __version__, migrations
from unskew.base.files import write_atomically
from unskew.base.text import printable
from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.models.spec import ModelSpec
from unskew.models.state import read_state

FORMAT = migrations.newest("model")
CARD = "model.json"
WEIGHTS = "model.safetensors"
STUDY = "study.json"  # what the report says of the model
CODE = "code"  # the folder that holds a module:factory's source


@dataclass(frozen=True)
class Card:
    model: ModelSpec
    data: DataSpec
    schema: Schema
    weights_sha256: str


def write_card(folder: Path, model: ModelSpec, data: DataSpec, schema: Schema) -> None:
    """Describe the weights that are in `folder`. Paths stay out: the folder may be handed on."""
    # A blind server's files name no class, whatever its job held.
    reading = {} if schema.is_blind else data.model_dump(exclude={"source", "test"}, exclude_none=True)
    content = {
        "format": FORMAT,
        "unskew": __version__,
        "model": model.model_dump(exclude={"weights"}),
        "data": reading,
        "schema": json.loads(schema.calibrated(None).to_json()),
        "calibration": schema.calibration.model_dump() if schema.calibration else None,
        "weights_sha256": _digest(folder / WEIGHTS),
    }
    write_atomically(folder / CARD, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_card(folder: Path) -> Card:
    content = _content(folder)
    try:
        data = DataSpec.model_validate(content["data"])
        # Without image_size, which is written out whether the job gave it or not.
        beside = DataSpec.model_construct(task=data.task, collate=data.collate)
        return Card(
            ModelSpec.model_validate(content["model"]).placed(folder / CODE, beside),
            data,
            Schema.from_json(json.dumps({**content["schema"], "calibration": content.get("calibration")})),
            str(content["weights_sha256"]),
        )
    except KeyError as error:
        raise _damaged(folder / CARD, f"it lacks {error}") from error
    except (ValueError, TypeError) as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
        raise _damaged(folder / CARD, reason) from error


def read_weights(folder: Path, card: Card) -> dict[str, Tensor]:
    path = folder / WEIGHTS
    try:
        intact = _digest(path) == card.weights_sha256
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}); copy the whole run folder.") from error
    if not intact:
        raise _damaged(path, f"its checksum is not the one in {CARD}")
    return read_state(path)


def belongs_to_a_run(weights: Path) -> bool:
    return weights.name == WEIGHTS and weights.with_name(CARD).is_file()


def _content(folder: Path) -> dict[str, Any]:
    path = folder / CARD
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(_why_absent(folder)) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise _damaged(path, "it is not JSON") from error
    if not isinstance(content, dict) or not isinstance(version := content.get("format"), int):
        raise _damaged(path, "it has no format number")
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, from a newer unskew; this one reads {FORMAT}. Upgrade unskew."
        )
    return migrations.upgraded("model", content, path)


def _why_absent(folder: Path) -> str:
    if not folder.exists():
        return f"There is no run folder {folder}; give the --out folder of simulate, serve or join."
    if not folder.is_dir():
        return f"{folder} is a file; give the run folder, which holds {CARD} and {WEIGHTS}."
    if (folder / "compare.json").exists():
        return f"{folder} holds a comparison; give one of its runs, which are in {folder / 'runs'}."
    if (folder / "table1.csv").exists() or (folder / "curves.csv").exists():
        return f"{folder} holds a table or curves, and no model; of the analyses, glm and cox make one."
    if (folder / "result.json").exists():
        return (
            f"The finished run in {folder} has no {CARD}; copy the whole folder, if the run made one model."
        )
    return (
        f"{folder} holds no finished model (no {CARD}). "
        "If its run was cut short, repeat the command that started it, which resumes it."
    )


def _damaged(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is damaged: {printable(reason)}. Copy the run folder again.")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
