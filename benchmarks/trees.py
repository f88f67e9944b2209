"""Trees on a table of twelve sites, beside scikit-learn's pooled fit; and how that grows with the rows.

    python benchmarks/trees.py FOLDER

FOLDER holds the twelve files of Beijing Multi-Site Air Quality (https://doi.org/10.24432/C5RK5G), as .csv or
.csv.gz. PM2.5 is learnt from the years up to 2015, and tested on the later ones. unskew's time is that of the
whole simulation: reading, census, masks and scores. scikit-learn's is that of `fit` alone.
"""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path

import peers
from lines import HEAD, Line, costlier

UNUSED = ["No", "year", "day", "PM10", "station"]


def write_tables(source: Path, folder: Path, every: int) -> None:
    """A file for each station and one for testing, with one row in `every`."""
    import polars as pl

    tests = []
    for number, file in enumerate(sorted(source.glob("*.csv*"))):
        table = pl.read_csv(file, null_values="NA", infer_schema_length=None).drop_nulls("PM2.5")
        table = table.sample(fraction=1 / every, seed=0) if every > 1 else table
        table.filter(pl.col("year") < 2016).drop(UNUSED).write_csv(folder / f"site-{number}.csv")
        tests.append(table.filter(pl.col("year") >= 2016).drop(UNUSED))
    pl.concat(tests, how="vertical_relaxed").write_csv(folder / "test.csv")


def simulated(folder: Path, **keys: object) -> tuple[float, dict[str, object]]:
    import unskew
    import unskew.simulation.run  # not timed

    sites = sorted(file.name for file in folder.glob("site-*.csv"))
    data = {"source": sites, "test": "test.csv", "label": "PM2.5", "task": "regression"}
    job = unskew.Job.from_table({"data": data, "model": {"name": "trees"}, **keys}, folder)
    start = time.process_time()
    result = unskew.simulate(job, folder / "run", device="cpu", report=False)
    return time.process_time() - start, result


def pooled(folder: Path) -> tuple[float, float]:
    """Its seconds and its RMSE, at its defaults."""
    import polars as pl
    from sklearn.ensemble import HistGradientBoostingRegressor

    files = [*folder.glob("site-*.csv"), folder / "test.csv"]
    tables = [pl.read_csv(file, infer_schema_length=None) for file in files]
    table = pl.concat(tables, how="vertical_relaxed").with_columns(pl.col("wd").rank("dense") - 1)
    x, y, rows = table.drop("PM2.5"), table["PM2.5"].to_numpy(), len(table) - len(tables[-1])
    model = HistGradientBoostingRegressor(categorical_features=[x.columns.index("wd")], random_state=0)
    x, start = x.to_numpy(), time.process_time()
    model.fit(x[:rows], y[:rows])
    return time.process_time() - start, float(((model.predict(x[rows:]) - y[rows:]) ** 2).mean() ** 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    source = parser.parse_args().folder
    if not any(source.glob("*.csv*")):
        parser.error(f"{source} holds no CSV files")
    os.environ.update(peers.SETTINGS)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as tenth:
        write_tables(source, Path(whole), 1)
        write_tables(source, Path(tenth), 10)
        (ours, result), (theirs, rmse) = simulated(Path(whole)), pooled(Path(whole))
        fewer, _ = simulated(Path(tenth), rounds=result["rounds"])
    sent = f"{result['exchanges']:,} exchanges, {(result['bytes_up'] + result['bytes_down']) / 1e6:.0f} MB"
    print(HEAD)
    print(costlier("Trees, 12 sites", ours, "scikit-learn, pooled", theirs, 5))
    print(costlier("Ten times the rows", ours, "a tenth of them", fewer, 10))
    print(Line("RMSE", f"{result['rmse']:.2f} ({sent})", f"scikit-learn, pooled: {rmse:.2f}", ""))


if __name__ == "__main__":
    main()
