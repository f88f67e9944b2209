"""A body cut into frames for a gRPC stream, and put together again."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from google.protobuf.message import DecodeError

from unskew.errors import BadMessage
from unskew.protos import transport_pb2 as pb
from unskew.protos.channel import CHUNK, WHOLE
from unskew.protos.codec import Encoded

_DATA_TAG = pb.Frame.DATA_FIELD_NUMBER << 3 | 2


def frames(body: Encoded, id_: str, message_type: str = "", group_id: str = "") -> Iterator[bytes]:
    """Serialised Frames; the first carries the header, so a small message is one frame."""
    header = pb.Header(
        id=id_, message_type=message_type, group_id=group_id, size=body.size, manifest_size=len(body.manifest)
    )
    control = pb.Frame(header=header).SerializeToString()
    held: list[memoryview] = []
    room = chunk = WHOLE if header.size <= WHOLE else CHUNK
    for piece in body.pieces():
        while len(piece) > room:
            yield _with_data(control, [*held, piece[:room]], chunk)
            control, held, piece, room = b"", [], piece[room:], chunk
        held.append(piece)
        room -= len(piece)
    yield _with_data(control, held, chunk - room)


def _with_data(control: bytes, pieces: list[memoryview], size: int) -> bytes:
    """Append Frame.data by hand: one copy of the bytes, where the protobuf library makes four."""
    prefix = bytearray([_DATA_TAG])
    while size > 127:
        prefix.append(size & 127 | 128)
        size >>= 7
    prefix.append(size)
    return b"".join([control, prefix, *pieces])


def parse_frame(raw: bytes) -> pb.Frame:
    try:
        return pb.Frame.FromString(raw)
    except DecodeError:
        raise BadMessage("a frame cannot be read") from None


class Arrival:
    """A body that is coming in, held in memory. Check `header.size` against a limit first."""

    def __init__(self, header: pb.Header) -> None:
        # Copied out, since a protobuf field keeps its whole frame alive.
        self.size, self.manifest_size = header.size, header.manifest_size
        self._filled = 0
        self._buffer: memoryview | None = None

    @property
    def complete(self) -> bool:
        return self._filled == self.size

    def add(self, data: bytes) -> None:
        if self._filled + len(data) > self.size:
            raise BadMessage("the message is longer than its header says")
        if data:
            self._store(data)
            self._filled += len(data)

    def _store(self, data: bytes) -> None:
        if self._buffer is None:
            self._buffer = torch.empty(self.size, dtype=torch.uint8, device="cpu").numpy().data
        self._buffer[self._filled : self._filled + len(data)] = data

    def view(self) -> memoryview:
        return memoryview(b"") if self._buffer is None else self._buffer
