"""A simulation's sites as files, so that real processes can run the same job."""

from __future__ import annotations

import filecmp
import json
import logging
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import tomli_w

from unskew.base.files import make_folder, move_file
from unskew.base.text import listed
from unskew.data.images.rows import Images
from unskew.data.raw import RawData
from unskew.errors import InputError
from unskew.job import Job
from unskew.models.factory import local_sources
from unskew.simulation.deal import Dealt, deal

log = logging.getLogger(__name__)

HUB_IMAGE_SIDE = 256
FORMAT = 1
JOB, INDEX = "job.toml", "split.json"


def write_split(job: Job, out: Path, *, dealt: Dealt | None = None, force: bool = False) -> dict[str, Path]:
    """Write each site's data, the test set and a job for `serve` into `out`; return each site's file.

    A file that is already there with other content stops it before anything changes, unless `force`.
    """
    dealt = dealt or deal(job)
    try:
        make_folder(out)
        earlier = _earlier_files(out)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as scratch:
            sites = _write_all(job, dealt, Path(scratch))
            _move_in(Path(scratch), out, earlier, _inputs(job), force)
    except OSError as error:
        raise InputError(
            f"Cannot write the split to {out}: {error.strerror}. Choose another --out."
        ) from error
    if dealt.attackers and not job.simulation.attack.flips_labels:
        log.warning(
            "Only a simulation in one process forges updates: run from these files, %s will train honestly.",
            listed(name for name in dealt.sites if name in dealt.attackers),
        )
    return {name: out / file for name, file in sites.items()}


def _write_all(job: Job, dealt: Dealt, folder: Path) -> dict[str, str]:
    changed = job.simulation.label_noise or (dealt.attackers and job.simulation.attack.flips_labels)
    if changed and any(getattr(raw, "keeps_labels", False) for raw in dealt.sites.values()):
        raise InputError(
            "The job makes its label from the file's cells, so files can't hold the labels that the "
            "simulation changes. Simulate it in one process."
        )
    sites = {name: _sharp(job, raw).save(folder, name).name for name, raw in dealt.sites.items()}
    test = None if dealt.test is None else _sharp(job, dealt.test).save(folder, "test").name
    (folder / JOB).write_text(tomli_w.dumps(_served_job(dealt, test)), encoding="utf-8")
    for name in job.code:
        for source in local_sources(name, job.folder):
            make_folder((folder / source).parent)
            shutil.copyfile(job.folder / source, folder / source)
    index = {
        "format": FORMAT,
        "sites": sites,
        "test": test,
        "attackers": [name for name in sites if name in dealt.attackers],
        "leftover": dealt.leftover,
        "holdings": dealt.holdings(),
    }
    (folder / INDEX).write_text(json.dumps(index, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    return sites


def _sharp(job: Job, raw: RawData) -> RawData:
    """Image files are saved as arrays, and a hub model would have read them at more than the default size."""
    is_shrunk = isinstance(raw, Images) and job.model.hub and not job.model.image_side
    return replace(cast(Images, raw), side=HUB_IMAGE_SIDE) if is_shrunk else raw


def _served_job(dealt: Dealt, test: str | None) -> dict[str, Any]:
    """The user's own keys, so that `serve --set method.name=...` still gets that method's defaults."""
    table = dealt.job.to_table()
    table.pop("simulation", None)
    saved = next(iter(dealt.sites.values())).saved_spec(dealt.job.data)
    table["data"] = saved.model_dump(mode="json", exclude_defaults=True, exclude={"source", "test"})
    if (model := dealt.job.model).hub:
        table["model"]["name"] = model.name_from_anywhere(dealt.job.folder)
    table["data"] |= {"image_size": model.image_side} if model.image_side else {}
    if test:
        table["data"]["test"] = test
    table.setdefault("federation", {})["sites"] = len(dealt.sites)
    return {key: value for key, value in table.items() if value != {}}


def _inputs(job: Job) -> set[Path]:
    sources = job.data.source if isinstance(job.data.source, tuple) else [job.data.source]
    return {Path(path).resolve() for path in (*sources, job.data.test, job.folder / JOB) if path}


def _earlier_files(out: Path) -> list[Path]:
    """The data files of a split that is already in `out`."""
    try:
        index = json.loads((out / INDEX).read_bytes())
        if index["format"] > FORMAT:
            raise InputError(f"{out} holds a split from a newer unskew. Upgrade, or choose another --out.")
        names = {*index["sites"].values(), index["test"]}
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return []  # not ours: it is then in the way like any other file
    return [file for file in out.iterdir() if file.name in names]


def _move_in(scratch: Path, out: Path, earlier: Sequence[Path], inputs: set[Path], force: bool) -> None:
    moves = {file: out / file.relative_to(scratch) for file in sorted(scratch.rglob("*")) if file.is_file()}
    stale = set(earlier) - set(moves.values())
    moves = {new: old for new, old in moves.items() if not (old.is_file() and filecmp.cmp(new, old, False))}
    lost = [*(old for old in moves.values() if old.exists()), *sorted(stale)]
    if own := [file.name for file in lost if file.resolve() in inputs]:
        raise InputError(
            f"The split would replace its own input, {listed(own)} in {out}. Choose another --out."
        )
    if lost and not force:
        raise InputError(
            f"{out} already holds {listed(file.name for file in lost)}, not from this split. "
            "Choose another --out, or pass --force to replace what is there."
        )
    for file in stale:
        file.unlink()
    for new, old in moves.items():
        move_file(new, old)
