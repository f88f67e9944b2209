"""What a site has released under `privacy.epsilon`, and the noise of each release.

A release is noised and recorded before it is returned. The record and the secret are one value in the store:
whoever loses one has lost both, and is charged anew.
"""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import cached_property
from statistics import NormalDist
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, ValidationError

from unskew.dp.budget import Budget, Guarantee
from unskew.dp.charges import NAMES_DELTA, OWN_BUDGET
from unskew.dp.noise import noised, step_value
from unskew.errors import InputError, RunError
from unskew.secagg.secret import Secret

KEY = "privacy"

Draw = Callable[[Secret], NDArray[Any]]  # a sum to which each unit adds a vector no longer than 1


class Spent(RunError):
    """The run has made all the releases of a kind that its budget has room for."""


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    format: Literal[1] = 1
    secret: str
    answers: dict[str, dict[str, str]] = {}  # by charge and by the request's hash, the answer's hash
    training: str | None = None  # the budget that the steps were made under
    census: list[str] = []  # the releases that it has room for


def receipt_in(store: Mapping[str, bytes]) -> str | None:
    """What the run of this store is called in the ledger; None if it has not begun."""
    return _receipt(_read(store[KEY])) if KEY in store else None


def steps_in(store: Mapping[str, bytes]) -> int | None:
    return len(_read(store[KEY]).answers.get("step", {})) if KEY in store else None


class Releases:
    def __init__(self, guarantee: Guarantee, store: MutableMapping[str, bytes], secret: bytes | None) -> None:
        """Only a simulation gives a `secret`."""
        self.guarantee, self._store = guarantee, store
        if KEY not in store:
            self._keep(_Record(secret=(secret or secrets.token_bytes(32)).hex()))
        self._last: tuple[str, NDArray[np.int64]] | None = None  # a GPU may not compute the same twice

    @cached_property
    def secret(self) -> Secret:
        return Secret(bytes.fromhex(self._record.secret))

    def count(self, charge: str) -> int:
        return len(self._record.answers.get(charge, {}))

    def share(self, charge: str, request: bytes, sites: int, draw: Draw) -> NDArray[np.int64]:
        """This site's part of a sum that is released once, in a sum of `sites` sites."""
        return self._release(charge, request, sites, draw, self.guarantee.noise(charge), 1)

    def step(self, budget: Budget, request: bytes, sites: int, draw: Draw) -> NDArray[np.int64]:
        """As `share`, for a step; `draw` samples at the budget's rate. Without masks, `sites` is 1."""
        record = self._record
        if record.training is None:
            record.training, record.census = repr(budget), list(budget.charged)
            if budget.guarantee != self.guarantee or record.answers.keys() - {*OWN_BUDGET, *record.census}:
                raise _refusal("the plan leaves no room for what the census has spent")
            self._keep(record)
        elif record.training != repr(budget):
            raise _refusal("the plan has changed since the first step")
        return self._release("step", request, sites, draw, budget.noise, budget.steps)

    def names(self, charge: str, names: Sequence[str], weights: Draw, most: int) -> list[str]:
        """The names whose weight, with all the noise, passes a threshold (Gopi et al. 2020).

        A unit gives weight to at most `most` names, and its weights are a vector no longer than 1.
        """
        noise, steps = self.guarantee.noise(charge), self.share(charge, b"", 1, weights)
        rare = -NormalDist().inv_cdf(NAMES_DELTA * self.guarantee.delta / max(most, 1))
        threshold = (1 + rare * noise) / step_value(noise, 1) + 0.5
        return [name for name, weight in zip(names, steps, strict=True) if weight > threshold]

    def _release(
        self, charge: str, request: bytes, sites: int, draw: Draw, noise: float, allowed: int
    ) -> NDArray[np.int64]:
        record, asked = self._record, _hash(f"{charge} {sites} ".encode() + request)
        answers = record.answers.setdefault(charge, {})
        if record.training is not None and charge not in (*OWN_BUDGET, *record.census):
            raise _refusal(f"the plan has no room for '{charge}'")
        if asked not in answers and len(answers) >= allowed:
            problem = f"its privacy budget has no room for another release of '{charge}'"
            raise Spent(f"Refused a request: {problem}.", public=f"{problem}, as with another roster")
        if self._last is None or self._last[0] != asked:
            secret = self.secret.branch(asked)
            signal = draw(secret.branch("sample"))
            self._last = asked, noised(signal, noise, self.guarantee.sharers(sites), secret)
        answer = self._last[1]
        if asked not in answers:
            answers[asked] = _hash(answer.data)
            self._keep(record)
        elif answers[asked] != _hash(answer.data):  # the same noise would cancel between the two
            raise _refusal("it cannot repeat exactly what it answered before")
        return answer.copy()

    @property
    def _record(self) -> _Record:
        return _read(self._store.get(KEY, b""))

    def _keep(self, record: _Record) -> None:
        self._store[KEY] = record.model_dump_json().encode()


def _read(stored: bytes) -> _Record:
    try:
        return _Record.model_validate_json(stored)
    except ValidationError:
        raise InputError(
            "This site's record of what the run has released is damaged, or from a newer unskew. Join with a"
            " new --out, which is charged as a new run.",
            public="its record of what it has released cannot be read",
        ) from None


def _receipt(record: _Record) -> str:
    return Secret(bytes.fromhex(record.secret)).branch("receipt").key[:12].hex()


def _hash(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _refusal(problem: str) -> RunError:
    return RunError(f"Refused a request: {problem}.", public=problem)
