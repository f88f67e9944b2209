"""A user's torch Dataset: its groups, its augmentation, its lazy targets and its faults."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import unskew
from unskew.census.stages import local_schema
from unskew.data.holdout import hold_back
from unskew.data.read import read_data
from unskew.data.samples import Samples
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.models.build import build_model
from unskew.models.features import HeadModel, flat_model
from unskew.models.spec import ModelSpec

CODE = """
import random
import torch
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, Subset

class Rows(Dataset):
    reads = 0

    def __init__(self, noise=0.0, rows=120, first=0):
        self.noise, self.groups = noise, [f"patient {first + i // 4}" for i in range(rows)]

    def __len__(self):
        return len(self.groups)

    def __getitem__(self, i):
        return torch.tensor([i % 2 - 0.5, i / 120]) + self.noise * torch.randn(2), i % 2

class Masked(Rows):
    def __getitem__(self, i):
        Rows.reads += 1
        mask = torch.arange(4 + (i == 41)).view(1, -1) + i
        mask = mask.flip(1) if self.noise and random.random() < 0.5 else mask
        return mask[:, :4].float(), mask

class Huge(Rows):
    targets = [0, 1] * 60

    def __getitem__(self, i):
        return torch.zeros(1).expand(2**58 if i == 41 else 2).clone(), i % 2

class Lit(nn.Linear):
    def training_step(self, batch, index): ...

def wrapped(): return ConcatDataset([Subset(Rows(), range(0, 120, 2)), Rows(first=100)])
def augments(): return Rows(2.0)
def both(): return Rows(2.0), Rows()
def split(): return Rows(), Rows(rows=20)
def masks(): return Masked(1), Masked()
def lit(shape, n): return Lit(2, n)
def deep(shape, n): return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, n))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("datasets")).joinpath("own_rows.py").write_text(CODE)
    return folder


def read(home, name, **keys):
    source = f"{home / 'own_rows.py'}:{name}"
    raw = read_data(source, spec := DataSpec(**keys), allow=[source])
    return raw, local_schema(raw, spec)


def test_groups_stay_on_one_side_of_the_holdout_even_behind_wrappers(home):
    raw, _ = read(home, "wrapped")
    patient = np.array([i // 4 for i in range(0, 120, 2)] + [100 + i // 4 for i in range(120)])

    kept, held = (set(patient[part.items[:, 1].astype(int)]) for part in hold_back(raw, 0.2, 0, "holdout"))

    assert len(held) > 5 and not kept & held
    assert len(set(raw.people())) == 60


def test_the_second_dataset_is_scored_and_the_first_is_trained_on(home):
    raw, schema = read(home, "both")
    samples, rows, before = schema.encode(raw), torch.arange(120), torch.get_rng_state()

    first, again, other = (samples.take(rows, np.random.default_rng(seed)) for seed in (0, 0, 1))

    assert samples.take(rows)[:, 0].tolist() == [-0.5, 0.5] * 60
    assert first.equal(again) and 2 < (first - other).std() < 4
    assert torch.get_rng_state().equal(before)


def test_one_dataset_that_augments_is_never_scored(home):
    with pytest.raises(InputError, match="return two Datasets"):
        read(home, "augments")
    assert read(home, "augments", test="test.npz")[0].is_random
    with pytest.raises(InputError, match="120 and 20 rows"):
        read(home, "split")


def test_a_run_has_one_score_and_it_is_of_plain_rows(home):
    table = {"rounds": 30, "data": {"source": "own_rows:both"}, "model": {"name": "linear"}}
    table["privacy"] = {"guard": False}  # 24 people are too few for a perfect score under its noise
    result = unskew.simulate(
        unskew.Job.from_table(table | {"simulation": {"sites": 3}}, home), home / "run", report=False
    )

    assert result["accuracy"] == 1  # under the noise, 60% is the most


def test_a_frozen_backbone_sees_new_draws(home):
    raw, schema = read(home, "both")
    spec = ModelSpec(name="own_rows:deep", freeze="backbone")
    net = build_model(spec, (2,), 2, 0, allow=[spec.name], folder=home)
    model, rows = flat_model(net, spec, schema, torch.device("cpu")), torch.arange(120)

    features = model.encode(schema, raw, {})

    assert isinstance(model, HeadModel)
    for seed in (0, 1):
        drawn = schema.encode(raw).take(rows, np.random.default_rng(seed))
        torch.testing.assert_close(features.take(rows, np.random.default_rng(seed)), net[:2](drawn))


def test_targets_are_read_with_their_inputs_and_not_before(home):
    raw, schema = read(home, "masks", task="custom")
    samples, counter = schema.encode(raw), type(raw.items[0, 0].scoring).__base__
    assert counter.reads < 30

    x, y = samples.pair(torch.arange(40), np.random.default_rng(0))

    assert x.long().equal(y) and 5 < (y[:, 0, 0] > y[:, 0, 1]).sum() < 35
    with pytest.raises(InputError, match=r"item 41: its target has the shape \[1, 5\].*\[1, 4\]"):
        samples.pair(torch.arange(50))


def test_a_batch_that_does_not_fit_names_the_key(home):
    raw, schema = read(home, "Rows")
    vast = replace(raw, sample_shape=(2**50,))
    with pytest.raises(InputError, match=r"With 50 rows at once.*train\.micro_batch"):
        Samples(vast.inputs(schema.model_copy(update={"input_shape": vast.shape})), torch.ones(50)).pair(
            torch.arange(50)
        )
    with pytest.raises(InputError, match="item 41: a batch does not fit in memory"):
        read(home, "Huge")


def test_a_training_step_that_would_be_ignored_is_refused_by_name(home):
    table = {"data": {"source": "own_rows:Rows"}, "model": {"name": "own_rows:lit"}}
    with pytest.raises(InputError, match=r"training_step, which unskew would never call.*model\.step"):
        unskew.simulate(unskew.Job.from_table(table, home), home / "lit")
