"""Have a release, taken from git's history, write its folder in `stored`.

    python tests/compatibility/remake.py 0.2

A run's identity holds the absolute path of its data, so these runs are served, or simulated on `digits`.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import releases
from support.releases import SITES, Deployment, Version, until, write_data

NUMBER = sys.argv[1]
STORED = releases.STORED / NUMBER

DIGITS = {"data": {"source": "digits"}, "model": {"name": "linear"}, "simulation": {"sites": 3, "alpha": 0.5}}
UNFINISHED = {
    "auto": DIGITS | {"passes": 1, "privacy": {"secure_aggregation": False}},
    "scaffold": DIGITS | {"rounds": 5, "method": "scaffold"},
    "masked": DIGITS | {"rounds": 5, "method": "fedavgm", "privacy": {"secure_aggregation": True}},
}
SERVED = {"table": [], "images": []}
if NUMBER != "0.1":
    FEW = DIGITS | {"rounds": 5}
    UNFINISHED |= {
        "auto": FEW,
        "trees": FEW
        | {"model": {"name": "trees"}, "data": {"source": "digits", "relabel": {"*": "b", "0": "a"}}},
        "private": FEW | {"privacy": {"epsilon": 3}},
    }
    SERVED |= {
        "trees": ["method.name=auto", "model.name=trees"],
        "private": ["method.name=auto", "privacy.epsilon=50", "data.classes=['no','yes']"],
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
    for name, settings in SERVED.items():
        suffix, job = ("", "images.toml") if name == "images" else (".csv", "table.toml")
        shutil.rmtree(work / "kits", ignore_errors=True)
        Deployment(work, release, suffix).run(release, [release] * len(SITES), job, *settings, out=name)
        shutil.copytree(work / name, STORED / name)
        predictions = release.run(work, "predict", name, f"north{suffix}", "--proba")
        (STORED / f"{name}-predictions.csv").write_text(predictions)
        (STORED / f"{name}-scores.json").write_text(release.run(work, "evaluate", name, f"north{suffix}"))
    shutil.copytree(work / "table-north", STORED / "site", ignore=shutil.ignore_patterns("sum-attempt*"))


def standing(release, work):
    """A queue with a job that is done and one that waits, and all that a site keeps of them."""
    shutil.rmtree(work / "kits")
    deployment = Deployment(work, release)
    release.run(work, "enrol", "bob", "--out=bob")
    release.run(work, "provision", "--operators=ann,bob", "--sign=bob/request.pem", "--out=kits")
    (work / "policy.toml").write_text('ledger = "spent.json"\n')
    server = release.start(
        work, "serve", "--stay", "--kit=kits/server", f"--listen={deployment.address}", "--out=jobs"
    )
    server.says("Listening")
    flags = {"east": ["--policy=policy.toml"]}
    sites = [deployment.join(release, site, "jobs", "--stay", *flags.get(site, [])) for site in SITES]
    operator = ["--kit=kits/ann", f"--server={deployment.address}", f"--sites={','.join(SITES)}"]
    for serial, keys in enumerate([SERVED["private"], ["privacy.secure_aggregation=true"], ["seed=1"]], 1):
        release.run(work, "submit", "table.toml", *operator, *(f"--set={key}" for key in keys))
        for site in SITES:
            until(lambda: list((work / f"jobs-{site}" / "offers").glob(f"000{serial}*")))  # noqa: B023
            if serial < 3 or site == "east":
                release.run(work, "approve", serial, f"--out=jobs-{site}")
        if serial < 3:
            until(lambda: list((work / "jobs").glob(f"000{serial}*/result.json")))  # noqa: B023
    for process in (*sites, server):
        process.stop()
    shutil.copytree(work / "jobs" / "queue", STORED / "jobs" / "queue")
    for folder in work.glob("jobs-east/000*"):  # a run's folder can be deleted once it has ended
        shutil.rmtree(folder)
    shutil.copytree(work / "jobs-east", STORED / "jobs-east")
    for name in ("jobs/server.json", "spent.json", ".spent.json.count", "bob/request.pem", "kits/bob.grant"):
        shutil.copy(work / name, STORED / name.removeprefix("bob/").removeprefix("kits/"))


def simulations(release, work):
    (jobs := STORED / "unfinished.json").write_text(json.dumps(UNFINISHED, indent=1) + "\n")
    release.run(work, "train.py", jobs, STORED / "unfinished", 2)
    (work / "compared.toml").write_text(COMPARED)
    flags = ["--methods=fedavg,auto", "--seeds=1", "--no-pooled", "--no-alone", "--jobs=1"]
    release.run(work, "compare", "compared.toml", *flags, "--out", STORED / "comparison")
    (work / "jobs.json").write_text(json.dumps(JOBS))
    (STORED / "identities.jsonl").write_text(release.run(work, "identify.py", "jobs.json"))


def main(scratch):
    os.environ["LOGNAME"] = "east-operator"  # an approval names its user
    for name in ("release", "work", "logs"):
        (scratch / name).mkdir()
    if (source := releases.unpack_release(NUMBER, scratch / "release")) is None:
        sys.exit("This clone lacks the release's commit; run `git fetch --unshallow`.")
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    release = Version(source, scratch / "logs")
    try:
        write_data(scratch / "work")
        finished_runs(release, scratch / "work")
        simulations(release, scratch / "work")
        if NUMBER != "0.1":
            standing(release, scratch / "work")
    finally:
        release.close()
    for name in (".lock", "report.html", "layout.*", "totals.*", "held.kept", "previous.safetensors"):
        for file in STORED.rglob(name):
            file.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
