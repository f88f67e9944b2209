"""Images of more than 8 bits a channel."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from support.data_files import everything, image_folder

from unskew.census.stages import local_schema, plain_schema, schema_without_census
from unskew.data.arrays import from_arrays
from unskew.data.images import cache, decode
from unskew.data.read import read_data
from unskew.data.samples import Dense, Lazy
from unskew.data.spec import DataSpec
from unskew.errors import InputError

SPEC = DataSpec(image_size=8)
DEEP = np.random.default_rng(0).integers(0, 65536, (8, 8, 4), dtype=np.uint16)


def write_png(path, pixels):
    """16 bits a channel, which Pillow writes only for grey."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_tiff(path, pixels, order, compressed):
    strip = pixels.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if compressed else strip
    tags = {256: 8, 257: 8, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 8, 277: 3, 279: len(strip)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    path.write_bytes(head + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


def scans(root, levels, dtype=np.uint16, suffix="png"):
    for name, level in levels.items():
        (root / name).mkdir(parents=True)
        for index in range(3):
            Image.fromarray(np.full((8, 8), level + index, dtype)).save(root / name / f"{index}.{suffix}")
    return root


@pytest.mark.parametrize(
    ("pixels", "suffix", "white"),
    [
        (DEEP[..., 0], "png", 65535),
        (DEEP[..., 0], "pgm", 65535),
        (DEEP[..., 0].astype(">u2"), "tif", 65535),
        (DEEP[..., 0].astype(np.int32) * 3 - 70_000, "tif", 65535),
        (DEEP[..., 0].astype(np.float32) / 1000 - 9, "tif", 1),
    ],
)
def test_grey_keeps_every_level(tmp_path, pixels, suffix, white):
    Image.fromarray(pixels).save(path := tmp_path / f"scan.{suffix}")
    np.testing.assert_allclose(decode(str(path), (3, 8, 8)), [pixels * (255 / white)] * 3, rtol=1e-6)


@pytest.mark.parametrize("form", ["png", ("<", False), (">", False), ("<", True), (">", True)])
def test_colour_keeps_every_level(tmp_path, form):
    path, pixels = tmp_path / "scan", DEEP[..., :3]
    write_png(path, pixels) if form == "png" else write_tiff(path, pixels, *form)
    np.testing.assert_array_equal((decode(str(path), (3, 8, 8)) * 257).round(), pixels.transpose(2, 0, 1))
    np.testing.assert_array_equal(decode(str(path), (3, 8, 8), 1), pixels.transpose(2, 0, 1) >> 8)


@pytest.mark.parametrize("channels", [2, 4])
def test_deep_transparency_is_put_on_white(tmp_path, channels):
    write_png(tmp_path / "scan.png", pixels := DEEP[..., :channels])
    red, alpha = pixels[..., 0] / 65535, pixels[..., -1] / 65535
    expected = 255 * (red * alpha + 1 - alpha)
    np.testing.assert_allclose(decode(str(tmp_path / "scan.png"), (3, 8, 8))[0], expected, atol=1e-4)


def test_a_deep_image_is_turned_upright_and_resized_like_its_8_bit_copy(tmp_path):
    exif, pixels = Image.Exif(), DEEP[:, :6, 0] >> 8
    exif[0x0112] = 6
    Image.fromarray(pixels * 257).save(tmp_path / "16.png", exif=exif)
    Image.fromarray(np.rot90(pixels, -1).astype(np.uint8)).save(tmp_path / "8.png")
    np.testing.assert_allclose(*(decode(str(tmp_path / f"{n}.png"), (3, 5, 5)) for n in (16, 8)), atol=1.01)


@pytest.mark.parametrize("classes", [None, ["clear", "dense"]])
def test_faint_scans_are_standardised_and_survive_a_split(tmp_path, classes):
    spec = DataSpec(image_size=8, classes=classes)
    site = read_data(scans(tmp_path / "a", {"clear": 20, "dense": 180}), spec)
    schema, levels = local_schema(site, spec), np.array([20, 21, 22, 180, 181, 182])
    expected = (levels - levels.mean()) / levels.std()
    np.testing.assert_allclose(everything(schema.encode(site))[:, 0, 0, 0], expected, atol=1e-5)
    assert schema_without_census(site, spec) is None
    assert schema.with_scaling([0.5], [0.2]) == schema
    saved = local_schema(read_data(site.save(tmp_path, "a"), spec), spec)
    np.testing.assert_allclose(everything(saved.encode(site))[:, 0, 0, 0], expected, atol=1e-5)
    with pytest.raises(InputError, match="divide x by 257"):
        schema.encode(from_arrays("new", np.ones((1, 3, 8, 8), np.uint16), None, spec))


def test_sites_of_different_depths_share_one_scale(tmp_path):
    forms = [(np.uint8, 102, "png"), (np.uint16, 102 * 257, "png"), (np.float32, 0.4, "tif")]
    sites = [
        read_data(scans(tmp_path / str(level), {"grey": level, "black": 0}, dtype, suffix), SPEC)
        for dtype, level, suffix in forms
    ]
    schema = plain_schema(sites, SPEC)
    grey = [everything(schema.encode(site))[3] for site in sites]
    torch.testing.assert_close(grey[1:], [grey[0]] * 2)


def test_nearly_black_8_bit_images_are_standardised_too(tmp_path):
    site = read_data(scans(tmp_path, {"a": 0, "b": 0}, np.uint8), SPEC)
    assert everything(local_schema(site, SPEC).encode(site)).std(correction=0) == pytest.approx(1)


def test_an_unknown_pixel_becomes_the_mean(tmp_path):
    root = scans(tmp_path, {"a": 0, "b": 1}, np.float32, "tif")
    Image.fromarray(np.full((8, 8), np.nan, np.float32)).save(root / "b" / "3.tif")
    site = read_data(root, SPEC)
    rows = everything(local_schema(site, SPEC).encode(site))
    assert not rows[-1].any() and rows[:-1].std(correction=0) == pytest.approx(1)


def test_a_model_of_16_bit_arrays_gets_files_on_its_own_scale(tmp_path, caplog):
    arrays = from_arrays("site", DEEP.transpose(2, 0, 1), [0, 1, 0, 1], SPEC)
    schema = local_schema(arrays, SPEC)
    Image.fromarray(DEEP[..., 0]).save(tmp_path / "new.png")
    file = read_data(tmp_path / "new.png", SPEC, labelled=False)
    torch.testing.assert_close(everything(schema.encode(file)), everything(schema.encode(arrays))[:1])
    assert "reaches it as 65535" in caplog.text


def test_eight_bits_keep_the_top_byte(tmp_path):
    spec = SPEC.model_copy(update={"image_bits": 8})
    site = read_data(scans(tmp_path, {"clear": 10 * 256, "dense": 30 * 256 + 200}), spec)
    schema = local_schema(site, spec)
    assert (schema.mean, schema.std) == ((20,) * 3, (10,) * 3)


def test_images_are_decoded_once_if_they_fit_and_give_the_same_batches_if_not(tmp_path, monkeypatch):
    root = image_folder(tmp_path, {"cat": (200, 0, 0), "dog": (0, 200, 0)})
    kept, streamed = read_data(root, SPEC), read_data(root, SPEC)
    schema = local_schema(kept, SPEC)
    with monkeypatch.context() as full:
        full.setattr(cache, "free_memory", lambda: 0)
        lazy = schema.encode(streamed)
        expected = torch.cat(list(lazy.batches(torch.arange(8).split(3))))
    for file in root.rglob("*.png"):
        file.unlink()
    dense = schema.encode(kept)
    assert (type(lazy.inputs), type(dense.inputs), dense.inputs.x.dtype) == (Lazy, Dense, torch.uint8)
    assert torch.equal(everything(dense), expected)
    with pytest.raises(InputError, match="Can't read the image"):
        everything(lazy)


def test_a_tiff_whose_white_is_zero_comes_the_right_way_round(tmp_path):
    Image.fromarray(np.full((4, 4), 257, np.uint16)).save(tmp_path / "xray.tif", tiffinfo={262: 0})
    assert (decode(str(tmp_path / "xray.tif"), (1, 4, 4)) == 254).all()


def test_a_stack_of_pages_is_not_taken_for_its_first_but_a_preview_is_passed_over(tmp_path):
    page = Image.fromarray(np.full((8, 8), 200, np.uint8))
    for name, side in ("stack", 8), ("preview", 4):
        page.save(tmp_path / f"{name}.tif", save_all=True, append_images=[Image.new("L", (side, side))])
    assert read_data(tmp_path / "preview.tif", DataSpec(), labelled=False).moments()[0].mean == 200
    with pytest.raises(InputError, match="stack of pages"):
        read_data(tmp_path / "stack.tif", DataSpec(), labelled=False).moments()
