"""Named presets train to 0.1.0's weights, bit for bit. Both train here, since floats differ between CPUs."""

import json

import numpy as np
from support.releases import STORED, weights

NAMED = {
    name
    for line in (STORED / "identities.jsonl").read_text().splitlines()
    if isinstance(name := json.loads(line)["job"].get("method"), str) and name != "auto"
}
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


def test_every_named_preset_keeps_its_arithmetic(current, release, tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 150, p=[0.6, 0.25, 0.15])
    pixels = rng.integers(0, 150, (150, 8, 8)) + 40 * labels[:, None, None]
    np.savez(tmp_path / "rows.npz", x=pixels.astype(np.uint8), y=labels)
    shared = {
        "seed": 3,
        "rounds": 3,
        "data": {"source": "rows.npz", "test": "rows.npz"},
        "train": {"batch_size": 16},
        "simulation": {"sites": 4, "alpha": 1.0},
    }
    jobs = {
        name: shared | keys for name, keys in ({n: {"method": n} for n in sorted(NAMED)} | VARIANTS).items()
    }
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    expecting = release.start(tmp_path, "train.py", "jobs.json", "expected")
    current.run(tmp_path, "train.py", "jobs.json", "found")
    expecting.succeed()
    assert len(NAMED) == 22
    assert [n for n in jobs if weights(tmp_path / "found" / n) != weights(tmp_path / "expected" / n)] == []
