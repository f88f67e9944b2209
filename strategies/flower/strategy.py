"""Our server step as a Flower strategy, for a stock app whose ClientApp knows nothing of unskew."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp import strategy as stock
from flwr.serverapp.strategy.strategy_utils import sample_nodes

from unskew.base.rng import stream
from unskew.errors import InputError
from unskew.protos.messages import request
from unskew.strategies.flower.replies import Returns
from unskew.strategies.flower.weights import NamedWeights
from unskew.strategies.method import Method
from unskew.strategies.parts.curricula import Curriculum
from unskew.strategies.parts.loops import Epochs
from unskew.strategies.parts.weightings import BySize, Weighting
from unskew.strategies.rounds.aggregate import Aggregator
from unskew.strategies.state import State

log = logging.getLogger(__name__)


class ServerStep(stock.FedAvg):
    """Every reply is checked against the global model. `unskew.flower.MethodStrategy` has the arguments."""

    def __init__(
        self,
        method: Method,
        seed: int,
        quorum: int,
        buffers: Collection[str],
        max_examples: float | None,
        **flowers: Any,
    ) -> None:
        super().__init__(**flowers)
        self.method = method
        self.seed, self.quorum, self.max_examples = seed, quorum, max_examples
        self.buffers = (buffers,) if isinstance(buffers, str) else tuple(buffers)
        self.rejected: Counter[str] = Counter()
        self._aggregator = Aggregator(self.method, seed)
        self._names: dict[int, str] = {}
        self._round: tuple[NamedWeights, State, ArrayRecord] | None = None
        # FedExP shows the mean of its last two models, and trains on from the last.
        self._shown = self._latest = ArrayRecord()

    def summary(self) -> None:
        slots = ("weighting", "pre", "rule", "optimizer")
        parts = ", ".join(f"{slot} {part.name}" for slot, part in self.method.parts() if slot in slots)
        text = "\t├──> Method: %s (%s), tolerating %d"
        logging.getLogger("flwr").info(text, self.method.name, parts, self.method.tolerate)
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        goes_on = arrays is self._shown
        sent = self._latest if goes_on else arrays
        model = NamedWeights(sent, self.buffers)
        # The state's vectors are offsets from the model that is sent; only its memory lasts.
        state = State(*model.zeros(), round=server_round - 1, shapes=[tuple(s) for _, s in model.layout])
        if self._round and self._round[0].layout == model.layout and (server_round > 1 or goes_on):
            state.tensors, state.values = self._round[1].tensors, self._round[1].values
        self._round, self._shown, self._latest = (model, state, arrays), arrays, sent
        nodes = self._sample(grid, MessageType.TRAIN, server_round, self.fraction_train, self.min_train_nodes)
        if nodes:
            self._check_cohort(len(nodes))
        return self._requests(nodes, MessageType.TRAIN, server_round, sent, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """After a round that fails, the model is returned as it was, so `Result.arrays` is never empty."""
        if self._round is None:
            raise InputError(
                "Call configure_train first: replies are checked against the model that it sent."
            )
        model, state, before = self._round
        returns = Returns(replies, self._names, self.weighted_by_key, self.max_examples)
        by_size = isinstance(self.method.weighting, BySize)
        total = sum(returns.sizes.values())
        weights = {node: size / total if by_size else 1.0 for node, size in returns.sizes.items()}
        cohort = self._aggregator.combine(
            state, returns, returns.updates(model, self.arrayrecord_key), weights
        )
        self.rejected.update(returns.rejected.keys())
        if cohort is None or len(cohort.sites) < self.quorum:
            if self.fraction_train:
                log.warning("Round %d changes nothing: %d usable replies.", server_round, len(returns.sizes))
            return before, None
        (state.params, state.buffers), state.origin = model.zeros(), model.params()
        self._aggregator.apply(state, cohort, 1.0, {})
        self._shown = self._latest = model.moved(state.params, state.buffers)
        if (output := self.method.optimizer.output(state)) is not state.params:
            self._shown = model.moved(output, state.buffers)
        metrics = returns.metrics()
        return self._shown, self.train_metrics_aggr_fn(metrics, self.weighted_by_key) if metrics else None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        kind = MessageType.EVALUATE
        nodes = self._sample(grid, kind, server_round, self.fraction_evaluate, self.min_evaluate_nodes)
        return self._requests(nodes, kind, server_round, arrays, config)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        returns = Returns(replies, self._names, self.weighted_by_key, self.max_examples)
        self.rejected.update(returns.rejected.keys())
        metrics = returns.metrics()
        return self.evaluate_metrics_aggr_fn(metrics, self.weighted_by_key) if metrics else None

    def _sample(self, grid: Grid, kind: str, server_round: int, fraction: float, least: int) -> list[int]:
        if not fraction:
            return []
        nodes = sorted(sample_nodes(grid, max(self.min_available_nodes, least), 0)[1])
        self._names |= getattr(grid, "names", dict)()  # our own Grids know their nodes by name
        size = min(len(nodes), max(int(len(nodes) * fraction), least))
        drawn = stream(self.seed, "cohort", kind, server_round).choice(len(nodes), size, replace=False)
        return [nodes[i] for i in sorted(drawn)]

    def _check_cohort(self, size: int) -> None:
        """Refuse a set-up whose every round would fail. Later, a thin round is only skipped."""
        assert self._round is not None
        try:
            if size < self.quorum:
                raise ValueError(f"the quorum is {self.quorum}.")
            self.method.defence.check(size)
        except ValueError as error:
            if self._round[1].round == 0:
                raise InputError(
                    f"A round has {size} nodes, and {error} To wait for more, raise `min_train_nodes`."
                ) from None

    def _requests(
        self, nodes: list[int], kind: str, server_round: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[Message]:
        config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return [request(content, node, kind) for node in nodes]


def asks_of_clients(method: Method) -> bool:
    """Whether it needs more of them than their weights after local epochs, and their number of rows."""
    is_plain = type(method.loop) is Epochs and type(method.curriculum) is Curriculum
    has_more = method.objective or method.corrections or method.refit
    return (
        method.name == "auto"
        or not is_plain
        or bool(has_more)
        or type(method.weighting) not in (Weighting, BySize)
    )
