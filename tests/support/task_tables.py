"""Small tables with a known truth, one for each task."""

import numpy as np
import polars as pl

KEYS = {
    "classification": {"label": "sick"},
    "regression": {"label": "stay", "task": "regression"},
    "survival": {"label": "event", "time": "days"},
    "multi-label": {"label": ["dx_a", "dx_b", "dx_c"]},
}


def table_for(task, rows=600, seed=0):
    """`age` matters most, `ward` a little, and `noise` not at all."""
    rng = np.random.default_rng(seed)
    age, ward = rng.normal(60, 10, rows).round(1), rng.choice(["east", "north", "west"], rows)
    signal = (age - 60) / 8 + 0.5 * (ward == "west")
    lasts, followed = rng.exponential(500 * np.exp(-signal)), rng.uniform(0, 1500, rows)

    def flags(logits):
        return (rng.random(rows) < 1 / (1 + np.exp(-logits))).astype(int)

    targets = {
        "classification": {"sick": np.where(flags(1.3 * signal - 3), "yes", "no")},
        "regression": {"stay": (100 + 20 * signal + rng.normal(0, 10, rows)).round(2)},
        "survival": {"event": (lasts < followed).astype(int), "days": np.minimum(lasts, followed).round()},
        "multi-label": {
            "dx_a": flags(2 * signal),
            "dx_b": flags(1 - 2 * signal),
            "dx_c": flags(signal - 2.5),
        },
    }
    return pl.DataFrame({"age": age, "ward": ward, "noise": rng.normal(size=rows).round(2), **targets[task]})


def job_for(task, folder, rows=600, **sections):
    """A quick job on that table, as the keys of a job file."""
    table_for(task, rows).write_csv(folder / "rows.csv")
    data = {"source": str(folder / "rows.csv"), **KEYS[task], **sections.pop("data", {})}
    usual = {"model": {"name": "linear"}, "simulation": {"sites": 3}}
    return usual | ({} if "passes" in sections else {"rounds": 20}) | {"data": data} | sections
