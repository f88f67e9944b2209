"""Each attack succeeds where its protection is missing, and its control stays near nothing."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.datasets import load_diabetes
from support.audits import UNGUARDED, attacked, cancer, dealt, job_on

from unskew.audit.attacks import subtraction
from unskew.audit.membership import membership
from unskew.audit.observations import at_server
from unskew.audit.run import views_of
from unskew.reports.audit_result import Untried
from unskew.strategies.rounds.summed import Step
from unskew.trees import spread, sums

TREES = {"model": {"name": "trees"}}


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """Of masked steps on 60 patients, three of whom have a rare allergy."""
    frame = cancer(75).with_columns(allergy=pl.Series(["none", "pollen"] * 36 + ["latex"] * 3))
    keys = {"data": {"categorical": ["allergy"]}, "rounds": 8, **UNGUARDED}
    return views_of(job_on(tmp_path_factory.mktemp("job"), dealt(frame), **keys), effort=0.04)


def test_matching_rebuilds_most_rows_from_masked_sums_at_the_server_and_at_a_site(views):
    found = attacked(views, "gradient_matching").views
    assert all(count.rebuilt > 0.8 * count.rows and count.by_chance == 0 for count in found.values())
    assert found["site"].rows == found["server"].rows - max(
        len(own.train) for own in views["site"].run.rows.values()
    )


@pytest.mark.slow
def test_matching_rebuilds_nothing_from_sums_that_hold_no_rows(views):
    """So the help that it is given does not do its work for it."""
    run, noise = views["server"].run, torch.Generator().manual_seed(0)
    blank = [
        replace(
            one,
            part=replace(
                one.part, vector=one.part.vector.std() * torch.randn(one.part.vector.shape, generator=noise)
            ),
        )
        for one in run.final.sent
    ]
    view = replace(views["server"], run=replace(run, traces=[replace(run.final, sent=blank)]), effort=0.02)
    assert attacked({"server": view}, "gradient_matching").rebuilt == 0


def test_subtracting_two_runs_gives_each_person_who_was_left_out(views):
    found = attacked(views, "subtraction")
    assert (found.rebuilt, found.by_chance) == (found.rows, 0) and found.leaks


def test_an_attack_that_does_not_apply_says_so(views):
    assert isinstance(found := attacked(views, "histograms"), Untried) and "No trees" in found.why


def test_a_category_of_three_people_is_found_in_what_an_unguarded_run_stores(views):
    found = attacked(views, "stored_files").views["server"]
    assert 1 <= found.rebuilt <= 3 and found.by_chance == 0 and found.leaks


def test_a_cell_is_found_however_it_is_spelt_but_not_inside_another_word(tmp_path, views):
    def found(text):
        run = replace(views["server"].run, texts={None: text})
        return attacked({"server": replace(views["server"], run=run)}, "stored_files")

    assert found(b'{"categories": ["none", "LaTeX"]}').leaks
    assert found(b'"latexes", "pollen", latex').rebuilt == 0


def test_what_is_recorded_is_what_the_server_opened(tmp_path, monkeypatch):
    opened, read = [], Step.read
    monkeypatch.setattr(
        Step, "read", lambda self, total, at: opened.append(total.values[:-1].copy()) or read(self, total, at)
    )
    run = views_of(job_on(tmp_path, dealt(cancer(75)), rounds=3))["server"].run
    ours, theirs = (
        torch.stack([one.vector for one in at_server(run.final.sent)]),
        torch.tensor(np.array(opened)),
    )
    assert ours.shape == theirs.shape and (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.parametrize("method", ["stratify", pytest.param("wola", marks=pytest.mark.slow)])
def test_division_reads_single_updates(tmp_path, method):
    job = job_on(tmp_path, dealt(cancer(75)), method=method, passes=4, train={"batch_size": 6}, **UNGUARDED)
    found = attacked(views_of(job, effort=0.1), "division")
    assert found.view == "server" and found.rebuilt > 0.8 * found.rows and found.leaks


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedavg", "fedcm"])
def test_matching_sees_through_local_steps_and_masks(tmp_path, method):
    privacy = {"secure_aggregation": True, "guard": False}
    job = job_on(tmp_path, dealt(cancer(125)), method=method, privacy=privacy)
    assert attacked(views_of(job, effort=0.1), "gradient_matching").views["server"].rebuilt > 70


@pytest.mark.slow
def test_matching_rebuilds_more_of_the_whole_table_than_the_first_attack_on_it_did(tmp_path):
    views = views_of(job_on(tmp_path, dealt(cancer(), 4), **UNGUARDED))
    assert attacked({"server": views["server"]}, "gradient_matching").rebuilt > 400


@pytest.mark.slow
def test_a_rare_input_gives_its_holders_away(tmp_path):
    frame = cancer().with_columns(load=pl.Series([7.0, 3.0, 9.0, 4.0, 8.0, 5.0] + [0.0] * 563))
    views = views_of(job_on(tmp_path, dealt(frame), data={"holdout": 0.05}, **UNGUARDED), effort=0.5)
    found = attacked({"server": views["server"]}, "rare_inputs")
    assert found.rebuilt >= 3 and found.by_chance == 0


def test_exact_gradients_in_small_nodes_give_rows_away(tmp_path, monkeypatch):
    for module, name, value in [
        (sums, "LEVELS", 2**12),
        (sums, "SAMPLED", 1),
        (spread, "LEAST_IN_NODE", 1),
        (spread, "CROWD", 0),
    ]:
        monkeypatch.setattr(module, name, value)
    x, y = load_diabetes(return_X_y=True)
    data, loop = {"task": "regression", "label": "label"}, {"name": "boosting", "patience": 0}
    frames = dealt(pl.DataFrame(x).with_columns(label=y))
    job = job_on(tmp_path, frames, data, rounds=15, method={"loop": loop}, **TREES, **UNGUARDED)
    found = attacked(views_of(job), "histograms")
    assert found.excess > 0.1 and found.leaks and "no histogram" in found.not_tried["site"]


@pytest.mark.slow
def test_a_model_that_learns_coin_tosses_shows_who_took_part(tmp_path):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(rng.normal(size=(300, 30))).with_columns(label=rng.integers(0, 2, 300))
    test = membership(views_of(job_on(tmp_path, dealt(frame), rounds=100, **UNGUARDED))["server"])
    assert test.auc > 0.75 and 0.5 < test.by_chance < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("way", ["_roots", "_counts"])
def test_only_unguarded_trees_give_away_the_person_between_two_runs(tmp_path, monkeypatch, way, guard):
    monkeypatch.setattr(subtraction.Subtraction, "ways", (getattr(subtraction, way),))
    x = np.random.default_rng(0).integers(0, 5, (600, 12))
    frames = dealt(pl.DataFrame(x, orient="row").with_columns(label=x[:, 0] > 2))
    views = views_of(job_on(tmp_path, frames, rounds=3, **TREES, privacy={"guard": guard}), effort=0.1)
    found = attacked({"server": views["server"]}, "subtraction")
    assert found.leaks != guard and found.by_chance == 0
