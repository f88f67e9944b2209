"""How `unskew init` tells that a table lists files, and which of them are masks."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from unskew.data.names import name_key
from unskew.data.scans.formats import read_scan
from unskew.data.scans.listing import columns_of_files
from unskew.errors import InputError

_TRIED = 3  # files of a column


def file_keys(cells: pl.DataFrame, folder: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """`files`, and for masks `label` and `task`; nothing for a table without paths."""
    if not (columns := columns_of_files(cells, folder)):
        return {}
    if "label" in given:
        masks = [name for name in columns if name_key(name) == name_key(given["label"])]
    else:
        masks = [name for name in columns if len(columns) > 1 and _holds_masks(cells[name], folder)]
    # A mask that is no target would give the answer away, or be missing when it comes to predicting.
    scans = [name for name in columns if name not in masks and not _holds_masks(cells[name], folder)]
    files = {"files": scans or [name for name in columns if name not in masks[:1]]}
    is_segmentation = masks and given.get("task", "segmentation") == "segmentation"
    return files | ({"task": "segmentation", "label": masks[0]} if is_segmentation else {})


def _holds_masks(column: pl.Series, folder: Path) -> bool:
    """A few whole numbers, of which 0 is one."""
    paths = [str(folder / cell.strip().replace("\\", "/")) for cell in column.drop_nulls().head(_TRIED)]
    try:
        found = [np.unique(read_scan(path, is_mask=True).voxels) for path in paths]
    except InputError:
        return False
    return all(own[0] == 0 and not (own % 1).any() and (len(own) <= 16 or own[-1] < 128) for own in found)
