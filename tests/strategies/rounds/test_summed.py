"""Large summed steps against one process with all the rows, and what they send."""

import tracemalloc

import numpy as np
import pytest
import torch
from support.lab import assert_same, batch_sizes, distance
from support.wiretap import Wiretap

import unskew
from unskew.client.training.rows import Sampler
from unskew.errors import Unbriefed
from unskew.protos.requests import Kind
from unskew.queries import Step
from unskew.strategies.parts.newton_schulz import orthogonalised
from unskew.strategies.parts.optimizers import Muon
from unskew.strategies.rounds import summed
from unskew.strategies.rounds.downlink import KEPT, Downlink, ModelCopy
from unskew.strategies.state import Cohort, State

SGD = {"name": "summed", "optimizer": "sgd"}
ONE_CLASS = {"a": (400, 0, 0), "b": (0, 300, 0), "c": (0, 0, 100)}
MANY = {f"s{i}": tuple(100 * (i % 3 == label) for label in range(3)) for i in range(9)}
DEFAULTS = dict.fromkeys(["lr", "schedule", "batch_size", "epochs", "clip", "weight_decay"])


def pooled_descent(ran, steps):
    model, data = ran.fresh_model(), ran.site_data().values()
    x, y = (torch.cat(part) for part in zip(*data, strict=True))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("model", ["mlp", "nets:normed"])
@pytest.mark.parametrize("masked", [True, False])
def test_steps_on_all_rows_are_those_of_one_process(lab, model, masked):
    keys = {"train": {"compression": "none"}, "privacy": {"secure_aggregation": masked}}
    ran = lab.run(SGD, model={"name": model}, **keys)
    assert ran.result["privacy"] == {"masked": masked, "guarded": False}
    assert_same(ran.weights, pooled_descent(ran, 3))


@pytest.mark.parametrize("norm", ["group", "batch"])
def test_so_are_those_on_colour_images_which_lie_channels_last(lab, norm):
    files = {name: str(lab.folder / f"{name}.npz") for name in "abc"}
    for label, path in enumerate(files.values()):
        x = np.random.default_rng(label).integers(0, 256, (10, 3, 8, 8), dtype=np.uint8)
        np.savez(path, x=x, y=np.full(10, label))
    keys = {
        "data": {"source": list(files.values()), "test": files["a"]},
        "model": {"name": "cnn", "norm": norm},
    }
    ran = lab.run(SGD, train={"compression": "none"}, **keys)
    assert_same(ran.weights, pooled_descent(ran, 3))


def test_compression_both_ways_hardly_moves_the_model(lab):
    ran = lab.run(SGD, model={"name": "mlp"}, rounds=10)
    exact = pooled_descent(ran, 10)
    assert 0 < distance(ran.weights, exact) < 0.02 * distance(ran.fresh_model().state_dict(), exact)


def test_a_round_is_one_exchange_of_two_bytes_a_weight(lab):
    first, second, third = lab.run("summed", ONE_CLASS, model={"name": "mlp"}, train=DEFAULTS).metrics
    weights = 3 * 53_803
    assert third["exchanges"] - second["exchanges"] == second["exchanges"] - first["exchanges"] == 1
    assert 1.5 < (third["bytes_up"] - second["bytes_up"]) / weights < 1.65
    assert 0.5 < (third["bytes_down"] - second["bytes_down"]) / weights < 0.6


@pytest.mark.parametrize("method", ["summed", "stratify"])
def test_every_exchange_of_batchnorm_is_counted(lab, monkeypatch, method):
    tap = Wiretap(monkeypatch)
    ran = lab.run(method, model={"name": "nets:normed"}, train={"batch_size": 50}, rounds=1)
    assert ran.result["exchanges"] == sum(site == "a" for site, *_ in tap.messages) and tap.of(Kind.NORM)


def test_a_sum_that_outgrows_its_scale_is_asked_for_again(lab, monkeypatch):
    usual = lab.run(SGD, model={"name": "mlp"})
    monkeypatch.setattr(summed, "HEADROOM", 0.1)
    tight = lab.run(SGD, model={"name": "mlp"})
    assert tight.result["exchanges"] == usual.result["exchanges"] + 4
    assert_same(tight.weights, usual.weights, atol=1e-3)


def test_a_step_has_512_rows_whatever_the_job_says_and_a_small_budget_means_fewer_rounds(lab, monkeypatch):
    tap = Wiretap(monkeypatch)
    ran = lab.run("summed", MANY, passes=2, train={"batch_size": 8, "sites_per_round": 3})
    assert ran.result["rounds"] == 4 and all(len(line["sites"]) == 6 for line in ran.metrics)
    assert min(request.values["rows"] for _, request, _ in tap.of(Step.kind)) >= 512


def test_too_few_rows_draw_a_warning(lab):
    assert "50 rows. From fewer than 512" in lab.run("summed").notes["warnings"][0]
    assert lab.run("summed", ONE_CLASS).notes["warnings"] == []


def test_no_row_comes_twice_in_a_step():
    sampler = Sampler(torch.zeros(10), 0, "a")
    assert all(len(set(sampler.window(0.7 * step, 7).tolist())) == 7 for step in range(20))
    assert sorted(torch.cat([sampler.window(3, 5), sampler.window(3.5, 5)]).tolist()) == list(range(10))


@pytest.mark.parametrize("model", ["mlp", "nets:normed"])
def test_a_site_holds_only_a_micro_batch_at_once(lab, monkeypatch, model):
    sizes = batch_sizes(monkeypatch)
    ran = lab.run(SGD, ONE_CLASS, model={"name": model}, train={"batch_size": 800, "micro_batch": 64})
    assert max(sizes) <= 64 and sum(sizes) == 3 * 800
    if model == "mlp":  # BatchNorm normalises each slice by itself
        assert_same(ran.weights, pooled_descent(ran, 3), atol=0.002)


@pytest.mark.parametrize("missed", [0, 3, KEPT, KEPT + 1])
def test_a_site_rebuilds_the_servers_model_bit_for_bit_from_the_steps_that_it_missed(missed):
    torch.manual_seed(0)
    state, downlink, store = State(torch.randn(1000), torch.zeros(0)), Downlink(), {}

    def visit():
        request = Step.model_construct(**downlink.fields(state, "a"))
        assert torch.equal(ModelCopy(store, 1000).rebuilt(request), state.params)
        downlink.confirmed(["a"])
        return request

    visit()
    exact = state.params.clone()
    for _ in range(missed):
        before, step = state.params.clone(), torch.randn(1000)
        state.params, exact = before + step, exact + step
        downlink.round_off(state, before)
    assert (visit().params is not None) == (missed > KEPT)
    assert (state.params - exact).abs().max() < 0.35  # of one step's rounding, however many there were


def test_a_site_whose_copy_differs_does_not_train_on_it():
    state, downlink, store = State(torch.ones(300), torch.zeros(0)), Downlink(), {}
    downlink.fields(state, "a")
    downlink.confirmed(["a"])
    store["model"] = np.zeros(300, "<f4").tobytes()
    with pytest.raises(Unbriefed):
        ModelCopy(store, 300).rebuilt(Step.model_construct(**downlink.fields(state, "a")))
    assert "params" in downlink.fields(state, "a")


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
def test_muon_keeps_a_matrixs_directions_and_evens_out_their_lengths(shape, size):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalised(matrix * size) @ right.T
    assert 0.6 < core.diagonal().min() < core.diagonal().max() < 1.25
    assert (core - core.diagonal().diag()).abs().max() < 1e-3


def test_muon_steps_as_pytorchs_own_optimisers_do():
    torch.manual_seed(0)
    shapes = [(30, 20), (30,), (10, 30)]
    own = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    start = torch.cat([p.detach().flatten() for p in own])
    state = State(start.clone(), torch.zeros(0), shapes=shapes)
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("this PyTorch has no Muon")
    muon = torch.optim.Muon(own[::2], 0.03, 0.5, momentum=0.6, adjust_lr_fn="match_rms_adamw")
    adam = torch.optim.Adam([own[1]], 0.03 * 0.2, (0.6, 0.95))
    for _ in range(4):
        for p in own:
            p.grad = torch.randn_like(p)
        Muon().step(state, Cohort([], torch.cat([p.grad.flatten() for p in own]), torch.zeros(0)), 1.0)
        muon.step(), adam.step()
    torch.testing.assert_close(
        state.params, torch.cat([p.detach().flatten() for p in own]), atol=2e-3, rtol=0
    )


def test_masked_stratify_trains_as_plain_stratify_and_sends_no_gradient(lab, monkeypatch):
    keys = {"train": {"batch_size": 40}, "rounds": 4}
    plain, tap = lab.run("stratify", ONE_CLASS, **keys), Wiretap(monkeypatch)
    masked = lab.run("stratify", ONE_CLASS, privacy={"secure_aggregation": True}, **keys)
    assert_same(masked.weights, plain.weights)
    assert len(tap.of(Kind.GRADIENT)) == 12 and not any(reply.tensors for *_, reply in tap.of(Kind.GRADIENT))


def test_a_masked_stratified_batch_of_one_site_gets_company(lab):
    ran = lab.run("stratify", ONE_CLASS, privacy={"secure_aggregation": True}, train={"batch_size": 1})
    assert all(len(line["sites"]) == 3 for line in ran.metrics)


@pytest.mark.slow
def test_the_server_holds_no_vector_for_each_site(tmp_path):
    def peak(sites):
        peaks = []

        def watch(line):
            peaks.append(tracemalloc.get_traced_memory()[1])
            (tracemalloc.start if line["round"] == 2 else tracemalloc.stop)()

        job = {"rounds": 4, "evaluate_every": 4, "data": {"source": "digits"}, "simulation": {"sites": sites}}
        unskew.simulate(unskew.Job.from_table(job), tmp_path / str(sites), watch=watch, report=False)
        return peaks[2]

    one_upload = 55_210 * 1.5
    assert peak(24) - peak(4) < 20 * one_upload / 2
