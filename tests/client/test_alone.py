"""The model that a site trains by itself, to see what it gains."""

import numpy as np
import polars as pl
import pytest
import torch
from support.lab import batch_sizes
from support.private_runs import staged
from support.tree_jobs import job_for, patients

from unskew.client import alone
from unskew.client.training.trainer import Trainer
from unskew.protos.requests import Finish
from unskew.strategies.auto.fine_tuning import BACKBONE
from unskew.strategies.train import Train
from unskew.tasks import task_of


def test_a_federation_of_one_site_gains_nothing_from_the_lift_for_rare_classes(tmp_path):
    rng = np.random.default_rng(1)
    y = rng.choice(3, 3000, p=[0.9, 0.07, 0.03])
    frame = pl.DataFrame(rng.normal(size=(3000, 2)) + 1.5 * np.eye(3)[y, 1:]).with_columns(label=y)
    with staged(job_for(tmp_path, [frame], model="linear", rounds=60)) as scene:
        scene.run.train(lambda line: None)
        scene.run.finish()
    (site,), final = scene.sites.values(), next(r for _, r, _ in scene.heard if isinstance(r, Finish))
    task, module = task_of(site.final_schema(final)), site.module(final)
    both = alone.Tallied.of(task, module, site.held), task.score(module, site.held)
    gain = alone.beside_alone(site, *both)["gain"]
    assert abs(gain["balanced_accuracy"]["mean"]) < 0.03 and abs(gain["brier"]["mean"]) < 0.005


@pytest.fixture
def site(tmp_path):
    with staged(job_for(tmp_path, [patients(8000)], model="linear")) as scene:
        return scene.sites["site-0"]


def test_a_pretrained_model_gets_the_rate_passes_and_micro_batch_of_fine_tuning(site, monkeypatch):
    asked = []
    monkeypatch.setattr(type(site.job.model), "hub", "hf")
    monkeypatch.setattr(
        Trainer, "alone", lambda self, start, passes: asked.append((self.train, passes)) or start
    )
    for given in (Train(), Train(lr=0.5)):
        alone.train_alone(site, site.briefing.fresh, None, given)
    (usual, passes), (own, _) = asked
    assert (usual.lr, usual.micro_batch, own.lr) == (0.003, 32, 0.5)
    assert passes == BACKBONE.passes(len(site.worker.samples))


def test_a_micro_batch_bounds_the_rows_at_once_and_changes_no_step(site, monkeypatch):
    def weights(train):
        alone.train_alone(site, site.briefing.fresh, 1, train)
        return site.briefing.model.read()[0]

    whole, sizes = weights(Train()), batch_sizes(monkeypatch)
    torch.testing.assert_close(weights(Train(micro_batch=8)), whole)
    assert max(sizes) == 8
