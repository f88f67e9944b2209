"""The U-Net of examples/hippocampus, trained on the pooled volumes in plain PyTorch.

    python benchmarks/segmentation.py FOLDER [--epochs 100] [--rates 0.0003,0.001,0.003]

FOLDER is that example after its prepare.py. Adam's rate is chosen on a fifth of the training volumes.
It warms up, since long first steps leave a Dice loss in a poor minimum.
"""

import argparse
import math
import runpy
from pathlib import Path

import numpy as np
import torch

BATCH = 4


def volumes(folder, *names):
    files = [np.load(folder / f"{name}.npz") for name in names]
    return [torch.from_numpy(np.concatenate([file[key] for file in files])) for key in "xy"]


def dice_after_training(net, train, scored, rate, epochs):
    torch.manual_seed(0)
    (x, y), model = train, net["UNet"](train[0].shape[1:], 3)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * math.ceil(len(x) / BATCH))
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            net["loss"](model(x[rows]), y[rows]).mean().backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        return net["dice"](model.eval()(scored[0]), scored[1]).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--rates", default="0.0003,0.001,0.003")
    args = parser.parse_args()
    net = runpy.run_path(str(args.folder / "net.py"))
    train, test = volumes(args.folder, "north", "south", "west"), volumes(args.folder, "test")
    kept = torch.arange(len(train[0])) % 5 == 0
    parts, found = [[array[rows] for array in train] for rows in (~kept, kept)], {}
    for rate in map(float, args.rates.split(",")):
        found[rate] = dice_after_training(net, *parts, rate, args.epochs)
        print(f"Rate {rate}: Dice {found[rate]:.3f} on validation volumes", flush=True)
    best = max(found, key=found.get)
    print(f"Rate {best}: Dice {dice_after_training(net, train, test, best, args.epochs):.3f} on the test set")


if __name__ == "__main__":
    main()
