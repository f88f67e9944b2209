"""The robust rules beside Flower's and ByzFL's: one thread, CPU time, the same rows, the same results.

Each library runs in a process of its own, through this same file.
"""

from __future__ import annotations

import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import peers
from lines import HEAD, Line, duration, faster

COLUMNS = 1_000_000
SIZES = {17: (3, 5.0), 100: (20, 2.0)}  # rows: f, and the target ratio
WORK = ("median", "trimmed-mean", "krum", "multi-krum", "bulyan", "nnm", "geometric-median")
SAMPLE = 997  # results are compared at every 997th value
Calls = list[Callable[[], Callable[[], Any]]]  # each prepares, untimed, one way to do the work


def columns_for(work: str, n: int) -> int:
    """ByzFL's NNM gathers n x (n - f) rows, which at 100 x 1M is 32 GB."""
    return COLUMNS // 20 if work == "nnm" and n > 30 else COLUMNS


def make_rows(n: int, columns: int) -> np.ndarray:
    """Updates about a common mean, each with its own spread, so that all variants of Krum rank them alike."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((n, columns), dtype=np.float32)
    rows *= np.linspace(1, 4, n, dtype=np.float32)[:, None]
    rows += rng.standard_normal(columns, dtype=np.float32)
    return rows


def ours(work: str, rows: np.ndarray, f: int) -> Calls:
    import torch

    from unskew.strategies.robust.defence import Defence
    from unskew.strategies.robust.preaggregators import NNM
    from unskew.strategies.robust.rules import RULES
    from unskew.strategies.robust.stack import Stack

    tensor = torch.from_numpy(rows)
    if work == "nnm":  # all n mixed rows, as ByzFL returns them; training never needs them whole
        return [lambda: lambda: NNM()(Stack(tensor), f, 0).dense()]
    settings = {"start": "zero", "smoothing": 0.1, "iterations": 3} if work == "geometric-median" else {}
    return [lambda: partial(Defence((), RULES.parse({"name": work, **settings}), f), tensor, 0)]


def byzfl(work: str, rows: np.ndarray, f: int) -> Calls:
    import byzfl
    import torch

    rule = {
        "median": byzfl.Median(),
        "trimmed-mean": byzfl.TrMean(f),
        "krum": byzfl.Krum(f),
        "multi-krum": byzfl.MultiKrum(f),
        "nnm": byzfl.NNM(f),
        "geometric-median": byzfl.GeometricMedian(),
    }.get(work)
    return [lambda data=data: partial(rule, data) for data in (rows, torch.from_numpy(rows)) if rule]


def flower(work: str, rows: np.ndarray, f: int) -> Calls:
    from flwr.app import ArrayRecord, MetricRecord, RecordDict
    from flwr.serverapp import strategy

    logging.getLogger("flwr").setLevel(logging.ERROR)
    n = len(rows)
    rule = {
        "median": strategy.FedMedian(),
        "trimmed-mean": strategy.FedTrimmedAvg(beta=(f + 0.5) / n),
        "krum": strategy.Krum(num_malicious_nodes=f),
        "multi-krum": strategy.MultiKrum(num_malicious_nodes=f, num_nodes_to_select=n - f),
        "bulyan": strategy.Bulyan(num_malicious_nodes=f),
    }.get(work)

    def reply(row: np.ndarray) -> SimpleNamespace:
        records = {
            "arrays": ArrayRecord(np.array_split(row, 10)),
            "metrics": MetricRecord({"num-examples": 1}),
        }
        return SimpleNamespace(content=RecordDict(records), has_error=lambda: False)

    def prepare() -> Callable[[], Any]:
        replies = [reply(row) for row in rows]  # anew each time, because some strategies empty them
        return lambda: np.concatenate(rule.aggregate_train(1, replies)[0].to_numpy_ndarrays())

    return [prepare] if rule else []


LIBRARIES = {
    "ours": (None, ours),
    "ByzFL": ("byzfl", byzfl),
    "Flower": ("flower", flower),
}  # with its environment


def best_time(prepare: Callable[[], Callable[[], Any]], budget: float = 1.5) -> tuple[float, Any]:
    """The least of up to five timings, and the result."""
    timings: list[float] = []
    while len(timings) < 5 and sum(timings) < budget:
        call = prepare()
        start = time.process_time()
        result = call()
        timings.append(time.process_time() - start)
    return min(timings), result


def time_library(library: str, n: int) -> dict[str, Any]:
    all_rows, (f, _) = make_rows(n, COLUMNS), SIZES[n]
    calls, measured = LIBRARIES[library][1], {}
    for work in WORK:
        rows = np.ascontiguousarray(all_rows[:, : columns_for(work, n)])
        ways = calls(work, rows, f)
        if len(ways) > 1:  # a trial on a tenth of the columns rules out a way that is far slower
            trials = calls(work, rows[:, : rows.shape[1] // 10].copy(), f)
            seconds = [best_time(trial, 0.1)[0] for trial in trials]
            ways = [way for way, taken in zip(ways, seconds, strict=True) if taken < 2 * min(seconds)]
        if ways:
            taken, result = min(map(best_time, ways), key=lambda timed: timed[0])
            measured[work] = {"seconds": taken, "sample": np.asarray(result).ravel()[::SAMPLE].tolist()}
    if library == "ours":
        measured["whole nnm"] = best_time(*ours("nnm", all_rows, f))[0]
    return measured


def _compare(n: int) -> Iterator[Line]:
    runs = {name: peers.run(peer, Path(__file__), name, n) for name, (peer, _) in LIBRARIES.items()}
    own = runs.pop("ours")
    for work in WORK:
        others = {name: run[work] for name, run in runs.items() if work in run}
        for name, other in others.items():
            if not np.allclose(own[work]["sample"], other["sample"], rtol=0, atol=1e-4):
                raise peers.PeerFailed(f"{work} of {n} rows differs from {name}'s.")
        seconds, name = min((other["seconds"], name) for name, other in others.items())
        title = f"`{work}`, {n} × {columns_for(work, n):,}"
        yield faster(title, own[work]["seconds"], name, seconds, SIZES[n][1])
    if columns_for("nnm", n) < COLUMNS:
        yield Line(f"`nnm`, {n} × {COLUMNS:,}", duration(own["whole nnm"]), "ByzFL: needs 32 GB", "")


def rules() -> Iterator[Line]:
    for n in SIZES:
        yield from _compare(n)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(time_library(sys.argv[1], int(sys.argv[2]))))
    else:
        print(HEAD, *rules(), sep="\n")
