"""One round's replies from ordinary ClientApps: who is left out and why, and the metrics of the rest."""

from __future__ import annotations

import logging
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from flwr.app import Message, MetricRecord, RecordDict

from unskew.base.text import listed, printable
from unskew.errors import BadMessage
from unskew.strategies.flower.weights import NamedWeights
from unskew.strategies.state import Update

log = logging.getLogger(__name__)

ABSURD = 10_000  # times the round's median claim


class Returns:
    """`sizes` holds the nodes that have passed every check so far, in name order."""

    def __init__(
        self, replies: Iterable[Message], names: Mapping[int, str], size_key: str, most: float | None
    ) -> None:
        self.sizes: dict[str, float] = {}
        self.rejected: dict[str, str] = {}
        self._size_key, self._contents = size_key, dict[str, RecordDict]()
        by_node = {names.get(id_ := r.metadata.src_node_id, f"node {id_}"): r for r in replies}
        for node, reply in sorted(by_node.items()):
            if reply.has_error():  # a crash is no sign of a liar, so it does not use up `tolerate`
                log.warning(
                    "%s failed: %s", printable(node), printable(reply.error.reason or "no reason", 400)
                )
                continue
            try:
                self.sizes[node], self._contents[node] = self._size(reply.content), reply.content
            except BadMessage as error:
                self.reject(node, str(error))
        limit = most or ABSURD * statistics.median_high(self.sizes.values() or [1])
        for node in [node for node, size in self.sizes.items() if size > limit]:
            self.reject(node, f"its {size_key} is above {limit:g} (if that is true, raise `max_examples`)")

    @property
    def rejected_now(self) -> int:
        return len(self.rejected)

    def reject(self, site: str, reason: str) -> None:
        log.warning("Rejected %s: %s.", printable(site), reason)
        self.sizes.pop(site, None)
        self.rejected[site] = reason

    def _size(self, content: RecordDict) -> float:
        claims = [r[self._size_key] for r in content.metric_records.values() if self._size_key in r]
        if len(claims) != 1:
            raise BadMessage(f"it needs one MetricRecord with {self._size_key}")
        if isinstance(size := claims[0], list) or not 0 < size < 2**64:
            raise BadMessage(f"its {self._size_key} is not a finite number above zero")
        return size

    def updates(self, model: NamedWeights, key: str) -> Iterator[Update]:
        """Lazily, so that a mean holds one at a time. `key` picks among several ArrayRecords."""
        for node in list(self.sizes):
            records = dict(self._contents[node].array_records)
            try:
                if len(records) != 1 and key not in records:
                    raise BadMessage(f"it needs one ArrayRecord, or one named {key}")
                yield Update(node, *model.deltas(records[key] if key in records else records.popitem()[1]))
            except BadMessage as error:
                self.reject(node, str(error))

    def metrics(self) -> list[RecordDict]:
        """The replies' metrics, cut down to the finite ones that most nodes report in the same shape."""
        own = {node: self._metric_record(node) for node in self.sizes}
        forms = {node: _form(record) for node, (_, record) in own.items()}
        votes = Counter(item for form in forms.values() for item in form)
        usual, contents = {item for item, count in votes.items() if 2 * count > len(own)}, []
        for node, (name, record) in own.items():
            kept = MetricRecord({key: record[key] for key, _ in sorted(usual & forms[node])})
            if not usual <= forms[node]:
                odd = listed(sorted(key for key, _ in usual - forms[node]), 3)
                log.warning("Left out the metrics of %s, which has no usable %s.", printable(node), odd)
                continue
            if extra := sorted(record.keys() - kept.keys()):
                log.warning("Left out %s of %s: most nodes differ.", listed(extra, 3), printable(node))
            contents.append(RecordDict({name: kept}))
        return contents

    def _metric_record(self, node: str) -> tuple[str, MetricRecord]:
        return next(item for item in self._contents[node].metric_records.items() if self._size_key in item[1])


def _form(record: MetricRecord) -> set[tuple[str, int]]:
    """Each finite metric's name and length, which is -1 for a single number."""
    return {
        (key, len(value) if isinstance(value, list) else -1)
        for key, value in record.items()
        if all(abs(number) < 1e300 for number in _as_list(value))
    }


def _as_list(value: float | list[int] | list[float]) -> Iterable[float]:
    return value if isinstance(value, list) else [value]
