"""How 0.1 and 0.2 told one job from another: by all 0.1's keys, with the defaults in defaults.json.

A folder of theirs has `released_auto` in its upgraded mark, until a run's identity has been checked once.
"""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unskew.base.settings import Part, Settings

if TYPE_CHECKING:
    from unskew.job import Job
    from unskew.strategies.method import Method

log = logging.getLogger(__name__)

_BINDING = {
    "loop",
    "objective",
    "curriculum",
    "corrections",
    "weighting",
    "pre",
    "rule",
    "optimizer",
    "refit",
}


def fingerprint(job: Job, mark: Mapping[str, Any], without: Collection[str], **beside: str) -> str:
    """`Job.fingerprint`, as the version that began the folder with this mark made it."""
    if not (auto := mark.get("released_auto")):
        return job.fingerprint(without, **beside)
    table = {key: value for key, value in _spelt_out(job).items() if key not in without}
    table |= {"train": job.train.given()} | beside
    if job.method.name == "auto":
        table["method"] = _spelt_out(_auto_as_released(job.method), "method")
        table["bound"] = sorted(job.method.given().keys() & _BINDING)
        table |= {"unmasked": True} if auto > 1 and job.privacy.secure_aggregation is False else {}
    return hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()[:32]


def _auto_as_released(method: Method) -> Method:
    """Where it now stands for summed steps until the census is in, it stood for a preset with small ones."""
    given = method.given()
    if ("loop" in given and method.loop.name in str(given["loop"])) or method.tolerate:
        return method
    is_fedavg = method.loop.name == "epochs" or "optimizer" in given
    preset = type(method).model_validate(
        given | {"name": "fedavg" if is_fedavg else "minibatch", "max_bytes": None}
    )
    return method.model_copy(
        update={slot: getattr(preset, slot) for slot in ("loop", "weighting", "optimizer")}
    )


def checked(mark: Mapping[str, Any], identity: str) -> dict[str, Any]:
    """A run's mark, once its job is known to be the one that has this `identity` today."""
    return {key: value for key, value in mark.items() if key != "released_auto"} | {"identity": identity}


def may_keep(mark: Mapping[str, Any], job: Job, folders: Sequence[Path]) -> bool:
    """Whether a comparison may average those of these runs that it has with those that it would add."""
    begun = [folder.exists() for folder in folders]
    if mark.get("released_auto") != 1 or job.method.name != "auto" or all(begun):
        return True
    if any(begun):
        log.info("auto has changed since this comparison began, so all its seeds are trained anew.")
    return False


@cache
def _defaults() -> dict[str, dict[str, Any]]:
    return dict(json.loads(files(__package__).joinpath("defaults.json").read_bytes()))


def _spelt_out(settings: Any, home: str = "") -> dict[str, Any]:
    """The keys of 0.1, and any later key that is given and is not at its default."""
    released = _defaults().get(home := f"{home}.{settings.name}" if isinstance(settings, Part) else home, {})
    given = settings.given() if home == "method" else settings.model_fields_set
    table, plain = dict(released), settings.model_dump(mode="json")
    for key, value in settings:
        path, default = f"{home}.{key}".lstrip("."), type(settings).model_fields[key].default
        if isinstance(value, Settings):
            plain[key] = _spelt_out(value, path)
        elif isinstance(value, tuple) and all(isinstance(part, Part) for part in value):
            plain[key] = [_spelt_out(part, path) for part in value]
        if key in released:
            counts = isinstance(value, Settings) or (key in settings.model_fields_set and value is not None)
        else:
            counts = key == "name" or (key in given and value != default and plain[key] not in ({}, []))
        if counts:
            table[key] = plain[key]
    return table
