"""The data sets that a job can name instead of a path."""

from __future__ import annotations

import gzip
import logging
import os
import sys
import tempfile
import zipfile
import zlib
from contextlib import redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unskew.base.files import make_folder, move_file
from unskew.data.arrays import Arrays, from_arrays
from unskew.data.spec import DataSpec
from unskew.errors import InputError

log = logging.getLogger(__name__)

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
_ARCHIVES = {"cifar10": "cifar-10-python.tar.gz", "cifar100": "cifar-100-python.tar.gz"}
_SYSTEM = Path("/usr/share/datasets")  # where Debian's dataset-fashion-mnist installs
_DIGITS = tuple("0123456789")
_CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


class _Split(NamedTuple):
    x: NDArray[Any]
    y: NDArray[Any]
    classes: Any


def cache_folder() -> Path:
    return Path(os.environ.get("UNSKEW_DATA") or "~/.cache/unskew").expanduser()


def read_built_in(name: str, spec: DataSpec, *, train: bool, labelled: bool = True) -> Arrays:
    x, y, classes = _digits(train) if name == "digits" else _unpacked(name, train)
    return from_arrays(name if train else f"{name} (test)", x, y if labelled else None, spec, classes)


def _digits(train: bool) -> _Split:
    """scikit-learn's 8 x 8 digits. Every fifth image of each class is a test image."""
    # Importing scikit-learn takes a second; its file is all that is needed.
    package = find_spec("sklearn")
    assert package and package.origin
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
    x, y = table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1]
    chosen = np.full(len(y), train)
    for digit in range(10):
        chosen[np.flatnonzero(y == digit)[4::5]] = not train
    return _Split(x[chosen], y[chosen], _DIGITS)


def _unpacked(name: str, train: bool) -> _Split:
    """From an uncompressed copy in the cache, made on first use: unpacking costs ten times the reading."""
    copy = cache_folder() / "unpacked-1" / f"{name}-{'train' if train else 'test'}.npz"
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(copy) as stored:
        return _Split(stored["x"], stored["y"], stored["classes"])
    split = _from_idx(name, train) or _from_torchvision(name, train)
    with suppress(OSError):  # a read-only cache only makes the next run slower
        make_folder(copy.parent)
        with tempfile.TemporaryDirectory(dir=copy.parent) as folder:  # runs may start side by side
            np.savez(Path(folder) / copy.name, **split._asdict())
            move_file(Path(folder) / copy.name, copy)
    return split


def _from_idx(name: str, train: bool) -> _Split | None:
    if name in _ARCHIVES:
        return None
    prefix = "train" if train else "t10k"
    for folder in (cache_folder() / _TORCHVISION[name] / "raw", cache_folder() / name, _SYSTEM / name):
        for suffix in ("", ".gz"):
            files = [folder / f"{prefix}-{part}-ubyte{suffix}" for part in ("images-idx3", "labels-idx1")]
            if all(file.is_file() for file in files):
                return _Split(_idx(files[0]), _idx(files[1]), _DIGITS if name == "mnist" else _CLOTHES)
    return None


def _idx(path: Path) -> NDArray[np.uint8]:
    """MNIST's format: the number of axes in the fourth byte, their lengths, then the bytes."""
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise InputError(f"{path} is damaged; delete or replace it.") from error


def _from_torchvision(name: str, train: bool) -> _Split:
    from torchvision import datasets

    log.info("Fetching %s into %s, unless it is there.", name, cache_folder())
    try:
        with redirect_stdout(sys.stderr):
            dataset = getattr(datasets, _TORCHVISION[name])(cache_folder(), train=train, download=True)
    except (OSError, RuntimeError) as error:
        files, folder = _ARCHIVES.get(name), cache_folder()
        if files is None:
            files = "train-images-idx3-ubyte.gz, train-labels-idx1-ubyte.gz and the two t10k files"
            folder /= f"{_TORCHVISION[name]}/raw"
        debian = ", or install Debian's dataset-fashion-mnist" if name == "fashion-mnist" else ""
        raise InputError(
            f"{name} is not on this machine and could not be downloaded. Put {files} in {folder} "
            f"(UNSKEW_DATA moves this cache){debian}. `digits` needs no download."
        ) from error
    classes = _DIGITS if name == "mnist" else dataset.classes
    return _Split(np.asarray(dataset.data), np.asarray(dataset.targets), classes)
