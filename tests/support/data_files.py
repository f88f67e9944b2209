"""Small data files for the data tests."""

import csv

import numpy as np
import torch
from PIL import Image

from unskew.data.read import read_data
from unskew.data.spec import DataSpec


def write_csv(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def table(folder, name, spec=None, **columns):
    """A site's table, whose label is `y`."""
    return read_data(write_csv(folder / f"{name}.csv", columns), spec or DataSpec())


def everything(samples):
    return samples.take(torch.arange(len(samples)))


def image_folder(root, colours, each=4):
    """A folder for each class, of plain images near its colour."""
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for index in range(each):
            pixels = np.full((10 + index, 14, 3), np.add(colour, index), np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root
