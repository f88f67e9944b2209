"""`auto`'s masked steps on images of CIFAR-10's shape, beside a bare PyTorch loop with the same network."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from lines import Line, costlier
from turns import Entry, Laps, race

from unskew import Job, simulate
from unskew.models.build import build_model
from unskew.models.spec import ModelSpec

PAPERS = Path(__file__).resolve().parent.parent / "examples" / "papers"
PASS = 50_000
STEP = 5_000  # rows; auto makes ten passes in a hundred steps
BATCH = 100
MODELS = {
    "`cnn` with GroupNorm": {"name": "cnn", "norm": "group"},
    "a small CNN": {"name": "cifar_nets:small"},
}


def _images(rows: int) -> dict[str, np.ndarray]:
    """Noise, which takes as long as photographs and needs no download."""
    x = np.random.default_rng(0).integers(0, 256, (rows, 3, 32, 32), dtype=np.uint8)
    return {"x": x, "y": np.arange(rows) % 10}


def ours(laps: Laps, model: dict[str, str]) -> bool:
    files = {key: str(Path(f"{key}.npz").absolute()) for key in ("source", "test")}
    np.savez(files["source"], **_images(2 * STEP))
    np.savez(files["test"], **_images(10))
    table = {
        "rounds": laps.rounds,
        "evaluate_every": laps.rounds,
        "data": files | {"augment": ["flip"]},
        "model": model,
        "method": "summed",
        "train": {"batch_size": STEP},
        "simulation": {"sites": 10, "split": "classes", "classes_per_site": 1},
    }
    laps.start()
    job = Job.from_table(table, PAPERS)
    result = simulate(job, "run", device="cpu", watch=lambda line: laps.lap(), report=False)
    return result["privacy"]["masked"]


def bare(laps: Laps, model: dict[str, str]) -> None:
    """Floats that are scaled beforehand, flips, and SGD with momentum."""
    images = _images(2 * STEP)
    x, y = torch.from_numpy(images["x"]).float().sub_(127.5).div_(74), torch.from_numpy(images["y"])
    network = build_model(ModelSpec(**model), x.shape[1:], 10, 0, allow=[model["name"]], folder=PAPERS)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9)
    laps.start()
    for _ in range(laps.rounds):
        for rows in torch.randperm(len(y))[:STEP].split(BATCH):
            batch = x[rows]
            batch = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, batch.flip(-1), batch)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(batch), y[rows]).backward()
            optimizer.step()
        laps.lap()


def convolution() -> Iterator[Line]:
    for name, model in MODELS.items():
        entries = {who: Entry(f"convolution:{who}", {"model": model}) for who in ("ours", "bare")}
        own, floor = race(entries, turns=4, length=1).values()
        assert own.found, "the sums were not masked"
        work = f"Masked `auto`, ten sites, {name}: a pass over {PASS:,} images"
        yield costlier(work, own.cpu * PASS / STEP, "bare loop", floor.cpu * PASS / STEP, 1.2)
