"""A guarded run on made-up volumes: its memory by their number, and a pass's CPU beside a bare loop's.

    python benchmarks/scans.py

The one site and the server share a process, so both figures include the server's work.
"""

import csv
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from monai.losses import DiceCELoss

import unskew
from unskew.models.builtin import unet

SIZE = (40, 48, 40)


def write(folder, count):
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        volume = rng.normal(500, 100, SIZE).astype(np.int16)
        rows.append(paths := [str(folder / f"{kind}{number}.nii.gz") for kind in ("scan", "mask")])
        for array, path in zip((volume, (volume > 700).astype(np.uint8)), paths, strict=True):
            sitk.WriteImage(sitk.GetImageFromArray(array), path)
    return rows


def bare_batch(rows):
    x, y = (
        torch.stack([torch.from_numpy(sitk.GetArrayFromImage(sitk.ReadImage(path))) for path in own])[:, None]
        for own in zip(*rows, strict=True)
    )
    std, mean = torch.std_mean(x.float(), (2, 3, 4), keepdim=True)
    return (x - mean) / std, y.long()


def bare_pass(rows):
    net, loss = unet((1, *SIZE), 2), DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)
    optimizer, start = torch.optim.AdamW(net.parameters()), time.process_time()
    for x, y in torch.utils.data.DataLoader(rows, 10, shuffle=True, collate_fn=bare_batch):
        optimizer.zero_grad()
        loss(net(x), y).backward()
        optimizer.step()
    return time.process_time() - start


def run(folder, rows, rounds):
    """Its peak memory in MB, and each round's CPU over that of a bare pass just before. A round is a pass."""
    torch.set_num_threads(1)
    with (folder / "scans.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("scan", "mask"), *rows])
    data = {"source": "scans.csv", "files": "scan", "label": "mask", "task": "segmentation", "holdout": 0}
    keys = {"rounds": rounds, "data": data, "model": {"name": "unet"}, "simulation": {"sites": 1}}
    peaks, ratios, before = [], [], []

    def watch(line):
        if before:
            ratios.append((time.process_time() - before[1]) / before[0])
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        if line["round"] < rounds:
            before[:] = bare_pass(rows), time.process_time()

    out = folder / f"run-{len(rows)}"
    unskew.simulate(unskew.Job.from_table(keys, folder), out, watch=watch, device="cpu", report=False)
    assert unskew.load(out).schema.input_shape == (1, *SIZE), "the patches are not the bare loop's volumes"
    return peaks[0], ratios


def main():
    with tempfile.TemporaryDirectory() as scratch:
        rows = write(Path(scratch), 500)
        for count, rounds in ((50, 4), (500, 1)):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peak, ratios = pool.apply(run, (Path(scratch), rows[:count], rounds))
            shown = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print(
                f"{count} volumes: {peak:,.0f} MB" + f"; passes take {shown} of a bare one" * bool(ratios),
                flush=True,
            )


if __name__ == "__main__":
    main()
