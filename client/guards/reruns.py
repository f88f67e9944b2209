"""A site's count of the guarded jobs that have trained on each row, since their noise averages out."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from unskew.analyses.validation.scheme import MOST_FOLDS
from unskew.client.guards.guard import Guard
from unskew.client.policy import Refusal
from unskew.errors import InputError
from unskew.protos.requests import Brief, Hello, Request

if TYPE_CHECKING:
    from collections.abc import Callable

    from unskew.client.site_data import SiteData

FORMAT = 1
TRAINED = "trained"  # the name of the site's memory, and in a run's store the mark that it is counted there

Keys = NDArray[np.uint64]


@dataclass(frozen=True)
class Trainings:
    """An entry for each set of rows: a line that names the runs on it, and then the rows' hashes."""

    memory: MutableMapping[str, bytes]

    def most(self, keys: Keys, run: str) -> int:
        """How many other runs have trained on the most used of these rows."""
        counts = np.zeros(len(keys), np.int64)
        for runs, theirs in self._entries():
            counts += len(runs - {run}) * np.isin(keys, theirs)
        return int(counts.max(initial=0))

    def add(self, keys: Keys, run: str) -> None:
        rows = np.unique(keys).astype("<u8").tobytes()
        name = hashlib.sha256(rows).hexdigest()[:32]
        runs = {run, *(self._entry(name)[0] if name in self.memory else ())}
        self.memory[name] = json.dumps({"format": FORMAT, "runs": sorted(runs)}).encode() + b"\n" + rows

    def _entries(self) -> Iterator[tuple[set[str], Keys]]:
        return map(self._entry, list(self.memory))

    def _entry(self, name: str) -> tuple[set[str], Keys]:
        line, _, rows = self.memory[name].partition(b"\n")
        if (head := json.loads(line))["format"] > FORMAT:
            raise InputError(
                "This site's count of earlier jobs is from a newer unskew. Upgrade unskew.",
                public="its unskew is older than its folder",
            )
        return set(head["runs"]), np.frombuffer(rows, "<u8")


@dataclass
class FewReruns(Guard):
    """A run is checked before its census, and counted once training is next. Resuming it costs nothing."""

    site: SiteData
    memory: Callable[[str], MutableMapping[str, bytes]]

    def admit(self, request: Request[Any]) -> None:
        if not isinstance(request, Hello | Brief) or TRAINED in self.site.store:
            return
        job, rows, run = self.site.job, self.site.rows, self.site.greeting["run"]
        if job.analysis or job.guarantee or not job.is_guarded:
            return
        trainings = Trainings(self.memory(TRAINED))
        keys = np.concatenate([own.row_keys() for own in (rows.train, rows.held) if len(own)])
        if (earlier := trainings.most(keys, run)) >= self.site.policy.rules.reruns:
            raise _too_many(earlier)
        if isinstance(request, Brief):
            folds = min(MOST_FOLDS, int(request.facts.get("sites", 0))) * job.leaves_sites_out
            # Each row sits out one of the trainings for a new site.
            for name in (run, *(f"{run} {number}" for number in range(1, folds))):
                trainings.add(keys, name)
            self.site.store[TRAINED] = b""


def _too_many(earlier: int) -> Refusal:
    return Refusal(
        f"Some of this site's rows have trained in {earlier:,} guarded jobs. Whoever keeps the sums of many"
        f" more can average their noise away; `unskew audit JOB --runs {2 * earlier}` shows what that gives."
        f" To go on, ask for a job with privacy.epsilon; or set `reruns = {2 * earlier}` in this site's"
        " policy, the file that --policy names, or `policy` in a SuperNode's config.",
        public=f"its rows have trained in {earlier:,} guarded jobs, whose noise would average out; set"
        " privacy.epsilon, or have its operator raise `reruns` in its policy",
    )
