"""A site's total over all jobs."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.private_runs import staged, table_job
from typer.testing import CliRunner

from unskew.cli import build_app
from unskew.client.ledger import Ledger
from unskew.client.policy import Policy, Refusal
from unskew.job import Job


def policy_of(folder, text="epsilon = 5"):
    (folder / "policy.toml").write_text(text)
    return Policy().under(folder / "policy.toml")


def private(*keys):
    return Job.from_table({"privacy": {"epsilon": 2}}).with_overrides(keys)


BY_PATIENT = ("privacy.unit=group", "data.group=Patient")


def test_runs_add_up_and_each_is_charged_once(tmp_path):
    for receipt in "aab":
        policy_of(tmp_path).pay(private(), receipt)
    policy = policy_of(tmp_path)
    policy.check_budget(private(), "b")
    for refused in (lambda: policy.check_budget(private()), lambda: policy.pay(private(), "c")):
        with pytest.raises(Refusal, match=r"`epsilon`.*to 6, over 5"):
            refused()
    policy.pay(private("privacy.epsilon=1"), "d")
    assert [run.receipt for run in Ledger(tmp_path / "spent.json").entries()] == [*"abd"]


def test_runs_side_by_side_cannot_both_take_the_last_of_it(tmp_path):
    policy = policy_of(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        paid = [pool.submit(policy.pay, private(), str(number)) for number in range(8)]
    assert sum(not run.exception() for run in paid) == len(Ledger(tmp_path / "spent.json").entries()) == 2


@pytest.mark.parametrize(
    ("rules", "rule", "refused", "admitted"),
    [
        ("epsilon = 5", "epsilon", ["method.name=pooled"], []),
        ("epsilon = 5\ndelta = 1e-6", "delta", ["privacy.delta=1e-5"], []),
        ("colluders = 2", "colluders", [], ["privacy.colluders=2"]),
        ("epsilon = 5", "colluders", ["privacy.colluders=0"], []),
        ('epsilon = 5\ngroup = "patient"', "group", ["data.group=patient"], BY_PATIENT),
        ('epsilon = 5\ngroup = "patient"', "group", ["privacy.unit=group", "data.group=visit"], BY_PATIENT),
        ("epsilon = 3", "epsilon", BY_PATIENT, []),
    ],
)
def test_a_job_must_promise_what_the_policy_counts(tmp_path, rules, rule, refused, admitted):
    policy = policy_of(tmp_path, rules)
    policy.check_budget(policy.admit(private(*admitted).to_wire()))
    with pytest.raises(Refusal, match=f"`{rule}`"):
        policy.check_budget(policy.admit(private(*refused).to_wire()))


def test_runs_that_protected_rows_leave_nothing_for_groups(tmp_path):
    policy_of(tmp_path).pay(private(), "a")
    with pytest.raises(Refusal, match="another unit"):
        policy_of(tmp_path, 'epsilon = 50\ngroup = "patient"').check_budget(private(*BY_PATIENT))


DAMAGE = {
    "empty": lambda now, before: "",
    "cut": lambda now, before: now[:-20],
    "edited": lambda now, before: now.replace("2.0", "0.2"),
    "emptied": lambda now, before: json.dumps(json.loads(now) | {"runs": []}),
    "no ledger": lambda now, before: "[]",
    "newer": lambda now, before: now.replace('"format": 1', '"format": 2'),
    "rolled back": lambda now, before: before,
    "deleted": None,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_ledger_is_a_refusal_and_stays_as_it_is(tmp_path, damage):
    policy, path, texts = policy_of(tmp_path, "epsilon = 50"), tmp_path / "spent.json", []
    for receipt in "ab":
        policy.pay(private(), receipt)
        texts.insert(0, path.read_text())
    path.write_text(left := DAMAGE[damage](*texts)) if DAMAGE[damage] else path.unlink()
    for refused in (lambda: policy.check_budget(private()), lambda: policy.pay(private(), "a")):
        with pytest.raises(Refusal, match=r"`ledger`.*spent\.json"):
            refused()
    assert path.read_text() == left if DAMAGE[damage] else not path.exists()


def test_a_site_pays_before_its_first_release_and_looks_at_the_ledger_before_each(tmp_path):
    def under_policy(site):
        if site.name == "s0":
            site.policy = policy_of(tmp_path)

    with staged(table_job(tmp_path, "privacy.secure_aggregation=false"), under_policy) as scene:
        (paid,) = Ledger(tmp_path / "spent.json").entries()
        assert (paid.epsilon, paid.job) == (4, scene.run.job.hash)
        scene.gradient("s0")
        (tmp_path / "spent.json").write_text("")
        with pytest.raises(Refusal, match="ledger"):
            scene.gradient("s0", round=2)
        assert [asked.round for _, asked, _ in scene.heard if asked.kind == "train.clipped_step"] == [1]


def test_explain_names_the_columns_and_what_is_left(tmp_path):
    job = table_job(tmp_path, "privacy.epsilon=2", "data.ignore=ward", sites=1)
    (tmp_path / "job.toml").write_text(job.to_toml())

    def page(rules):
        policy_of(tmp_path, rules).pay(private(), "a")
        flags = ["--policy", tmp_path / "policy.toml", "--data", tmp_path / "s0.csv"]
        return CliRunner().invoke(build_app(), ["explain", *map(str, [tmp_path / "job.toml", *flags])]).output

    for words in (
        "label outcome, and the columns age, dose",
        "Not used: ward, patient",
        "Left: ε = 3",
        "leaves ε = 1",
    ):
        assert words in page("epsilon = 5")
    assert "refuses the job" in page("epsilon = 3") and "`never`" in page('never = "age"')
