"""What a site or a server keeps by key between restarts.

These steps do write. Each write replaces one key atomically, and a step that was cut short can be run again.
"""

from __future__ import annotations

import json
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from unskew.errors import InputError
from unskew.migrations.editions import edition_of, released_defaults

if TYPE_CHECKING:
    from unskew.job import Job
    from unskew.strategies.plan import Plan

Store = MutableMapping[str, bytes]
UNPLANNED = "unplanned"  # in the store of a site that was briefed by a version which kept no plan
_FOR_SMALL_STEPS = {  # with any of these keys, 0.2's `auto` chose as 0.1's did
    *("lr", "batch_size", "momentum", "epochs", "compression"),
    *("loop", "optimizer", "corrections", "curriculum", "weighting"),
}


def add_checksums(store: Store, folder: Path) -> None:
    """0.1 kept bare values in the store's folder."""
    for bare in sorted(folder.glob("*.bin")):
        if (key := unquote(bare.stem)) not in store:
            store[key] = bare.read_bytes()
        bare.unlink()


def _with_defaults(store: Store, folder: Path) -> None:
    add_checksums(store, folder)
    if "hello" not in store or "defaults" in (hello := json.loads(store["hello"])):
        return
    if "brief" in store:
        brief = json.loads(store["brief"])
        store["brief"] = json.dumps(brief | {"facts": {"small_quorum": False} | brief["facts"]}).encode()
        stage = {"model": brief.get("model"), "trial": bool(brief.get("trial"))}
        store[UNPLANNED] = json.dumps(stage | {"auto": edition_of(hello, "auto")}).encode()
    greeting = {"run": hello["run"], "job": hello["job"], "defaults": released_defaults(hello)}
    store["hello"] = json.dumps(greeting).encode()


SITE_STEPS: list[Callable[[Store, Path], None]] = [_with_defaults]  # the first leads from format 1 to 2


def upgrade_site(store: Store, folder: Path) -> None:
    if (found := int(store.get("format", b"1"))) > len(SITE_STEPS) + 1:
        raise InputError(f"{folder} was written by a newer unskew. Upgrade to resume its run.")
    for number, step in enumerate(SITE_STEPS[found - 1 :], found + 1):
        step(store, folder)
        store["format"] = b"%d" % number


def awaits_plan(store: Store, model: str | None, trial: bool) -> bool:
    """Whether only the server knows how this model has been trained so far."""
    stage = json.loads(store.get(UNPLANNED, b"{}"))
    return bool(stage) and (stage["model"], stage["trial"]) == (model, trial)


def may_adopt(store: Store, job: Job, own: Plan, told: Plan) -> bool:
    """Whether an earlier `auto` could have made the plan that a site is `told`, though not its `own`.

    The server's word is not enough to take away masks or noise, or to override a key of the job.
    """
    if job.guarantee is not None:  # 0.2 clipped every row alike, to the same bound and under the same noise
        method = own.terms["method"]
        alike = method | {
            "loop": method["loop"] | {"reach": None},
            "optimizer": told.terms["method"]["optimizer"],
        }
        return told.terms == own.terms | {"method": alike}
    small = bool(_FOR_SMALL_STEPS & {*job.train.given(), *job.method.given()})
    never_masked = (json.loads(store[UNPLANNED])["auto"] == 1 or small) and not job.secure
    return (
        job.method.name == "auto"
        and (told.secure or never_masked or not own.secure)
        and job.train.given().items() <= told.train.given().items()
        and ("counts" not in told.method.needs() or "counts" in job.method.needs())
    )
