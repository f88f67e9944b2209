"""Any job as a Flower Strategy, for a ServerApp of your own whose nodes run unskew's ClientApp."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from unskew.errors import InputError
from unskew.job import Job
from unskew.kits.kit import load_kit
from unskew.server.app import runtime_environment
from unskew.server.run.folder import run_folder
from unskew.server.run.run import Run
from unskew.server.serve import check_start
from unskew.server.training.loop import Training
from unskew.server.transport.grid import SiteGrid
from unskew.server.transport.runtime_grid import RuntimeGrid
from unskew.strategies.flower.weights import to_record


class JobStrategy(Strategy):
    """Each of Flower's rounds is one round of the job, until the job's budget is spent.

    A round may ask the sites several times, which Flower's one send a round cannot express. So it all
    happens in `configure_train`, which leaves Flower nothing to send.
    """

    def __init__(self, run: Training) -> None:
        self.run = run
        self.arrays = self._arrays()  # the model as it is now
        self.line: dict[str, Any] = {}  # of metrics.jsonl, for the last round

    @property
    def rounds_left(self) -> int:
        """Exact for a budget in rounds, and an estimate for one in passes."""
        plan, state = self.run.plan, self.run.state
        if self.run.progress >= 1:
            return 0
        if plan.passes is None:
            return max(0, (plan.rounds or 0) - state.round)
        samples = plan.method.loop.round_samples(plan.facts, plan.train, plan.cohort_size)
        return max(0, math.ceil((plan.passes * self.run.rows - state.seen) / samples))

    def summary(self) -> None:
        logging.getLogger("flwr").info("\t└──> %s, job %s", self.run.plan.method.name, self.run.run.job.hash)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if arrays is not self.arrays:
            raise InputError(
                "The job decides the model: start from `strategy.arrays`, and name other weights in"
                " model.weights."
            )
        self.line = self.run.step() if self.run.progress < 1 else {}
        if self.run.folder.save_is_due:
            self.run.save()
        return []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """The metrics are the numbers in the round's line of metrics.jsonl, scores included."""
        self.arrays = self._arrays()
        numbers = {key: value for key, value in self.line.items() if type(value) in (int, float)}
        return self.arrays, MetricRecord(numbers) if numbers else None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """The job scores its model within a round."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return None

    def _arrays(self) -> ArrayRecord:
        state = self.run.state
        module = self.run.model.write(self.run.plan.method.optimizer.output(state), state.buffers)
        return to_record(module.state_dict())


@contextmanager
def job_strategy(
    grid: Grid, job: Job, kit: str | Path, out: str | Path, *, device: str = "auto"
) -> Iterator[JobStrategy]:
    """Wait for the sites and take the census, or pick up the checkpoint in `out`.

    Leaving the block ends the run where it stands: the sites get the model, and `out` the result. After an
    exception the run can be resumed.
    """
    server_kit = load_kit(kit, "server")
    job.require_training("A strategy")
    check_start(job, server_kit, device)
    with run_folder(Path(out), job, "serve") as folder:
        if folder.result() is not None:
            raise InputError(f"{out} already holds this run, finished. Choose another folder.")
        sites = grid if isinstance(grid, SiteGrid) else RuntimeGrid(grid, server_kit, folder.mark["id"])
        env = replace(runtime_environment(sites, folder.job, server_kit, device), long_lived=sites is grid)
        run = Training(Run(folder.job, env, folder, lambda: None))
        run.save()
        yield JobStrategy(run)
        run.finish()
