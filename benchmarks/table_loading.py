"""How long a large CSV takes to load beside polars alone, and how that grows with the rows.

    python benchmarks/table_loading.py [--rows 1000000]

"read" is `read_data`: cells, labels and column types. "prepare" adds the holdout, both census stages in
clear, and encoding. Each figure is the best of three fresh processes, imports excluded. Memory is the
peak above what the imports took.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

STEPS = ("polars", "read", "prepare")


def write_table(path: Path, rows: int) -> None:
    """An ID, eight decimals (one with gaps), three whole numbers, three categories and a label."""
    rng = np.random.default_rng(0)
    columns = {"id": pl.int_range(rows, eager=True)}
    columns |= {f"x{i}": pl.Series(rng.normal(50, 10, rows).round(4)) for i in range(8)}
    columns["x7"] = columns["x7"].scatter(np.flatnonzero(rng.random(rows) < 0.05), None)
    columns |= {f"n{i}": pl.Series(rng.integers(0, 100, rows)) for i in range(3)}
    for name, size in (("ward", 4), ("city", 20), ("drug", 200), ("label", 5)):
        columns[name] = pl.Series([f"{name} {k}" for k in range(size)]).gather(rng.integers(0, size, rows))
    pl.DataFrame(columns).write_csv(path)


def measure(step: str, path: str) -> None:
    from unskew.census import stages
    from unskew.data import holdout, read, spec
    from unskew.data.tables import files  # noqa: F401

    if step == "prepare":
        from unskew.data import samples  # noqa: F401  (imports torch)
    keys = spec.DataSpec(label="label")
    before, start, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
    raw = pl.read_csv(path) if step == "polars" else read.read_data(path, keys)
    if step == "prepare":
        kept, held = holdout.hold_back(raw, 0.2, 0, "test")
        schema = stages.local_schema(kept, keys)
        schema.encode(kept), schema.encode(held)
    print(json.dumps([time.perf_counter() - start, time.process_time() - cpu, peak_megabytes() - before]))


def peak_megabytes() -> float:
    status = Path("/proc/self/status")  # Linux's ru_maxrss starts from the parent's peak
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def best_of_three(step: str, path: Path) -> np.ndarray:
    command = [sys.executable, __file__, "--measure", step, str(path)]
    return np.min([json.loads(subprocess.check_output(command)) for _ in range(3)], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(*arguments.measure)
        return
    sizes, results = (arguments.rows // 10, arguments.rows), {}
    print("| Rows | File, MB | Step | Seconds | CPU seconds | Memory, MB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        for rows in sizes:
            write_table(path, rows)
            for step in STEPS:
                wall, cpu, memory = results[rows, step] = best_of_three(step, path)
                size = path.stat().st_size / 1e6
                print(
                    f"| {rows:,} | {size:.0f} | {step} | {wall:.2f} | {cpu:.2f} | {memory:.0f} |", flush=True
                )
    ratios = "{:.1f} times the seconds, {:.1f} times the CPU, {:.1f} times the memory"
    print("\nread against polars:", ratios.format(*results[sizes[1], "read"] / results[sizes[1], "polars"]))
    for step in STEPS:
        print(
            f"{step}, ten times the rows:", ratios.format(*results[sizes[1], step] / results[sizes[0], step])
        )


if __name__ == "__main__":
    main()
