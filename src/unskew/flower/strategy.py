"""MethodStrategy: any method as a Flower strategy. It asks of the nodes only what the method needs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp import strategy as stock
from pydantic import ValidationError

from unskew.base.settings import suggestion
from unskew.errors import InputError
from unskew.job.plug_ins.loading import imported_parts
from unskew.strategies.flower.replies import Returns
from unskew.strategies.flower.strategy import ServerStep, asks_of_clients
from unskew.strategies.method import SLOTS, Method
from unskew.strategies.train import Train
from unskew.tasks.measures import KEYS

if TYPE_CHECKING:
    from unskew.flower.grid import AppGrid
    from unskew.flower.run import AppJob
    from unskew.server.strategy import JobStrategy

_STOCK_KEYS = tuple(inspect.signature(stock.FedAvg).parameters)
_METHOD_KEYS = (*SLOTS, "tolerate", "refit")
_TRAIN_KEYS = {"local_optimizer": "optimizer"} | {
    key: key for key in Train.model_fields if key not in ("optimizer", "mixed_precision")
}
_RUN_KEYS = ("kit", "out", "guard", "secure_aggregation", "holdout", "sites")


class MethodStrategy(ServerStep):
    """`MethodStrategy("stratify")`, or `MethodStrategy("fedavgm", rule="median", tolerate=1)`.

    It takes a job's [method] keys, all arguments of Flower's FedAvg, and:

    - `seed`: for sampling nodes and batches, and for rules that draw;
    - `quorum`: the fewest usable replies with which a round counts.

    A method that only changes the server's step works with any ClientApp. `rejected` counts each node's
    failed checks, and there are two more arguments:

    - `buffers`: names or glob patterns of more arrays that bypass the optimiser, as BatchNorm's do;
    - `max_examples`: the most that a node may claim; by default 10,000 times the round's median.

    The other methods need `unskew_mod` and `prepare` at the nodes, and so does any of these arguments:

    - a job's [train] keys, such as `lr`, `batch_size` and `epochs`; its `optimizer` is `local_optimizer`;
    - `kit`: the folder of the server's kit. Without one the nodes must be simulated, or `unguarded`;
    - `guard`, `secure_aggregation`, `holdout` and `sites`, as in a job;
    - `out`: a folder for checkpoints, from which the same call resumes.
    """

    def __init__(
        self,
        method: str = "fedavg",
        *,
        seed: int = 0,
        quorum: int | None = None,
        buffers: Collection[str] = (),
        max_examples: float | None = None,
        **keys: Any,
    ) -> None:
        own = ("seed", "quorum", "buffers", "max_examples")
        known = (*_STOCK_KEYS, *_METHOD_KEYS, *_TRAIN_KEYS, *_RUN_KEYS, *own)
        for key in (key for key in keys if key not in known):
            raise InputError(f"{type(self).__name__}: unknown argument {key!r}; {suggestion(key, known)}")
        table = {"name": method} | {key: keys[key] for key in _METHOD_KEYS if key in keys}
        flowers = {key: keys[key] for key in _STOCK_KEYS if key in keys}
        super().__init__(_checked(table), seed, quorum or 1, buffers, max_examples, **flowers)
        self._job: AppJob | None = None
        self._run: tuple[JobStrategy, AppGrid] | None = None  # within `start`
        train = {name: keys[key] for key, name in _TRAIN_KEYS.items() if keys.get(key) is not None}
        if train or asks_of_clients(self.method) or any(keys.get(key) not in (None, "") for key in _RUN_KEYS):
            from unskew.flower.run import AppJob, job_table  # a node has no use for the server's code

            if buffers or max_examples:
                raise InputError(
                    "Remove `buffers` and `max_examples`: under unskew_mod, the nets and the census tell."
                )
            table = job_table(self.method.given(), train, seed, keys | {"quorum": quorum})
            self._job = AppJob(table, keys.get("kit"), keys.get("out"))

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> stock.Result:
        """As Flower's. A run that is resumed goes on with its own numbers for the rounds."""
        if self._job is None:
            return super().start(
                grid, initial_arrays, num_rounds, timeout, train_config, evaluate_config, evaluate_fn
            )
        from unskew.flower.run import Start
        from unskew.server.strategy import JobStrategy

        config, keys = (
            ConfigRecord({**(train_config or {}), "server-round": 1}),
            (self.arrayrecord_key, self.configrecord_key),
        )
        nodes = max(self.min_available_nodes, self.min_train_nodes), self.fraction_train, self.min_train_nodes
        with self._job.running(Start(grid, initial_arrays, num_rounds, timeout, config, keys, *nodes)) as (
            training,
            sites,
        ):
            self._run, done = (run := JobStrategy(training), sites), training.state.round
            renumbered = evaluate_fn and (lambda number, arrays: evaluate_fn(done + number, arrays))
            try:
                result = super().start(
                    grid, run.arrays, run.rounds_left, timeout, config, evaluate_config, renumbered
                )
            finally:
                self._run = None
        self.rejected.update(training.totals()["rejected"])
        return _renumbered(result, run.arrays, done)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._job is None:
            return super().configure_train(server_round, arrays, config, grid)
        if self._run is None:
            raise InputError(
                f"{self.method.name} asks the nodes several times a round; run it by its own `start`."
            )
        run, sites = self._run
        config["server-round"] = run.run.state.round + 1
        sites.metrics.clear()
        return run.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._run is None:
            return super().aggregate_train(server_round, replies)
        run, sites = self._run
        metrics = Returns(sites.metrics.values(), {}, self.weighted_by_key, None).metrics()
        arrays = run.aggregate_train(server_round, replies)[0]
        return arrays, self.train_metrics_aggr_fn(metrics, self.weighted_by_key) if metrics else None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._run is None:
            return super().configure_evaluate(server_round, arrays, config, grid)
        training = self._run[0].run
        if training.job.is_guarded or training.job.holds_back:  # the first's nodes would refuse
            return []
        return super().configure_evaluate(training.state.round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """With `holdout`, the scores on the rows that the nodes keep back, from one masked sum."""
        if self._run and (scores := {k: v for k, v in self._run[0].line.items() if k in KEYS}):
            return MetricRecord(scores)
        return super().aggregate_evaluate(server_round, replies)


def _renumbered(result: stock.Result, arrays: ArrayRecord, done: int) -> stock.Result:
    histories = (
        result.train_metrics_clientapp,
        result.evaluate_metrics_clientapp,
        result.evaluate_metrics_serverapp,
    )
    return stock.Result(arrays, *({done + number: own for number, own in each.items()} for each in histories))


def _checked(table: dict[str, Any]) -> Method:
    try:
        method = Method.model_validate(table)
        return Method.model_validate(table, context=imported_parts(method, list(method.plug_ins), None))
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{name}: " for name in first["loc"] if isinstance(name, str))
        raise InputError(f"{table['name']}: {where}{first['msg'].removeprefix('Value error, ')}") from None


class FedAvg(MethodStrategy):
    """The fedavg preset."""

    def __init__(self, **keys: Any) -> None:
        super().__init__("fedavg", **keys)


class FedAvgM(MethodStrategy):
    """The fedavgm preset, with Flower's names for its settings. Flower's own has `nesterov=False`."""

    def __init__(self, **keys: Any) -> None:
        names = {"server_learning_rate": "lr", "server_momentum": "beta", "nesterov": "nesterov"}
        super().__init__("fedavgm", **_with_optimizer(keys, names))


class FedAdam(MethodStrategy):
    """The fedadam preset, with Flower's names for its settings: `eta`, `beta_1`, `beta_2` and `tau`."""

    def __init__(self, **keys: Any) -> None:
        super().__init__("fedadam", **_with_optimizer(keys, _ADAPTIVE))


class FedYogi(MethodStrategy):
    """The fedyogi preset, with the settings of `FedAdam`."""

    def __init__(self, **keys: Any) -> None:
        super().__init__("fedyogi", **_with_optimizer(keys, _ADAPTIVE))


_ADAPTIVE = {"eta": "lr", "beta_1": "beta1", "beta_2": "beta2", "tau": "tau"}


def _with_optimizer(keys: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    settings = {ours: keys.pop(theirs) for theirs, ours in names.items() if theirs in keys}
    if settings and "optimizer" in keys:
        raise InputError(f"Give `optimizer` or {', '.join(names)}, not both.")
    return keys | ({"optimizer": settings} if settings else {})
