"""The guide's examples of scans and of a step of one's own run as they are printed."""

import json
import runpy
import shutil

import nibabel
import numpy as np
import pytest
import torch
from support.pages import ROOT, run, shell_blocks
from support.scan_files import blobs, nifti

import unskew
from unskew.census.stages import local_schema
from unskew.client.training.trainer import Trainer
from unskew.data.read import read_data
from unskew.models.flat import FlatModel
from unskew.tasks import task_of
from unskew.tasks.own import OwnCode

pytestmark = pytest.mark.slow


def test_scans_are_segmented_with_no_code(tmp_path):
    home, rng = tmp_path / "Task04_Hippocampus", np.random.default_rng(0)
    for number in range(78):
        volume, mask = blobs(rng, rng.integers(12, 17, 3))
        nifti(home / ("imagesTr" if number < 77 else "imagesTs") / f"{number}.nii.gz", volume)
        nifti(home / "labelsTr" / f"{number}.nii.gz", mask)

    run(shell_blocks(ROOT / "docs/images.md", "Scans and segmentation"), tmp_path)

    assert json.loads((home / "run/result.json").read_text())["dice"] > 0.8
    assert (nibabel.load(home / "masks/77.nii.gz").get_fdata() == mask).mean() > 0.95


def test_the_own_step_learns_and_has_its_plain_loops_gradient(tmp_path):
    home = shutil.copytree(ROOT / "examples/own_step", tmp_path / "examples/own_step")
    run(shell_blocks(ROOT / "docs/own-model.md", "Your own step"), tmp_path)
    lines = map(json.loads, (tmp_path / "runs/own-step/metrics.jsonl").read_text().splitlines())
    first, *_, last = (line["loss"] for line in lines if "loss" in line)
    assert last < first - 0.05

    job, glue = unskew.Job.load(home / "job.toml"), runpy.run_path(str(home / "glue.py"))
    raw = read_data(job.data.source, job.data, allow=[job.data.source])
    schema, net = local_schema(raw, job.data), glue["build"](None, None)
    loss = task_of(schema, OwnCode.of(job.model, job.model.to_allow, home)).training_loss()
    trainer = Trainer(model := FlatModel(net), schema.encode(raw), job.train, loss, lambda name: None)
    trainer.gradient(params := model.read()[0], torch.arange(9), ours := torch.empty_like(params), mean=False)

    batch = next(iter(torch.utils.data.DataLoader(glue["scans"]()[1], 9, collate_fn=glue["collate"])))
    glue["step"](net, batch).sum().backward()
    torch.testing.assert_close(ours, torch.cat([weight.grad.flatten() for weight in net.parameters()]))
