"""`auto`: parts and settings from what the census shows. It sees nothing that a real deployment would not."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from unskew.strategies.method import Method
from unskew.strategies.state import Facts
from unskew.strategies.train import Train


@dataclass(frozen=True)
class Choice:
    method: Method
    train: dict[str, Any] = field(default_factory=dict)
    reasons: tuple[str, ...] = ()


def candidates(method: Method) -> list[Method]:
    """Every recipe that the method may turn out to be."""
    return [method]


def choose(method: Method, train: Train, facts: Facts, passes: float | None, secure: bool) -> Choice:
    return Choice(method)
