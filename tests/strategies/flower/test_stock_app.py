"""Our strategies in a stock Flower app: beside Flower's own, and with replies that break those."""

import itertools
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as stock
from support.federation import Federation

from unskew import InputError, strategies
from unskew.server.transport.local_grid import LocalGrid
from unskew.strategies import MethodStrategy, to_record, to_state_dict
from unskew.strategies.presets import PRESETS
from unskew.strategies.robust.preaggregators import PREAGGREGATORS
from unskew.strategies.robust.rules import RULES

EXAMPLES = Path(__file__).parents[3] / "examples" / "flower"
NOT_FOR_APPS = {"auto": "use summed"} | dict.fromkeys(("balancefl", "fedgrab"), "takes the model apart")
NOT_FOR_APPS |= dict.fromkeys(("pooled", "alone"), "is a reference")
FOR_STOCK_APPS = ["fedavg", "fedavgm", "fedadam", "fedyogi", "fedexp"]


def node(change, examples=10, spoil=lambda content: None, loss=1.0):
    """An ordinary ClientApp that answers with change(name, tensor) for each of the model's tensors."""
    app = ClientApp()

    def reply(message, content):
        content["metrics"] = MetricRecord({"num-examples": examples, "loss": loss})
        spoil(content)
        return Message(content, reply_to=message)

    @app.train()
    def train(message, context):
        weights = {name: change(name, w) for name, w in to_state_dict(message.content["arrays"]).items()}
        return reply(message, RecordDict({"arrays": to_record(weights)}))

    @app.evaluate()
    def evaluate(message, context):
        return reply(message, RecordDict())

    return app


def adding(step, **keys):
    return node(lambda name, w: w + step, **keys)


def drawn_to(seed, examples):
    """Goes half way to a point of its own, so that every round's updates differ."""

    def change(name, w):
        return (w + torch.randn(w.shape, generator=torch.Generator().manual_seed(seed))) / 2

    return node(change, examples, loss=float(seed))


def trained(strategy, apps, rounds=1, start=None):
    start = to_record(start or {"w": torch.zeros(4)})
    return to_state_dict(strategy.start(LocalGrid(apps), start, rounds).arrays)


@pytest.fixture(scope="module", params=["local", "grpc"])
def five_nodes(request, tmp_path_factory):
    apps = {name: drawn_to(seed, 10 + 7 * seed) for seed, name in enumerate("abcde")}
    if request.param == "local":
        yield LocalGrid(apps)
        return
    federation = Federation(tmp_path_factory.mktemp("grpc"), list(apps))
    for name, app in apps.items():
        federation.join(name, app)
    yield federation.grid
    federation.close()


MOMENTUM = {"server_learning_rate": 0.7, "server_momentum": 0.8}
PAIRS = {
    "mean": lambda: (strategies.FedAvg(), stock.FedAvg()),
    "momentum": lambda: (strategies.FedAvgM(**MOMENTUM, nesterov=False), stock.FedAvgM(**MOMENTUM)),
    "median": lambda: (strategies.FedAvg(rule="median"), stock.FedMedian()),
    "trimmed": lambda: (strategies.FedAvg(rule="trimmed-mean", tolerate=1), stock.FedTrimmedAvg(beta=0.2)),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_ours_agrees_with_flowers(five_nodes, pair):
    start = {"w": torch.ones(2, 3), "b": torch.zeros(3)}
    ours, theirs = (strategy.start(five_nodes, ArrayRecord(start), 3) for strategy in PAIRS[pair]())
    torch.testing.assert_close(
        dict(ours.arrays.to_torch_state_dict()), dict(theirs.arrays.to_torch_state_dict())
    )
    for metrics in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        assert dict(getattr(ours, metrics)[3]) == pytest.approx(dict(getattr(theirs, metrics)[3]))


@pytest.mark.parametrize("strategy", [strategies.FedAdam, strategies.FedYogi])
def test_the_adaptive_steps_are_the_papers(strategy):
    x, m, v = 0.0, 0.0, 0.1**2
    for _ in range(3):
        delta = (3 - x) / 2
        m = 0.5 * m + 0.5 * delta
        v += 0.2 * (delta**2 - v if strategy is strategies.FedAdam else -(delta**2) * np.sign(v - delta**2))
        x += 0.3 * m / (v**0.5 + 0.1)
    apps = dict.fromkeys("ab", node(lambda name, w: (w + 3) / 2))
    found = trained(strategy(eta=0.3, beta_1=0.5, beta_2=0.8, tau=0.1), apps, 3)
    assert found["w"].tolist() == pytest.approx([x] * 4)


def test_muon_steps_and_decays_as_pytorchs_own_does():
    start = {
        name: torch.randn(6, 6, generator=torch.Generator().manual_seed(len(name))) for name in ("a", "bb")
    }
    apps = dict.fromkeys("ab", node(lambda name, w: w.flip(0) / 2))
    found = trained(MethodStrategy("fedavg", optimizer={"name": "muon", "lr": 0.1}), apps, 3, start)
    weights = [torch.nn.Parameter(w.clone()) for w in start.values()]
    theirs = torch.optim.Muon(weights, lr=0.1, weight_decay=0.5, momentum=0.6, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for w in weights:
            w.grad = (w - w.flip(0) / 2).detach()
        theirs.step()
    torch.testing.assert_close(list(found.values()), [w.detach() for w in weights], atol=0.01, rtol=0)


def test_fedexp_trains_from_its_last_model_and_returns_the_mean_of_two():
    # The updates 3 and -1 have a mean of 1 and a mean square of 5: each step is 5 / 2.
    strategy = MethodStrategy("fedexp", optimizer={"eps": 1e-9})
    found = trained(strategy, {"a": adding(3), "b": adding(-1)}, 3, {"w": torch.zeros(1)})
    assert found["w"].item() == pytest.approx((5 + 7.5) / 2)


def setting(record, key, value):
    def spoil(content):
        if record in content:
            content[record][key] = value

    return spoil


def weights(values):
    return setting("arrays", "w", Array(np.array(values, dtype=np.float32)))


def renaming(content):
    if "arrays" in content:
        content["arrays"]["v"] = content["arrays"].pop("w")


BAD = {
    "nan": weights([1, np.nan, 1, 1]),
    "inf": weights([np.inf] * 4),
    "overflowing": weights([1e30] * 4),
    "wrong size": weights([9] * 5),
    "would broadcast": weights([100]),
    "same size, other shape": weights([[9, 9], [9, 9]]),
    "junk": setting("arrays", "w", Array("float32", (4,), "numpy.ndarray", b"junk")),
    "whole numbers": setting("arrays", "w", Array(np.full(4, 9))),
    "renamed": renaming,
    "extra tensor": setting("arrays", "v", Array(np.zeros(1))),
    "no weights": lambda content: content.pop("arrays", None),
    "no metrics": lambda content: content.pop("metrics"),
    **{f"{n} examples": setting("metrics", "num-examples", n) for n in (1e15, -60, 0, np.nan, [10])},
}


@pytest.mark.parametrize("rule", ["mean", "median", "krum"])
@pytest.mark.parametrize("fault", BAD)
def test_a_bad_reply_is_named_and_the_round_goes_on(fault, rule, caplog):
    apps = {name: adding(1) for name in "abcefg"} | {"dud": adding(100, spoil=BAD[fault], loss=50.0)}
    strategy = MethodStrategy(rule=rule, tolerate=int(rule != "mean"), fraction_evaluate=0)
    result = strategy.start(LocalGrid(apps), to_record({"w": torch.zeros(4)}), 2)
    assert result.arrays["w"].numpy().tolist() == pytest.approx([2] * 4)
    assert result.train_metrics_clientapp[2]["loss"] == pytest.approx(1)
    assert strategy.rejected == {"dud": 2}
    assert "Rejected dud" in caplog.text


@pytest.mark.parametrize(("key", "value"), [("extra", 1), ("loss", np.nan), ("loss", [1.0, 2.0])])
def test_odd_metrics_are_left_out_and_the_update_counts(key, value, caplog):
    apps = {"a": adding(1), "b": adding(1), "odd": adding(4, spoil=setting("metrics", key, value))}
    result = strategies.FedAvg().start(LocalGrid(apps), to_record({"w": torch.zeros(1)}), 1)
    assert result.arrays["w"].numpy().item() == pytest.approx(2)
    for metrics in (result.train_metrics_clientapp, result.evaluate_metrics_clientapp):
        assert dict(metrics[1]) == pytest.approx({"loss": 1})
    assert "of odd" in caplog.text


def test_order_and_precision_of_a_reply_do_not_change_the_model():
    def swapped(content):
        if "arrays" in content:
            content["arrays"]["w"] = content["arrays"].pop("w")

    apps = {"a": node(lambda name, w: w.double() + 1, spoil=swapped), "b": adding(1), "c": adding(1)}
    found = trained(MethodStrategy(rule="krum"), apps, 1, {"w": torch.zeros(2), "b": torch.full([2], 5.0)})
    torch.testing.assert_close(found, {"w": torch.ones(2), "b": torch.full([2], 6.0)})
    assert list(found) == ["w", "b"]


@pytest.mark.parametrize(
    "keys",
    [{"rule": rule} for rule in RULES.members if rule != "mean"]
    + [{"pre": p, "rule": "median"} for p in PREAGGREGATORS.members]
    + [{}],
)
def test_every_defence_holds_a_plausible_liar(keys):
    apps = {name: adding(0.5) for name in "abcdef"} | {"liar": adding(-1000, examples=5000)}
    assert trained(MethodStrategy(tolerate=1, **keys), apps)["w"].tolist() == pytest.approx(
        [0.5] * 4, abs=0.3
    )


def test_a_crash_does_not_use_up_the_tolerance():
    apps = {name: adding(1) for name in "abc"} | {"crash": node(lambda name, w: 1 / 0), "liar": adding(1000)}
    assert trained(MethodStrategy(rule="trimmed-mean", tolerate=1), apps)["w"].tolist() == [1] * 4


@pytest.mark.parametrize("keys", [{"quorum": 3}, {"rule": "median", "tolerate": 1}])
def test_a_thin_round_leaves_the_model_as_it_was(keys):
    apps = {"a": adding(1), "b": adding(1), "crash": node(lambda name, w: 1 / 0)}
    assert trained(MethodStrategy(**keys), apps, 2)["w"].tolist() == [0] * 4


def test_dtypes_are_kept_and_buffers_bypass_the_optimiser():
    start = {
        "w": torch.zeros(2),
        "narrow": torch.zeros(2, dtype=torch.bfloat16),
        "wide": torch.tensor([1e10 + 0.125], dtype=torch.float64),
        "bn.running_var": torch.ones(2),
        "bn.num_batches_tracked": torch.tensor(2**40 + 1),
        "ema.0": torch.zeros(1),
        "mask": torch.tensor([0, -torch.inf]),
        "flags": torch.tensor([True, False]),
    }
    apps = dict.fromkeys("ab", node(lambda name, w: w if name == "flags" else w + 2))
    strategy = strategies.FedAvgM(server_momentum=0.5, nesterov=False, buffers=["ema.*"])
    gains = {"w": 5, "narrow": 5, "wide": 5, "bn.running_var": 4, "bn.num_batches_tracked": 4, "ema.0": 4}
    expected = {name: w + gains[name] if name in gains else w for name, w in start.items()}
    torch.testing.assert_close(trained(strategy, apps, 2, start), expected, rtol=0, atol=0)


def test_a_second_start_forgets_the_first_unless_it_goes_on_from_its_result():
    strategy = strategies.FedAvgM(server_momentum=0.5, nesterov=False)
    grid, start = LocalGrid(dict.fromkeys("ab", adding(2))), to_record({"w": torch.zeros(1)})
    strategy.start(grid, start, 1)
    again = strategy.start(grid, start, 1).arrays
    assert [again["w"].numpy().item(), strategy.start(grid, again, 1).arrays["w"].numpy().item()] == [2, 5]


def test_sampling_follows_the_seed():
    grid, start = LocalGrid({str(i): adding(1) for i in range(20)}), to_record({"w": torch.zeros(1)})

    def cohort(seed, server_round):
        strategy = strategies.FedAvg(fraction_train=0.25, seed=seed)
        return {
            m.metadata.dst_node_id
            for m in strategy.configure_train(server_round, start, ConfigRecord(), grid)
        }

    assert len(cohort(0, 1)) == 5
    assert cohort(0, 2) != cohort(0, 1) == cohort(0, 1) != cohort(1, 1)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_runs_or_is_refused_with_the_reason(name):
    if name in FOR_STOCK_APPS:
        assert trained(MethodStrategy(name), dict.fromkeys("ab", adding(1)))["w"].min() > 0
    else:
        reason = NOT_FOR_APPS.get(name, r"(?s)of a, b lacks unskew's mod.*mods=\[unskew_mod\].*= prepare\(")
        with pytest.raises(InputError, match=reason):
            trained(MethodStrategy(name), dict.fromkeys("ab", adding(1)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fraction_trian": 0.5}, "did you mean 'fraction_train'"),
        ({"rule": "medain"}, "did you mean 'median'"),
        ({"optimizer": {"lr": -1}}, "lr: Input should be greater than 0"),
        ({"rule": "mean", "tolerate": 1}, "tolerates no liar"),
        ({"refit": True}, "refit takes the model apart"),
        ({"tolerate": 1}, "A round has 2 nodes.*min_train_nodes"),
        ({"buffers": "ema"}, "nothing named ema"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(InputError, match=message):
        trained(MethodStrategy(**keys), dict.fromkeys("ab", adding(1)))


def test_importing_the_package_loads_neither_torch_nor_flower():
    code = "import sys, unskew.strategies; sys.exit(bool({'torch', 'flwr'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_example_learns_where_flowers_fedavg_fails(capsys):
    runpy.run_path(str(EXAMPLES / "stock" / "digits_app.py"), run_name="__main__")
    lines = [line for line in capsys.readouterr().out.splitlines() if "accuracy" in line]
    theirs, ours = (float(line.split()[-1].rstrip("%")) for line in lines)
    assert theirs < 70 and ours > 85


def test_the_vetted_rules_record_follows_the_nodes_when_some_are_absent():
    def noisy(seed, absent_in=0):
        draws, rounds = torch.Generator().manual_seed(seed), itertools.count(1)

        def change(name, w):
            if next(rounds) == absent_in:
                raise ConnectionError
            return w + torch.randn(w.shape, generator=draws)

        return node(change)

    def second_update(strategy, names):
        apps = {name: noisy(min(ord(name), ord("x")), 2 * (name == "a")) for name in names}
        models = []
        start = to_record({"w": torch.zeros(400)})
        strategy.start(LocalGrid(apps), start, 2, evaluate_fn=lambda _, arrays: models.append(arrays))
        return to_state_dict(models[2])["w"] - to_state_dict(models[1])["w"]

    vetted = second_update(MethodStrategy(rule="vetted", tolerate=2), "abcdefxy")  # x and y move as one
    torch.testing.assert_close(vetted, second_update(MethodStrategy(), "abcdef"))
