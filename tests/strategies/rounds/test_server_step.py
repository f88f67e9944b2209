"""The server's step against scripted sites: buffers, liars, malformed replies, and too few of them."""

import math

import pytest
import torch
from support.bench import reply, scripted

from unskew.protos.payload import Payload
from unskew.strategies.parts.optimizers import OPTIMIZERS
from unskew.strategies.robust.rules import RULES
from unskew.strategies.state import Profile

ROBUST = [name for name in RULES.members if name != "mean"]
SEVEN = dict.fromkeys("abcdefg", 10)


@pytest.mark.parametrize("optimizer", OPTIMIZERS.members)
def test_buffers_are_averaged_and_bypass_the_optimiser(optimizer):
    def answer(site, request):
        return {"delta": [1], "buffers": request.tensors["buffers"] - {"a": 0.01, "b": 0.05}[site]}

    bench = scripted({"name": "fedavg", "optimizer": optimizer}, {"a": 3, "b": 1}, answer, buffers=[1.0])
    for _ in range(5):
        bench.step()
        assert bench.state.buffers.item() == pytest.approx(0.02, abs=1e-6)


@pytest.mark.parametrize("name", ["fedavg", "heavy-ball"])
@pytest.mark.parametrize("rule", ROBUST)
def test_the_named_rule_is_the_one_that_runs_and_guards_the_buffers(name, rule):
    def answer(site, request):
        return {"delta": [1000 if site == "c" else 1], "buffers": [1000 if site == "c" else 0.25]}

    loop = {"loop": {"momentum": 0}} if name == "heavy-ball" else {}
    bench = scripted({"name": name, "rule": rule, "tolerate": 1} | loop, SEVEN, answer, buffers=[1.0])
    bench.step()
    assert bench.state.params.item() == pytest.approx(-1, abs=0.25)
    assert bench.state.buffers.item() == 0.75


@pytest.mark.parametrize("name", ["fedavg", "heavy-ball"])
def test_too_few_answers_skip_the_round_and_change_nothing(name, caplog):
    method = {"name": name, "tolerate": 2, "optimizer": "momentum"}
    bench = scripted(method, SEVEN, lambda site, _: {"delta": [1]} if site < "e" else None)
    assert bench.step().samples == {}
    assert (bench.state.params.item(), bench.state.tensors) == (0, {})
    assert "Round skipped" in caplog.text


def test_a_rejected_site_counts_as_one_of_the_liars():
    deltas = {"a": 1, "b": 2, "c": 9, "d": 900, "e": math.nan}
    method = {"name": "fedavg", "rule": "trimmed-mean", "tolerate": 2}
    bench = scripted(method, dict.fromkeys(deltas, 1), lambda site, _: {"delta": [deltas[site]]})
    bench.step()
    assert bench.state.params.item() == -5.5


@pytest.mark.parametrize(("name", "vector"), [("scaffold", "controls"), ("fedcm", "shared-momentum")])
def test_a_liar_cannot_reach_honest_sites_through_a_side_vector(name, vector):
    sent = []

    def answer(site, request):
        if site != "c":
            sent.append(request.tensors[vector].abs().max())
        return {"delta": [1e6 if site == "c" else 1]}

    bench = scripted({"name": name, "tolerate": 1}, SEVEN, answer)
    for _ in range(3):
        bench.step()
    assert max(sent) <= 1
    assert bench.state.params.item() == pytest.approx(-3)


@pytest.mark.parametrize("name", ["fedavg", "scaffold", "fedcm", "fednova", "fedexp", "heavy-ball", "strata"])
def test_the_largest_finite_updates_do_not_overflow(name):
    def answer(site, request):
        size = 3.4e38 * (-1) ** request.values["round"] if site == "c" else 1e-4
        return {"delta": [[size, -size]] if name == "strata" else [size, -size]}

    members = dict.fromkeys(SEVEN, Profile(10, classes=(0,)))
    bench = scripted({"name": name, "tolerate": 1}, members, answer, params=(0.0, 0.0), train={"lr": 1e-9})
    for _ in range(4):
        assert len(bench.step().samples) == 7
    assert bench.state.params.abs().max() < 1e-3


def test_a_false_step_count_does_not_lengthen_a_robust_fednova_step():
    def answer(site, request):
        return {"delta": [1], "steps": 10_000 if site == "c" else 1}

    bench = scripted({"name": "fednova", "tolerate": 1}, SEVEN | {"c": 10**6}, answer)
    bench.step()
    assert bench.state.params.item() == pytest.approx(-1)


def _with(request, **tensors):
    honest = reply(request, [1, 1])
    return Payload(honest.values, {k: t for k, t in (honest.tensors | tensors).items() if t is not None})


@pytest.mark.parametrize(
    ("forge", "reason"),
    [
        (lambda r: reply(r, [1, math.nan]), "its delta is not finite"),
        (lambda r: reply(r, [math.inf, 1]), "its delta is not finite"),
        (lambda r: reply(r, [1, 1], [math.nan]), "its buffers is not finite"),
        (lambda r: reply(r, [1]), "its delta is float32 [1], not float32 [2]"),
        (lambda r: _with(r, delta=torch.ones(2).double()), "its delta is float64 [2], not float32 [2]"),
        (lambda r: _with(r, buffers=None), "it has no buffers"),
        (lambda r: reply(r, [1, 1], round=0), "its round is not a whole number from 1 to 1"),
        (lambda r: reply(r, [1, 1], steps=0), "its step count"),
        (lambda r: reply(r, [1, 1], steps=3), "its step count"),
        (lambda r: reply(r, [1, 1], steps=True), "its step count"),
        (lambda r: reply(r, [1, 1], samples=11), "its sample count"),
        (lambda r: reply(r, [1, 1], loss="low"), "its loss"),
    ],
)
def test_a_bad_reply_is_named_and_the_rest_are_reweighted(forge, reason):
    def answer(site, request):
        return forge(request) if site == "b" else {"delta": [4, 8] if site == "a" else [0, 0]}

    method, sizes = {"name": "scaffold", "weighting": "size"}, {"a": 1, "b": 10, "c": 3}
    bench = scripted(method, sizes, answer, params=(0.0, 0.0), buffers=[1.0], train={"batch_size": 5})
    assert list(bench.step().samples) == ["a", "c"]
    assert bench.rejected["b"].startswith(reason)
    assert bench.state.params.tolist() == [-1, -2]
    assert "control/b" not in bench.state.tensors


def test_an_automatic_warm_up_ends_once_and_for_all():
    losses, warm = iter([8, 4, 2, 2, 2, 2, 2, 1, 0.1, 0.1]), []

    def answer(site, request):
        warm.append(request.values["warm"])
        return {"delta": [0], "loss": next(losses)}

    bench = scripted({"name": "fedbss", "curriculum": {"warmup": "auto", "patience": 2}}, {"a": 1}, answer)
    for _ in range(10):
        bench.step()
    assert warm == [True] * 6 + [False] * 4


def test_cohorts_are_drawn_afresh_from_the_seed():
    def cohorts():
        bench = scripted("fedavg", SEVEN, lambda *_: {"delta": [0]}, train={"sites_per_round": 3})
        return [tuple(bench.step().samples) for _ in range(20)]

    drawn = cohorts()
    assert drawn == cohorts()
    assert {len(cohort) for cohort in drawn} == {3}
    assert {site for cohort in drawn for site in cohort} == set(SEVEN)
