"""The trials of the model `auto`, side by side, so that they take no more exchanges than the longest.

Each is a run of its own, in a folder of its own, so it resumes like one.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from unskew.queries import TrialLosses
from unskew.secagg.coordinator import SumFailed
from unskew.server.run.accounts import Accounts
from unskew.server.run.folder import RunFolder
from unskew.server.training.setup import Pick
from unskew.sums.federation import Roster
from unskew.tasks.verdict import Verdict, cannot_catch_up

if TYPE_CHECKING:
    from unskew.server.training.loop import Training

log = logging.getLogger(__name__)

FEWEST_ROWS = 10  # of validation; fewer would choose by chance
STRIDE = 1 / 8  # of their budget, between two looks at whether the trees have lost


class _Dropped(Exception):
    pass


class Trials:
    """Making one carries them out. The last of the `names` takes longest, and counts the shared exchanges."""

    def __init__(self, training: Training, names: Sequence[str]) -> None:
        self._training, self._names = training, names
        self._looks: list[tuple[float, Verdict]] = []  # at the trees, with their progress
        self._is_judging = False
        with ExitStack() as stack:
            self._folders = {name: stack.enter_context(training.folder.of_trial(name)) for name in names}
            training.federation.together(*(partial(self._try, name) for name in self._unfinished))
        training.accounts.restore(Accounts.side_by_side(list(self._noted("spent").values())))

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """Of those that have ended, and count."""
        return {name: Verdict(sums) for name, sums in self._noted("verdict").items()}

    @property
    def dropped(self) -> dict[str, int]:
        """After which round."""
        return self._noted("dropped")

    @property
    def is_moot(self) -> bool:
        """Whether the validation rows turn out to be unfit to choose."""
        return any(own.is_repetitive or own.rows < FEWEST_ROWS for own in self.verdicts.values())

    @property
    def _unfinished(self) -> list[str]:
        return [name for name, folder in self._folders.items() if "verdict" not in folder.mark]

    def _noted(self, key: str) -> dict[str, Any]:
        return {name: folder.mark[key] for name, folder in self._folders.items() if folder.mark.get(key)}

    def _try(self, name: str) -> None:
        trial, dropped = self._begun(name, folder := self._folders[name]), None
        try:
            trial.train(partial(self._hear, trial))
        except _Dropped:
            dropped = trial.state.round
        trial.save()
        while self._is_judging:  # the first verdict settles who judges the others
            trial.federation.sit_out()
        self._is_judging = not self._noted("judges")
        sums, judges = (None, []) if self.is_moot else self._judged(trial)
        self._is_judging = False
        trial.save()
        folder.note(verdict=sums, judges=judges, dropped=dropped, spent=trial.totals())

    def _begun(self, name: str, folder: RunFolder) -> Training:
        trial, pick = copy.copy(self._training), Pick(name, trial=name != "trees")
        trial.run = run = self._training.run.branch(name if pick.trial else None)
        trial.folder, trial.federation, trial.accounts = folder, run.federation, run.accounts
        if name == self._names[-1]:  # the census's
            trial.accounts.restore(self._training.accounts.totals())
        trial.begin(pick)
        return trial

    def _hear(self, trial: Training, line: dict[str, Any]) -> None:
        if (name := trial.job.model.name) == self._unfinished[-1]:
            trial.env.watch_trial(line | {"trial": name})
        if trial.progress < 1 and (self.is_moot or (name == "trees" and self._have_trees_lost(trial))):
            raise _Dropped

    def _have_trees_lost(self, trial: Training) -> bool:
        """A network is never dropped: it gains much as its rate falls at the end, and is soon done anyway."""
        looks, progress = self._looks, trial.progress
        if not self.verdicts or not (looks[-1][0] + STRIDE if looks else 0) <= progress <= 1 - STRIDE:
            return False
        if not (sums := self._judged(trial)[0]):
            return False
        looks.append((progress, now := Verdict(sums)))
        if len(looks) < 2:
            return False
        (then, before), rival = looks[-2], min(self.verdicts.values(), key=lambda own: own.loss)
        return cannot_catch_up(before, now, (1 - progress) / (progress - then), rival)

    def _judged(self, trial: Training) -> tuple[list[int] | None, list[str]]:
        """The verdict, and the sites that gave it."""
        judges: list[str] = next(iter(self._noted("judges").values()), [])
        try:
            return trial.federation.with_retries(partial(_judged_by, judges, trial))
        except SumFailed as error:
            log.warning("The trial of %s could not be judged. %s", trial.job.model.name, error)
            return None, []
        finally:
            trial.federation.end()


def _judged_by(judges: list[str], trial: Training) -> tuple[list[int], list[str]]:
    """Losses over other sites would not compare, and two such totals would show a missing site's counts."""
    federation = trial.federation
    trial.presence.wait_for_return(judges, federation.patience)
    trial.members.wait_for_quorum()
    params = trial.plan.method.optimizer.output(trial.state)
    query = TrialLosses(model=trial.job.model.name, params=params, buffers=trial.state.buffers)
    over = Roster.whole(judges, federation.sites()) if judges else Roster(federation.sites())
    total = federation.sum(query, replace(over, dispensable=bool(judges)))
    return total.values.tolist(), list(total.sites)
