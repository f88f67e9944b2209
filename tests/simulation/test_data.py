"""Sites whose data does not line up, from the files to the saved model."""

import re

import numpy as np
import pytest
from PIL import Image
from support.lab import assert_same, images

from unskew import InputError, Job
from unskew.cli.watching import summarise


def simulate(lab, data, **keys):
    train = {"lr": 0.2, "batch_size": 16, "schedule": "constant"}
    table = {"data": data, "model": {"name": "linear"}, "method": "fedavg", "train": train, "rounds": 10}
    return lab.simulate(Job.from_table(table | {"evaluate_every": 100} | keys, lab.folder))


def write_table(path, counts, signal=3.0):
    rng = np.random.default_rng(list(path.name.encode()))
    rows = [
        f"{rng.normal(signal * (name == 'yes')):.3f},{rng.normal(signal * (name == 'maybe')):.3f},{name}"
        for name, count in counts.items()
        for _ in range(count)
    ]
    path.write_text("\n".join(["u,v,label", *rows]) + "\n")
    return path.name


def test_sites_with_different_class_folders_share_one_map(lab):
    colours = {"cat": "red", "dog": "green", "fox": "blue"}
    for site, names in {"a": ("cat", "dog"), "b": ("dog", "fox")}.items():
        for name, size in ((name, size) for name in names for size in range(8, 13)):
            (lab.folder / site / name).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (size, 8), colours[name]).save(lab.folder / site / name / f"{size}.png")
    model = simulate(lab, {"source": ["a", "b"], "image_size": 4}).trained()
    pictures = [lab.folder / path / "8.png" for path in ("b/fox", "a/cat", "b/dog")]
    assert model.classes == ("cat", "dog", "fox")
    assert model.predict(pictures).tolist() == ["fox", "cat", "dog"]


@pytest.mark.slow
def test_a_resnet_learns_from_folders_that_hold_one_class_each(lab):
    rng = np.random.default_rng(0)
    for channel, name in enumerate(names := ["red", "green", "blue"]):
        (folder := lab.folder / f"site-{channel}" / name).mkdir(parents=True)
        for n, pixels in enumerate(rng.integers(0, 128, (20, 16, 16, 3), np.uint8)):
            pixels[..., channel] += 127
            Image.fromarray(pixels).save(folder / f"{n}.png")
    data = {"source": ["site-0", "site-1", "site-2"], "image_size": 16}
    keys = {"model": {"name": "resnet18"}, "train": {"lr": 0.002, "batch_size": 12}, "rounds": 50}
    ran = simulate(lab, data, method="stratify", **keys)  # BatchNorm's statistics take that long to settle
    assert ran.result["recall"] == dict.fromkeys(names, 1)


@pytest.mark.parametrize("method", ["fedlc", "wola", "stratify"])
def test_the_output_is_full_width_when_sites_lack_classes(lab, method):
    holdings = {"a": {"no": 30}, "b": {"no": 15, "yes": 15}, "c": {"yes": 20, "maybe": 5}}
    source = [write_table(lab.folder / f"{site}.csv", counts) for site, counts in holdings.items()]
    ran = simulate(lab, {"source": source}, method=method)
    assert ran.result["classes"] == ["maybe", "no", "yes"]
    assert ran.weights["1.weight"].shape == (3, 2)
    assert np.isfinite(ran.result["loss"])


def test_a_test_file_is_neither_trained_on_nor_altered(lab):
    keys = {"simulation": {"label_noise": 0.3}, "rounds": 8}
    ran = lab.run(**keys)
    x, y = images((0, 0, 7), 5)
    np.savez(lab.folder / "other.npz", x=x, y=y)
    assert_same(lab.run(data={"test": "other.npz"}, **keys).weights, ran.weights, 0)
    with np.load(ran.job.data.test) as test:
        right = ran.trained().predict(test["x"]) == test["y"].astype(str)
    assert (ran.result["rows"], ran.result["accuracy"]) == (60, pytest.approx(right.mean()))


def test_always_answering_no_shows_in_the_scores(lab, capsys):
    holdings = {"a": {"no": 200, "yes": 5}, "b": {"no": 200, "yes": 10}, "c": {"no": 30, "yes": 30}}
    source = [write_table(lab.folder / f"{site}.csv", counts, 0) for site, counts in holdings.items()]
    result = simulate(lab, {"source": source}).result
    assert result["accuracy"] > 0.85
    assert (result["balanced_accuracy"], result["recall"]) == (0.5, {"no": 1, "yes": 0})
    assert result["site_accuracy"]["c"] < 0.6
    summarise(result, lab.folder)
    assert re.search(r"(?s)yes +0\.0%.*balanced 50\.0%.*Worst site: c, ", capsys.readouterr().err)


def test_a_site_without_rows_is_named_and_skipped(lab, caplog):
    source = [write_table(lab.folder / f"{site}.csv", {"no": 10, "yes": 10}) for site in "abc"]
    ran = simulate(lab, {"source": [*source, write_table(lab.folder / "empty.csv", {})]})
    assert ran.metrics[-1]["sites"] == ["a", "b", "c"]
    assert "empty.csv has a header but no rows" in caplog.text


def test_with_no_rows_at_any_site_it_stops(lab):
    with pytest.raises(InputError, match="no rows"):
        simulate(lab, {"source": [write_table(lab.folder / f"{site}.csv", {}) for site in "ab"]})


def test_a_blind_server_trains_and_names_no_class(lab):
    holdings = {"a": {"no": 30}, "b": {"yes": 30}, "c": {"maybe": 30}}
    source = [write_table(lab.folder / f"{site}.csv", counts) for site, counts in holdings.items()]
    ran = simulate(lab, {"source": source}, method="stratify", privacy={"blind_server": True})
    assert ran.result["accuracy"] > 0.8
    assert not any(b"maybe" in path.read_bytes() for path in ran.folder.rglob("*") if path.is_file())


def test_validation_scores_come_from_training_rows_and_not_the_test_set(lab):
    job = lab.job(holdings=dict.fromkeys("abc", (20, 20, 10)), data={"validation": 0.2})
    assert 20 <= lab.simulate(job, validate=True).result["rows"] <= 40


def test_alone_scores_each_sites_own_model(lab):
    result = lab.run("alone", {"a": (20, 0, 0), "b": (20, 20, 0), "c": (20, 20, 20)}, passes=5).result
    own = result["site_accuracy"]
    assert own["a"] < 0.5 < own["b"] < 0.8 < own["c"]
    assert result["accuracy"] == pytest.approx(np.mean(list(own.values())))
    assert (result["bytes_up"], result["passes"]) == (0, 5)


def test_sites_that_share_a_file_are_told_only_once_that_their_labels_are_their_own(lab, caplog):
    rows = [f"{i % 7},{'abcdef'[i % 6]}" for i in range(120)]
    (lab.folder / "rows.csv").write_text("\n".join(["x,label", *rows]))
    split = {"sites": 3, "split": "classes", "classes_per_site": 2}
    simulate(lab, {"source": "rows.csv"}, simulation=split)
    assert caplog.text.count("no other site has any of the labels") == 1
