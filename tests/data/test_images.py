import numpy as np
import pytest
import torch
from PIL import Image
from support.data_files import everything, image_folder

from unskew.census.stages import local_schema, plain_schema
from unskew.data.arrays import from_arrays
from unskew.data.holdout import hold_back
from unskew.data.images import decode
from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.errors import InputError

SPEC = DataSpec(image_size=8)
CAT, DOG, FOX = (200, 0, 0), (0, 200, 0), (0, 0, 200)


def test_sites_with_different_class_folders_share_one_map(tmp_path):
    first = read_data(image_folder(tmp_path / "a", {"cat": CAT, "dog": DOG}), SPEC)
    second = read_data(image_folder(tmp_path / "b", {"Dog": DOG, "fox": FOX}, each=2), SPEC)
    schema = plain_schema([first, second], SPEC)
    assert (schema.classes, schema.counts, schema.input_shape) == (
        ("cat", "dog", "fox"),
        (4, 6, 2),
        (3, 8, 8),
    )
    assert schema.encode(second).y.tolist() == [1, 1, 2, 2]
    pooled = torch.cat([everything(schema.encode(site)) for site in (first, second)])
    torch.testing.assert_close(pooled.mean((0, 2, 3)), torch.zeros(3))
    torch.testing.assert_close(pooled.std((0, 2, 3), correction=0), torch.ones(3))


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 80, "png", [80, 80, 80]),
        ("1", 1, "bmp", [255, 255, 255]),
        ("I;16", 80 * 256, "png", [80, 80, 80]),
        ("RGBA", (9, 9, 9, 0), "png", [255, 255, 255]),
        ("P", (10, 20, 30), "gif", [10, 20, 30]),
        ("CMYK", (0, 255, 255, 0), "jpg", [255, 0, 0]),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (20, 11), colour).save(path := tmp_path / f"image.{suffix}")
    np.testing.assert_allclose(decode(str(path), (3, 4, 4)).reshape(3, -1).T, [expected] * 16, atol=2)


def test_a_photograph_is_turned_upright(tmp_path):
    upright = np.zeros((16, 16), np.uint8)
    upright[:8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "photo.jpg", exif=exif)
    np.testing.assert_allclose(decode(str(tmp_path / "photo.jpg"), (1, 16, 16))[0], upright, atol=3)


def test_stray_files_are_skipped_and_a_broken_image_is_named(tmp_path, caplog):
    root = image_folder(tmp_path, {"cat": CAT, "dog": DOG, ".ipynb_checkpoints": FOX})
    for name in ("cat/._0.png", "cat/Thumbs.db", "cat/notes.txt", "cover.png"):
        (root / name).write_text("no image")
    (root / "dog" / "loop").symlink_to(root)
    assert read_data(root, SPEC).class_counts() == {"cat": 4, "dog": 4}
    assert "cat/notes.txt, cover.png." in caplog.text
    (root / "dog" / "3.png").write_bytes((root / "dog" / "3.png").read_bytes()[:50])
    with pytest.raises(InputError, match=r"dog/3\.png") as caught:
        local_schema(read_data(root, SPEC), SPEC)
    assert "dog" not in caught.value.public


def test_an_enormous_image_is_refused(tmp_path):
    Image.new("1", (9_000, 9_000)).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match="more than 80,000,000 pixels"):
        decode(str(tmp_path / "huge.png"), (3, 8, 8))


def test_folders_that_are_not_classes_are_explained(tmp_path):
    image_folder(tmp_path / "train", {"cat": CAT})
    image_folder(tmp_path / "test", {"cat": CAT})
    with pytest.raises(InputError, match="holds splits"):
        read_data(tmp_path, SPEC)
    with pytest.raises(InputError, match="no folders of images"):
        read_data(tmp_path / "train" / "cat", SPEC)


def test_prediction_takes_a_flat_folder_or_one_file_at_the_models_size(tmp_path):
    site = read_data(image_folder(tmp_path, {"cat": CAT, "dog": DOG}, each=11), SPEC)
    schema = local_schema(site, SPEC)
    expected = everything(schema.encode(site))
    flat = read_data(tmp_path / "dog", DataSpec(), labelled=False)
    assert flat.ids.tolist() == [str(tmp_path / "dog" / f"{index}.png") for index in range(11)]
    batches = schema.encode(flat).batches(torch.arange(11).split(4))
    assert torch.equal(torch.cat(list(batches)), expected[11:])
    one = read_data(tmp_path / "cat" / "2.png", DataSpec(), labelled=False)
    assert torch.equal(everything(schema.encode(one)), expected[2:3])


def test_a_model_trained_on_unit_arrays_takes_files(tmp_path):
    arrays = from_arrays("site", np.stack([np.zeros((5, 5)), np.ones((5, 5))]), [0, 1], SPEC)
    Image.new("RGB", (9, 9), "white").save(tmp_path / "white.png")
    white = local_schema(arrays, SPEC).encode(read_data(tmp_path / "white.png", SPEC, labelled=False))
    torch.testing.assert_close(everything(white), torch.ones(1, 1, 5, 5))


def test_saved_images_give_the_same_schema_and_holdout(tmp_path):
    site = read_data(image_folder(tmp_path / "a", {"cat": CAT, "dog": DOG}, each=10), SPEC)
    copy = read_data(site.save(tmp_path, "a"), site.saved_spec(SPEC))
    schema = local_schema(site, SPEC)
    assert local_schema(copy, SPEC) == schema
    ours, theirs = (everything(schema.encode(hold_back(raw, 0.2, 0, "test")[1])) for raw in (site, copy))
    assert len(ours) == 4 and torch.equal(ours, theirs)


FACTORY = """
import torch

class Rows(torch.utils.data.Dataset):
    classes = ["low", "high"]
    targets = [0] * 6  # out of date

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.full((2,), float(index)), torch.tensor(index // 3)

def broken():
    raise KeyError("no such study")
"""


def test_a_dataset_is_used_as_it_is_and_only_if_allowed(tmp_path):
    (tmp_path / "site_rows.py").write_text(FACTORY)
    source = DataSpec(source="site_rows:Rows").anchored(tmp_path).source
    with pytest.raises(InputError, match="--allow site_rows:Rows"):
        read_data(source, SPEC)
    raw = read_data(source, SPEC, allow=["site_rows:Rows"]).take([5, 1])
    assert raw.labels.tolist() == ["high", "low"]
    assert everything(local_schema(raw, SPEC).encode(raw)).tolist() == [[5, 5], [1, 1]]
    with pytest.raises(InputError, match="KeyError: 'no such study'"):
        read_data(source.replace("Rows", "broken"), SPEC, allow=["site_rows:broken"])
