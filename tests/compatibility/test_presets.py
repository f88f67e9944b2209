"""Each method trains to 0.2's weights, bit for bit. Both train here, since floats differ between CPUs."""

import json

import numpy as np
import pytest
from support.releases import weights

PRESETS = """fedavg fedavgm fedadam fedyogi fedprox scaffold fednova fedexp fedlc fedrs fedcm fedwcm
    fedwcm-x fedbss heavy-ball wola sfl stratify stratify-relay strata pooled alone
    fedcda feddyn balancefl fedgrab fedtan"""
TABLE = {"data": {"source": "north.csv", "label": "outcome"}, "simulation": {"sites": 3, "split": "iid"}}
VARIANTS = {
    "masked": {"method": "fedavg", "privacy": {"secure_aggregation": True}},
    "compressed": {"method": "fedavg", "train": {"compression": "int8", "sites_per_round": 3}},
    "refitted": {"method": {"name": "fedavg", "refit": True}},
    "attacked": {
        "method": {"name": "wola", "tolerate": 1, "rule": "vetted"},
        "simulation": {"sites": 5, "attackers": 1, "attack": "alie"},
    },
    "batch-norm": {"method": "stratify", "model": {"name": "cnn", "norm": "batch"}},
}
LONGER = {
    "inco": {"method": "inco", "rounds": 1, "model": {"name": "resnet18", "norm": "group"}},
    "frozen": {"method": "fedavg", "rounds": 1, "model": {"name": "resnet18", "freeze": "backbone"}},
    "summed": {"method": "summed", "train": {}},
    "auto": {"train": {}},
    "trees": TABLE | {"train": {}, "model": {"name": "trees"}},
    "private": {"train": {}, "privacy": {"epsilon": 50}},
}
AS_BEFORE = {name: {"privacy": {"guard": False}} for name in ("summed", "auto", "trees")}
AS_BEFORE["private"] = {"privacy": {"epsilon": 50, "guard": False}}
NAMED = {name: {"method": name} for name in PRESETS.split()} | VARIANTS


@pytest.mark.parametrize("number", ["0.2"])
@pytest.mark.parametrize(
    "cases", [NAMED, pytest.param(LONGER, marks=pytest.mark.slow)], ids=["named", "longer"]
)
def test_a_method_keeps_its_arithmetic(current, release, work, cases):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 150, p=[0.6, 0.25, 0.15])
    pixels = rng.integers(0, 150, (150, 8, 8)) + 40 * labels[:, None, None]
    np.savez(work / "rows.npz", x=pixels.astype(np.uint8), y=labels)
    shared = {
        "seed": 3,
        "rounds": 3,
        "data": {"source": "rows.npz", "test": "rows.npz"},
        "train": {"batch_size": 16},
        "simulation": {"sites": 4, "alpha": 1.0},
    }
    jobs = {name: shared | keys for name, keys in cases.items()}
    (work / "jobs.json").write_text(json.dumps(jobs))
    expecting = release.start(work, "train.py", "jobs.json", "expected")
    (work / "today.json").write_text(json.dumps({n: job | AS_BEFORE.get(n, {}) for n, job in jobs.items()}))
    current.run(work, "train.py", "today.json", "found")
    expecting.succeed()
    assert [n for n in jobs if weights(work / "found" / n) != weights(work / "expected" / n)] == []
