"""Building and copying Flower's records quickly.

Flower checks every assignment to a record, which costs more than all the rest of a small message,
and its ArrayRecord constructor copies the data. These go round both, for values of known type.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

Records = TypeVar("Records", bound=RecordDict | ArrayRecord | ConfigRecord | MetricRecord)


def filled(like: Records, items: Mapping[str, object]) -> Records:
    """A new record of the same kind, which takes `items` (a dict) as its own, unchecked."""
    record = object.__new__(type(like))
    checks = like.__dict__
    record.__dict__.update(
        _check_key_fn=checks["_check_key_fn"], _check_value_fn=checks["_check_value_fn"], _data=items
    )
    return record


def detached(content: RecordDict) -> RecordDict:
    """Records that can be changed in place without touching `content`. Array data is shared."""
    records = {
        name: filled(record, {key: _copy(value) for key, value in record.__dict__["_data"].items()})
        for name, record in content.__dict__["_data"].items()
    }
    return filled(content, records)


def _copy(value: object) -> object:
    if isinstance(value, Array):
        twin = object.__new__(type(value))
        twin.__dict__.update(value.__dict__)
        return twin
    return list(value) if isinstance(value, list) else value
