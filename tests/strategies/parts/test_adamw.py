"""train.optimizer = "adamw" against torch's own."""

import pytest
import torch
from support.lab import SKEWED, assert_same
from torch.nn.functional import cross_entropy

import unskew

ADAMW = {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.3, "batch_size": 1000}


def by_torch(model, x, y, steps):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.3)
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.state_dict()


def test_local_epochs_average_the_sites_own_adamw(lab):
    ran = lab.run("fedavg", rounds=2, train=ADAMW | {"epochs": 3})

    expected, sites = ran.fresh_model().state_dict(), ran.site_data()
    rows = sum(len(y) for _, y in sites.values())
    for _ in range(2):
        mean = dict.fromkeys(expected, 0)
        for x, y in sites.values():
            (model := ran.fresh_model()).load_state_dict(expected)
            own = by_torch(model, x, y, 3)
            mean = {key: mean[key] + own[key] * len(y) / rows for key in mean}
        expected = mean
    assert_same(ran.weights, expected)


def test_where_sites_send_gradients_it_is_pooled_adamw(lab):
    ran = lab.run("summed", SKEWED, rounds=4, train=ADAMW | {"compression": "none"})

    x, y = (torch.cat(parts) for parts in zip(*ran.site_data().values(), strict=True))
    assert_same(ran.weights, by_torch(ran.fresh_model(), x, y, 4), atol=1e-4)
    again = lab.simulate(unskew.Job.load(ran.folder / "job.toml"))
    assert_same(again.weights, ran.weights, atol=0)


@pytest.mark.parametrize("method", ["fedavg", pytest.param("auto", marks=pytest.mark.slow)])
def test_the_default_rate_trains_digits(tmp_path, method):
    table = {"data": {"source": "digits"}, "method": method, "train": {"optimizer": "adamw"}, "passes": 10}
    job = unskew.Job.from_table(table | {"simulation": {"sites": 3, "split": "iid"}})
    assert unskew.simulate(job, tmp_path, report=False)["accuracy"] > 0.93


@pytest.mark.parametrize(
    ("method", "train", "remedy"),
    [
        ("fedavg", {"optimizer": "adam"}, "'sgd' or 'adamw'"),
        ("fedavg", ADAMW | {"momentum": 0.9}, "adamw has its own"),
        ("scaffold", ADAMW, "remove train.optimizer"),
        ({"name": "minibatch", "optimizer": "momentum"}, ADAMW, "name the same thing"),
    ],
)
def test_misfits_are_refused(lab, method, train, remedy):
    with pytest.raises(unskew.InputError, match=remedy):
        lab.run(method, train=train)
