"""The private census and scores: how far one row can move what a site releases, and what they still tell."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from support.private_runs import staged, table_job

from unskew import Job, simulate
from unskew.data.read import read_data
from unskew.data.targets.multi_label import Flags
from unskew.data.targets.regression import Quantity
from unskew.dp import sums, units
from unskew.dp.budget import Guarantee
from unskew.dp.noise import GRAIN, step_value
from unskew.dp.releases import Releases
from unskew.errors import InputError
from unskew.job.sections import Privacy
from unskew.protos.requests import Kind
from unskew.queries import ClippedStep, NoisyScores
from unskew.secagg.coordinator import SumFailed
from unskew.secagg.secret import Secret
from unskew.tasks.classification import Classification
from unskew.tasks.multi_label import MultiLabel
from unskew.tasks.regression import Regression

ODD = (1e15, "-9,999.5", "Mr Smith's room", "p-odd", "rare disease")


def test_the_schema_is_near_the_truth_and_none_of_its_numbers_is_exact(tmp_path):
    with staged(table_job(tmp_path, "data.holdout=0", rows=1000)) as scene:
        schema = scene.run.schema
    raw = [read_data(str(tmp_path / f"s{n}.csv"), scene.run.job.data) for n in range(3)]
    counts = [sum(part.class_counts()[name] for part in raw) for name in schema.classes]
    assert schema.classes == ("well", "ill") and 0 < abs(np.subtract(schema.counts, counts)).max() < 60
    age, dose, ward = schema.columns
    for column in age, dose:
        values = np.concatenate([part.numbers(column.name) for part in raw])
        assert 1e-4 < abs(column.mean - values.mean()) < 0.1 * values.std()
        assert column.std == pytest.approx(values.std(), rel=0.15)
    assert ward.categories == ("east", "west") and list(schema.left_out) == ["patient"]


def test_one_odd_row_moves_each_release_by_at_most_one_and_its_names_stay_at_home(tmp_path):
    scenes = []
    for name, extra in ("without", []), ("with", [ODD]):
        with staged(
            table_job(tmp_path / name, "data.holdout=0", "privacy.epsilon=300", extra=extra)
        ) as scene:
            scenes.append(scene)
    without, with_it = scenes
    promise = with_it.run.job.guarantee
    moved = with_it.released["s0", "ranges"] - without.released["s0", "ranges"]
    assert 0.9 < np.linalg.norm(moved) * step_value(promise.noise("ranges"), 2) < 1.15
    assert with_it.run.schema.classes == ("well", "ill") and not with_it.run.accounts.rejected
    assert with_it.run.schema.columns[0].mean == pytest.approx(without.run.schema.columns[0].mean, abs=0.5)
    tally = with_it.sites["s1"].tallies()["layout"]
    assert tally.vocabulary and not [word for word in tally.vocabulary if "Smith" in word or "rare" in word]


@pytest.mark.parametrize("columns", [1, 7])
def test_no_row_adds_more_than_one_to_any_sum(columns):
    rng = np.random.default_rng(0)
    rows = rng.choice([0, 1, -3, 2.5, 1e18, -1e18, 1e-30, np.nan], (200, 1, columns))
    lengths = [
        np.linalg.norm(part)
        for row in rows
        for part in (sums.magnitudes(row), sums.moments(row, [(0, 5)] * columns))
    ]
    logits = torch.tensor(rng.choice([0, 1, -1e30, 1e30, np.nan, np.inf], (200, 1, 1 + columns)))
    flags = torch.tensor(rng.choice([0, 1, np.nan], (1, 1 + columns)))
    labels = Flags(
        labels=[*"abcdefgh"][: 1 + columns], positives=[1] * (1 + columns), known=[9] * (1 + columns)
    )
    for task, y in (
        (Classification([*"abcdefgh"][: 1 + columns]), torch.tensor([1])),
        (Regression(Quantity(mean=0, std=1)), torch.tensor([[-1e9]])),
        (MultiLabel(labels), flags),
    ):
        lengths += [np.linalg.norm(task.bounded_tally().tally(row[:, : task.width], y)) for row in logits]
    assert 0.99 < max(lengths) <= 1 + 1e-12


def test_a_name_that_one_unit_holds_passes_as_seldom_as_delta_allows():
    promise, passed = Guarantee(8, 0.1), 0
    for secret in range(20):
        door = Releases(promise, {}, bytes([secret]))
        names = door.names(
            "classes", ["common", *map(str, range(1000))], lambda _: np.r_[100, np.ones(1000)], 1
        )
        assert "common" in names
        passed += len(names) - 1
    assert 0.003 < passed / 20_000 <= 0.011


def test_the_census_has_its_noise_and_is_not_taken_again_with_another_roster(tmp_path):
    with staged(table_job(tmp_path, sites=4)) as scene:
        empty_bins = scene.released["s0", "ranges"].reshape(-1, sums.BINS)[:, :40]
        assert empty_bins.std() == pytest.approx(GRAIN, rel=0.2)
        first = scene.released["s0", "counts"]
        scene.run.federation.sums.encrypted_sum("census/totals", scene.sites)
        assert (scene.released["s0", "counts"] == first).all()
        site = scene.sites["s0"]
        for key in [key for key in site.store if key.startswith("sum-settled")][1:]:
            for each in scene.sites.values():  # as if the first total had never been opened
                del each.store[key]
        with pytest.raises(SumFailed):
            scene.run.federation.sums.encrypted_sum("census/totals", ["s0", "s1", "s2"])
        assert "no room" in scene.run.accounts.explain()


def test_what_a_job_declares_is_not_charged(tmp_path):
    declared = [
        "data.classes=['ill', 'well']",
        "data.bounds={age=[0, 110], dose=[-5, 15]}",
        "data.ignore=ward",
    ]
    spent = [
        simulate(table_job(tmp_path, *keys), tmp_path / str(len(keys)), report=False)["privacy"]
        for keys in ([], declared)
    ]
    assert list(spent[1]["census_noise"]) == ["counts", "moments"] and len(spent[0]["census_noise"]) == 5
    assert spent[1]["noise"] < spent[0]["noise"]


def test_no_reply_has_a_size_a_score_or_anything_else_beside_the_sums(tmp_path):
    with staged(table_job(tmp_path, "method.name=summed", "evaluate_every=1")) as scene:
        scene.run.train(lambda line: None)
        result = scene.run.finish()
    fields = {
        (request.kind, key) for _, request, reply in scene.heard for key, value in reply if value is not None
    }
    assert fields == {
        (Kind.SUM, "body"),
        (Kind.TOTALS, "schema_"),
        (ClippedStep.kind, "contribution"),
        (ClippedStep.kind, "charged"),
        (NoisyScores.kind, "contribution"),
        (NoisyScores.kind, "charged"),
    }
    held = sum(len(site.held) for site in scene.sites.values())
    assert result["site_accuracy"] == {} and abs(result["rows"] - held) < 30
    assert scene.released["s0", "scores"].min() < 0
    assert sum(request.kind == NoisyScores.kind for _, request, _ in scene.heard) == 3


@pytest.mark.parametrize("keys", [["data.group=false"], ["data.group=patient"]])
def test_a_row_is_held_back_by_a_coin_of_its_own_whatever_its_class(tmp_path, keys):
    job = table_job(tmp_path, *keys, sites=1, rows=60, extra=[ODD])
    raw, sizes, odd = read_data(str(tmp_path / "s0.csv"), job.data), [], 0
    grouped = bool(job.data.group)
    for turn in range(150):
        train, held = units.split(raw, 0.2, Secret(bytes([turn])))
        assert sorted([*train.lines, *held.lines]) == raw.lines.tolist()
        assert not grouped or not set(train.column("patient")) & set(held.column("patient"))
        sizes.append(len(held))
        odd += "rare disease" in held.class_counts()
    assert np.var(sizes) == pytest.approx(61 * 0.16 * (3 if grouped else 1), rel=0.35) and 15 < odd < 45


def test_a_cell_is_read_the_same_whatever_stands_in_its_column(tmp_path):
    job, cells = table_job(tmp_path, sites=1), ["1,234", "2.5", "$7", "NA", "5 kg"]

    def values(others):
        rows = "".join(f'"{cell}",{n % 2}\n' for n, cell in enumerate(cells + others))
        (tmp_path / "a.csv").write_text(f"x,outcome\n{rows}")
        raw = read_data(str(tmp_path / "a.csv"), job.data)
        return units.split(raw, 0, Secret(b""))[0].stored.values["x"][:5]

    for others in [], ["3 kg"] * 50, ["word"] * 50:
        np.testing.assert_array_equal(values(others), [1234, 2.5, 7, np.nan, np.inf])


@pytest.mark.parametrize("classes", [2, 4])
def test_without_noise_the_scores_are_the_usual_ones(classes):
    torch.manual_seed(0)
    labels, task = torch.randint(classes, (5000,)), Classification([*"abcd"][:classes])
    logits = torch.randn(5000, classes).double() + torch.eye(classes)[labels]
    tallier = task.bounded_tally()
    ours, usual = (
        tallier.scores(tallier.tally(logits, labels), 0),
        task.scores(task.tally_batch(logits, labels)),
    )
    for key in ours.keys() - {"confusion"}:
        assert ours[key] == pytest.approx(usual[key], abs=0.004), key
    assert classes > 2 or ours["confusion"] == usual["confusion"]


@pytest.mark.parametrize(
    ("keys", "score", "reach"),
    [
        (["data.task=regression", "data.label=dose"], "rmse", 0.1),
        pytest.param(
            ["data.task=regression", "data.label=dose", "data.bounds={dose=[-2, 10]}"],
            "r2",
            0.1,
            marks=pytest.mark.slow,
        ),
        pytest.param(["data.label=['old', 'high']"], "micro_f1", 0.05, marks=pytest.mark.slow),
    ],
)
def test_other_tasks_score_about_as_they_do_without_noise(tmp_path, keys, score, reach):
    job = table_job(tmp_path, *keys, "rounds=30", rows=1500)
    for path in tmp_path.glob("*.csv") if score == "micro_f1" else ():
        flags = {"old": pl.col("age") > 60, "high": pl.col("dose") > 4}
        pl.read_csv(path).with_columns(**{k: flag.cast(int) for k, flag in flags.items()}).write_csv(path)
    noisy = simulate(job, tmp_path / "noisy", report=score == "rmse")
    plain = simulate(job.model_copy(update={"privacy": Privacy()}), tmp_path / "plain", report=False)
    assert (
        noisy[score] == pytest.approx(plain[score], abs=reach)
        and "moments" in noisy["privacy"]["census_noise"]
    )


def test_a_blind_server_gets_no_name(tmp_path):
    simulate(table_job(tmp_path, "privacy.blind_server=true"), tmp_path / "run", report=False)
    card = (tmp_path / "run" / "model.json").read_text()
    assert json.loads(card)["schema"]["is_blind"] and not {"well", "east"} & set(card.split('"'))


def test_too_little_data_is_told_what_to_declare(tmp_path):
    with pytest.raises(InputError, match=r"too small for privacy\.epsilon.*data\.classes"):
        simulate(table_job(tmp_path, "privacy.epsilon=0.2", rows=50), tmp_path / "run")


def test_the_server_does_not_hear_which_fault_a_file_has(tmp_path):
    with staged(table_job(tmp_path)) as scene:
        site = scene.sites["s0"]
    (tmp_path / "bad.csv").write_text("age,outcome\n1,\n2,\n")
    del site.rows
    site._load = lambda job: read_data(str(tmp_path / "bad.csv"), job.data)
    with pytest.raises(InputError, match="is empty") as caught:
        site.handle(Kind.HELLO, scene.heard[0][1].payload())
    assert "does not fit the job" in caught.value.public


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_a_class_that_is_thin_at_every_site_is_judged_by_all_of_them(tmp_path, seed):
    x, y = np.random.default_rng(0).normal(size=(480, 2)), np.arange(480) % 10
    table = {"seed": seed, "model": {"name": "linear"}, "privacy": {"epsilon": 3}}
    for name in "abc":
        np.savez(tmp_path / f"{name}.npz", x=x, y=y)
    data = {"source": [f"{name}.npz" for name in "abc"], "holdout": 0.0}
    with staged(Job.from_table(table | {"data": data}, tmp_path)) as scene:
        assert scene.run.schema.classes == tuple("0123456789")
