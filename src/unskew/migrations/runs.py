"""The folders of runs and comparisons that 0.1 and 0.2 began."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unskew.migrations.editions import edition_of, released_defaults

FIRST_CHECKPOINT_WITH_CHECKSUM = 3


def with_plan(mark: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The folder's job.toml was filled in once the run was planned. It does not give the identity."""
    job = _stored_job(folder)
    new = {"defaults": released_defaults(mark), "released_auto": edition_of(mark, "auto")}
    if job and {"method", "settled"} & mark.keys():
        with suppress(KeyError):  # it never got that far
            new |= {"plan": _plan(job, mark), "model": job["model"]["name"]}
    return {"paths": _paths(job)} | _without(mark, "edition", "settled") | new


def _plan(job: Mapping[str, Any], mark: Mapping[str, Any]) -> dict[str, Any]:
    sends = job["method"]["loop"]["name"] not in ("pooled", "alone")
    return {
        **{key: job[key] for key in ("method", "train", "evaluate_every")},
        **{key: job.get(key) for key in ("passes", "rounds")},
        **{key: mark[key] for key in ("reasons", "warnings") if key in mark},
        "secure": sends and job["privacy"].get("secure_aggregation", False),
    }


def with_exchanges(saved: dict[str, Any], folder: Path) -> dict[str, Any]:
    beside = saved["beside"]
    return saved | {"beside": beside | {"ledger": {"exchanges": 0} | beside["ledger"]}}


def comparison_with_defaults(mark: dict[str, Any], folder: Path) -> dict[str, Any]:
    new = {"defaults": released_defaults(mark), "released_auto": edition_of(mark, "auto")}
    return {"paths": _paths(_stored_job(folder))} | _without(mark, "edition") | new


def _stored_job(folder: Path) -> dict[str, Any]:
    try:
        return tomllib.loads((folder / "job.toml").read_text("utf-8"))
    except (OSError, ValueError):
        return {}


def _paths(job: Mapping[str, Any]) -> list[str]:
    data, model = job.get("data", {}), job.get("model", {})
    values = filter(None, [data.get("source"), data.get("test"), model.get("weights")])
    names = [name for value in values for name in ([value] if isinstance(value, str) else value)]
    return [name for name in names if Path(name).is_absolute()]


def _without(mark: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in mark.items() if key not in keys}
