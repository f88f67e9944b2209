"""What `prepare` makes of all kinds of loops, nets and loaders."""

import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from support.flower_apps import SmallApp, blobs, first_weights, gap, plain_loop
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from unskew import InputError, RunError
from unskew.client.guards.noise import NoiseGuard
from unskew.flower import MethodStrategy, prepare
from unskew.strategies import to_state_dict

slow = pytest.mark.slow
ONE_STEP = {"lr": 0.1, "batch_size": 1000, "clip": 0, "fraction_evaluate": 0}


def after_a_pooled_step(app, loss, rows=slice(None)):
    """By plain PyTorch: the sites are of one size, so their mean step is that of all rows."""
    (net := app.net()).load_state_dict(first_weights(app.net))
    x, y = (torch.cat([part[rows] for part in parts]) for parts in zip(*map(blobs, range(3)), strict=True))
    loss(net, x, y).backward()
    torch.optim.SGD(app.optimizer(net).param_groups[0]["params"], 0.1).step()
    return net.state_dict()


def cross_entropy(net, x, y):
    return functional.cross_entropy(net(x), y)


def test_items_may_be_dicts_whose_labels_the_loop_works_out():
    def loader(partition):
        return DataLoader(
            [{"img": x, "grade": int(y) + 1} for x, y in zip(*blobs(partition), strict=True)], 5
        )

    def loop(net, loader, criterion, optimizer):
        next(iter(loader))
        for _ in range(3):
            plain_loop(net, ((batch["img"], batch["grade"] - 1) for batch in loader), criterion, optimizer)

    app = SmallApp(loader=loader, loop=loop, criterion=functional.cross_entropy)
    result = app.result(MethodStrategy("fedprox", **ONE_STEP))
    assert gap(to_state_dict(result.arrays), after_a_pooled_step(app, cross_entropy)) < 1e-6
    assert result.train_metrics_clientapp[1]["secret"] == pytest.approx(0.123)


def test_later_passes_repeat_the_rounds_batches_and_train_nothing():
    means = []

    def loop(net, loader, criterion, optimizer):
        for _ in range(2):
            plain_loop(net, loader, criterion, optimizer)
        means.append(sum(len(y) for _, y in loader) / len(loader))

    strategy = MethodStrategy("fedprox", batch_size=12, fraction_evaluate=0)
    assert gap(SmallApp(loop=loop).weights(strategy), SmallApp().weights(strategy)) == 0
    assert means == [12, 12, 12]


@slow
def test_rows_may_have_another_length_at_each_node():
    def loader(partition):
        x, y = blobs(partition, 60)
        return DataLoader(TensorDataset(x[:, :, None].expand(-1, -1, 5 + partition), y), 8)

    app = SmallApp(
        net=lambda: nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 3)), loader=loader
    )
    assert gap(app.weights(MethodStrategy("fedwcm", guard=True)), first_weights(app.net)) > 1e-3


def test_class_weights_that_would_cancel_at_a_node_are_refused():
    app = SmallApp(criterion=nn.CrossEntropyLoss(torch.tensor([1.0, 5, 1])))
    with pytest.raises(InputError, match="must be the mean of each row's own loss"):
        app.weights(MethodStrategy("stratify"))


class WithMaximum(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("top", torch.zeros(4))

    def forward(self, x):
        self.top.copy_(self.top.maximum(x.amax(0)))
        return super().forward(x)


@pytest.mark.parametrize("method", ["fedprox", pytest.param("summed", marks=slow)])
def test_the_guard_refuses_a_buffer_that_could_be_one_persons_row(method):
    with pytest.raises(RunError, match="changes the model's buffer top"):
        SmallApp(net=WithMaximum).weights(MethodStrategy(method, guard=True))


@slow
def test_targets_that_summed_could_not_reach_and_a_gap_in_a_row_are_named(caplog):
    def loader(partition, shift=50.0):
        x = blobs(partition)[0]
        return DataLoader(TensorDataset(x, x[:, :1] + shift), 8)

    app = SmallApp(net=lambda: nn.Linear(4, 1), loader=loader, criterion=nn.MSELoss())
    with pytest.raises(RunError, match="scale the targets"):
        app.weights(MethodStrategy("summed"))
    x, y = blobs(0)
    x[13, 2] = torch.nan
    with pytest.raises(RunError, match="NaN for one of its rows"):
        SmallApp(loader=lambda partition: DataLoader(TensorDataset(x, y), 8)).weights(
            MethodStrategy("fedprox")
        )
    assert "Item 13 " in caplog.text


def with_a_penalty(net, loader, criterion, optimizer):
    for x, y in loader:
        (criterion(net(x), y) + net.weight.square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("method", ["fedprox", pytest.param("minibatch", marks=slow)])
def test_a_term_that_the_loop_adds_counts_as_it_did(method):
    app = SmallApp(loop=with_a_penalty)
    strategy = MethodStrategy(method, **ONE_STEP | {"batch_size": 72, "weight_decay": 0})
    expected = after_a_pooled_step(
        app, lambda net, x, y: cross_entropy(net, x, y) + net.weight.square().sum()
    )
    assert gap(app.weights(strategy), expected) < 1e-6


def test_the_guard_refuses_a_gradient_that_it_cannot_measure():
    with pytest.raises(RunError, match="the guard cannot tell what one person adds"):
        SmallApp(loop=with_a_penalty).weights(MethodStrategy("fedprox", guard=True))


@slow
@pytest.mark.parametrize("guard", [False, True])
def test_a_regression_keeps_its_own_loss(guard):
    def loader(partition):
        x = blobs(partition, 400)[0]
        return DataLoader(TensorDataset(x, x @ torch.tensor([[1.0], [-2], [0], [0.5]]) + 1), 32)

    app = SmallApp(net=lambda: nn.Linear(4, 1), loader=loader, criterion=nn.MSELoss())
    found = app.weights(MethodStrategy("scaffold", guard=guard, epochs=2, fraction_evaluate=0), 10)
    assert found["weight"].tolist() == [pytest.approx([1, -2, 0, 0.5], abs=0.15 if guard else 0.05)]
    found = app.weights(MethodStrategy("summed", guard=guard, lr=0.03, fraction_evaluate=0), 30)
    assert found["weight"].tolist() == [pytest.approx([1, -2, 0, 0.5], abs=0.5)]
    with pytest.raises(InputError, match="stratify goes by classes"):
        app.weights(MethodStrategy("stratify"))


@slow
def test_a_criterion_with_smoothing_is_kept_and_never_replaced():
    app = SmallApp(criterion=nn.CrossEntropyLoss(label_smoothing=0.3))
    expected = after_a_pooled_step(app, lambda net, x, y: app.criterion(net(x), y))
    assert gap(app.weights(MethodStrategy("fedprox", **ONE_STEP)), expected) < 1e-6
    with pytest.raises(InputError, match="wola reshapes the plain cross-entropy"):
        app.weights(MethodStrategy("wola"))
    logs = SmallApp(net=lambda: nn.Sequential(nn.Linear(4, 3), nn.LogSoftmax(1)), criterion=nn.NLLLoss())
    found, plain = (each.weights(MethodStrategy("wola", fraction_evaluate=0)) for each in (logs, SmallApp()))
    torch.testing.assert_close(found["0.weight"], plain["weight"])


def test_only_the_samplers_rows_and_the_optimizers_tied_weights_train():
    def net():
        layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)), nn.Linear(4, 3))
        layers[2].weight = layers[1].weight
        return layers

    def loader(partition):
        return DataLoader(TensorDataset(*blobs(partition)), 8, sampler=SubsetRandomSampler(range(5, 15)))

    app = SmallApp(net=net, loader=loader, optimizer=lambda net: torch.optim.Adam(net[1:].parameters()))
    expected = after_a_pooled_step(app, cross_entropy, slice(5, 15))
    assert gap(app.weights(MethodStrategy("fedprox", **ONE_STEP)), expected) < 1e-6


@slow
def test_batch_norm_is_averaged_under_local_epochs_and_refused_for_a_shared_batch():
    app = SmallApp(net=lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))
    found = app.weights(MethodStrategy("fedbss", epochs=1, curriculum={"warmup": 0}, **ONE_STEP))
    mean = torch.cat([blobs(partition)[0] for partition in range(3)]).mean(0)
    torch.testing.assert_close(found["0.running_mean"], 0.1 * mean)
    assert found["0.num_batches_tracked"] == 1
    with pytest.raises(InputError, match=r"BatchNorm layer 0 .* Use GroupNorm"):
        app.weights(MethodStrategy("stratify"))


def test_under_flowers_own_strategy_the_app_is_as_it_was():
    def loader(partition):
        return DataLoader(TensorDataset(*blobs(partition)), 100)

    app = SmallApp(loader=loader, optimizer=lambda net: torch.optim.SGD(net.parameters(), 0.1))
    assert gap(app.weights(FedAvg(fraction_evaluate=0)), after_a_pooled_step(app, cross_entropy)) < 1e-6


def never_steps(net, loader, criterion, optimizer):
    for x, y in loader:
        criterion(net(x), y).backward()


def breaks(net, loader, criterion, optimizer):
    plain_loop(net, [next(iter(loader))], criterion, optimizer)


def clamps(net, loader, criterion, optimizer):
    for batch in loader:
        plain_loop(net, [batch], criterion, optimizer)
        net.weight.data.clamp_(-0.1, 0.1)


def breaks_at_the_top(net, loader, criterion, optimizer):
    for batch, _ in zip(loader, range(2), strict=False):
        plain_loop(net, [batch], criterion, optimizer)


def weighted(partition):
    return DataLoader(TensorDataset(*blobs(partition)), 8, sampler=WeightedRandomSampler([1] * 24, 24))


def shuffled_anew(partition):
    order = torch.randperm(24)
    return DataLoader(TensorDataset(*(part[order] for part in blobs(partition))), 8)


def quotes_a_row(*_):
    raise KeyError("Jane Doe")


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"prepare": lambda net, *rest: rest}, "never calls unskew.flower.prepare"),
        ({"loop": never_steps}, "then optimizer.step"),
        ({"loop": breaks}, "with no `break`"),
        ({"loop": breaks_at_the_top}, "with no `break`"),
        ({"prepare": lambda net, *rest: prepare(net, *rest) and rest}, "must use what `prepare` returns"),
        ({"loop": clamps}, "changes the weights itself"),
        ({"criterion": nn.CrossEntropyLoss(reduction="sum")}, "its criterion is a sum"),
        ({"net": lambda: nn.Linear(4, 2)}, r"site-1 \(b\), site-2 \(c\) cannot .* count from 0 to 1"),
        ({"loader": weighted}, "ignore its loader's WeightedRandomSampler"),
        ({"loader": lambda partition: [blobs(partition)]}, "got a list for its loader"),
        ({"loader": shuffled_anew}, "seed any random split"),
        ({"loop": quotes_a_row}, "its train function failed with KeyError: 'Jane Doe'"),
    ],
)
def test_a_mistake_is_named(parts, message):
    with pytest.raises(RunError, match=message):
        SmallApp(**parts).weights(MethodStrategy("fedprox"))


@pytest.mark.parametrize("is_bag", [True, False])
def test_a_bag_of_words_gets_their_noise_and_a_table_of_positions_does_not(monkeypatch, is_bag):
    def loader(partition):
        x = torch.randn(30, 200, generator=torch.Generator().manual_seed(partition))
        return DataLoader(TensorDataset((x > 2).float() if is_bag else x, torch.arange(30) % 3), 8)

    def net():
        layer = nn.Linear(200, 3)
        layer.places = None if is_bag else nn.Embedding(4, 2).requires_grad_(False)
        return layer

    floor, sizes = NoiseGuard._for_words, []
    monkeypatch.setattr(NoiseGuard, "_for_words", lambda *given: sizes.append(size := floor(*given)) or size)
    SmallApp(net=net, loader=loader).weights(MethodStrategy("fedprox", guard=True))
    assert {size > 0 for size in sizes} == {is_bag}
