"""A run's messages as an app's. Flower lets a mod see only the types that the app has a function for.

So each travels as `train`, with a record that says what it is.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, Metadata, RecordDict

from unskew.errors import BadMessage
from unskew.kits.kit import Kit
from unskew.protos.codec import decode, encode
from unskew.protos.payload import Body

COVER, CONFIG, METRICS = "unskew", "unskew.config", "unskew.metrics"  # the records beside a payload's
PARTITION, LAYOUT = "query.partition", "query.layout"  # asked before a run has its job
REFUSED = 111  # the mod's error code, which tells its refusals from the errors of an app without it

_KIT = ("name", "ca_pem", "cert_pem", "key_pem", "ckks", "group_secret", "fingerprint")


class CoverSheet(Body):
    kind: str
    arrays_key: str  # under which the train function looks for the weights
    config_key: str
    is_lent: bool  # whether the server has made the kits, as in a simulation
    allow: list[str]  # the job's plug-ins, which only a simulated node takes on the server's word
    arrays: bytes | None = None  # the initial ones, for the node to keep
    kit: bytes | None = None
    secret: bytes | None = None  # for a lent kit's noise

    def record(self) -> ConfigRecord:
        return ConfigRecord(self.model_dump(exclude_none=True))


def opened(message: Message) -> tuple[CoverSheet, Message]:
    """The cover, and the message within."""
    records, outer = dict(message.content), message.metadata
    cover = CoverSheet.from_payload(Body().payload(), **records.pop(COVER))
    records.pop(CONFIG, None)
    ids = outer.run_id, outer.message_id, outer.src_node_id, outer.dst_node_id
    try:
        metadata = Metadata(*ids, "", outer.group_id, outer.created_at, outer.ttl, cover.kind)
    except ValueError:
        raise BadMessage("its kind is unknown") from None
    return cover, Message(content=RecordDict(records), metadata=metadata)  # type: ignore[call-overload]


def packed(record: ArrayRecord | ConfigRecord) -> bytes:
    body = encode(RecordDict({"": record}))
    return len(body.manifest).to_bytes(4) + b"".join(body.pieces())


def unpacked(data: bytes) -> Any:
    if isinstance(content := decode(memoryview(bytearray(data[4:])), int.from_bytes(data[:4])), Error):
        raise BadMessage("a record is missing")
    return content[""]


def packed_kit(kit: Kit) -> bytes:
    return packed(ConfigRecord({key: getattr(kit, key) for key in _KIT}))


def unpacked_kit(data: bytes) -> Kit:
    fields: Mapping[str, Any] = unpacked(data)
    return Kit(role="site", **{key: fields[key] for key in _KIT})
