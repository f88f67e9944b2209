"""What our apps put in a message: as a typed value, as it travels, and as Flower records."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor

from unskew.errors import BadMessage
from unskew.protos.arrays import to_array, to_tensor


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise BadMessage("a value is not a finite number")
    return number


_ENCODER = json.JSONEncoder(separators=(",", ":"))
_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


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

    def parts(self) -> Iterator[tuple[str, type[Any], Mapping[str, Any]]]:
        """The name, type and items of each record that it travels as."""
        if self.values:
            yield "values", ConfigRecord, {"json": _ENCODER.encode(self.values)}
        if self.tensors:
            yield "tensors", ArrayRecord, self.tensors
        if self.blobs:
            yield "blobs", ConfigRecord, self.blobs

    def to_records(self) -> RecordDict:
        records = RecordDict()
        for name, kind, items in self.parts():
            records[name] = record = kind()  # given a dict, an ArrayRecord would copy the data
            for key, value in items.items():
                record[key] = to_array(value) if kind is ArrayRecord else value
        return records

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


class Body(BaseModel):
    """A request or a reply. Its fields travel under their own names, and are checked on arrival."""

    model_config = ConfigDict(strict=True, frozen=True, arbitrary_types_allowed=True, defer_build=True)

    def payload(self) -> Payload:
        payload = Payload()
        for name, value in self.__dict__.items():
            if type(value) is bytes:
                payload.blobs[name] = value
            elif type(value) is Tensor:
                payload.tensors[name] = value
            elif value is not None:
                payload.values[name.removesuffix("_")] = value  # pydantic has taken the name `schema`
        return payload

    @classmethod
    def from_payload(cls, payload: Payload, **more: object) -> Self:
        try:
            return cls.model_validate({**payload.values, **payload.tensors, **payload.blobs, **more})
        except ValidationError as error:  # its own text would quote what the peer sent
            first = error.errors()[0]
        name = str(first["loc"][0])
        title = name in cls.model_fields and cls.model_fields[name].title
        fault = "missing" if first["type"] == "missing" else "of the wrong type or out of range"
        raise BadMessage(f"its {title or name} is {fault}")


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
