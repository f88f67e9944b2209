"""What our apps put in a message, and its form as Flower records."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from torch import Tensor

from unskew.errors import BadMessage
from unskew.protos.arrays import to_array, to_tensor
from unskew.protos.records import filled


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise BadMessage("a value is not a finite number")
    return number


_ENCODER = json.JSONEncoder(separators=(",", ":"))
_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
_NO_CONFIG, _NO_ARRAYS, _NO_RECORDS = ConfigRecord(), ArrayRecord(), RecordDict()


@dataclass
class Payload:
    """Values that JSON can hold, tensors and bytes, each by name.

    Tensors are not copied on the way: a receiver only reads them, and a sender leaves them
    alone until they have been read. A NaN or infinity among the values is refused on arrival.
    """

    values: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    blobs: dict[str, bytes] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """Its size on the wire, less names and framing."""
        values = len(_ENCODER.encode(self.values)) if self.values else 0
        return values + sum(t.nbytes for t in self.tensors.values()) + sum(map(len, self.blobs.values()))

    def to_records(self) -> RecordDict:
        records: dict[str, object] = {}
        if self.values:
            records["values"] = filled(_NO_CONFIG, {"json": _ENCODER.encode(self.values)})
        if self.tensors:
            records["tensors"] = filled(_NO_ARRAYS, {name: to_array(t) for name, t in self.tensors.items()})
        if self.blobs:
            records["blobs"] = filled(_NO_CONFIG, dict(self.blobs))
        return filled(_NO_RECORDS, records)

    @classmethod
    def from_records(cls, records: RecordDict) -> Payload:
        payload = cls()
        for part, record in records.items():
            if part == "values" and type(record) is ConfigRecord:
                payload.values = _values(record)
            elif part == "tensors" and type(record) is ArrayRecord:
                payload.tensors = {name: to_tensor(array) for name, array in record.items()}
            elif part == "blobs" and type(record) is ConfigRecord:
                payload.blobs = {name: _blob(value) for name, value in record.items()}
            else:
                raise BadMessage("the message holds a record that is not expected")
        return payload


def _values(record: ConfigRecord) -> dict[str, Any]:
    match list(record.items()):
        case [("json", str(text))]:
            try:
                values = _DECODER.decode(text)
            except BadMessage:
                raise
            except (ValueError, RecursionError):
                values = None
            if isinstance(values, dict):
                return values
    raise BadMessage("the message's values are not a JSON object")


def _blob(value: object) -> bytes:
    if not isinstance(value, bytes):
        raise BadMessage("a blob is not bytes")
    return value
