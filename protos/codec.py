"""A message's content as a body of bytes, and back. transport.proto describes the layout."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, MetricRecord, RecordDict
from google.protobuf.message import DecodeError
from torch import Tensor

from unskew.base.text import printable
from unskew.errors import BadMessage
from unskew.protos import transport_pb2 as pb
from unskew.protos.arrays import element_bytes, from_element_bytes, held_tensor, to_array
from unskew.protos.channel import CHUNK
from unskew.protos.payload import Payload

ALIGNMENT = 64  # torch's own; some kernels round differently at another
# Two bytes of manifest can stand for a Python object, so these bound what a body can unpack into.
LARGEST_MANIFEST = 4 << 20
MOST_ITEMS = 100_000

_RECORDS: dict[pb.Record.Kind.ValueType, type[Any]] = {
    pb.Record.CONFIG: ConfigRecord,
    pb.Record.METRIC: MetricRecord,
    pb.Record.ARRAY: ArrayRecord,
}


@dataclass
class Encoded:
    """An encoded message that still refers to its tensors, so any number of sites can share them."""

    manifest: bytes = b""
    parts: list[bytes | Tensor] = field(default_factory=list)

    @property
    def size(self) -> int:
        size = len(self.manifest)
        for part in self.parts:
            size += -size % ALIGNMENT + _length(part)
        return size

    def pieces(self) -> Iterator[memoryview]:
        """The bytes in order. A tensor on a GPU is fetched a chunk at a time."""
        yield memoryview(self.manifest)
        position = len(self.manifest)
        for part in self.parts:
            if padding := -position % ALIGNMENT:
                yield memoryview(bytes(padding))
            position += padding + _length(part)
            if isinstance(part, bytes):
                yield memoryview(part)
            elif part.is_cpu:
                yield element_bytes(part)
            else:
                yield from map(element_bytes, part.reshape(-1).split(CHUNK // part.itemsize))


def _length(part: bytes | Tensor) -> int:
    return len(part) if isinstance(part, bytes) else part.nbytes


def encode(content: Payload | RecordDict | Error) -> Encoded:
    """ValueError if the content holds something that the wire cannot."""
    body, manifest = Encoded(), pb.Manifest()
    if isinstance(content, Error):
        manifest.failure.CopyFrom(pb.Failure(code=content.code, reason=printable(content.reason or "", 2000)))
    else:
        records = (
            content.parts() if isinstance(content, Payload) else ((n, type(r), r) for n, r in content.items())
        )
        for name, type_, record in records:
            kind = next(kind for kind, known in _RECORDS.items() if issubclass(type_, known))
            items = manifest.records.add(name=name, kind=kind).items
            for key, value in record.items():
                _put_item(items.add(name=key), value, body.parts)
    body.manifest = manifest.SerializeToString()
    if len(body.manifest) > LARGEST_MANIFEST or _count(manifest) > MOST_ITEMS:
        raise ValueError("The message holds too many separate values; put long lists in an Array.")
    return body


def _count(manifest: pb.Manifest) -> int:
    return len(manifest.records) + sum(len(record.items) for record in manifest.records[:MOST_ITEMS])


def _put_item(item: pb.Item, value: object, parts: list[bytes | Tensor]) -> None:
    if isinstance(value, Tensor):
        value = to_array(value)
    if isinstance(value, Array):
        if (tensor := held_tensor(value)) is None:
            item.array.stype = value.stype
        parts.append(value.data if tensor is None else tensor)
        item.array.dtype, item.array.size = value.dtype, _length(parts[-1])
        item.array.shape.extend(value.shape)
    elif isinstance(value, list):
        item.scalars.SetInParent()
        for element in value:
            _put_scalar(item.scalars.each.add(), element, parts)
    else:
        _put_scalar(item.scalar, value, parts)


def _put_scalar(scalar: pb.Scalar, value: object, parts: list[bytes | Tensor]) -> None:
    match value:
        case bool():
            scalar.flag = value
        case int() if value < 0:
            scalar.negative = value
        case int():
            scalar.natural = value
        case float():
            scalar.real = value
        case str():
            parts.append(text := value.encode())
            scalar.text_size = len(text)
        case bytes():
            parts.append(value)
            scalar.blob_size = len(value)
        case _:
            raise ValueError(f"A record cannot hold a {type(value).__name__}.")


def decode(body: memoryview, manifest_size: int) -> RecordDict | Error:
    """The content, whose tensors lie in `body`. BadMessage for anything that `encode` would not write."""
    if manifest_size > min(LARGEST_MANIFEST, len(body)):
        raise BadMessage("the manifest is too long")
    try:
        manifest = pb.Manifest.FromString(bytes(body[:manifest_size]))
    except DecodeError:
        raise BadMessage("the manifest cannot be read") from None
    if _count(manifest) > MOST_ITEMS:
        raise BadMessage("the message holds too many values")
    reader = _Reader(body, manifest_size)
    content: RecordDict | Error
    if manifest.HasField("failure"):
        content = Error(manifest.failure.code, printable(manifest.failure.reason, 2000))
    else:
        content = reader.records(manifest)
    if reader.position != len(body):
        raise BadMessage("the message is longer than its manifest says")
    return content


@dataclass
class _Reader:
    body: memoryview
    position: int

    def take(self, size: int) -> memoryview:
        start = self.position + -self.position % ALIGNMENT
        self.position = start + size
        if self.position > len(self.body):
            raise BadMessage("the message is shorter than its manifest says")
        return self.body[start : self.position]

    def records(self, manifest: pb.Manifest) -> RecordDict:
        records = RecordDict()
        for described in manifest.records:
            if described.kind not in _RECORDS or described.name in records:
                raise BadMessage("a record is of an unknown kind, or comes twice")
            records[described.name] = record = _RECORDS[described.kind]()
            for item in described.items:
                if item.name in record:
                    raise BadMessage("a name comes twice in one record")
                value = self.item(item)
                try:
                    record[item.name] = value
                except TypeError:
                    raise BadMessage("a record holds a value of the wrong type") from None
        return records

    def item(self, item: pb.Item) -> object:
        match item.WhichOneof("value"):
            case "array":
                return self.array(item.array)
            case "scalars":
                return [self.scalar(element) for element in item.scalars.each]
        return self.scalar(item.scalar)

    def array(self, array: pb.Array) -> Array:
        data, shape = self.take(array.size), tuple(array.shape)
        if array.HasField("stype"):  # opaque here; `to_tensor` checks it against its bytes
            return Array(array.dtype, shape, array.stype, bytes(data))
        return to_array(from_element_bytes(data, array.dtype, shape))

    def scalar(self, scalar: pb.Scalar) -> object:
        match kind := scalar.WhichOneof("value"):
            case None:
                raise BadMessage("a value is missing")
            case "blob_size":
                return bytes(self.take(scalar.blob_size))
            case "text_size":
                try:
                    return str(self.take(scalar.text_size), "utf-8")
                except UnicodeDecodeError:
                    raise BadMessage("a text is not UTF-8") from None
        return getattr(scalar, kind)
