"""The CPU time of one site's private step of the mlp, beside a plain one and Opacus's on the same rows.

python benchmarks/private_step.py
"""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
from opacus import PrivacyEngine
from torch import nn

from unskew.client.training.trainer import Trainer
from unskew.data.samples import Dense, Samples, Scaling
from unskew.dp.budget import Budget, Guarantee
from unskew.dp.clipping import Clipper, poisson_sample
from unskew.dp.releases import Releases
from unskew.dp.steps import StepFormat
from unskew.models.builtin import mlp
from unskew.models.flat import FlatModel
from unskew.secagg.fixed_point import Format
from unskew.strategies.train import Train
from unskew.tasks.loss import Loss

SHAPE, ROWS, RATE, TURNS = (1, 28, 28), 6000, 0.2, 15  # one of ten sites that share Fashion-MNIST
Step = Callable[[int], object]


def drawn() -> torch.Tensor:
    return torch.randperm(ROWS)[: int(ROWS * RATE)]


def plain(samples: Samples) -> Step:
    """The gradient, and its rounding for a masked sum."""
    model = FlatModel(mlp(SHAPE, 10))
    params, rng = model.read()[0], np.random.default_rng(0)
    trainer = Trainer(model, samples, Train(micro_batch=256), Loss(), lambda name: rng)
    out, form = torch.empty_like(params), Format([len(params)], [1e-3], 12)

    def step(turn: int) -> object:
        trainer.gradient(params, drawn(), out, mean=False)
        return form.encode(out.numpy(), rng)

    return step


def private(samples: Samples) -> Step:
    """Sampling, clipping, noise, rounding and the charge."""
    model, budget = FlatModel(mlp(SHAPE, 10)), Budget(Guarantee(3, 1e-5), (), RATE, 100)
    params, clipper = model.read()[0], Clipper(model, samples, Loss(), 1.0)
    door, layout = Releases(budget.guarantee, {}, None), StepFormat(len(params), narrow=True)

    def bounded(secret):
        return clipper.total(params, *poisson_sample(ROWS, None, RATE, secret), secret).numpy()

    return lambda turn: layout.words(door.step(budget, bytes([turn]), 10, bounded), "a", 10)


def opacus(samples: Samples, mode: str) -> Step:
    """With its ordinary generator; `secure_mode` is slower."""
    module = mlp(SHAPE, 10)
    made = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), 0.0),
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(samples.y), int(ROWS * RATE)),
        criterion=nn.CrossEntropyLoss(),
        noise_multiplier=3.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    wrapped, optimizer, criterion = *made[:2], made[2] if mode == "ghost" else nn.CrossEntropyLoss()

    def step(turn: int) -> None:
        optimizer.zero_grad()
        criterion(wrapped(samples.take(rows := drawn())), samples.y[rows]).backward()
        optimizer.step()

    return step


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    pixels = Dense(torch.randint(256, (ROWS, *SHAPE), dtype=torch.uint8), Scaling.of([128], [64], 3))
    samples = Samples(pixels, torch.randint(10, (ROWS,)))
    steps = {"plain": plain(samples), "private": private(samples), "Opacus, ghost": opacus(samples, "ghost")}
    steps["Opacus, default"] = opacus(samples, "hooks")
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(TURNS):
        for name, step in list(steps.items())[: None if turn < 3 else -1]:  # the last takes a gigabyte
            start = time.process_time()
            step(turn)
            seconds[name].append(time.process_time() - start)
    usual = {name: statistics.median(own) for name, own in seconds.items()}
    for name, own in usual.items():
        print(f"{name:16} {1000 * own:7.1f} ms  {own / usual['plain']:5.2f} times a plain step")


if __name__ == "__main__":
    main()
