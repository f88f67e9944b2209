"""Who is named as slow."""

import pytest

from unskew.server.transport.pace import Stragglers


@pytest.mark.parametrize(
    ("rounds", "named"),
    [
        ([(5, 1, 1)] * 9, "a"),
        ([(0.1, 0.5)] * 9, "b"),
        ([(1, 9, 1, 9, 1)] * 3, "bd"),
        ([(5, 5.5, 4)] * 9, ""),
        ([(60, 1, 1), (1, 1, 1)] * 4, ""),
        ([(0.1, 0.01, 0.01)] * 9, ""),
    ],
    ids=["one", "of two", "two", "all alike", "hiccups", "not worth a word"],
)
def test_only_sites_that_keep_the_others_waiting_are_named_and_only_once(caplog, rounds, named):
    caplog.set_level("INFO", "unskew")
    pace = Stragglers()
    for seconds in rounds:
        for site, own in zip("abcde", seconds, strict=False):
            pace.note(site, own)
        pace.end_round()
    assert [message[0] for message in caplog.messages] == list(named)
