"""The training loss, rate and gradient norm of the metrics, against one process with all the rows."""

import numpy as np
import pytest
import torch
from support.private_runs import staged, table_job

from unskew.client.guards.noise import NoiseGuard

SGD = {"name": "summed", "optimizer": "sgd"}


@pytest.mark.parametrize(("model", "masked"), [("mlp", True), ("nets:normed", False)])
def test_they_are_those_of_a_plain_loop(lab, model, masked):
    train = {"compression": "none", "schedule": "cosine", "micro_batch": 7 if model == "mlp" else None}
    ran = lab.run(SGD, model={"name": model}, train=train, privacy={"secure_aggregation": masked})
    net, (x, y) = ran.fresh_model(), map(torch.cat, zip(*ran.site_data().values(), strict=True))

    for line, rate in zip(ran.metrics, (0.046651, 0.025, 0.0033494), strict=True):
        net.zero_grad()
        (loss := torch.nn.functional.cross_entropy(net(x), y)).backward()
        norm = torch.nn.utils.clip_grad_norm_(net.parameters(), torch.inf)
        found = [line[key] for key in ("train_loss", "gradient_norm", "learning_rate")]
        assert found == pytest.approx([loss.item(), norm.item(), rate], rel=1e-3)
        torch.optim.SGD(net.parameters(), rate).step()


def test_under_the_guard_the_loss_has_more_noise_than_a_row_is_worth(lab, monkeypatch):
    errors, add = [], NoiseGuard.share

    def noted(guard, request, share, peers):
        passed = add(guard, request, share, peers)
        if share.influence:
            errors.append(
                (passed.values[-1] - share.values[-1]) / (share.values[-1] / share.influence.people)
            )
        return passed

    monkeypatch.setattr(NoiseGuard, "share", noted)
    lab.run(SGD, rounds=10, privacy={"guard": True})
    assert len(errors) == 30 and np.std(errors) > 1


def test_under_epsilon_there_is_no_loss(tmp_path):
    with staged(table_job(tmp_path)) as scene:
        line = scene.run.step()
    assert "train_loss" not in line and line["gradient_norm"] > 0 and line["learning_rate"] > 0
