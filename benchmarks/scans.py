"""A site's pass over made-up volumes: its memory by their number, and its time beside a bare loop.

python benchmarks/scans.py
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

from unskew.base.rng import streams
from unskew.census.stages import local_schema
from unskew.client.training.trainer import Trainer
from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.models.builtin import unet
from unskew.models.flat import FlatModel
from unskew.strategies.train import Train
from unskew.tasks import task_of

SPEC = DataSpec(files="scan", label="mask", task="segmentation")
SIZE = (40, 56, 40)


def write(folder, count):
    rng, rows = np.random.default_rng(0), [("scan", "mask")]
    for number in range(count):
        volume = rng.normal(500, 100, SIZE).astype(np.int16)
        rows.append(paths := [str(folder / f"{kind}{number}.nii.gz") for kind in rows[0]])
        for array, path in zip((volume, (volume > 700).astype(np.uint8)), paths, strict=True):
            sitk.WriteImage(sitk.GetImageFromArray(array), path)
    return rows


def bare_row(paths):
    x, y = (torch.from_numpy(sitk.GetArrayFromImage(sitk.ReadImage(path))).float() for path in paths)
    return ((x - x.mean()) / x.std())[None], y.long()


def site(table, compare):
    """Its peak memory in MB; and if it is to `compare`, the ratio of the CPU times."""
    torch.set_num_threads(1)
    raw = read_data(table, SPEC)
    schema = local_schema(raw, SPEC)
    samples, net, loss = schema.encode(raw), unet(schema.input_shape, 2), task_of(schema).loss()
    trainer = Trainer(model := FlatModel(net), samples, Train(), loss, streams(0))
    params = model.read()[0]

    def ours():
        trainer.gradient(params, torch.arange(len(raw)), torch.empty_like(params), mean=False)

    def bare():
        stack = lambda rows: torch.utils.data.default_collate([*map(bare_row, rows)])  # noqa: E731
        for x, y in torch.utils.data.DataLoader(raw.paths, samples.inputs.most_rows, collate_fn=stack):
            loss.rows(net(x), y).sum().backward()

    ours()
    peak, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, {ours: [], bare: []}
    for work in (bare, ours) * 2 * compare:
        start = time.process_time()
        work()
        seconds[work].append(time.process_time() - start)
    return peak, compare and min(seconds[ours]) / min(seconds[bare])


def main():
    with tempfile.TemporaryDirectory() as scratch:
        rows, table = write(Path(scratch), 500), Path(scratch, "scans.csv")
        for count in (50, 500):
            with table.open("w", newline="") as file:
                csv.writer(file).writerows(rows[: count + 1])
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peak, ratio = pool.apply(site, (table, count == 50))
            print(
                f"{count} volumes: {peak:,.0f} MB"
                + f"; a pass takes {ratio:.2f} of a bare loop" * bool(ratio)
            )


if __name__ == "__main__":
    main()
