"""What `auto` makes of a census."""

from dataclasses import replace

import pytest

from unskew import InputError, Job
from unskew.job.guard import check_new
from unskew.job.settle import filled_in, settle
from unskew.queries import disclosures
from unskew.strategies.parts.loops import Strata
from unskew.strategies.state import Facts

EVEN = Facts(20, 60_000, 10, (6000,) * 10, 200_000, classes_per_site=2.0, can_refit=True)
TAIL = replace(EVEN, counts=(42_000, *[2000] * 9))
SECURE = {"privacy": {"secure_aggregation": True}}
SMALL = {"train": {"lr": 0.05}}
NORMED = replace(EVEN, batch_norm=True)
# The job, the census, and the loop that they call for, with whether it is masked.
CASES = [
    ({}, EVEN, "summed", True),
    ({}, TAIL, "summed", True),
    ({}, NORMED, "summed", True),
    ({}, replace(NORMED, long_lived=False), "epochs", True),
    ({"rounds": 20}, EVEN, "summed", True),
    ({"method": {"refit": True, "objective": [], "max_bytes": 1e8}}, EVEN, "summed", True),
    (SECURE, replace(EVEN, sites=2), "summed", True),
    ({"privacy": {"secure_aggregation": False}}, EVEN, "summed", False),
    ({"train": {"sites_per_round": 2}}, EVEN, "summed", True),
    ({}, replace(EVEN, sites=2), "summed", True),
    ({}, replace(EVEN, small_quorum=True), "summed", True),
    ({"privacy": {"guard": False}}, replace(EVEN, sites=2), "summed", False),
    ({"method": {"tolerate": 2}}, EVEN, "strata", False),
    ({"method": {"tolerate": 2}}, replace(EVEN, classes_per_site=8.0), "gradient", False),
    ({"method": {"rule": "median"}}, EVEN, "strata", False),
    (SMALL, EVEN, "summed", True),
]


def plan(table, facts=EVEN):
    return settle(Job.from_table(table), facts)


@pytest.mark.parametrize(("table", "facts", "loop", "masked"), CASES)
def test_the_choice_is_explained_beforehand_and_repeats_from_the_run_folder(table, facts, loop, masked):
    job = Job.from_table(table)
    chosen = settle(job, facts)
    assert (chosen.method.loop.name, chosen.secure) == (loop, masked)
    if loop != "summed" and facts.long_lived:
        assert set(disclosures.to_server(job, chosen)) <= set(disclosures.to_server(job))
    assert masked or "server sees" in " ".join(chosen.warnings + chosen.reasons)
    for same in (Job.from_table(filled_in(job, chosen)), Job.from_wire(job.to_wire())):
        again = settle(same, facts)
        assert again.method.model_dump() == chosen.method.model_dump()
        assert again.train.model_dump() == chosen.train.model_dump()
        assert (again.secure, again.rounds, again.passes) == (masked, chosen.rounds, chosen.passes)


@pytest.mark.parametrize(
    "key",
    [
        *("train.lr=0.0001", "train.momentum=0.5", "train.epochs=2", "method.optimizer=adam"),
        *("method.corrections=proximal", "method.weighting=size", "method.curriculum=easy-first"),
    ],
)
def test_a_key_that_large_steps_cannot_honour_is_refused_with_the_method_that_takes_it(key):
    with pytest.raises(InputError, match=rf"{key.partition('=')[0]}.*method.name = "):
        check_new(Job.from_table({}).with_overrides([key]))


def test_the_budget_is_a_hundred_steps_of_at_least_512_rows():
    def pace(table, **facts):
        chosen = plan(table, replace(EVEN, **facts))
        return chosen.rounds, chosen.train.batch_size

    assert pace({}) == (100, 6000) and pace({"rounds": 50}) == (50, 12_000)
    assert pace({"passes": 0.5}) == (59, 512) and pace({}, rows=200) == (50, 200)


def test_only_imbalance_brings_in_the_balanced_objective():
    assert plan({}).method.objective == ()
    assert [part.name for part in plan({}, TAIL).method.objective] == ["balanced"]


@pytest.mark.parametrize(("rarest", "strength"), [(2000, 0.5), (190, 0.75), (60, 1), (30, 1), (5, 0.5)])
def test_a_longer_tail_gets_more_lift_unless_it_is_a_handful_of_rows(rarest, strength):
    (part,) = plan({}, replace(EVEN, counts=(*[6000] * 9, rarest))).method.objective
    assert part.strength == strength


FEW = replace(EVEN, rows=5000, counts=(500,) * 10)
PARTIAL = {"train": {"sites_per_round": 5}}


@pytest.mark.parametrize(
    ("table", "facts", "stride"),
    [
        ({}, replace(FEW, width=12, is_table=True), 2),
        (SMALL, replace(FEW, width=12, is_table=True), 1),
        ({}, replace(FEW, width=784), 1),
        ({}, replace(FEW, width=784, n_params=11_000_000, convolves=True), 0.5),
        ({}, replace(EVEN, width=3072, n_params=11_000_000, convolves=True), 1),
        (PARTIAL, EVEN, 1),
        (PARTIAL, replace(FEW, width=12), 2),
        (PARTIAL, replace(EVEN, counts=(59_100, *[100] * 9)), 0.85 / 0.6),
    ],
)
def test_the_guard_changes_the_stride_only_where_its_noise_is_much_of_a_step(table, facts, stride):
    guarded, plain = (plan(table | {"privacy": {"guard": guard}}, facts) for guard in (True, False))
    assert guarded.method.optimizer.lr / plain.method.optimizer.lr == pytest.approx(stride)


def test_the_jobs_own_keys_win():
    chosen = plan(
        {"method": {"objective": [], "max_bytes": 1e6, "refit": False}, "train": {"epochs": 3}}, TAIL
    )
    assert (chosen.method.objective, chosen.method.refit, chosen.train.epochs) == ((), False, 3)
    assert "ends sooner" in chosen.reasons[-1]
    assert plan({"method": {"tolerate": 2, "rule": "median"}}).method.rule.name == "median"


def test_refit_is_chosen_only_for_a_model_that_allows_it():
    local = replace(NORMED, long_lived=False)
    assert plan({}, local).method.refit and not plan({}, replace(local, can_refit=False)).method.refit


def test_a_byte_limit_is_kept_by_what_is_really_sent(lab):
    sites = dict.fromkeys("abc", (60, 60, 60))
    keys = {"rounds": 60, "model": {"name": "mlp"}, "train": None}

    def sent(**method):
        result = lab.run({"name": "auto", **method}, sites, **keys).result
        return result["bytes_up"] + result["bytes_down"]

    free = sent()
    assert free / 10 < sent(max_bytes=free / 2) <= free / 2
    with pytest.raises(InputError, match=r"method.max_bytes.*before any training"):
        sent(max_bytes=2e6)


def test_a_few_wrong_labels_do_not_make_a_site_a_holder():
    counts, prior = [700, 240, 20, 20, 20], [0.3, 0.3, 0.2, 0.19, 0.01]
    assert Strata().held(counts, prior) == [0, 1, 4]  # the last is rare everywhere, and rarer elsewhere
    assert Strata(least_share=0).held(counts, prior) == [0, 1, 2, 3, 4]


def test_auto_learns_every_class_from_sites_that_lack_most_while_two_attack(lab):
    sites = {f"s{i}": tuple(30 * (i % 3 == label) for label in range(3)) for i in range(9)}
    keys = {"simulation": {"attackers": 2, "attack": "foe-tuned"}, "rounds": 25}
    assert lab.run({"name": "auto", "tolerate": 2}, sites, **keys).result["balanced_accuracy"] > 0.85
