"""Requests that do not depend on each other share an exchange, and are still answered one by one."""

import pytest
import torch
from flwr.app import Error
from support.lab import SKEWED, Lab, assert_same
from support.wiretap import Wiretap

from unskew.errors import BadMessage, Stopped
from unskew.protos import bundle
from unskew.protos.payload import Payload
from unskew.queries import Scores
from unskew.server.run import strands
from unskew.server.training.loop import Training


class Carrier:
    """Answers each call with its square."""

    def __init__(self, fails_at=None, error=None):
        self.exchanges, self._fails_at, self._error = [], fails_at, error

    def __call__(self, calls):
        self.exchanges.append(list(calls))
        if len(self.exchanges) == self._fails_at:
            raise self._error
        return ((call, call**2) for call in calls)

    def ask(self, *calls):
        return [answer for call in calls for _, answer in strands.shared([call], self)]


def test_work_takes_as_many_exchanges_as_its_longest_strand_however_they_nest():
    carrier, found = Carrier(), {}

    def asking(*calls):
        return lambda: found.update({calls: carrier.ask(*calls)})

    strands.together([asking(1, 2, 3), lambda: strands.together([asking(4), asking(5, 6)], carrier)], carrier)
    assert carrier.exchanges == [[1, 4, 5], [2, 6], [3]]
    assert found == {(1, 2, 3): [1, 4, 9], (4,): [16], (5, 6): [25, 36]}


@pytest.mark.parametrize(("error", "heard"), [(Stopped(""), "Stopped"), (KeyError(), "GreenletExit")])
def test_when_one_strand_fails_the_others_end_and_a_stop_lets_them_save(error, heard):
    carrier, ends = Carrier(2, error), []

    def work(first):
        try:
            carrier.ask(first, first + 1, first + 2)
        except BaseException as end:
            ends.append(type(end).__name__)
            raise

    with pytest.raises(type(error)):
        strands.together([lambda: work(1), lambda: work(5)], carrier)
    assert ends == [type(error).__name__, heard] and len(carrier.exchanges) == 2


def test_a_bundle_keeps_its_parts_apart():
    parts = [("a", Payload({"n": 1}, {"x": torch.ones(1)})), ("b", Payload(blobs={"x": b"1"}))]
    assert bundle.unpacked(bundle.packed(parts)) == parts
    good, bad = bundle.replies(bundle.packed([parts[1], bundle.failure(2, "it is away")]), 2)
    assert good == parts[1][1] and (bad.code, bad.reason) == (2, "it is away")


@pytest.mark.parametrize(
    "parts",
    [None, [["a", {}]], [["a", {}], 1], [["a", {}], ["error", {"code": "2"}]], [[bundle.KIND, {}]] * 2],
)
def test_a_malformed_bundle_answers_nothing(parts):
    assert [type(reply) for reply in bundle.replies(Payload({"parts": parts}), 2)] == [Error] * 2


def scored(lab):
    keys = {"rounds": 8, "evaluate_every": 2, "data": {"test": None, "holdout": 0.3}}
    return lab.run({"name": "summed", "optimizer": "muon"}, SKEWED, **keys)


def test_scores_go_out_with_the_next_step_and_change_nothing(tmp_path, monkeypatch):
    shared = scored(lab := Lab(tmp_path))
    monkeypatch.setattr(Training, "scores_can_wait", lambda training, round_: False)
    apart = scored(lab)
    assert apart.result["exchanges"] - shared.result["exchanges"] == 2  # after rounds 4 and 6
    assert_same(shared.weights, apart.weights, 0)
    for key in "round", "progress", "accuracy":
        assert [line.get(key) for line in shared.metrics] == [line.get(key) for line in apart.metrics]
    assert "accuracy" in shared.metrics[3]


def test_a_site_that_fails_in_the_scores_still_counts_in_the_step(tmp_path, monkeypatch):
    def fails(site, kind, request):
        if (site, kind) == ("b", Scores.kind) and request.values["mark"] == "4":
            raise BadMessage("it cannot")

    Wiretap(monkeypatch, fails)
    fourth, fifth = scored(Lab(tmp_path)).metrics[3:5]
    assert "accuracy" not in fourth and (fifth["sites"], fifth["causes"]) == (
        ["a", "b", "c"],
        {"b": "it cannot"},
    )
