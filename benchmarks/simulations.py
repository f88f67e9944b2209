"""Simulations on Fashion-MNIST with the mlp: beside the peers, and with compression."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from lines import Line, costlier, duration, faster
from turns import Entry, Laps, Timing, race

from unskew import Job
from unskew.simulation.deal import deal
from unskew.simulation.run import simulate

PAPERS = Path(__file__).resolve().parent.parent / "examples" / "papers"
PLAIN = {"schedule": "constant", "clip": 0.0, "weight_decay": 0.0}
SEEDS = (0, 1, 2)


def ours(laps: Laps, table: dict[str, Any]) -> float:
    job = Job.from_table(table | {"rounds": laps.rounds, "evaluate_every": laps.rounds})
    laps.start()
    return simulate(job, "run", device="cpu", watch=lambda line: laps.lap(), report=False)["accuracy"]


def job_table(method: object, train: dict[str, Any], **simulation: object) -> dict[str, Any]:
    tables = {"data": {"source": "fashion-mnist"}, "model": {"name": "mlp"}, "method": method}
    return tables | {"train": PLAIN | train, "simulation": simulation}


JOBS = {
    "fedavg": job_table(
        "fedavg", {"sites_per_round": 10, "batch_size": 50, "lr": 0.05}, sites=100, split="iid"
    ),
    "wola": job_table(
        {"name": "wola", "tolerate": 6, "pre": "nnm", "rule": "trimmed-mean"},
        {"batch_size": 64, "lr": 0.2, "schedule": "cosine"},
        **{"sites": 17, "split": "dirichlet", "alpha": 1.0, "attackers": 6, "attack": "sign-flip"},
    ),
    "stratify": job_table(
        "stratify", {"batch_size": 100, "lr": 0.02}, sites=10, split="classes", classes_per_site=1
    ),
}


@contextmanager
def same_sites(table: dict[str, Any]) -> Iterator[str]:
    """A file for the peers, with the job's honest sites and then its test set."""
    dealt = deal(Job.from_table(table))
    parts = [*(raw for name, raw in dealt.sites.items() if name not in dealt.attackers), dealt.test]
    classes = {name: number for number, name in enumerate(dealt.classes)}
    xs = [torch.tensor(raw.x).flatten(1).float() for raw in parts]
    spread, centre = torch.std_mean(torch.cat(xs[:-1]))
    ys = [torch.tensor([classes[label] for label in raw.labels]) for raw in parts]
    with tempfile.NamedTemporaryFile() as file:
        torch.save([(x.sub_(centre).div_(spread), y) for x, y in zip(xs, ys, strict=True)], file.name)
        yield file.name


def _aside(work: str, timings: dict[str, Timing]) -> Line:
    own, *others = (f"{duration(timing.set_up)}, {timing.found:.1%}" for timing in timings.values())
    named = "; ".join(f"{name}: {text}" for name, text in zip(list(timings)[1:], others, strict=True))
    return Line(f"{work}: set-up, accuracy", own, named, "")


def guard() -> Iterator[Line]:
    """Both sides are masked, so that the guard is all that differs."""
    sites = {"sites": 10, "split": "classes", "classes_per_site": 1}
    for method, train, length in ("summed", {"batch_size": 6000}, 4), ("fedavg", {}, 1):
        table = job_table(method, {}, **sites) | {"train": train}
        entries = {
            str(on): Entry(
                "simulations:ours", {"table": table | {"privacy": {"guard": on, "secure_aggregation": True}}}
            )
            for on in (True, False)
        }
        guarded, plain = race(entries, turns=4, length=length).values()
        yield costlier(f"A guarded round of `{method}`, ten sites", guarded.cpu, "Unguarded", plain.cpu, 1.25)


def fedavg() -> Iterator[Line]:
    table = JOBS["fedavg"]
    with same_sites(table) as data:
        work = {"data": data, "cohort": 10, "batch": 50, "lr": 0.05}
        entries = {
            "ours": Entry("simulations:ours", {"table": table}),
            "bare loop": Entry("rivals:bare_fedavg", work),
            "pfl": Entry("rivals:pfl_fedavg", work, "pfl"),
            "Flower on Ray": Entry("rivals:ray_fedavg", work, "flower-ray"),
            "products": Entry("rivals:products", {"steps": 120, "batch": 50}),
        }
        timings = race(entries, turns=16, length=2)
    own, ray, floor = timings["ours"], timings["Flower on Ray"], timings.pop("products")
    for peer, least in (("bare loop", 1), ("pfl", 1.5), ("Flower on Ray", 5)):
        yield faster("FedAvg, a round", own.cpu, peer, timings[peer].cpu, least)
    yield faster("FedAvg, a round by the clock", own.wall, "Flower on Ray", ray.wall, 5)
    yield costlier("FedAvg, a round", own.cpu, "its matrix products alone", floor.cpu)
    yield _aside("FedAvg", timings)


def wola() -> Iterator[Line]:
    table = JOBS["wola"]
    with same_sites(table) as data:
        work = {"data": data, "attackers": 6, "batch": 64, "lr": 0.2}
        entries = {"ours": Entry("simulations:ours", {"table": table})}
        timings = race(entries | {"ByzFL": Entry("rivals:byzfl_wola", work, "byzfl")}, turns=20, length=14)
    yield faster("WoLA, a round", timings["ours"].cpu, "ByzFL", timings["ByzFL"].cpu, 3)
    yield _aside("WoLA", timings)


def stratify() -> Iterator[Line]:
    table = JOBS["stratify"]
    with same_sites(table) as data:
        work = {"data": data, "batch": 100, "lr": 0.02}
        entries = {
            "ours": Entry("simulations:ours", {"table": table}),
            "`pooled`": Entry("simulations:ours", {"table": table | {"method": "pooled"}}),
            "bare loop": Entry("rivals:bare_steps", work | {"parts": 1}),
            "bare loop in ten parts": Entry("rivals:bare_steps", work | {"parts": 10}),
        }
        timings = race(entries, turns=20, length=19)
    for floor, most in (("`pooled`", 6), ("bare loop", None), ("bare loop in ten parts", None)):
        yield costlier("Stratify, a step", timings["ours"].cpu, floor, timings[floor].cpu, most)
    yield _aside("Stratify", timings)


def _compressed(compression: str, seed: int) -> tuple[float, float, float]:
    """Megabytes uploaded, accuracy, and CPU seconds a step."""
    start = time.process_time()
    settings = ["passes=2", "evaluate_every=1000000", f"seed={seed}", f"train.compression={compression}"]
    with tempfile.TemporaryDirectory() as out:
        result = simulate(Job.load(PAPERS / "stratify.toml", settings), out, device="cpu", report=False)
    return result["bytes_up"] / 1e6, result["accuracy"], (time.process_time() - start) / result["rounds"]


def compression() -> Iterator[Line]:
    found = {}
    for name in ("none", "bfloat16", "int8"):
        sizes, scores, steps = zip(*(_compressed(name, seed) for seed in SEEDS), strict=True)
        each = ", ".join(f"{100 * score:.1f}" for score in scores)
        text = f"{mean(sizes):,.0f} MB, {mean(scores):.2%} ({each}), {duration(min(steps))} a step"
        found[name] = mean(sizes), mean(scores), text
    plain = found.pop("none")
    for name, (size, score, text) in found.items():
        share, gain = size / plain[0], 100 * (score - plain[1])
        goal = ("a quarter, under 0.5", round(share, 2) <= 0.25 and gain > -0.5) if name == "int8" else ()
        result = f"{share:.4f} of the bytes, {gain:+.2f} points"
        yield Line(f"Stratify with {name}: uploads, accuracy", text, f"none: {plain[2]}", result, *goal)
