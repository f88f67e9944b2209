"""A small table with awkward class names, and a job on it that trains in a moment."""

import csv
import random

CLASSES = ["<script>x()</script>", "$a_{ & $b", "東京"]

JOB = """
passes = 2
[data]
source = "rows.csv"
label = "kind"
[model]
name = "linear"
[train]
batch_size = 20
[simulation]
sites = 3
split = "iid"
"""

# `die` ends its process as a crash would. `dawdle` names its process, and is slow until told to hurry.
NETS = """
import os, pathlib, time, torch

HERE = pathlib.Path(__file__).parent

def die(shape, classes):
    print("not an answer")
    os._exit(7)

class Dawdler(torch.nn.Linear):
    def forward(self, x):
        if torch.is_grad_enabled() and not (HERE / "hurry").exists():
            (HERE / f"{os.getpid()}.pid").touch()
            time.sleep(0.2)
        return super().forward(x)

def dawdle(shape, classes):
    return Dawdler(shape[0], classes)
"""


def small_job(folder):
    draw = random.Random(0)
    with (folder / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [(draw.gauss(i % 3, 0.7), draw.gauss(i % 3 == 1, 0.7), CLASSES[i % 3]) for i in range(300)]
        csv.writer(file).writerows([("x", "y", "kind"), *rows])
    (folder / "small_nets.py").write_text(NETS)
    (folder / "job.toml").write_text(JOB)
    return folder / "job.toml"
