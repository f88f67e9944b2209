"""A logistic regression and a Cox model over five sites, beside statsmodels on the pooled rows.

    python benchmarks/studies.py [--rows 1000000]

Both have 20 terms, and the Cox model a tenth of the rows. unskew's time is that of the whole run, from the
census to the result, on tables that are already read. statsmodels' is that of `fit` and its standard errors.
"""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path

import peers
from lines import HEAD, costlier

TERMS, SITES = [f"x{index}" for index in range(20)], 5


def drawn(rows: int):
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, len(TERMS))), columns=TERMS)
    eta = frame.to_numpy() @ np.linspace(-0.3, 0.3, len(TERMS))
    until, lost = rng.exponential(500 * np.exp(-eta)), rng.uniform(0, 1500, rows)
    return frame.assign(
        ill=(rng.random(rows) < 1 / (1 + np.exp(1 - eta))).astype(int),
        days=np.ceil(np.minimum(until, lost)),
        died=(until <= lost).astype(int),
        site=np.arange(rows) % SITES,
    )


def federated(frame, name: str) -> tuple[float, dict]:
    import unskew
    from unskew.server.run.folder import run_folder
    from unskew.server.serve import run_job, to_the_end
    from unskew.simulation.frames import Frames
    from unskew.simulation.run import Simulation

    data = {"label": "died", "time": "days"} if name == "cox" else {"label": "ill"}
    frames = Frames.of({f"site-{site}": rows.drop(columns="site") for site, rows in frame.groupby("site")})
    job = frames.as_source_of(
        unskew.Job.from_table({"analysis": {"name": name, "terms": TERMS}, "data": data})
    )
    stage = Simulation.of(job, "cpu", frames=frames)
    with tempfile.TemporaryDirectory() as out, run_folder(Path(out), job, "simulate") as folder:
        start = time.process_time()
        result = run_job(stage.job, stage.env, folder, to_the_end(lambda line: None))
        return time.process_time() - start, result


def pooled(frame, name: str) -> tuple[float, list[float]]:
    import statsmodels.api as sm

    x, start = frame[TERMS].to_numpy(), time.process_time()
    if name == "cox":
        fit = sm.PHReg(
            frame.days.to_numpy(), x, frame.died.to_numpy(), strata=frame.site.to_numpy(), ties="efron"
        ).fit()
    else:
        fit = sm.GLM(frame.ill.to_numpy(), sm.add_constant(x, prepend=False), sm.families.Binomial()).fit()
    figures = [*fit.params[: len(TERMS)], *fit.bse[: len(TERMS)]]
    return time.process_time() - start, figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    most = parser.parse_args().rows
    os.environ.update(peers.SETTINGS)
    logging.disable(logging.WARNING)
    federated(drawn(2000), "glm")  # so that no import is timed
    print(HEAD)
    for name, rows in (("glm", most), ("cox", most // 10)):
        frame = drawn(rows)
        (ours, result), (theirs, figures) = federated(frame, name), pooled(frame, name)
        tenth = federated(frame[: rows // 10], name)[0]
        own = [result["coefficients"][term][key] for key in ("estimate", "se") for term in TERMS]
        apart = max(abs(one - other) for one, other in zip(own, figures, strict=True))
        what = f"{name}, {rows:,} rows: {result['exchanges']} exchanges, figures within {apart:.0e}"
        print(costlier(what, ours, "statsmodels", theirs, 1), flush=True)
        print(costlier(f"{name}, ten times the rows", ours, "a tenth", tenth, 12), flush=True)


if __name__ == "__main__":
    main()
