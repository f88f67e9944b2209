"""setup.json: how a standing site was started and whether it runs, for `approve` and the console to read."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from unskew.base.folders import FORMAT, read_json, write_json
from unskew.client.policy import Policy
from unskew.data.spec import DataSpec
from unskew.errors import InputError

FILE = "setup.json"
BEAT_SECONDS, STOPPED_SECONDS = 1.0, 60.0


class Setup(BaseModel):
    """The flags of `join --stay` that bear on what a job would do here. It holds no secret."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = FORMAT
    site: str
    server: str
    data: str
    folder: Path = Path()  # where the site keeps its code
    policy_file: Path | None = None
    min_sites: int = 3
    allow: tuple[str, ...] = ()
    unguarded: bool = False
    share_score: bool = True  # of a model that it has helped to train
    share_scores: bool = False  # of finished models that it is asked to score
    connected: bool = False

    @classmethod
    def read(cls, out: Path) -> Setup:
        try:
            return cls.model_validate(read_json(out / FILE))
        except (OSError, ValidationError):
            raise InputError(f"{out / FILE} cannot be read. Start the site's `join --stay` again.") from None

    def policy(self) -> Policy:
        flags = Policy(
            allow=self.allow,
            folder=self.folder,
            share_score=self.share_score,
            unguarded=self.unguarded,
            asks=True,
        )
        return flags.under(self.policy_file, self.min_sites)

    def under(self, policy: Policy) -> Setup:
        data = DataSpec(source=self.data).anchored(policy.folder).source
        kept = {
            key: getattr(policy, key) for key in ("folder", "min_sites", "allow", "share_score", "unguarded")
        }
        return self.model_copy(
            update={"data": data, "policy_file": policy.file and policy.file.absolute(), **kept}
        )


def is_running(out: Path) -> bool:
    return time.time() - (out / FILE).stat().st_mtime < STOPPED_SECONDS


class Heartbeat:
    """Keeps the file current. Its time shows that the site still runs."""

    def __init__(self, out: Path, setup: Setup, policy: Callable[[], Policy]) -> None:
        self._path, self._policy, self._setup = out / FILE, policy, setup
        self._written: Setup | None = None
        self._due = 0.0

    def beat(self, *, connected: bool) -> None:
        if time.monotonic() < self._due and connected == self._setup.connected:
            return
        self._due = time.monotonic() + BEAT_SECONDS
        with suppress(InputError):  # the site's log tells of a broken policy
            self._setup = self._setup.under(self._policy())
        self._setup = self._setup.model_copy(update={"connected": connected})
        with suppress(OSError):  # a full disk must not keep the site from saying so to the server
            if self._setup != self._written or not self._path.exists():
                write_json(self._path, self._setup.model_dump(mode="json"))
                self._written = self._setup
            os.utime(self._path)
