"""A job made ready to submit: checked here as far as it can be, with the files that it must carry."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from unskew import __version__
from unskew.analyses.keys import VALIDATED_TASKS
from unskew.analyses.validation.scheme import Scheme
from unskew.base.text import printable
from unskew.data.read import read_test
from unskew.data.spec import BUILT_IN, factory_of
from unskew.errors import InputError
from unskew.job import Job
from unskew.models.spec import PRETRAINED
from unskew.protos.parcels import MODEL, MOST_FILES, TEST, WEIGHTS, is_plain
from unskew.protos.standing_pb2 import Submission
from unskew.sums.query import Context
from unskew.trained.card import CARD, belongs_to_a_run, read_card, read_weights
from unskew.trained.parcel import model_files

Files = dict[str, Path]  # by the names under which they travel


def training(job: Job, methods: Sequence[str], seeds: int, sites: Sequence[str]) -> tuple[Submission, Files]:
    """A path that does not exist here is left as it is, for a server that allows it."""
    table, files = _for_server(job), Files()
    if (test := job.data.test) and test not in BUILT_IN:
        if Path(test).exists():
            read_test(job.data)
            table["data"]["test"] = _carry(Path(test), TEST, files)
        elif factory := factory_of(test):  # the server has its own copy
            table["data"]["test"] = f"{Path(factory[0]).name.removesuffix('.py')}:{factory[1]}"
    if (weights := job.model.weights) and weights != PRETRAINED and (path := Path(weights)).exists():
        table["model"]["weights"] = _carry_weights(path, files)
    return _submission(table, files, methods=methods, seeds=seeds, sites=sites), files


def evaluation(run: Path, job: Job, sites: Sequence[str]) -> tuple[Submission, Files]:
    """The model says how files are read, but for the [data] keys that the job gives."""
    card, given = read_card(run), _for_server(job)
    if card.schema.is_blind:
        raise InputError(f"{run} is a blind server's folder, without preprocessing. Give a site's folder.")
    if job.privacy.epsilon is not None:
        raise InputError("--evaluate adds no noise, so it cannot keep to privacy.epsilon. Remove that key.")
    read_weights(run, card)
    data = card.data.model_dump(mode="json", exclude_defaults=True) | given.get("data", {})
    table: dict[str, Any] = {
        **{key: value for key, value in given.items() if key in ("title", "purpose")},
        "data": {key: value for key, value in data.items() if key not in ("source", "test")},
        "model": card.model.model_dump(mode="json", exclude_defaults=True) | {"name": card.model.name},
        "federation": given.get("federation", {}),
        "privacy": {"secure_aggregation": True},
    }
    if job.validation or card.schema.task in VALIDATED_TASKS:
        table["validation"] = given.get("validation", {}) | {"new_site": False}  # nothing is trained again
        Scheme.of_model(Context(Job.from_table(table), card.schema))  # refuses a subgroup it cannot make
    files = {f"{MODEL}/{path.name}": path for path in model_files(run)}
    return _submission(table, files, evaluate=True, sites=sites), files


def _for_server(job: Job) -> dict[str, Any]:
    """The paths that are of use only here stay here."""
    table = {key: value for key, value in job.to_table().items() if key != "simulation"}
    if job.data.source not in BUILT_IN:
        table.get("data", {}).pop("source", None)
    return table


def _submission(table: dict[str, Any], files: Files, sites: Sequence[str], **terms: Any) -> Submission:
    if sites and table.get("federation", {}).get("sites", 0) > len(set(sites)):  # --sites wins
        del table["federation"]["sites"]
    if len(files) > MOST_FILES:
        raise InputError(f"A job carries at most {MOST_FILES:,} files; put the test set in one .npz file.")
    for name, path in files.items():
        if not is_plain(name):
            raise InputError(f"{printable(str(path))} has a name that not every system takes. Rename it.")
    size = sum(path.stat().st_size for path in files.values())
    return Submission(version=__version__, job=tomli_w.dumps(table), size=size, sites=sites, **terms)


def _carry(path: Path, home: str, files: Files) -> str:
    """Returns what the job is to call it. It keeps its name, by which its kind is known."""
    name = f"{home}/{path.name if path.is_file() else path.resolve().name}"
    if path.is_file():
        files[name] = path
    else:
        _add_tree(path, name, files, ())
    return name


def _add_tree(folder: Path, name: str, files: Files, above: tuple[Path, ...]) -> None:
    """Links are followed, as they are when the images are read, but not round in a circle."""
    if (real := folder.resolve()) in above:
        return
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if path.is_dir():
            _add_tree(path, f"{name}/{path.name}", files, (*above, real))
        elif path.is_file():
            files[f"{name}/{path.name}"] = path


def _carry_weights(path: Path, files: Files) -> str:
    if path.is_dir():
        read_weights(path, read_card(path))
        files |= {f"{WEIGHTS}/{file.name}": file for file in model_files(path)}
        return WEIGHTS
    if belongs_to_a_run(path):  # which changes how the input is scaled
        files[f"{WEIGHTS}/{CARD}"] = path.with_name(CARD)
    return _carry(path, WEIGHTS, files)
