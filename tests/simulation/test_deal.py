import logging
from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from unskew.errors import InputError
from unskew.job import Job
from unskew.kits.names import check_site_names
from unskew.simulation.deal import deal
from unskew.simulation.names import site_names


@pytest.fixture
def job(tmp_path):
    """Jobs on 600 rows of classes a, b and c, where row i has x = i and is of class i mod 3."""
    rows = np.arange(600)
    np.savez(tmp_path / "rows.npz", x=rows[:, None].astype(np.float32), y=np.array(list("abc"))[rows % 3])

    def make(data=None, seed=0, **simulation):
        table = {"seed": seed, "data": {"source": "rows.npz"} | (data or {}), "simulation": simulation}
        return Job.from_table(table, tmp_path)

    return make


def pixels(raw, folder):
    with np.load(raw.save(folder, "peek")) as file:
        return file["x"].astype(float)


def row_numbers(raw, folder):
    return pixels(raw, folder).ravel().astype(int)


def true_labels(raw, folder):
    return np.array(list("abc"))[row_numbers(raw, folder) % 3]


def test_with_no_keys_ten_sites_share_the_rows_evenly(job, tmp_path):
    dealt = deal(job())
    assert list(dealt.sites) == [f"site-{index}" for index in range(10)]
    assert {len(raw) for raw in dealt.sites.values()} == {60}
    assert sorted(np.concatenate([row_numbers(raw, tmp_path) for raw in dealt.sites.values()])) == [
        *range(600)
    ]
    assert all((raw.labels == true_labels(raw, tmp_path)).all() for raw in dealt.sites.values())
    assert (dealt.test, dealt.leftover, dealt.attackers) == (None, 0, frozenset())


def test_a_key_implies_its_split(job):
    assert deal(job(alpha=0.1)).holdings() == deal(job(split="dirichlet", alpha=0.1)).holdings()
    assert deal(job(classes_per_site=1, sites=3)).holdings()["site-1"] == {"a": 0, "b": 200, "c": 0}


def test_the_papers_alpha_is_the_sum_over_classes(job):
    assert deal(job(total_alpha=1.5)).holdings() == deal(job(alpha=0.5)).holdings()
    assert deal(job(total_alpha=1.5)).holdings() != deal(job(alpha=1.5)).holdings()


def test_alpha_zero_is_one_class_per_site(job):
    assert all(sum(map(bool, held.values())) == 1 for held in deal(job(alpha=0)).holdings().values())


def test_leftovers_and_unused_keys_are_reported(job, caplog):
    with caplog.at_level(logging.INFO):
        assert deal(job(split="shards", sites=7, alpha=1)).leftover == 600 % 14
    assert "leaves 12 of 600 rows" in caplog.text
    assert "simulation.alpha has no effect" in caplog.text


def test_label_noise_spares_the_test_set_even_when_it_comes_from_the_same_file(job, tmp_path):
    dealt = deal(job(label_noise=0.4, sites=2))
    wrong = np.concatenate([raw.labels != true_labels(raw, tmp_path) for raw in dealt.sites.values()])
    assert wrong.mean() == pytest.approx(0.4, abs=0.07)
    assert len(dealt.test) == pytest.approx(120, abs=6)
    assert (dealt.test.labels == true_labels(dealt.test, tmp_path)).all()
    trained = {row for raw in dealt.sites.values() for row in row_numbers(raw, tmp_path)}
    assert trained == set(range(600)) - set(row_numbers(dealt.test, tmp_path))
    assert dealt.job.data.holdout == 0


def test_the_long_tail_follows_the_declared_order_and_spares_the_test_set(job):
    dealt = deal(job({"classes": ["c", "a", "b"], "test": "rows.npz"}, long_tail=0.25, sites=1))
    assert dealt.holdings() == {"site-0": {"c": 200, "a": 100, "b": 50}}
    assert Counter(dealt.test.labels) == {"a": 200, "b": 200, "c": 200}


@pytest.mark.parametrize(("attack", "renamed"), [("sign-flip", "abc"), ("label-flip", "cba")])
def test_attackers_come_last_with_copies(job, tmp_path, attack, renamed):
    dealt = deal(job(sites=5, attackers=3, attack=attack))
    assert dealt.attackers == {"site-2", "site-3", "site-4"}
    assert len(dealt.sites["site-0"]) + len(dealt.sites["site-1"]) + len(dealt.test) == 600
    for liar, honest in (("site-2", "site-0"), ("site-3", "site-1"), ("site-4", "site-0")):
        copy, original = dealt.sites[liar], dealt.sites[honest]
        assert (row_numbers(copy, tmp_path) == row_numbers(original, tmp_path)).all()
        assert "".join(copy.labels) == "".join(original.labels).translate(str.maketrans("abc", renamed))


@pytest.fixture
def bars(tmp_path):
    """120 copies of one image, a level bar."""
    image = np.zeros((21, 21), np.float32)
    image[9:12, 2:19] = 1
    np.savez(tmp_path / "bars.npz", x=np.stack([image] * 120), y=np.arange(120) % 2)
    return {"source": "bars.npz", "test": "bars.npz"}, image


@pytest.mark.parametrize(
    ("keys", "each"), [({}, 1), ({"domains_per_site": 2}, 2), ({"domain_alpha": 1000}, 6)]
)
def test_rotations_give_sites_their_domains_and_the_test_set_all(job, bars, tmp_path, keys, each):
    data, image = bars
    turned = np.stack([ndimage.rotate(image, 15 * j, reshape=False, order=1).ravel() for j in range(6)])

    def domains(raw):
        return [np.abs(turned - row.ravel()).sum(axis=1).argmin() for row in pixels(raw, tmp_path)]

    dealt = deal(job(data, split="rotations", sites=6, **keys))
    for index, raw in enumerate(dealt.sites.values()):
        assert index in domains(raw)
        assert len(set(domains(raw))) == each
    assert set(Counter(zip(domains(dealt.test), dealt.test.labels, strict=True)).values()) == {10}
    assert list(dealt.test.labels) == ["0", "1"] * 60


def test_feature_noise_rises_from_the_first_site_to_the_last(job, bars, tmp_path):
    data, image = bars
    dealt = deal(job(data, sites=3, feature_noise=0.2))
    deviations = [
        (pixels(raw, tmp_path).squeeze() - image).std() for raw in (*dealt.sites.values(), dealt.test)
    ]
    assert deviations == pytest.approx([0, 0.1, 0.2, 0], abs=0.005)


def write_table(path, towns):
    path.parent.mkdir(exist_ok=True)
    lines = [f"{town},{index},{'yes' if index % 2 else 'no'}" for index, town in enumerate(towns)]
    path.write_text("\n".join(["town,age,label", *lines]), encoding="utf-8")


@pytest.mark.parametrize("ignore", [[], ["town"]])
def test_a_column_names_the_sites(job, tmp_path, caplog, ignore):
    write_table(tmp_path / "towns.csv", ["São Paulo", "../up", "Test", "Bonn", "bonn ", "", "NA"] * 4)
    dealt = deal(job({"source": "towns.csv", "ignore": ignore}, by="Town"))
    sizes = {name: len(raw) for name, raw in dealt.sites.items()}
    assert sizes == {"up": 4, "Bonn": 8, "NA": 4, "Sao-Paulo": 4, "site-Test": 4}
    assert dealt.leftover == 4
    assert "4 rows have no 'Town'" in caplog.text


@pytest.mark.parametrize(
    ("data", "by", "features"),
    [
        ({}, "town", ["age"]),
        ({"categorical": "town"}, "town", ["town", "age"]),
        ({}, "label", ["town", "age"]),
    ],
)
def test_the_column_of_sites_is_a_feature_only_on_request(job, tmp_path, data, by, features):
    write_table(tmp_path / "towns.csv", ["Bonn", "Ulm", "Kiel"] * 8)
    dealt = deal(job({"source": "towns.csv", "test": "towns.csv"} | data, by=by))
    assert all(raw.features == features for raw in (*dealt.sites.values(), dealt.test))


def test_each_listed_file_is_a_site(job, tmp_path):
    paths = ["north/data.csv", "south/data.csv", "east.csv"]
    for size, path in enumerate(paths, 4):
        write_table(tmp_path / path, ["x"] * size)
    dealt = deal(job({"source": paths, "test": "east.csv"}, attackers=1))
    sizes = {name: len(raw) for name, raw in dealt.sites.items()}
    assert list(sizes.items()) == [("north-data", 4), ("south-data", 5), ("east", 6), ("attacker-0", 4)]


def test_the_rows_of_one_group_go_to_one_site(job, tmp_path):
    write_table(tmp_path / "visits.csv", [f"patient{index // 4}" for index in range(200)])
    dealt = deal(job({"source": "visits.csv", "group": "town"}, sites=4))
    patients = [patient for raw in dealt.sites.values() for patient in set(raw.column("town"))]
    assert len(patients) == len(set(patients)) == 50


def test_any_wishes_become_names_that_can_be_provisioned():
    wishes = [
        "a b",
        "a-b",
        "A-B",
        "a-b-2",
        "北京",
        "東京",
        "",
        "..",
        "server",
        "NUL.txt",
        "x" * 99,
        "x" * 100,
    ]
    names = site_names(wishes)
    check_site_names(names)
    assert (names[1], names[3]) == ("a-b", "a-b-2")


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ({"source": None}, {}, "needs data.source"),
        ({"source": ["rows.npz", "./rows.npz"]}, {}, "twice"),
        ({"source": ["rows.npz", "more.npz"]}, {"sites": 3}, "2 files in data.source make 2 sites"),
        ({}, {"split": "dirichlett"}, "did you mean 'dirichlet'"),
        ({}, {"split": "column"}, "needs `by`"),
        ({}, {"by": "town"}, "not a table"),
        ({}, {"split": "rotations"}, "Only images"),
        ({}, {"alpha": 1, "classes_per_site": 1}, "choose one with `split`"),
        ({}, {"alpha": 1, "total_alpha": 1}, "keep one"),
        ({}, {"alpha": 0, "sites": 2}, "3 classes need 3 honest sites"),
        ({}, {"long_tail": 100}, "write 0.01"),
        ({}, {"sites": 3, "attackers": 3}, "no honest one"),
        ({}, {"attackers": 10}, "no honest one"),
        ({}, {"false_counts": True}, "set `attackers`"),
        ({}, {"sites": 10**12}, "there are 600"),
        ({}, {"sites": 10**12, "classes_per_site": 1}, "there are 600"),
    ],
)
def test_what_cannot_be_dealt_is_refused_with_the_remedy(job, data, keys, message):
    with pytest.raises(InputError, match=message):
        deal(job(data, **keys))
