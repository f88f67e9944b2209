"""Accuracy against ε, with nothing declared and every charge paid. It draws docs/images/epsilon.png.

    python benchmarks/private_accuracy.py ADULT_FOLDER [--only mlp:3,adult:1] [--out runs/private]

ADULT_FOLDER holds adult.data and adult.test from the UCI repository. Finished runs in --out are reused.
"""

import argparse
import logging
from pathlib import Path
from statistics import mean

from unskew import Job, simulate

PLOT = Path(__file__).parents[1] / "docs" / "images" / "epsilon.png"
COLUMNS = (
    "age workclass fnlwgt education education-num marital-status occupation relationship race sex"
    " capital-gain capital-loss hours-per-week native-country income"
)
EPSILONS = {"mlp": (0.3, 1, 3), "scattering": (3,), "adult": (0.3, 1, 3, 8)}
THREE_SEEDS = {"mlp": 3, "scattering": 3, "adult": 1}  # at this ε; the other points have one seed


def job_of(case: str, adult: Path, out: Path) -> Job:
    if case != "adult":
        sites = {"sites": 10, "split": "classes", "classes_per_site": 1}
        return Job.from_table(
            {"data": {"source": "fashion-mnist"}, "model": {"name": case}, "simulation": sites}
        )
    rows = (
        (adult / "adult.test").read_text().splitlines()[1:]
    )  # it has a comment, and a stop after each label
    (test := out / "adult-test.csv").write_text("\n".join(row.removesuffix(".") for row in rows))
    data = {
        "source": str(adult / "adult.data"),
        "test": str(test),
        "columns": COLUMNS.split(),
        "label": "income",
    }
    return Job.from_table({"data": data, "simulation": {"sites": 5, "split": "dirichlet", "alpha": 0.5}})


def scores(case: str, epsilon: float, adult: Path, out: Path) -> list[float]:
    found = []
    for seed in range(3 if THREE_SEEDS[case] == epsilon else 1):
        keys = [f"seed={seed}", f"privacy.epsilon={epsilon}", "privacy.delta=1e-5", "evaluate_every=1000"]
        job = job_of(case, adult, out).with_overrides(keys)
        result = simulate(job, out / f"{case}-{epsilon:g}-{seed}", report=False)
        found.append(result["auc" if case == "adult" else "accuracy"])
    spent, sent = result["privacy"], (result["bytes_up"] + result["bytes_down"]) / 1e6
    seeds = ", ".join(f"{score:.4f}" for score in found)
    row = [case, epsilon, f"{mean(found):.4f}", seeds, spent["steps"], spent["noise"], f"{sent:,.0f}"]
    print("|", " | ".join(map(str, row)), "|", flush=True)
    return found


def draw(found: dict[str, list[float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 3), 120, layout="constrained")
    images, table = figure.subplots(1, 2)
    for case, own in found.items():
        axes = table if case == "adult" else images
        axes.plot(EPSILONS[case], own, "o-", label="mlp" if case == "adult" else case)
        axes.set(xscale="log", xlabel="ε", xticks=EPSILONS["adult"], xticklabels=EPSILONS["adult"])
        axes.minorticks_off()
        axes.grid(True, alpha=0.3)
        axes.legend(loc="lower right")
    images.set(title="Fashion-MNIST, ten sites of one class", ylabel="Test accuracy")
    table.set(title="Adult, five skewed sites", ylabel="Test AUC")
    figure.savefig(PLOT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("adult", type=Path)
    parser.add_argument("--only", help="some points, as CASE:EPSILON; nothing is drawn")
    parser.add_argument("--out", type=Path, default=Path("runs/private"))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    print("| Case | ε | Mean | Seeds | Steps | Noise | MB |\n|---|---|---|---|---|---|---|")
    if given.only:
        for case, _, epsilon in (point.partition(":") for point in given.only.split(",")):
            scores(case, float(epsilon), given.adult, given.out)
    else:
        draw({c: [mean(scores(c, e, given.adult, given.out)) for e in own] for c, own in EPSILONS.items()})


if __name__ == "__main__":
    main()
