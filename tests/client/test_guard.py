"""The guard's noise is there, is as large as it should be, and cannot be taken off or cancelled."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support.lab import Lab
from support.private_runs import staged, table_job
from support.wiretap import Wiretap
from torch.func import functional_call, grad, vmap
from torch.nn import Linear, Sequential, Tanh
from torch.utils.data import default_collate

from unskew import InputError, Job
from unskew.client.guards.noise import COVERED, NoiseGuard, multiplier, own_variance, raise_for_few_rows
from unskew.client.policy import Policy, Refusal
from unskew.client.training.trainer import Trainer
from unskew.client.training.worker import Worker
from unskew.data.samples import Dense, Samples
from unskew.job.sections import Privacy
from unskew.job.settle import settle
from unskew.models import builtin
from unskew.models.flat import FlatModel
from unskew.models.step import OwnStep, _Function
from unskew.protos.requests import Kind
from unskew.secagg.secret import Secret
from unskew.strategies.state import Facts
from unskew.strategies.train import Train
from unskew.sums.share import Influence
from unskew.tasks.loss import Loss
from unskew.tasks.own import OwnLoss, RowFunction

GUARDED = {"privacy": {"guard": True}}
ROOMY = {"a": (40, 30, 20), "b": (30, 40, 20), "c": (20, 30, 40)}


def lengths_by_torch(module, x, y):
    def loss(weights, row, label):
        return torch.nn.functional.cross_entropy(functional_call(module, weights, row[None]), label[None])

    each = vmap(grad(loss), (None, 0, 0))(dict(module.named_parameters()), x, y)
    return torch.cat([part.flatten(1) for part in each.values()], 1).norm(dim=1).detach()


def measured(module, x, y, loss=None):
    model = FlatModel(module)
    trainer = Trainer(model, Samples(Dense(x), y), Train(micro_batch=16), loss or Loss(), None, guarded=True)
    params = model.read()[0]
    trainer.gradient(params, torch.arange(len(x)), out := torch.empty_like(params), mean=False)
    return trainer.measured(params, out)


@pytest.mark.parametrize(
    ("build", "shape", "within"),
    [(builtin.mlp, (12,), 1e-4), (partial(builtin.cnn, norm="none"), (1, 8, 8), 0.4)],
)
def test_each_rows_part_is_as_long_as_torch_finds_it(build, shape, within):
    torch.manual_seed(0)
    module, x, y = build(shape, 3).eval(), torch.randn(40, *shape), torch.arange(40) % 3
    truth = lengths_by_torch(module, x, y)
    torch.testing.assert_close(measured(module, x, y), truth, rtol=within, atol=0)


OWN_LOSSES = {
    "square": lambda z, y: (z - y) ** 2,
    "absolute": lambda z, y: (z - y).abs(),
    "capped": lambda z, y: ((z - y) ** 2).clamp(max=1),
    "bounded, as Dice is": lambda z, y: torch.sigmoid(-12 * z * y.sign()),
    "negative": lambda z, y: -torch.exp(-((z - y) ** 2)),
}


@pytest.mark.parametrize("name", OWN_LOSSES)
def test_a_step_of_ones_own_gets_the_noise_that_its_rows_true_lengths_need(name):
    def step(model, batch):
        return OWN_LOSSES[name](model(batch[0])[:, 0], batch[1])

    def covered(lengths):
        return max(lengths.square().mean().sqrt(), lengths.max() / COVERED)

    torch.manual_seed(0)
    module, x, y = Sequential(Linear(12, 16), Tanh(), Linear(16, 1)), torch.randn(64, 12), torch.randn(64)
    module[2].weight.data *= 4
    each = (
        torch.autograd.grad(step(module, row), module.parameters()) for row in zip(x[:, None], y, strict=True)
    )
    truth = torch.stack([torch.cat([part.flatten() for part in own]).norm() for own in each])
    own = OwnStep(_Function("step", name, step), (), _Function("collate", "", default_collate))
    loss = OwnLoss(RowFunction("step", name, lambda values, _: values[:, 0]), lambda *terms: terms, own)
    assert 0.8 < covered(measured(module, x, y, loss)) / covered(truth) < 2.5


def test_a_row_far_out_adds_no_more_than_a_few_others():
    torch.manual_seed(0)
    module, x, y = builtin.linear((12,), 2), torch.randn(16, 12), torch.arange(16) % 2
    x[0] *= 1000
    y[0] = module(x[:1]).argmin()
    lengths, truth = measured(module, x, y), lengths_by_torch(module, x, y)
    assert truth[0] > 500 * truth.median() and lengths[0] < 10 * lengths.median()


def test_the_quick_noise_is_normal():
    noise = Secret(b"key").rough_normal("a", 200_001)
    assert abs(noise.mean()) < 0.01 and noise.std() == pytest.approx(1, abs=0.01)
    assert (abs(noise) > 2).mean() == pytest.approx(0.0455, abs=0.003)
    assert abs(np.corrcoef(noise, Secret(b"key").rough_normal("b", len(noise)))[0, 1]) < 0.01


@pytest.mark.parametrize(
    "weights", [[0.1] * 10, [0.5, 0.5], [0.99, 0.005, 0.005], [0.4, 0.3, 0.2, 0.1], [1.0]]
)
def test_without_any_one_sites_share_the_rest_is_enough_or_that_site_is_nearly_all(weights):
    shares = [own_variance(Influence(np.array(1.0), 1.0, 500, 1.0, w), len(weights), 500) for w in weights]
    assert sum(shares) - max(shares) * (len(shares) > 1) >= 1 - 1e-9
    assert max(weights) < 0.5 or shares[0] == 1


def released(monkeypatch):
    """Each share with an influence, before and after the noise."""
    seen, add = [], NoiseGuard.share

    def noted(guard, request, share, peers):
        passed = add(guard, request, share, peers)
        if share.influence:
            seen.append((guard.site, share, passed.values - share.values))
        return passed

    monkeypatch.setattr(NoiseGuard, "share", noted)
    return seen


@pytest.mark.parametrize(
    ("method", "masked"),
    [
        *(
            (name, True)
            for name in ("summed", "fedavg", "fedavgm", "fedcm", "fedwcm", "fedbss", "wola", "stratify")
        ),
        *((name, False) for name in ("scaffold", "strata", "sfl")),
    ],
)
def test_every_update_of_a_guarded_preset_has_noise_and_masks_where_it_can(
    tmp_path, monkeypatch, method, masked
):
    seen, ran = released(monkeypatch), Lab(tmp_path).run(method, ROOMY, rounds=2, **GUARDED)
    assert ran.result["privacy"] == {"masked": masked, "guarded": True} and len(seen) >= 2
    for _, share, noise in seen:
        least = multiplier(1, 64, 1e9) * np.mean(share.influence.typical) / 2
        assert least > 0 and noise.std() > least


def test_the_size_of_the_noise_does_not_show_one_persons_gradient(tmp_path, monkeypatch):
    seen = released(monkeypatch)
    Lab(tmp_path).run("summed", ROOMY, rounds=12, **GUARDED)
    sizes = np.array(
        [
            noise[:-1].std() / own.typical / own_variance(own, 3, site.worker.people) ** 0.5
            for site, share, noise in seen
            if (own := share.influence)
        ]
    )
    site = seen[0][0]
    inputs, rows = site.briefing.inputs, site.briefing.plan.facts.rows
    due = multiplier(12, inputs, rows) * raise_for_few_rows(rows, inputs)
    assert sizes.std() > 0.08 * due and np.mean(sizes**-2) == pytest.approx(due**-2, rel=0.15)


def test_a_sites_rare_class_gets_the_noise_for_all_the_rounds_that_its_rows_are_in(tmp_path, monkeypatch):
    """Each round takes all 10 rows of the rare class, and 10 of the 100 of the common one."""
    seen, lengths, of = released(monkeypatch), [], Worker.influence
    monkeypatch.setattr(Worker, "influence", lambda *given: lengths.append(of(*given)) or lengths[-1])
    method = {"name": "strata", "loop": {"name": "strata", "least_share": 0}}
    keys = {"rounds": 32, "train": {"batch_size": 10}, **GUARDED}
    Lab(tmp_path).run(method, {"a": (100, 10), "b": (10, 10), "c": (10, 10)}, **keys)
    common, rare = (
        half.std() / own.typical for half, own in zip(np.split(seen[0][2], 2), lengths[:2], strict=True)
    )
    assert rare / common == pytest.approx(10**0.5, rel=0.25)


def test_visits_of_one_patient_count_together(tmp_path, monkeypatch):
    seen, job = released(monkeypatch), table_job(tmp_path, "data.group=patient", "data.holdout=0", rows=90)
    with staged(job.model_copy(update={"privacy": Privacy()})) as scene:
        scene.run.step()
    site, share, _ = seen[0]
    assert share.influence.people == site.worker.people == 30


def test_a_repeat_gets_the_same_bytes_and_other_values_get_other_noise(tmp_path, monkeypatch):
    tap = Wiretap(monkeypatch)
    stage = Lab(tmp_path).job("scaffold", ROOMY, rounds=1, **GUARDED)
    seen = released(monkeypatch)
    Lab(tmp_path).simulate(stage)
    site, request = seen[0][0], tap.of(Kind.EPOCHS)[0][1]
    first, again = (site.handle(Kind.EPOCHS, request).tensors["delta"] for _ in range(2))
    assert first.equal(again) and (noise := seen[-1][2]).any()
    site.handle(Kind.EPOCHS, replace(request, values=request.values | {"lr": 0.0500001}))
    assert abs(np.corrcoef(noise, seen[-1][2])[0, 1]) < 0.3


def test_a_simulation_of_a_papers_method_is_as_published_and_says_so(tmp_path, caplog):
    caplog.set_level("INFO")
    lab = Lab(tmp_path)
    left_out, off = (lab.run("fedavg", privacy={"guard": guard}) for guard in (None, False))
    assert not left_out.result["privacy"]["guarded"] and caplog.text.count("Real sites would be guarded") == 1
    assert all(weights.equal(off.weights[name]) for name, weights in left_out.weights.items())
    assert "guard" not in (left_out.folder / "job.toml").read_text()


def test_a_site_takes_an_unguarded_job_only_if_it_has_said_so(tmp_path):
    wire = Job.from_table({"privacy": {"guard": False}}).to_wire()
    for rule, flag, takes in [
        ("", False, False),
        ("", True, True),
        ("guard = false", False, True),
        ("guard = true", True, False),
    ]:
        (file := tmp_path / "policy.toml").write_text(rule)
        policy = Policy(unguarded=flag).under(file)
        if takes:
            assert not policy.admit(wire).is_guarded
        else:
            with pytest.raises(Refusal, match="--unguarded"):
                policy.admit(wire)


@pytest.mark.parametrize("method", ["stratify-relay", "fedgrab", "balancefl", "fedcda"])
def test_what_cannot_be_made_safe_is_refused_with_the_way_to_run_it(tmp_path, monkeypatch, method):
    with pytest.raises(InputError, match=r"cannot make.*privacy.guard = false.*--unguarded"):
        (lab := Lab(tmp_path)).run(method, **GUARDED)
    monkeypatch.setattr("unskew.server.run.folder.check_new", lambda job: None)
    with pytest.raises(InputError, match="cannot make"):  # by the sites
        lab.run(method, **GUARDED)


def test_a_curriculum_that_takes_few_rows_is_taken_to_take_the_same_ones():
    def exposures(method, **budget):
        job = Job.from_table({"method": method, "train": {"epochs": 1}, **budget})
        return settle(job, Facts(5, 6000, 2, (3000, 3000), 100)).exposures(0.05)

    assert (exposures("fedbss", rounds=100), exposures("fedbss", passes=5)) == (100, 100)


@pytest.mark.parametrize(
    "key",
    [
        "train.lr=0.05",
        "train.batch_size=32",
        "train.compression=none",
        "train.optimizer=adamw",
        "train.sites_per_round=1",
    ],
)
@pytest.mark.parametrize("facts", [{"sites": 2}, {"small_quorum": True}])
def test_auto_never_leaves_its_masked_large_steps(key, facts):
    plan = settle(
        Job.from_table({}).with_overrides([key]), replace(Facts(5, 6000, 2, (3000, 3000), 100), **facts)
    )
    assert (plan.method.loop.name, plan.secure, plan.guarded) == ("summed", True, True)
    assert plan.train.batch_size > 1000 and plan.train.micro_batch == (32 if "batch_size" in key else 256)
