"""The laws that every task keeps."""

import numpy as np
import pytest
import torch
from support.task_tables import KEYS, table_for

from unskew.census.stages import plain_schema
from unskew.data.memory import from_memory
from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.tasks import task_of


@pytest.fixture(scope="module", params=KEYS)
def case(request):
    spec = DataSpec(**KEYS[request.param])
    raw = from_memory(table_for(request.param), spec, labelled=True)
    schema = plain_schema([raw], spec)
    task, y = task_of(schema), schema.encode(raw).y
    outputs = torch.from_numpy(np.random.default_rng(0).normal(0, 0.5, (len(y), task.width)))
    return task, outputs, y, raw, spec


def test_slope_and_curvature_are_the_derivatives_of_the_rows_losses(case):
    task, outputs, y, *_ = case
    loss, leaf = task.loss(), outputs.clone().requires_grad_()
    (slope,) = torch.autograd.grad(loss.rows(leaf, y).sum(), leaf, create_graph=True)
    torch.testing.assert_close(loss.slope(outputs, y, 4), slope.detach() / 4)
    (second,) = torch.autograd.grad(slope[:, 0].sum(), leaf)
    curved = second[:, 0] > 0  # survival's loss turns linear far out
    assert curved.float().mean() > 0.9
    torch.testing.assert_close(loss.curvature(outputs, y)[curved, 0], second[curved, 0])


def test_the_trivial_predictor_is_the_best_constant(case):
    task, outputs, y, *_ = case
    slope = task.loss().slope(task.start().expand_as(outputs), y, len(y)).sum(0)
    assert slope.abs().max() < 2e-3


def test_tallies_of_any_parts_add_up_to_the_whole(case):
    task, outputs, y, *_ = case
    parts = [
        task.tally_batch(outputs[rows], y[rows]) for rows in torch.arange(len(y)).tensor_split([0, 1, 99])
    ]
    whole = task.tally_batch(outputs, y)
    assert (sum(parts) == whole).all() and whole.min() >= 0 and len(whole) == task.tally_length


def test_the_census_is_the_same_for_any_split(case):
    *_, raw, spec = case
    order = np.argsort(raw.targets.codes if spec.has_classes else raw.target_values[:, 0])
    split = plain_schema([raw.take(rows) for rows in np.array_split(order, 4)], spec)
    whole = plain_schema([raw], spec)
    assert Schema.from_json(split.to_json()) == split and split.counts == whole.counts
    for key, value in whole.target:
        assert getattr(split.target, key) == pytest.approx(value)


def test_lost_outputs_no_rows_and_lies_still_give_scores(case):
    import json

    from unskew.tasks.study import Study

    task, outputs, y, raw, spec = case
    outputs = outputs.index_fill(0, torch.tensor([0]), torch.nan)
    assert task.scores(task.tally_batch(outputs, y))["non_finite"] == 1
    rng, schema = np.random.default_rng(0), plain_schema([raw], spec).blinded()
    for most in (1, 2, 2**62):
        tally = rng.integers(0, most, task.tally_length + 4)
        scores = task.scores(tally[:-4]) | {"scored_on": "lies"}
        json.dumps([scores, Study.of(schema, scores, tally).model_dump()], allow_nan=False)
