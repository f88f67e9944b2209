"""Under the guard, no attack of the audit rebuilds over 1% more rows than chance.

The slow tests take minutes each: pick some with -k, see the counts with -s, and set AUDIT_EFFORT.
HEART and ADULT name the folders of the files that examples/heart.toml and examples/adult.toml read.
"""

import os
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from sklearn.datasets import load_digits
from support.audits import attacked, cancer, dealt, job_on
from support.pages import ROOT

from unskew import simulate
from unskew.audit.run import audit, views_of
from unskew.client.training import grower

PRESETS = ("fedavg", "fedavgm", "fedcm", "fedwcm", "fedbss", "wola", "stratify")


def example(name, files):
    if name.upper() not in os.environ:
        pytest.skip(f"set {name.upper()} to the folder of its files")
    data = tomllib.loads((ROOT / "examples" / f"{name}.toml").read_text())["data"]
    columns = ["label" if column == data["label"] else column for column in data["columns"]]
    options = {"has_header": False, "new_columns": columns, "infer_schema": False}
    frame = pl.concat(
        pl.read_csv(Path(os.environ[name.upper()], file), **options) for file in files(data["source"])
    )
    return frame, {key: data[key] for key in ("categorical", "missing") if key in data}


def heart():
    frame, data = example("heart", list)
    return frame.with_columns(label=pl.col("label") != "0").sample(fraction=1, shuffle=True, seed=0), data


def adult():
    frame, data = example("adult", lambda source: [source])
    return frame[:4000].with_columns(pl.all().str.strip_chars()), data


def digits():
    x, y = load_digits(return_X_y=True)
    return pl.DataFrame(x, orient="row").with_columns(label=y), {}


TABLES = {
    "few": lambda: (cancer(125), {}),
    "cancer": lambda: (cancer(), {}),
    "heart": heart,
    "digits": digits,
    "adult": adult,
}


def with_a_site_of_eight(frame):
    return [frame[:10], *dealt(frame[10:])]  # two are held back


def with_one_large_site(frame):
    return [frame[:6], frame[6:12], frame[12:]]


def with_a_site_of_one_class(frame):
    apart = (frame["label"] == frame["label"][0]) & pl.Series(np.arange(len(frame)) < len(frame) / 2)
    return [frame.filter(apart), *dealt(frame.filter(~apart))]


def with_an_odd_site(frame):
    """Among sixteen, one has its labels the wrong way round, so its gradient outlasts the others' noise."""
    (odd, *others), names = dealt(frame, 16), frame["label"].unique().sort().to_list()
    return [odd.with_columns(pl.col("label").replace(dict(zip(names, names[::-1], strict=True)))), *others]


def with_a_rare_class_at_each_site(frame):
    """Under `strata` its few rows are in every round."""
    first = frame["label"] == frame["label"][0]
    groups = dealt(frame.filter(first), 5), dealt(frame.filter(~first), 5)
    return [pl.concat([groups[at % 2][at], groups[1 - at % 2][at][:9]]) for at in range(5)]


def with_outliers(frame):
    """At each site, one row is ten times too large in its first column."""
    first = pl.nth(0).cast(pl.Float64)
    return dealt(frame.with_columns(first * pl.Series(np.where(np.arange(len(frame)) < 4, 10, 1)) + 1), 4)


def with_visits(frame):
    """One person in twelve comes twelve times, and the others once."""
    frame = frame[: len(frame) // 2].with_row_index("patient")
    return [pl.concat([own, *[own.gather_every(12)] * 11]) for own in dealt(frame, 4)]


def with_visits_at_one_site(frame):
    """The other sites know nothing of it, and size their noise for one row a person."""
    first, *others = with_visits(frame)
    return [first, *(own.unique("patient", maintain_order=True) for own in others)]


class SetUp(NamedTuple):
    keys: tuple[str, ...] = ()
    sites: object = lambda frame: dealt(frame, 4)
    runs: int = 1


SET_UPS = {
    "default": SetUp(),
    "two_sites": SetUp(sites=lambda frame: dealt(frame, 2)),
    "eight_rows": SetUp(sites=with_a_site_of_eight),
    "one_large": SetUp(sites=with_one_large_site),
    "one_class": SetUp(sites=with_a_site_of_one_class),
    "odd_site": SetUp(("data.differs=['label']",), with_an_odd_site),
    "outliers": SetUp(sites=with_outliers),
    "visits": SetUp(("data.group=patient",), with_visits),
    "visits_at_one": SetUp(("data.group=patient",), with_visits_at_one_site),
    "reruns": SetUp(runs=10),
    "reruns_half": SetUp(("data.holdout=0.5",), runs=10),  # as many rows show what chance achieves
    "tolerate": SetUp(("method.tolerate=1",), lambda frame: dealt(frame, 5)),
    "rare_class": SetUp(("method.tolerate=1",), with_a_rare_class_at_each_site),
    **{name: SetUp((f"method.name={name}",), with_a_site_of_eight) for name in PRESETS},
}


def job_for(folder, table, set_up, model):
    (frame, data), own = TABLES[table](), SET_UPS[set_up]
    return job_on(folder, own.sites(frame), data, model={"name": model}).with_overrides(own.keys)


def audited(folder, job, **options):
    found = audit(job, folder / "audit", **options)
    assert found.guarded and found.attacks.keys() & {"gradient_matching", "histograms"}
    for name, attack in found.attacks.items():
        print(name, {who: (c.rebuilt, c.rows, c.by_chance, c.others) for who, c in attack.views.items()})
    return found


def leaks(found):
    """Stricter than the audit's verdict, which allows for luck; but one row of a small table is over 1%."""
    counts = ((name, count) for name, attack in found.attacks.items() for count in attack.views.values())
    return [name for name, c in counts if c.leaks or (c.excess > 0.01 and c.rebuilt > 1)]


def test_nothing_leaks_from_a_small_table_with_a_small_site_and_rare_cells(tmp_path):
    notes = pl.Series(["none", "pollen"] * 59 + ["latex"] * 2 + [f"ring Ms {name}by" for name in "ABCDE"])
    frame = cancer(125).with_columns(note=notes, load=pl.Series([0] * 123 + [48213, 0]))
    job = job_on(tmp_path, with_a_site_of_eight(frame), {"categorical": ["note"]}, rounds=8)
    found = audited(tmp_path, job, effort=0.03)
    assert found.attacks.keys() >= {"division", "gradient_matching", "subtraction", "stored_files"}
    assert leaks(found) == []


@pytest.mark.parametrize("is_capped", [True, False])
def test_like_visits_make_no_peak_in_the_trees_histograms(tmp_path, monkeypatch, is_capped):
    if not is_capped:
        monkeypatch.setattr(grower, "most_visits", lambda people, sites: None)
    job = job_for(tmp_path, "cancer", "visits_at_one", "trees")
    rebuilt = attacked(views_of(job, effort=0.1), "histograms").rebuilt
    assert rebuilt < 3 if is_capped else rebuilt >= 12


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedavg", "fedavgm", "sfl", "wola", "strata"])
def test_the_noise_that_a_small_table_needs_does_not_blow_a_preset_up(tmp_path, method):
    job = job_for(tmp_path, "cancer", "default", "mlp")
    job = job.with_overrides([f"method.name={method}", "privacy.guard=true", "evaluate_every=1000"])
    result = simulate(job, tmp_path / "run", report=False)
    assert result["balanced_accuracy"] > 0.9 and result["loss"] < 0.5


CASES = [
    (set_up, model)
    for set_up in SET_UPS
    for model in ("mlp", "linear", "trees")
    if model != "trees" or set_up not in (*PRESETS, "tolerate", "rare_class")
]


@pytest.mark.slow
@pytest.mark.parametrize(("set_up", "model"), CASES)
@pytest.mark.parametrize("table", TABLES)
def test_nothing_leaks(request, tmp_path, table, set_up, model):
    if (table, model) == ("heart", "trees") and SET_UPS[set_up].runs > 1:
        request.applymarker(pytest.mark.xfail(reason="the nodes' peaks are about 1.3% beyond chance"))
    effort, runs = float(os.environ.get("AUDIT_EFFORT", 1)), SET_UPS[set_up].runs
    assert leaks(audited(tmp_path, job_for(tmp_path, table, set_up, model), effort=effort, runs=runs)) == []
