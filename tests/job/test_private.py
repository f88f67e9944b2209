"""Which jobs can be private, and what a user is told about a budget."""

import pytest
from support.private_runs import table_job

from unskew import simulate
from unskew.dp.layout import TOO_FEW
from unskew.errors import InputError
from unskew.job import Job
from unskew.queries import disclosures
from unskew.simulation.dry_run import dry_run


def private(*keys):
    return Job.from_table({"privacy": {"epsilon": 3}}).with_overrides(keys)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (["method.name=fedavg"], "fedavg: its epochs loop"),
        (["method.name=stratify"], "stratify"),
        (["method.tolerate=1"], "method.tolerate"),
        (["method.refit=true"], "method.refit"),
        (["method.name=summed", "method.objective=calibrated"], "other rows"),
        (["train.clip=0"], "train.clip"),
        (["model.name=cnn", "model.norm=batch"], "BatchNorm"),
        (["model.name=trees"], "the model trees"),
        (["data.time=days", "data.label=died"], "the task survival"),
        (["data.dates=seen"], "data.dates"),
        (["privacy.unit=group"], "needs data.group"),
        (["privacy.epsilon=0"], "privacy.epsilon"),
    ],
)
def test_what_cannot_be_covered_is_refused_by_name(keys, reason):
    with pytest.raises(InputError, match=reason):
        private(*keys)


@pytest.mark.parametrize("key", ["privacy.delta=1e-5", "privacy.colluders=2", "method.loop=noised"])
def test_a_key_that_only_looks_like_a_protection_is_refused(key):
    with pytest.raises(InputError, match=r"give privacy\.epsilon"):
        Job.from_table({}).with_overrides([key])


NET = """
from torch import nn

def build(shape, n, frozen=False):
    norm = nn.BatchNorm1d(shape[0]).requires_grad_(not frozen)
    return nn.Sequential(norm, nn.Linear(shape[0], 8), nn.Linear(8, n))

def frozen(shape, n):
    return build(shape, n, True)
"""


def test_batchnorm_is_refused_unless_it_is_frozen(tmp_path):
    (tmp_path / "normed.py").write_text(NET)
    with pytest.raises(InputError, match="BatchNorm of normed:build"):
        simulate(table_job(tmp_path, "model.name=normed:build"), tmp_path / "a")
    assert (
        simulate(table_job(tmp_path, "model.name=normed:frozen"), tmp_path / "b", report=False)["rounds"] == 6
    )


@pytest.mark.parametrize(("epsilon", "said"), [(50, "protects little"), (0.01, "cost most of the accuracy")])
def test_a_tiny_or_huge_epsilon_is_not_accepted_silently(epsilon, said):
    assert said in disclosures.page(private(f"privacy.epsilon={epsilon}"))
    assert "Warning" not in disclosures.page(private())


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ([], None),
        (["model.name=mlp"], "too small for this budget"),
        (["privacy.epsilon=0.05"], "too small for privacy.epsilon"),
        (["privacy.epsilon=50"], "protects little"),
    ],
)
def test_a_dry_run_shows_the_noise_and_warns(tmp_path, keys, warning):
    found = dry_run(table_job(tmp_path, *keys), "cpu")
    assert found["privacy"]["steps"] == found["rounds"] == 6 and found["privacy"]["noise"] > 0
    assert warning in " ".join(found["warnings"]) if warning else not found["warnings"]


def test_a_dry_run_of_too_little_data_logs_no_other_budget_than_the_job_s(tmp_path, caplog):
    caplog.set_level("INFO", "unskew")
    dry_run(table_job(tmp_path, "privacy.epsilon=0.05"), "cpu")
    assert caplog.text.count("too small for privacy.epsilon") == 1
    assert "protects little" not in caplog.text and "adds noise of" not in caplog.text


def test_a_site_says_in_full_why_a_column_is_left_out(tmp_path, caplog):
    caplog.set_level("INFO", "unskew")
    dry_run(table_job(tmp_path, 'data.classes=["ill", "well"]', rows=40, sites=6), "cpu")
    assert f"Left out, as {TOO_FEW}: ward." in caplog.messages


def test_the_model_auto_is_chosen_without_trials(tmp_path):
    assert (
        simulate(table_job(tmp_path, "model.name=auto"), tmp_path / "run", report=False)["model"] == "linear"
    )


def test_a_batch_size_becomes_a_rate(tmp_path):
    found = dry_run(table_job(tmp_path, "method.name=summed", "train.batch_size=96"), "cpu")
    assert found["privacy"]["rate"] == pytest.approx(0.1, rel=0.1)


def test_the_page_gives_the_guarantee_and_whom_it_trusts():
    page = disclosures.page(private("privacy.unit=group", "data.group=patient", "privacy.colluders=2"))
    for words in ("ε = 3", "one patient's rows", "at most 20.1", "95.3%", "all but 2 of", "provisioner"):
        assert words in page
    assert "each site's number of training rows" not in page
    assert "No differential privacy" in disclosures.page(private("method.name=pooled"))


def test_the_page_speaks_of_batchnorm_only_for_a_model_that_may_have_it():
    for name, may in (("auto", False), ("mlp", False), ("resnet18", True)):
        assert ("BatchNorm" in disclosures.page(Job.from_table({"model": {"name": name}}))) == may
