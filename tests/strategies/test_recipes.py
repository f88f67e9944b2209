"""Presets and parts: what a name stands for, what combines, and what is refused."""

import itertools
import math

import pytest
import torch

from unskew import InputError, Job
from unskew.strategies.method import SLOTS
from unskew.strategies.parts.objectives import Replacement
from unskew.strategies.presets import PRESETS


def method(**keys):
    return Job.from_table({"method": keys}).method


def digits(lab, name, **keys):
    table = {
        "data": {"source": "digits"},
        "method": name,
        "simulation": {"sites": 3},
        "evaluate_every": 10**6,
    }
    return lab.simulate(Job.from_table(table | keys, lab.folder)).result


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "inco"])  # it needs a ResNet
def test_every_preset_learns_digits(lab, name):
    passes = 0.3 if name == "stratify-relay" else 5
    assert digits(lab, name, passes=passes, model={"name": "linear"})["accuracy"] > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_learns_digits_from_its_name_alone(lab, name):
    keys = {"model": {"name": "nets:resnet"}} if name == "inco" else {}
    assert digits(lab, name, **keys)["accuracy"] > 0.9


@pytest.mark.slow
def test_the_relay_nears_pooled_training_with_one_class_per_site(lab):
    keys = {"simulation": {"sites": 10, "classes_per_site": 1}, "passes": 8}
    assert (
        digits(lab, "stratify-relay", **keys)["accuracy"] > digits(lab, "pooled", **keys)["accuracy"] - 0.03
    )


def test_a_table_without_a_name_changes_the_presets_own_part():
    optimizer = method(name="fedavgm", optimizer={"beta": 0.5}).optimizer
    assert (optimizer.name, optimizer.beta) == ("momentum", 0.5)
    (correction,) = method(name="fedwcm", corrections={"alpha": 0.2}).corrections
    assert (correction.alpha, correction.adaptive) == (0.2, True)


@pytest.mark.parametrize(
    ("keys", "pre", "rule"),
    [
        ({"tolerate": 2}, ["nnm"], "trimmed-mean"),
        ({"tolerate": 2, "rule": "krum"}, [], "krum"),
        ({"tolerate": 2, "pre": "arc"}, ["arc"], "trimmed-mean"),
        ({"rule": "median"}, [], "median"),
    ],
)
def test_a_defence_takes_the_place_of_the_weighted_mean(keys, pre, rule):
    built = method(name="fedavg", **keys)
    assert ([part.name for part in built.pre], built.rule.name, built.weighting.name) == (
        pre,
        rule,
        "uniform",
    )


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ({"method": {"name": "wola", "curriculum": "easy-first"}}, "no local epochs for a curriculum"),
        ({"method": {"name": "stratify", "corrections": "proximal"}}, "no local steps to correct"),
        ({"method": {"name": "stratify", "weighting": "size"}}, "leave `weighting` out"),
        ({"method": {"name": "stratify", "tolerate": 1}}, "no comparable updates"),
        ({"method": {"name": "sfl", "optimizer": "adam"}}, "no server step"),
        ({"method": {"name": "fedwcm", "tolerate": 1}}, "rests on what sites claim"),
        ({"method": {"name": "fedavg", "rule": "mean", "tolerate": 1}}, "tolerates no liar"),
        ({"method": {"name": "fedavg", "refit": True, "tolerate": 1}}, "cannot be screened"),
        ({"method": {"name": "fedwcm", "weighting": "size"}}, "follows the rarity scores"),
        ({"method": {"name": "fedavg", "corrections": ["controls", "shared-momentum"]}}, "keep one"),
        ({"method": {"name": "fedavg", "objective": ["aligned", "aligned"]}}, "only once"),
        ({"method": {"name": "wola", "optimizer": "extrapolation"}}, "use the epochs loop"),
        ({"method": {"name": "feddyn", "corrections": ["dynamic", "cross-round"]}}, "keep one"),
        ({"method": {"name": "feddyn", "tolerate": 1}}, "past the rule"),
        ({"method": {"name": "fedcda", "rule": "median"}}, "past the rule"),
        ({"method": {"name": "fedtan", "tolerate": 1}}, "past the rule"),
        ({"method": {"name": "fedcda", "corrections": {"group": 11}}}, "combinations"),
        (
            {"method": {"name": "fedcda", "curriculum": {"name": "easy-first", "warmup": "auto"}}},
            "different losses",
        ),
        ({"method": {"name": "fedgrab", "objective": ["gradient-balancer", "focal"]}}, "the whole loss"),
        ({"method": {"name": "wola", "objective": "inherited"}}, "use the epochs loop"),
        ({"method": "fedcda", "privacy": {"secure_aggregation": True}}, "which cross-round needs"),
        ({"method": "feddyn", "privacy": {"secure_aggregation": True}}, "which dynamic needs"),
        ({"method": "fedgrab", "privacy": {"secure_aggregation": True}}, "which gradient-balancer needs"),
        ({"method": "fedtan", "privacy": {"secure_aggregation": True}}, "which shared-norm needs"),
        ({"method": "scaffold", "train": {"momentum": 0.9}}, "assumes plain local SGD"),
        ({"method": "scaffold", "privacy": {"secure_aggregation": True}}, "which controls needs"),
        ({"method": "fedexp", "privacy": {"secure_aggregation": True}}, "which extrapolation needs"),
        ({"method": "strata", "privacy": {"secure_aggregation": True}}, "which the strata loop needs"),
    ],
)
def test_misfits_are_refused_with_the_reason(table, reason):
    with pytest.raises(InputError, match=reason):
        Job.from_table(table)


def test_yardsticks_ignore_parts_that_do_not_apply():
    assert method(name="pooled", tolerate=3, curriculum="easy-first").defence == method(name="pooled").defence


def test_keys_that_a_loop_does_not_read_draw_a_warning(lab, caplog):
    lab.run("heavy-ball", train={"epochs": 3})
    lab.run({"name": "fedbss", "curriculum": {"schedule": "cosine"}}, train={"epochs": 1})
    assert "train.epochs has no effect on heavy-ball" in caplog.text
    assert "the curriculum has no room to work" in caplog.text


AXES = {
    slot: list(SLOTS[slot].members) for slot in ("loop", "objective", "curriculum", "weighting", "optimizer")
}
AXES |= {"corrections": list(SLOTS["corrections"].members), "tolerate": [1], "refit": [True]}
FIVE = {site: (6, 3, 2 * (i % 2)) for i, site in enumerate("abcde")}


def pairs():
    """Every two parts of different slots, on FedAvg."""
    for one, other in itertools.combinations(AXES, 2):
        yield from ({one: a, other: b} for a in AXES[one] for b in AXES[other])


def runs_or_is_refused(lab, keys):
    try:
        ran = lab.run({"name": "fedavg"} | keys, FIVE, train={"epochs": 2}, rounds=2)
    except InputError as error:
        assert "; " in str(error), f"{keys} is refused without a remedy"
        return False
    assert ran.result["rejected"] == {}, keys
    assert all(torch.isfinite(weight).all() for weight in ran.weights.values()), keys
    assert math.isfinite(ran.result["loss"]), keys
    return True


# tests/dp and tests/trees have the other two.
@pytest.mark.parametrize("loop", [name for name in AXES["loop"] if name not in ("noised", "boosting")])
def test_each_loop_runs_with_a_part_in_every_slot_that_it_accepts(lab, loop):
    shaping = [name for name, part in SLOTS["objective"].members.items() if not issubclass(part, Replacement)]
    keys = {"loop": loop, "objective": shaping}
    wishes = {
        "curriculum": "easy-first",
        "corrections": ["proximal", "normalised", "controls"],
        "tolerate": 1,
    }
    for slot, part in (wishes | {"optimizer": "yogi", "weighting": "rarity", "refit": True}).items():
        try:
            method(name="fedavg", **keys, **{slot: part})
        except InputError:
            continue
        keys[slot] = part
    assert runs_or_is_refused(lab, keys)


@pytest.mark.slow
def test_every_pair_of_parts_runs_or_is_refused_with_its_reason(lab):
    outcomes = [runs_or_is_refused(lab, keys) for keys in pairs()]
    assert sum(outcomes) > len(outcomes) / 2


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["epochs", "gradient", "strata"])
def test_every_rule_and_pre_aggregator_runs_in_every_robust_loop(lab, loop):
    seven = dict.fromkeys("abcdefg", (4, 3, 2))
    parts = [{"rule": rule} for rule in SLOTS["rule"].members if rule != "mean"]
    for keys in [*parts, *({"pre": pre} for pre in SLOTS["pre"].members)]:
        ran = lab.run({"name": "fedavg", "loop": loop, "tolerate": 1} | keys, seven, rounds=2)
        assert [len(line["sites"]) for line in ran.metrics] == [7, 7], keys
