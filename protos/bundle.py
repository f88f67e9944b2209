"""Several requests to one site in one message, and their replies in another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from flwr.app import Error

from unskew.errors import BadMessage
from unskew.protos.messages import MALFORMED
from unskew.protos.payload import Payload

KIND = "query.bundle"
FAILED = "error"  # the kind of a part that stands in place of a reply
TRIAL = "of_trial"  # in a request's values: which of the networks that `auto` tries it is about
MOST_PARTS = 8

T = TypeVar("T")
Part = tuple[str, Payload]  # with its kind


def packed(parts: Sequence[Part]) -> Payload:
    bundle = Payload({"parts": [[kind, part.values] for kind, part in parts]})
    for at, (_, part) in enumerate(parts):
        bundle.tensors |= {f"{at}.{name}": tensor for name, tensor in part.tensors.items()}
        bundle.blobs |= {f"{at}.{name}": blob for name, blob in part.blobs.items()}
    return bundle


def unpacked(bundle: Payload) -> list[Part]:
    listed, parts = bundle.values.get("parts"), list[Part]()
    if not isinstance(listed, list) or len(listed) > MOST_PARTS:
        raise BadMessage(f"the bundle is no list of at most {MOST_PARTS} parts")
    for at, part in enumerate(listed):
        match part:
            case [str(kind), dict(values)] if kind != KIND:
                parts.append((kind, Payload(values, _own(at, bundle.tensors), _own(at, bundle.blobs))))
            case _:
                raise BadMessage("a part of the bundle is malformed")
    return parts


def failure(code: int, reason: str) -> Part:
    return FAILED, Payload({"code": code, "reason": reason})


def replies(answer: Payload | Error, count: int) -> list[Payload | Error]:
    """To so many requests. What is wrong with the whole is wrong with each."""
    if isinstance(answer, Error):
        return [answer] * count
    try:
        if len(parts := unpacked(answer)) != count:
            raise BadMessage("it has not answered each part of the bundle")
        return [_error(part) if kind == FAILED else part for kind, part in parts]
    except BadMessage as error:
        return [Error(MALFORMED, str(error))] * count


def _error(part: Payload) -> Error:
    match part.values:
        case {"code": int(code), "reason": str(reason)}:
            return Error(code, reason)
    raise BadMessage("a part of the bundle is malformed")


def _own(at: int, items: Mapping[str, T]) -> dict[str, T]:
    prefix = f"{at}."
    return {name.removeprefix(prefix): item for name, item in items.items() if name.startswith(prefix)}
