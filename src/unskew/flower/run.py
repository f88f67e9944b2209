"""A MethodStrategy's run: the job that its arguments stand for, over the nodes of an app."""

from __future__ import annotations

import logging
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid
from torch import nn

from unskew import migrations
from unskew.base.wording import counted
from unskew.errors import BadMessage, InputError
from unskew.flower.envelope import CoverSheet, packed
from unskew.flower.grid import AppGrid, Wrapping, simulated_names
from unskew.flower.layout import MODEL, ArrayLayout
from unskew.flower.mod import OWN_CODE
from unskew.job import Job
from unskew.job.flower_config import log_through_flower
from unskew.job.guard import check_new
from unskew.kits.kit import Kit, load_kit
from unskew.kits.provision import kits_in_memory
from unskew.models.state import write_state
from unskew.server.run.folder import MARK, run_folder
from unskew.server.run.run import Environment, Run
from unskew.server.serve import check_deployable, check_start
from unskew.server.training.loop import Training
from unskew.server.transport.presence import Presence
from unskew.simulation.site_folders import seeded_secret
from unskew.strategies.flower.weights import to_state_dict
from unskew.trained.card import WEIGHTS

log = logging.getLogger(__name__)


class AppTraining(Training):
    """The app has the model's code and its preprocessing, so a run leaves only the weights."""

    def _study(self) -> None:
        """A calibration would have no place in the arrays."""

    def write_model(self) -> None:
        write_state(self.folder.path / WEIGHTS, self.model.write(self.state.params, self.state.buffers))


@dataclass(frozen=True)
class Start:
    """The arguments of one `Strategy.start`, and the strategy's own that bear on the nodes."""

    grid: Grid
    arrays: ArrayRecord
    rounds: int
    timeout: float
    config: ConfigRecord
    keys: tuple[str, str]  # of the arrays and the config, in a message for the train function
    least_nodes: int
    fraction: float
    least_drawn: int


@dataclass(frozen=True)
class AppJob:
    """A job but for what only the nodes know. Making one checks it."""

    table: dict[str, Any] = field(repr=False)
    kit: str | Path | None
    out: str | Path | None

    def __post_init__(self) -> None:
        job = self._job({})
        if job.method.name == "auto":
            raise InputError(
                "auto chooses for a model that unskew has built; in an app of your own, use summed."
            )
        if part := "refit" if job.method.refit else job.method.replacement and job.method.replacement.name:
            raise InputError(
                f"{job.method.name} does not work in an app's own loop: {part} takes the model apart."
                " Run it as a job, with your network named in it."
            )
        check_deployable(job)
        check_new(job)

    def _job(self, more: dict[str, Any]) -> Job:
        table = self.table | {
            key: self.table[key] | own if key in self.table else own for key, own in more.items()
        }
        return Job.from_table(table, source="MethodStrategy").with_plug_ins()

    @contextmanager
    def running(self, start: Start) -> Iterator[tuple[AppTraining, AppGrid]]:
        """Wait for the nodes and take the census, or pick up the checkpoint. Leaving ends the run."""
        log_through_flower()
        with nullcontext(self.out) if self.out else tempfile.TemporaryDirectory() as place:
            mark = _begun(out := Path(place))
            run_id = mark["id"] if mark else secrets.token_hex(16)  # nodes need it before there is a job
            grid, kit = self._nodes(start, run_id)
            found = mark["app"] if mark and self.kit else self._survey(grid, kit, start)
            layout = ArrayLayout.model_validate(found["layout"])
            job, net = self._for(layout, start, found["sites"]), _skeleton(layout, start.arrays)
            check_start(job, kit, "cpu")
            with run_folder(out, job, "app") as folder:
                if folder.result() is not None:
                    raise InputError(f"{out} already holds this run, finished. Choose another `out`.")
                folder.note(id=run_id, app=found)
                env = Environment(
                    grid,
                    kit,
                    None,
                    kit.sites,
                    kit.revoked,
                    "cpu",
                    long_lived=False,
                    in_process=not self.kit,
                    net=net,
                )
                training = AppTraining(Run(folder.job, env, folder, lambda: None))
                _announce(training)
                training.save()
                yield training, grid
                training.finish()

    def _survey(self, grid: AppGrid, kit: Kit, start: Start) -> dict[str, Any]:
        """The run keeps it, since it may resume without some of these sites."""
        sites = Presence(grid, lambda: None, kit.revoked).wait_for_any(self._given("sites"), kit.sites)
        layout = grid.layout(sites, self._job({}).method.tolerate, start.timeout)
        return {"sites": len(sites), "layout": layout.model_dump()}

    def _given(self, key: str) -> int | None:
        value: int | None = self.table["federation"].get(key)
        return value

    def _nodes(self, start: Start, run_id: str) -> tuple[AppGrid, Kit]:
        job, (arrays_key, config_key) = self._job({}), start.keys
        allow = list(job.method.plug_ins)
        cover = CoverSheet(
            kind="", arrays_key=arrays_key, config_key=config_key, is_lent=not self.kit, allow=allow
        )
        wrapping = Wrapping(cover, start.config, packed(start.arrays))
        if self.kit:
            kit = load_kit(self.kit, "server")
        else:
            names = simulated_names(
                start.grid, wrapping, self._given("sites") or start.least_nodes, start.timeout
            )
            kit, kits = kits_in_memory(sorted(names.values()), job.seed)
            wrapping.lent = {node: (kits[name], seeded_secret(job, name)) for node, name in names.items()}
        return AppGrid(start.grid, kit, run_id, wrapping), kit

    def _for(self, layout: ArrayLayout, start: Start, sites: int) -> Job:
        more: dict[str, Any] = {"rounds": start.rounds, "federation": {"deadline": start.timeout}}
        if (drawn := max(int(sites * start.fraction), start.least_drawn)) < sites:
            more["train"] = {"sites_per_round": self.table["train"].get("sites_per_round", drawn)}
        _check_fit(self._job({}), layout)
        if layout.classes:
            return self._job(more | {"data": {"classes": [str(label) for label in range(layout.classes)]}})
        return self._job(more | {"data": {"task": "custom"}, "model": {"loss": OWN_CODE[1]}})


def job_table(
    method: dict[str, Any], train: dict[str, Any], seed: int, keys: dict[str, Any]
) -> dict[str, Any]:
    """`keys` are the strategy's other arguments. The guard's default is that of `serve`, or of `simulate`."""

    def given(*names: str) -> dict[str, Any]:
        return {name: keys[name] for name in names if keys.get(name) is not None}

    guard = {"guard": bool(keys.get("kit")) or method["name"] == "summed"}
    return {
        "seed": seed,
        "data": {"raw": True, "holdout": 0.0} | given("holdout"),
        "model": {"name": MODEL},
        "method": method,
        "train": train,
        "federation": given("sites", "quorum"),
        "privacy": guard | given("guard", "secure_aggregation"),
    }


def _begun(out: Path) -> dict[str, Any] | None:
    has_begun = (out / MARK).exists() and any((out / "checkpoint").glob("[!.]*"))
    mark = migrations.read("run", out / MARK, ["id"]) if has_begun else {}
    return mark if "app" in mark else None


def _skeleton(layout: ArrayLayout, arrays: ArrayRecord) -> nn.Module:
    try:
        return layout.skeleton(to_state_dict(arrays))
    except BadMessage as error:
        raise InputError(f"No node can take part: {error}. Start from the net's state_dict.") from None


def _check_fit(job: Job, layout: ArrayLayout) -> None:
    method = job.method
    by_class = [part.name for _, part in method.parts() if part.needs_classes] + ["holdout"] * job.holds_back
    if by_class and not layout.classes:
        raise InputError(
            f"{method.name} goes by classes ({by_class[0]}), so the criterion must get outputs"
            " [rows, classes] and a whole number for each row. For other targets, use summed or scaffold."
        )
    if method.loop.shares_batch and layout.loss == "other":
        raise InputError(
            f"Under {method.name} the nodes share each batch, so the criterion must be the mean of each"
            " row's own loss. For class weights, take"
            ' (cross_entropy(outputs, y, reduction="none") * weights[y]).mean().'
        )
    if method.objective and layout.loss != "cross-entropy":
        raise InputError(
            f"{method.name} reshapes the plain cross-entropy, and the app's criterion is another loss, or has"
            " weights or smoothing. Use CrossEntropyLoss(), or another method."
        )
    if layout.norms and (method.loop.shares_batch or any(part.shares_norm for part in method.corrections)):
        raise InputError(
            f"Under {method.name} the nodes share each batch, and the BatchNorm layer {layout.norms[0]}"
            " would need a process that lives between messages. Use GroupNorm, or keep it in eval mode."
        )


def _announce(training: Training) -> None:
    """What takes the place of the app's own settings."""
    plan = training.plan
    train, loop = plan.train, plan.method.loop
    epochs = f", {counted(train.epochs, 'local epoch')}" * loop.steps_at_sites
    passes = plan.round_count() * loop.round_samples(plan.facts, train, plan.cohort_size) / plan.facts.rows
    log.info(
        "In place of the app's own, it takes lr=%g (%s) and batch_size=%d%s: about %.3g passes in all.",
        *(train.lr, train.schedule, train.batch_size, epochs, passes),
    )
    if plan.guarded:
        log.info(
            "The run is guarded, so no node sends its own metrics. To score at the nodes, set `holdout`."
        )
    else:
        log.info("The run is not guarded, so the server could rebuild rows. Nodes with kits would be.")
