"""Segmentation, from a table of paths to masks in each scan's own geometry."""

import nibabel
import numpy as np
import pytest
from support.scan_files import blobs, nifti, table

import unskew
from unskew.cli import predict

THICK = np.array([[0, -1, 0, 5], [1, 0, 0, -3], [0, 0, 1.5, 2], [0, 0, 0, 1]])


def scans(path, numbers):
    rng = np.random.default_rng(numbers[0])
    for number in numbers:
        volume, mask = blobs(rng, rng.integers(12, 22, 3))
        affine = THICK if number % 4 == 0 else None
        nifti(path.with_name("scans") / f"{number}.nii.gz", (volume + 9) * 10 ** (number % 3), affine)
        nifti(path.with_name("masks") / f"{number}.nii.gz", mask, affine)
    return table(path, ["scan", "mask"], [[f"scans/{n}.nii.gz", f"masks/{n}.nii.gz"] for n in numbers])


def test_it_trains_on_patches_and_its_dice_is_that_of_the_written_masks(tmp_path, capsys):
    scans(tmp_path / "train.csv", range(12))
    test = scans(tmp_path / "test.csv", range(20, 25))
    data = {"source": "train.csv", "test": "test.csv", "files": "scan", "label": "mask", "image_size": 12}
    table = {
        "rounds": 30,
        "evaluate_every": 30,
        "data": data | {"task": "segmentation"},
        "simulation": {"sites": 3},
    }

    result = unskew.simulate(unskew.Job.from_table(table, tmp_path), tmp_path / "run", report=False)
    predict.command(tmp_path / "run", str(test), out=tmp_path / "found")

    dice = []
    for number in range(20, 25):
        found, truth = (nibabel.load(tmp_path / kind / f"{number}.nii.gz") for kind in ("found", "masks"))
        np.testing.assert_allclose(found.affine, truth.affine, atol=1e-5)
        pairs = ((found.get_fdata() == label, truth.get_fdata() == label) for label in (1, 2))
        dice.append([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])
    assert result["dice"] == pytest.approx(np.mean(dice)) and result["dice"] > 0.6
    assert list(result["dice_by_class"].values()) == pytest.approx(np.mean(dice, 0))
    assert capsys.readouterr().out.startswith("path,mask,voxels_1,voxels_2\n")
    (mask,) = unskew.load(tmp_path / "run").predict(tmp_path / "scans/24.nii.gz")
    assert np.array_equal(mask.T, found.get_fdata())
    with pytest.raises(unskew.InputError, match="masks replace no files"):
        predict.command(tmp_path / "run", str(test), out=tmp_path / "masks")
