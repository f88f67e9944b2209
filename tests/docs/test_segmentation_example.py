"""examples/hippocampus runs as docs/custom.md prints it, on made-up volumes."""

import json
import shutil

import nibabel
import numpy as np
import pytest
from support.pages import ROOT, run, shell_blocks


@pytest.mark.slow
def test_it_learns_to_segment(tmp_path):
    home = shutil.copytree(ROOT / "examples/hippocampus", tmp_path / "examples/hippocampus")
    rng = np.random.default_rng(0)
    for number in range(8):
        mask, (a, b) = np.zeros(rng.integers(34, 44, 3), np.uint8), rng.integers(2, 12, 2)
        mask[a : a + 12, b : b + 10, 8:24], mask[a : a + 12, b + 10 : b + 20, 8:24] = 1, 2
        for folder, volume in (("imagesTr", rng.normal(np.choose(mask, (0, 4, -4)))), ("labelsTr", mask)):
            (place := home / "Task04_Hippocampus" / folder).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), place / f"hippocampus_{number:03}.nii.gz")

    run(shell_blocks(ROOT / "docs/custom.md", "Example: segmentation"), tmp_path)

    assert json.loads((home / "run/result.json").read_text())["metrics"]["dice"] > 0.8
    assert np.load(home / "masks.npz")["outputs"].shape == (2, 3, 40, 56, 40)
