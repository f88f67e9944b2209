"""A curious server: it tries to read rows from the histograms that a run shows it.

A guess is a bin for each column. It *reads* a row if it is wrong in at most a tenth as many columns as
tell that row from the nearest other one. So a guess that two rows fit reads neither.
"""

import contextlib
from unittest import mock

import numpy as np
import torch

import unskew
from unskew.strategies.rounds import boosting
from unskew.trees import sums
from unskew.trees.queries import Level


@contextlib.contextmanager
def opened_sums():
    """Every total that the server opens while it grows trees, with its query."""
    seen, total = [], boosting._Sums.total

    def noting(self, query):
        seen.append((query, total(self, query).copy()))
        return seen[-1][1]

    with mock.patch.object(boosting._Sums, "total", noting):
        yield seen


def histograms(seen):
    """[nodes, 2, bins]: those that were sent, and their siblings, which follow by subtraction."""
    known, found = {}, []
    for query, total in seen:
        if isinstance(query, Level) and len(query.nodes):
            level = query.splits.shape[1].bit_length()
            own = sums.apart(total[: query.cells].reshape(len(query.nodes), -1))
            for node, histogram in zip(query.nodes, own, strict=True):
                known[level, node] = histogram
                known[level, node ^ 1] = (
                    known[level - 1, node >> 1] - histogram if level else known.get((0, node ^ 1))
                )
                found += [histogram, known[level, node ^ 1]][: 1 + bool(level)]
    return np.array(found)


def linked(nodes, offsets):
    """A bin that holds one row has that row's gradient and Hessian, and so have its bins in other columns."""
    columns = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    for pairs in nodes[:, 0] + (nodes[:, 1] << 32):
        values, counts = np.unique(pairs[pairs != 0], return_counts=True)
        for value in values[abs(counts - len(offsets) + 1) <= 0.1 * len(offsets)]:
            places, guess = np.flatnonzero(pairs == value), np.full(len(offsets) - 1, -1)
            guess[columns[places]] = places - offsets[columns[places]]
            yield guess


def _peaks(values, offsets):
    return np.stack([own.argmax(1) for own in np.split(values, offsets[1:-1], 1)], 1)


def standing_out(nodes, offsets):
    """The row with a node's largest gradient makes a peak in every column."""
    return np.concatenate([_peaks(sign * nodes[:, 0], offsets) for sign in (1, -1)])


def differenced(nodes, offsets):
    """Two nodes, of any two trees, may hold the same rows but for one."""
    hessians = nodes[np.argsort(nodes[:, 1].sum(1)), 1]
    for step in range(1, 20):
        more = hessians[step:] - hessians[:-step]
        yield from _peaks(more[(more >= 0).all(1) & more.any(1)], offsets)


def rows_read(seen, folder, data):
    """For each attack, the numbers of the rows of `data` that it reads, in the run that `folder` holds."""
    model, forest = unskew.load(folder), seen[-1][0].forest
    samples = model.schema.encode(model.read(data))
    rows = forest.bins.codes(samples.take(torch.arange(len(samples)))).numpy().astype(np.int16)
    nodes, attacks = histograms(seen), (linked, standing_out, differenced)
    return {attack.__name__: _read(rows, list(attack(nodes, forest.offsets))) for attack in attacks}


def _read(rows, guesses):
    guesses = np.unique(np.array(guesses, np.int16).reshape(-1, rows.shape[1]), axis=0)
    if rows.shape[1] < 20:  # a tenth of the columns is then hardly ever one
        _, first, copies = np.unique(rows, axis=0, return_index=True, return_counts=True)
        guessed = {guess.tobytes() for guess in guesses}
        return {at for at in first[copies == 1] if rows[at].tobytes() in guessed}
    nearest = np.array([np.partition((rows != row).sum(1), 1)[1] for row in rows])
    errors = np.array([(guesses != row).sum(1).min(initial=len(row)) for row in rows])
    return set(np.flatnonzero((nearest > 0) & (errors <= nearest / 10)))
