"""The ServerApp for a SuperLink: `unskew serve`, with Flower's runtime carrying the messages."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from pydantic import Field

from unskew.base.settings import Settings
from unskew.data.read import read_test
from unskew.errors import UnskewError
from unskew.job import Job
from unskew.job.flower_config import log_through_flower, read_config
from unskew.kits.kit import Kit, load_kit
from unskew.reports.page import leave_report
from unskew.server.run.folder import RunFolder, run_folder
from unskew.server.run.run import Environment, Watch
from unskew.server.serve import check_start, finished, run_job, to_the_end
from unskew.server.transport.grid import SiteGrid
from unskew.server.transport.runtime_grid import RuntimeGrid
from unskew.tasks.measures import main_score

log = logging.getLogger(__name__)

LINE_SECONDS = 5.0


class RunConfig(Settings):
    """Flower's run config. Paths are those of the machine that runs the ServerApp."""

    job: Path = Field(description="It is the job file.")
    out: Path = Field(description="It is the run folder.")
    set: str = Field("", description="Changes to the job, as `--set` takes them, with ; between them.")
    device: str = Field("auto", description="Where the server scores the model.")

    def load_job(self) -> Job:
        return Job.load(self.job, [override for override in self.set.split(";") if override.strip()])


class ServedConfig(RunConfig):
    kit: Path = Field(description="It is the folder of the server's kit.")


def runtime_environment(grid: SiteGrid, job: Job, kit: Kit, device: str) -> Environment:
    test = read_test(job.data, allow=[job.data.test or ""]) if job.has_test else None
    return Environment(
        grid, kit, test, kit.sites, kit.revoked, device, long_lived=False, publish=leave_report
    )


def run_to_the_end(job: Job, env: Environment, folder: RunFolder) -> None:
    result = run_job(job, env, folder, to_the_end(_progress_lines()))
    log.info("Done after %d rounds%s. The run is in %s.", result["rounds"], _scored(result), folder.path)


def _progress_lines() -> Watch:
    due = 0.0

    def watch(line: dict[str, Any]) -> None:
        nonlocal due
        if time.monotonic() >= due:
            log.info("%.0f%%, round %d%s.", 100 * line["progress"], line["round"], _scored(line))
            due = time.monotonic() + LINE_SECONDS

    return watch


def _scored(scores: Mapping[str, Any]) -> str:
    return f", {text}" if (text := main_score(scores)) else ""


def hosted(main: Callable[[Grid, Mapping[str, Any]], None]) -> ServerApp:
    """An app that logs through Flower, and ends on our errors with the message as the run's status."""
    server_app = ServerApp()

    @server_app.main()
    def _main(grid: Grid, context: Context) -> None:
        log_through_flower()
        try:
            main(grid, context.run_config)
        except UnskewError as error:
            log.error("%s", error)
            raise error.with_traceback(None) from None

    return server_app


def _serve(grid: Grid, run_config: Mapping[str, Any]) -> None:
    config = read_config(ServedConfig, run_config, "run config")
    job, kit = config.load_job(), load_kit(config.kit, "server")
    check_start(job, kit, config.device)
    with run_folder(config.out, job, "serve") as folder:
        if finished(folder) is None:
            log.info("Looking for the sites of job %s.", job.hash)
            sites = RuntimeGrid(grid, kit, folder.mark["id"])
            run_to_the_end(folder.job, runtime_environment(sites, folder.job, kit, config.device), folder)


app = hosted(_serve)
