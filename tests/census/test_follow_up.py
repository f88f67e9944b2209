"""A hazard from events that noise has made fractions."""

import numpy as np

from unskew.data.spec import DataSpec
from unskew.data.targets.survival import GRID, PARTS, EventTime


def test_the_last_interval_has_events_however_their_sum_rounds():
    for seed in range(40):
        events, at_risk = np.zeros((2, len(GRID) - 1))
        events[60:90], at_risk[:90] = np.random.default_rng(seed).random(30), PARTS
        events[89] += 100
        assert min(EventTime.concluded([*events, *at_risk], 1000, DataSpec()).hazards) > 0
