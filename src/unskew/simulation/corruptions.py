"""What makes simulated data imperfect: rare classes, wrong labels and shifted images.

`y` [rows] holds classes as 0..C-1.
"""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from unskew.data.raw import RawData
from unskew.simulation.splits import Ints, rows_by

DEGREES_PER_DOMAIN = 15


def long_tail(y: Ints, ratio: float, rng: Generator) -> Ints:
    """The rows kept, rising: class c keeps n ratio^(c / (C - 1)) of them, and at least one.

    n is the size of the smallest class, so that the tail is the same whether or not the classes began even.
    """
    sizes = np.bincount(y)
    wanted = sizes.min() * ratio ** (np.arange(len(sizes)) / max(len(sizes) - 1, 1))
    kept = np.maximum(np.floor(wanted + 1e-9), 1).astype(np.int64)  # 6000 * 0.01 must not round down to 59
    picks = [rng.permutation(rows)[:n] for rows, n in zip(rows_by(y, len(sizes)), kept, strict=True)]
    return np.sort(np.concatenate(picks))


def label_noise(y: Ints, classes: int, rate: float, kind: str, rng: Generator) -> Ints:
    """With chance `rate` a label becomes any other class (symmetric) or the next one (pair)."""
    wrong = rng.random(len(y)) < rate
    shift = 1 if kind == "pair" else rng.integers(1, classes, size=len(y))
    return np.where(wrong, (y + shift) % classes, y)


def flip_labels(y: Ints, classes: int) -> Ints:
    return classes - 1 - y


def assign_domains(y: Ints, domains: int, rng: Generator) -> Ints:
    """A domain for each row, such that every class is spread evenly over the domains."""
    shuffled = rng.permutation(len(y))
    domain = np.empty(len(y), dtype=np.int64)
    domain[shuffled[np.argsort(y[shuffled], kind="stable")]] = np.arange(len(y)) % domains
    return domain


def rotate(raw: RawData, domain: Ints) -> RawData:
    """The same rows in the same order, each image turned by its domain's angle."""
    present = np.unique(domain)
    groups = [np.flatnonzero(domain == index) for index in present]
    turned = [
        raw.take(rows).rotated(DEGREES_PER_DOMAIN * int(index))
        for index, rows in zip(present, groups, strict=True)
    ]
    return RawData.concat(turned).take(np.argsort(np.concatenate(groups)))
