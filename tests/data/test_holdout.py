import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data_files import table

from unskew.data.arrays import from_arrays
from unskew.data.holdout import hold_back
from unskew.data.spec import DataSpec


def numbered(labels, x=None):
    return from_arrays("site", np.arange(len(labels)) if x is None else x, labels, DataSpec())


def held_rows(raw, share=0.2, seed=0, purpose="test"):
    return set(hold_back(raw, share, seed, purpose)[1].x.ravel().tolist())


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=150),
    st.sampled_from([0.1, 0.2, 0.5]),
    st.integers(0, 99),
)
def test_every_class_gives_its_share_and_keeps_a_row(labels, share, seed):
    raw = numbered(labels)
    kept, held = hold_back(raw, share, seed, "test")
    assert sorted([*kept.x.ravel(), *held.x.ravel()]) == list(range(len(labels)))
    for name, rows in raw.class_counts().items():
        assert kept.class_counts()[name] >= 1
        assert abs(held.class_counts().get(name, 0) - share * rows) <= max(1, 0.03 * share * rows)


@given(st.lists(st.integers(0, 3), min_size=2, max_size=150), st.data())
def test_appending_rows_moves_none(labels, data):
    old = data.draw(st.integers(1, len(labels)))
    assert held_rows(numbered(labels[:old])) == {row for row in held_rows(numbered(labels)) if row < old}


def test_reordering_moves_few_and_a_seed_or_purpose_moves_most():
    raw = numbered(np.arange(6000) % 2)
    held = held_rows(raw)
    assert len(held & held_rows(raw.take(np.random.default_rng(0).permutation(6000)))) > 0.8 * len(held)
    for other in (held_rows(raw, seed=1), held_rows(raw, purpose="validation")):
        assert len(held & other) < 0.3 * len(held)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_tiny_site_keeps_something_to_train_on(rows):
    assert len(hold_back(numbered([0] * rows), 0.95, 0, "test")[0]) >= 1


def test_duplicates_stay_together_but_common_rows_do_not():
    kept, held = hold_back(numbered([0] * 300, np.tile(np.arange(100), 3)), 0.2, 0, "test")
    assert len(held) == 60 and not set(kept.x.ravel()) & set(held.x.ravel())
    kept, held = hold_back(numbered([0] * 2000, np.arange(2000) % 2), 0.2, 0, "test")
    assert set(kept.x.ravel()) == set(held.x.ravel()) == {0, 1}


def test_a_patient_stays_on_one_side_and_is_no_feature(tmp_path):
    rng = np.random.default_rng(0)
    patients = [f"{rng.choice(['p', 'P'])}{n}" for n in rng.integers(0, 50, 300)]
    site = table(
        tmp_path, "a", DataSpec(group="Who"), who=patients, x=rng.random(300), y=rng.integers(0, 2, 300)
    )
    kept, held = (set(np.char.lower(part.column("who"))) for part in hold_back(site, 0.2, 0, "test"))
    assert not kept & held and 8 <= len(held) <= 12
    assert site.features == ["x"]


def test_column_order_and_spelling_do_not_change_the_holdout(tmp_path):
    x, y = np.arange(100) * 37 % 1009, np.arange(100) % 2
    one = table(tmp_path, "a", kind=["u", "v"] * 50, x=x, y=y)
    other = table(tmp_path, "b", y=y, X=x.astype(float), Kind=["U", "V"] * 50)
    assert (
        hold_back(one, 0.2, 0, "test")[1].lines.tolist() == hold_back(other, 0.2, 0, "test")[1].lines.tolist()
    )


def test_people_are_numbered_without_gaps(tmp_path):
    cells = {"who": list("bbacca"), "x": range(6), "y": [0, 1] * 3}
    raw = table(tmp_path, "visits", DataSpec(group="who"), **cells)
    people = raw.people()
    assert sorted(people) == [0, 0, 1, 1, 2, 2] and list(people[[0, 2, 3]]) == list(people[[1, 5, 4]])
    assert sorted(raw.take([0, 1, 4]).people()) in ([0, 0, 1], [0, 1, 1])
    assert list(table(tmp_path, "plain", x=range(4), y=[0, 1] * 2).people()) == [0, 1, 2, 3]
