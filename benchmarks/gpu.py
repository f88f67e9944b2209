"""Three simulated sites on one GPU, beside a bare loop over the pooled rows with the same network and passes.

python benchmarks/gpu.py [--source cifar10] [--passes 20] [--device cuda]
"""

import argparse
import sys
import tempfile
import time

import torch

import unskew
from unskew.census.stages import local_schema
from unskew.data.read import read_data, read_test
from unskew.models.build import build_model

BATCH, SHORTFALL = 256, 0.05  # of accuracy, beyond which it fails


def bare(job, device):
    raws = read_data(job.data.source, job.data), read_test(job.data)
    schema = local_schema(raws[0], job.data)
    (x, y), (test_x, test_y) = (
        [part.to(device) for part in schema.encode(raw).pair(torch.arange(len(raw)))] for raw in raws
    )
    torch.manual_seed(0)
    net = build_model(job.model, schema.input_shape, len(schema.classes), job.seed).to(device)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
    for _ in range(round(job.passes)):
        for rows in torch.randperm(len(x), device=device).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
    with torch.no_grad():
        return (
            (torch.cat([net.eval()(some) for some in test_x.split(BATCH)]).argmax(1) == test_y)
            .float()
            .mean()
            .item()
        )


def federated(job, device):
    with tempfile.TemporaryDirectory() as out:
        return unskew.simulate(job, out, device=device, report=False)["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--source", default="cifar10")
    parser.add_argument("--passes", type=int, default=20)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    table = {"data": {"source": args.source}, "model": {"name": "cnn"}, "simulation": {"sites": 3}}
    job, accuracy = unskew.Job.from_table(table | {"passes": args.passes}), {}
    read_test(job.data)  # so that no download is timed
    for work in (bare, federated):
        start = time.perf_counter()
        accuracy[work] = work(job, args.device)
        print(f"{work.__name__}: {accuracy[work]:.1%} in {time.perf_counter() - start:.0f} s by the clock")
    if accuracy[federated] < accuracy[bare] - SHORTFALL:
        sys.exit("The federation falls short of the bare loop.")


if __name__ == "__main__":
    main()
