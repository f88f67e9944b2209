"""Which rows Stratify trains on, and that a batch across sites is a batch in one process."""

import copy
from collections import Counter

import pytest
import torch
from support import nets
from support.bench import working
from support.lab import SKEWED, assert_same, images
from torch import nn

from unskew.models.builtin import cnn
from unskew.protos.requests import Kind
from unskew.strategies.parts.label_schedule import frequencies
from unskew.strategies.parts.loops import Stratified

TOTALS = (28, 15, 7)  # of SKEWED


class Witness(nn.Module):
    """Notes the rows that it trains on. A row's input is its number."""

    def __init__(self, norm):
        super().__init__()
        self.rows, self.layers = [], nn.Sequential(nn.BatchNorm1d(1) if norm else nn.Tanh(), nn.Linear(1, 3))

    def forward(self, x):
        self.rows += x[:, 0].int().tolist()
        return self.layers(x)


def watched(name="stratify", holdings=SKEWED, *, norm=False, census=None, batch=10, **loop):
    """A bench, the rows used so far, and each row's site and label."""
    owners = [(site, c) for site, counts in holdings.items() for c, n in enumerate(counts) for _ in range(n)]
    data = {}
    for site in holdings:
        rows = [row for row, (owner, _) in enumerate(owners) if owner == site]
        data[site] = torch.tensor(rows).float()[:, None], torch.tensor([owners[row][1] for row in rows])
    loop = {"schedule": "proportional", "selection": "uniform", "when_spent": "leave"} | loop
    witness, train = Witness(norm), {"batch_size": batch, "lr": 1e-4}
    bench = working({"name": name, "loop": loop}, witness, data, train=train, counts=census)
    return bench, witness.rows, owners


def epoch(bench):
    outcomes = [bench.step()]
    while len(bench.state.tensors["schedule"]) or bench.state.values.get("tasks"):
        outcomes.append(bench.step())
        assert len(outcomes) < 1000
    return outcomes


def dropped(outcomes):
    return sum(outcome.notes.get("dropped", 0) for outcome in outcomes)


MODES = pytest.mark.parametrize(
    "mode", [{}, {"norm": True}, {"name": "stratify-relay"}], ids=["batch", "batch-norm", "relay"]
)


@MODES
@pytest.mark.parametrize("selection", ["uniform", "weighted"])
def test_each_row_is_used_once_an_epoch_in_a_fresh_order(mode, selection):
    bench, rows, _ = watched(selection=selection, **mode)
    assert dropped([*epoch(bench), *epoch(bench)]) == 0
    assert sorted(rows[:50]) == sorted(rows[50:]) == list(range(50))
    assert rows[:50] != rows[50:]


def test_batches_are_full_and_the_last_is_short():
    bench, _, _ = watched(batch=12)
    assert [sum(outcome.samples.values()) for outcome in epoch(bench)] == [12, 12, 12, 12, 2]


@MODES
@pytest.mark.parametrize(
    ("loop", "listed"),
    [
        ({"schedule": "capped"}, (15, 15, 7)),
        ({"schedule": "capped", "per_class": 10}, (10, 10, 7)),
        ({"schedule": "uniform"}, (7, 7, 7)),
        ({"schedule": "uniform", "per_class": 20}, (20, 20, 20)),
    ],
)
def test_schedules_repeat_a_row_only_when_its_class_is_used_up(mode, loop, listed):
    bench, rows, owners = watched(**mode, **loop)
    epoch(bench)
    for label, (entries, held) in enumerate(zip(listed, TOTALS, strict=True)):
        uses = [rows.count(row) for row, (_, own) in enumerate(owners) if own == label]
        assert (sum(uses), min(uses)) == (entries, entries // held)
        assert max(uses) - min(uses) <= 1


def test_a_label_that_nobody_holds_is_not_scheduled():
    assert frequencies(Stratified(schedule="uniform"), [5, 0, 9]) == [5, 0, 5]
    assert frequencies(Stratified(schedule="capped"), [5, 0, 8, 0]) == [5, 0, 6, 0]


LOPSIDED = {"large": (180, 0, 0), "small": (20, 1, 1)}


@pytest.mark.parametrize(("selection", "low", "high"), [("uniform", 14, 22), ("weighted", 1, 9)])
def test_uniform_selection_drains_a_small_site_first(selection, low, high):
    bench, _, _ = watched(holdings=LOPSIDED, selection=selection, batch=40)
    assert low <= bench.step().samples["small"] <= high


@MODES
def test_a_cycling_site_repeats_its_rows_evenly_and_never_shows_its_count(mode):
    bench, rows, owners = watched(holdings=SKEWED, when_spent="cycle", batch=25, **mode)
    answer = bench.answer

    def in_full(site, kind, request):
        reply = answer(site, kind, request)
        if "served" in reply.values and "draws" in request.values:
            assert reply.values["served"] == [draw[2] for draw in request.values["draws"]]
        return reply

    bench.answer = in_full
    epoch(bench), epoch(bench)
    assert Counter(owners[row][1] for row in rows) == {0: 56, 1: 30, 2: 14}
    for owner in set(owners):
        uses = [rows.count(row) for row in range(50) if owners[row] == owner]
        assert max(uses) - min(uses) <= 1
    assert max(Counter(rows).values()) > 2


@MODES
def test_entries_that_nobody_can_serve_are_dropped_at_once(mode):
    bench, rows, _ = watched(census=(2800, 1500, 700), **mode)
    outcomes = epoch(bench)
    assert sorted(rows) == list(range(50))
    assert dropped(outcomes) == 4950
    assert len(outcomes) < 70


@MODES
def test_the_others_fill_in_for_a_site_that_does_not_answer(mode):
    bench, rows, owners = watched(**mode)
    answer = bench.answer
    bench.answer = lambda site, kind, request: None if site == "a" else answer(site, kind, request)
    assert dropped(epoch(bench)) == 20
    assert sorted(rows) == [row for row, (site, _) in enumerate(owners) if site != "a"]


def test_chunks_of_five_make_fewer_hand_overs_than_chunks_of_one():
    hand_overs = {}
    for chunk in (1, 5):
        bench, rows, _ = watched("stratify-relay", chunk=chunk)
        epoch(bench)
        assert sorted(rows) == list(range(50))
        hand_overs[chunk] = len(bench.asked)
    assert hand_overs[1] >= 50
    assert hand_overs[5] < 0.75 * hand_overs[1]


def test_the_relay_is_sgd_on_one_row_at_a_time():
    bench, rows, owners = watched("stratify-relay", chunk=5)
    model = copy.deepcopy(bench.model.module.layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    epoch(bench)
    for row in rows:
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            model(torch.tensor([[row * 1.0]])), torch.tensor([owners[row][1]])
        ).backward()
        optimizer.step()
    assert_same(bench.model.write(bench.state.params).layers.state_dict(), model.state_dict(), 1e-6)


def test_minibatches_draw_on_sites_by_their_size():
    data = {site: (torch.zeros(5 * k, 1), torch.arange(5 * k) % 3) for k, site in enumerate("abcd", 1)}
    train = {"batch_size": 4, "sites_per_round": 2}
    bench = working({"name": "fedavg", "loop": "minibatch"}, nn.Linear(1, 3), data, train=train)
    used = sum((Counter(bench.step().samples) for _ in range(200)), Counter())
    assert used.total() == 200 * 4
    assert len(bench.asked) <= 200 * 2
    assert [used[site] / 800 for site in "abcd"] == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.05)


def _pixels(holdings):
    data = {site: images(counts, seed) for seed, (site, counts) in enumerate(holdings.items())}
    return {site: (torch.from_numpy(x) / 64 - 1, torch.from_numpy(y)) for site, (x, y) in data.items()}


def _in_one_process(model, data, steps):
    x, y = (torch.cat(parts) for parts in zip(*data.values(), strict=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.state_dict()


ONE_CLASS_EACH = {"a": (9, 0, 0), "b": (0, 6, 0), "c": (0, 0, 1)}
MODELS = {"cnn": lambda *sizes: cnn(*sizes, "batch"), "residual": nets.residual, "dense": nets.normed}


@pytest.mark.parametrize("loop", ["stratified", "minibatch"])
@pytest.mark.parametrize("name", MODELS)
def test_a_batch_norm_step_equals_one_process_on_the_pooled_batch(name, loop):
    torch.manual_seed(0)
    model, data = MODELS[name]((1, 8, 8), 3), _pixels(ONE_CLASS_EACH)
    expected = _in_one_process(copy.deepcopy(model), data, 1)  # at rate 1, so weights move by the gradient
    bench = working({"name": "fedavg", "loop": loop}, model, data, train={"batch_size": 16})
    assert bench.step().samples == {"a": 9, "b": 6, "c": 1}
    found = bench.model.write(bench.state.params, bench.state.buffers).state_dict()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_a_site_lost_in_mid_step_leaves_no_trace_in_it():
    torch.manual_seed(0)
    model, data = nets.residual((1, 8, 8), 3), _pixels(ONE_CLASS_EACH)
    expected = _in_one_process(copy.deepcopy(model), {site: data[site] for site in "ac"}, 1)
    bench = working({"name": "stratify", "optimizer": "sgd"}, model, data, train={"batch_size": 16})
    answer = bench.answer
    bench.answer = lambda site, kind, request: (
        None if (site, request.values.get("turn")) == ("b", 3) else answer(site, kind, request)
    )
    assert bench.step().samples == {"a": 9, "c": 1}
    assert_same(bench.model.write(bench.state.params, bench.state.buffers).state_dict(), expected)


def test_a_site_at_another_layer_is_named_and_left_out():
    bench = working("stratify", nets.normed((1, 8, 8), 3), _pixels(ONE_CLASS_EACH), train={"batch_size": 16})
    answer = bench.answer

    def astray(site, kind, request):
        reply = answer(site, kind, request)
        if site == "b" and kind is Kind.GRADIENT:
            reply.tensors["sums"] = reply.tensors["sums"][:-2]
        return reply

    bench.answer = astray
    assert bench.step().samples == {"a": 9, "c": 1}
    assert bench.rejected == {"b": "its BatchNorm statistics are for another layer"}


def test_batch_norm_steps_through_a_whole_simulation(lab):
    method, train = {"name": "stratify", "optimizer": "sgd"}, {"batch_size": 16, "lr": 1.0}
    ran = lab.run(method, ONE_CLASS_EACH, model={"name": "nets:residual"}, train=train, rounds=2)
    assert_same(ran.weights, _in_one_process(ran.fresh_model(), ran.site_data(), 2))
