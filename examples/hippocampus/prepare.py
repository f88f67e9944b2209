"""python prepare.py IMAGES LABELS: from two folders of NIfTI files to three sites' arrays and a test set."""

import sys
from pathlib import Path

import nibabel
import numpy as np


def fitted(file, scale):
    volume = nibabel.load(file).get_fdata(dtype=np.float32)
    volume = (volume - volume.mean()) / volume.std() if scale else volume.astype(np.uint8)
    return np.pad(volume, [(0, 64)] * 3)[:40, :56, :40]


images = sorted(Path(sys.argv[1]).glob("hippocampus_*.nii.gz"))
for start, name in enumerate(["north", "south", "west", "test"]):
    x = [fitted(file, scale=True)[None] for file in images[start::4]]
    np.savez(name, x=x, y=[fitted(Path(sys.argv[2], file.name), scale=False) for file in images[start::4]])
