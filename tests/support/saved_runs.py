"""Run folders made without a federation: one holder's schema, and a few steps of plain SGD."""

import csv
import io
import subprocess
import sys

import numpy as np
import torch
from PIL import Image

from unskew.census.stages import local_schema
from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.models.build import build_model
from unskew.models.spec import ModelSpec
from unskew.trained.model import save_model

CLINIC = {"label": "outcome", "categorical": ["grade"], "missing": {"chol": [0]}, "ignore": ["id"]}
UNSKEW = [sys.executable, "-c", "from unskew.cli import main; main()"]


def save_run(folder, source, data=None, model=None, code=None, steps=30):
    """Returns the network, and the samples that it was trained on."""
    data_spec, spec = DataSpec(**data or {}), ModelSpec(**model or {})
    raw = read_data(source, data_spec)
    schema = local_schema(raw, data_spec)
    samples = schema.encode(raw)
    network = build_model(spec, schema.input_shape, len(schema.classes), 0, allow=[spec.name], folder=code)
    optimiser = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.9)
    inputs = samples.take(torch.arange(len(samples))).to(next(network.parameters()).dtype)
    for _ in range(steps):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs), samples.y).backward()
        optimiser.step()
    save_model(folder, network, spec, schema, data_spec, source_folder=code)
    return network.eval(), samples


def clinic_rows(n=120):
    """Patients are ill when they are old. `seen` is a timestamp, whose differences float32 would lose."""
    rng = np.random.default_rng(0)
    rows = []
    for index in range(n):
        ill = index % 3 == 0
        rows.append(
            {
                "id": f"p{index}",
                "age": round(rng.normal(70 if ill else 35, 4), 1),
                "chol": "" if index % 7 == 0 else 0 if index % 11 == 0 else int(rng.normal(220, 30)),
                "seen": 1_700_000_000 + round(rng.normal(0, 5), 2),
                "ward": str(rng.choice(["North Wing", "Süd", "a.b (c)"])),
                "grade": int(rng.integers(1, 4)),
                "outcome": "ill" if ill else "well",
            }
        )
    return rows


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_pictures(folder, per_class=6):
    rng = np.random.default_rng(0)
    for name, channel in (("red", 0), ("blue", 2)):
        (folder / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = rng.integers(0, 90, (20 + index, 24, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


def in_a_fresh_process(*arguments, **options):
    return subprocess.run([*UNSKEW, *map(str, arguments)], capture_output=True, encoding="utf-8", **options)


def parsed(text):
    return list(csv.DictReader(io.StringIO(text)))
