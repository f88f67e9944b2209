"""A policy file's rules, against jobs and requests that break them."""

import pytest

from unskew.client.policy import Policy, Refusal
from unskew.errors import InputError
from unskew.job import Job


def policy_of(folder, text, min_sites=None, **flags):
    (folder / "policy.toml").write_text(text)
    return Policy(**flags).under(folder / "policy.toml", min_sites)


def wire(*keys):
    return Job.from_table({}).with_overrides(keys).to_wire()


@pytest.mark.parametrize(
    ("rules", "refused", "admitted"),
    [
        ("masked = true", ["method.name=fedavg", "privacy.secure_aggregation=false"], ["method.name=fedavg"]),
        ("masked = true", ["privacy.secure_aggregation=false"], []),
        ("masked = true", ["method.tolerate=1"], ["method.name=summed"]),
        ("masked = true", ["method.name=fedexp"], ["train.lr=0.1"]),
        ("masked = true", ["method.name=pooled", "privacy.secure_aggregation=true"], []),
        ('never = ["Post Code"]', ["data.label=post code"], ["data.ignore=post code"]),
        ('never = "zip"', ["data.categorical=ZIP"], []),
        ('never = "zip"', ["data.columns=['a', 'b']"], []),
        ('never = "zip"', ["data.group=zip"], ["data.group=patient"]),
        ('allow = ["net:build"]', ["model.name=net:other"], ["model.name=net:build"]),
    ],
)
def test_a_refusal_names_its_rule_to_both_sides(tmp_path, rules, refused, admitted):
    policy, rule = policy_of(tmp_path, rules), f"`{rules.split()[0]}`"
    policy.admit(wire(*admitted))
    with pytest.raises(Refusal, match=rule) as caught:
        policy.admit(wire(*refused))
    assert rule in caught.value.public and str(tmp_path) not in caught.value.public


@pytest.mark.parametrize(
    ("text", "flag", "fewest"),
    [("", None, 3), ("min_sites = 2", None, 2), ("min_sites = 5", 2, 5), ("", 2, 2)],
)
def test_the_stricter_of_the_file_and_the_flag_holds(tmp_path, text, flag, fewest):
    assert policy_of(tmp_path, text, flag).min_sites == fewest


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("maskd = true", "did you mean 'masked'"),
        ("epsilon = -1", "epsilon: should be greater than 0"),
        ("epsilon = nan", "epsilon"),
        ("masked = ", "not valid TOML"),
        ("masked = true\nmin_sites = 1", "hides nothing"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, said):
    with pytest.raises(InputError, match=said) as caught:
        policy_of(tmp_path, text)
    assert "policy.toml" in str(caught.value)


def test_a_missing_file_is_no_empty_policy(tmp_path):
    with pytest.raises(InputError, match="not a file"):
        Policy().under(tmp_path / "policy.toml")
