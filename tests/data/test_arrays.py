import gzip
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.datasets import load_digits
from support.data_files import everything, table

from unskew.census.stages import local_schema, plain_schema
from unskew.data.arrays import from_arrays
from unskew.data.memory import from_memory
from unskew.data.raw import RawData
from unskew.data.read import read_data, read_test
from unskew.data.samples import Samples
from unskew.data.spec import DataSpec
from unskew.errors import InputError

SPEC = DataSpec()
PHOTOS = np.random.default_rng(0).integers(0, [256, 100, 30], (12, 8, 8, 3), dtype=np.uint8)


def test_digits_split_into_disjoint_stratified_parts():
    train, test = read_data("digits", SPEC), read_test(DataSpec(source="digits"))
    both, stock = RawData.concat([train, test]), load_digits()
    ours = sorted(zip(both.labels.astype(int).tolist(), both.x.reshape(-1, 64).tolist(), strict=True))
    assert ours == sorted(zip(stock.target.tolist(), stock.data.tolist(), strict=True))
    assert train.shape == (1, 8, 8)
    assert list(test.class_counts().values()) == (np.bincount(stock.target) // 5).tolist()


def test_a_built_in_set_comes_from_the_cache_with_its_class_names(tmp_path, monkeypatch):
    monkeypatch.setenv("UNSKEW_DATA", str(tmp_path))
    folder = tmp_path / "FashionMNIST" / "raw"
    folder.mkdir(parents=True)
    for name, array in (("images-idx3", PHOTOS[:2, :, :, 0]), ("labels-idx1", np.uint8([9, 1]))):
        head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (folder / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(head + array.tobytes()))
    for _ in ("unpacks", "reads the unpacked copy"):
        raw = read_data("fashion-mnist", SPEC)
        assert raw.labels.tolist() == ["Ankle boot", "Trouser"]
        np.testing.assert_array_equal(raw.x[:, 0], PHOTOS[:2, :, :, 0])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_images_are_standardised_by_channel_over_all_sites(dtype):
    sites = [from_arrays("site", part.astype(dtype), [0, 1, 2, 3], SPEC) for part in np.split(PHOTOS, 3)]
    schema = plain_schema(sites, SPEC)
    expected = (PHOTOS - PHOTOS.mean((0, 1, 2))) / PHOTOS.std((0, 1, 2))
    pooled = Samples.concat([schema.encode(site) for site in sites])
    np.testing.assert_allclose(everything(pooled), expected.transpose(0, 3, 1, 2), atol=1e-5)
    assert schema.with_scaling([0.5, 0.4, 0.2], [0.2] * 3).mean == pytest.approx((127.5, 102, 51))


def test_a_site_with_another_shape_is_told():
    sites = [
        from_arrays(name, PHOTOS[:, :side], [0, 1] * 6, SPEC)
        for name, side in zip("abc", (8, 8, 6), strict=True)
    ]
    with pytest.raises(InputError, match=r"c holds samples of shape \[3, 6, 8\].*\[3, 8, 8\]"):
        plain_schema(sites, SPEC)


def test_saved_arrays_keep_their_class_names(tmp_path):
    spec = DataSpec(relabel={"0": "cat", "*": "dog"})
    raw = from_arrays("site", PHOTOS, np.eye(3)[np.arange(12) % 3], spec).take([4, 3])
    copy = read_data(raw.save(tmp_path, "site"), raw.saved_spec(spec))
    assert copy.labels.tolist() == ["dog", "cat"]
    assert copy.digest() == raw.digest() != raw.with_labels(["cat", "dog"]).digest()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros((2, 3)), "labels": [0, 1]}, "no array 'y', only x, labels"),
        ({"x": np.zeros((2, 3)), "y": [0, 1, 1]}, "2 samples, but y has 3"),
        ({"x": np.zeros((2, 3)), "y": [0, np.nan]}, "no label for sample 1"),
        ({"x": [[np.nan], [np.inf]], "y": [0, 1]}, "infinite"),
        ({"x": np.zeros((0, 3)), "y": []}, "no rows"),
        ({"x": np.array([print, len]), "y": [0, 1]}, "Python objects, which are never loaded"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "site.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_data(tmp_path / "site.npz", SPEC)


def test_rotation_and_noise():
    raw = from_arrays("site", PHOTOS, [0, 1] * 6, SPEC)
    np.testing.assert_array_equal(raw.rotated(90).x, np.rot90(raw.x, axes=(2, 3)))
    assert np.std(raw.noisy(0.1, seed=1).x - raw.x) == pytest.approx(25.5, rel=0.05)


def test_augmentation_needs_an_rng_and_leaves_the_rows_alone():
    spec = DataSpec(augment=["flip", "crop"])
    raw = from_arrays("site", PHOTOS.astype(np.float32), [0, 1] * 6, spec)
    samples = local_schema(raw, spec).encode(raw)
    plain = everything(samples)
    changed = samples.take(torch.zeros(200, dtype=torch.long), np.random.default_rng(0))
    shifts = [(top, left) for top in range(3) for left in range(3)]
    crops = [x[:, t : t + 6, c : c + 6] for x in (plain[0], plain[0].flip(-1)) for t, c in shifts]
    seen = {next(i for i, crop in enumerate(crops) if torch.equal(crop, x[:, 1:7, 1:7])) for x in changed}
    assert len(seen) == 18
    assert torch.equal(everything(samples), plain)


def test_rows_in_memory_encode_as_their_file_does(tmp_path):
    columns = {"age": [20, None, 40, 50], "ward": ["A", "B", "A", "B"], "flag": [True, True, False, False]}
    site = table(tmp_path, "a", **columns, y=[0, 1, 0, 1])
    schema = local_schema(site, SPEC)
    expected = everything(schema.encode(site))
    frame = pl.DataFrame(columns)
    spec = DataSpec(columns=[*columns, "y"])
    for data in (frame, columns, frame.to_dicts(), frame.rows()):
        assert torch.equal(everything(schema.encode(from_memory(data, spec))), expected)
    assert torch.equal(everything(schema.encode(from_memory(frame.row(1, named=True), SPEC))), expected[1:2])
    with pytest.raises(InputError, match="takes a table with named columns"):
        schema.encode(from_memory(np.zeros((2, 3)), SPEC))


def test_a_missing_source_suggests_the_nearest(tmp_path):
    (tmp_path / "site.csv").touch()
    with pytest.raises(InputError, match=r"Did you mean 'site\.csv'"):
        read_data(tmp_path / "stie.csv", SPEC)
    with pytest.raises(InputError, match="Did you mean 'fashion-mnist'"):
        read_data(tmp_path / "fashion_mnist", SPEC)


def test_checking_the_keys_imports_nothing_heavy():
    code = "import sys, unskew.data.spec; sys.exit(bool({'numpy', 'torch', 'polars'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
