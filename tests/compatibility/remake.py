"""Have 0.1.0, taken from git's history, write the folder `stored` again.

    python tests/compatibility/remake.py

A run's identity holds the absolute path of its data, so these runs are served, or simulated on `digits`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.releases import SITES, STORED, Deployment, Version, unpack_release, write_data

DIGITS = {"data": {"source": "digits"}, "model": {"name": "linear"}, "simulation": {"sites": 3, "alpha": 0.5}}
UNFINISHED = {
    "auto": DIGITS | {"passes": 1, "privacy": {"secure_aggregation": False}},
    "scaffold": DIGITS | {"rounds": 5, "method": "scaffold"},
    "masked": DIGITS | {"rounds": 5, "method": "fedavgm", "privacy": {"secure_aggregation": True}},
}
COMPARED = 'passes = 1\n[data]\nsource = "digits"\n[model]\nname = "linear"\n[simulation]\nsites = 3\n'

PRESETS = """auto fedavg fedavgm fedadam fedyogi fedprox scaffold fednova fedexp fedlc fedrs fedcm fedwcm
    fedwcm-x fedbss heavy-ball wola sfl stratify stratify-relay strata pooled alone"""
RULES = "median trimmed-mean geometric-median krum multi-krum centered-clipping bulyan mda caf vetted"
ATTACKS = "sign-flip alie foe alie-tuned foe-tuned mimic label-flip gaussian nan inf huge"
COLUMNS = {"label": "é", "ignore": ["id"], "missing": {"*": [-9]}, "relabel": {"*": "yes", "0": "no"}}
JOBS = [
    {},
    *({"method": name} for name in PRESETS.split()),
    *({"method": {"name": "fedavg", "tolerate": 1, "rule": name}} for name in RULES.split()),
    *({"simulation": {"attackers": 1, "attack": name}} for name in ATTACKS.split()),
    {"method": {"name": "wola", "tolerate": 2, "pre": ["nnm", "bucketing", "clip", "arc", "foundation"]}},
    {"method": {"name": "fedadam", "optimizer": {"lr": 0.1}, "objective": "balanced", "refit": True}},
    {"method": {"tolerate": 1}},
    {"method": {"refit": False, "max_bytes": 1e9}},
    {"method": {"corrections": "proximal"}},
    {"method": {"optimizer": "adam"}},
    {"train": {"lr": 0.05, "compression": "int8", "sites_per_round": 4}},
    {"privacy": {"secure_aggregation": True, "blind_server": True}},
    {"method": "fedavg", "privacy": {"secure_aggregation": False}, "federation": {"quorum": 3}},
    {"seed": 7, "rounds": 3, "evaluate_every": 1, "data": COLUMNS},
    {"passes": 2, "data": {"source": "cifar10", "augment": True}, "model": {"name": "cnn", "norm": "batch"}},
    {"method": "fedavg", "model": {"name": "resnet18", "weights": "pretrained", "freeze": "backbone"}},
    {"method": "fedavg", "model": {"name": "net:build"}},
]


def finished_runs(release, work):
    for name, suffix in (("table", ".csv"), ("images", "")):
        shutil.rmtree(work / "kits", ignore_errors=True)
        Deployment(work, release, suffix).run(release, [release] * len(SITES), f"{name}.toml", out=name)
        shutil.copytree(work / name, STORED / name)
        predictions = release.run(work, "predict", name, f"north{suffix}", "--proba")
        (STORED / f"{name}-predictions.csv").write_text(predictions)
        (STORED / f"{name}-scores.json").write_text(release.run(work, "evaluate", name, f"north{suffix}"))
    shutil.copytree(work / "table-north", STORED / "site", ignore=shutil.ignore_patterns("sum-attempt*"))


def simulations(release, work):
    (jobs := STORED / "unfinished.json").write_text(json.dumps(UNFINISHED, indent=1) + "\n")
    release.run(work, "train.py", jobs, STORED / "unfinished", 2)
    (work / "compared.toml").write_text(COMPARED)
    flags = ["--methods=fedavg,auto", "--seeds=1", "--no-pooled", "--no-alone", "--jobs=1"]
    release.run(work, "compare", "compared.toml", *flags, "--out", STORED / "comparison")
    (work / "jobs.json").write_text(json.dumps(JOBS))
    (STORED / "identities.jsonl").write_text(release.run(work, "identify.py", "jobs.json"))


def main(scratch):
    for name in ("release", "work", "logs"):
        (scratch / name).mkdir()
    if (source := unpack_release(scratch / "release")) is None:
        sys.exit("This clone lacks the release's commit; run `git fetch --unshallow`.")
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    release = Version(source, scratch / "logs")
    try:
        write_data(scratch / "work")
        finished_runs(release, scratch / "work")
        simulations(release, scratch / "work")
    finally:
        release.close()
    for name in (".lock", "report.html", "layout.bin", "totals.bin"):  # the last two are large ciphertexts
        for file in STORED.rglob(name):
            file.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
