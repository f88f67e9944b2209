"""A table of paths, against what nibabel and pydicom write and read."""

import nibabel
import numpy as np
import pydicom
import pytest
import torch
from PIL import Image
from support.scan_files import dicom_series, nifti, table

import unskew
from unskew.census.stages import local_schema, plain_schema
from unskew.data.raw import RawData
from unskew.data.read import read_data
from unskew.data.scans.formats import read_scan, write_mask
from unskew.data.scans.loading import read_mask
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.job.init.starter import starter_job
from unskew.simulation.write import write_split

RNG = np.random.default_rng(0)
SPEC = DataSpec(files="scan", label="ill")
MASKS = DataSpec(files="scan", label="mask", task="segmentation")
TURNED = np.array([[0, 0, -3, 9], [2, 0, 0, -4], [0, -1, 0, 7], [0, 0, 0, 1.0]])  # its axes run to A, I and L


def everything(schema, raw):
    return schema.encode(raw).take(torch.arange(len(raw)))


def test_a_series_has_the_voxels_that_pydicom_gives(tmp_path):
    dicom_series(tmp_path, RNG.integers(0, 4000, (5, 6, 7)), slopes=[1, 0.5, 2, 0.25, 1])
    slices = sorted(map(pydicom.dcmread, tmp_path.iterdir()), key=lambda file: file.ImagePositionPatient[2])

    scan = read_scan(str(tmp_path))

    assert np.array_equal(scan.voxels[0], [pydicom.pixels.apply_rescale(s.pixel_array, s) for s in slices])
    assert scan.spacing == pytest.approx((2.5, 0.8, 0.5)) and scan.scale == "absolute"


def test_a_series_with_a_gap_or_a_second_series_is_refused(tmp_path):
    stored = np.ones((5, 4, 4))
    with pytest.raises(InputError, match="not evenly spaced"):
        read_scan(str(dicom_series(tmp_path / "gap", stored, places=[0, 1, 2, 4, 5])))
    dicom_series(tmp_path / "two", stored)
    with pytest.raises(InputError, match="holds 2 DICOM series"):
        read_scan(str(dicom_series(tmp_path / "two", stored)))


def test_a_volume_is_turned_upright_and_its_mask_is_written_back_as_it_lay(tmp_path):
    image = nibabel.Nifti1Image(RNG.normal(500, 90, (5, 6, 7, 2)), TURNED)
    image.set_data_dtype(np.int16)  # so that it is stored with a slope
    nibabel.save(image, path := tmp_path / "scan.nii.gz")
    stored = nibabel.load(path)

    scan = read_scan(str(path))
    write_mask((scan.voxels[0] > 500).astype(np.uint8), scan, tmp_path / "mask.nii.gz")

    upright = nibabel.as_closest_canonical(stored).get_fdata()[::-1, ::-1].T
    np.testing.assert_allclose(scan.voxels, upright, rtol=1e-5)
    assert scan.spacing == (1, 2, 3)
    mask = nibabel.load(tmp_path / "mask.nii.gz")
    np.testing.assert_allclose(mask.affine, TURNED, atol=1e-5)
    assert np.array_equal(mask.get_fdata(), stored.get_fdata()[..., 0] > 500)


def test_a_cropped_mask_is_placed_by_its_header_and_a_stray_one_is_refused(tmp_path):
    scan = read_scan(str(nifti(tmp_path / "scan.nii", np.zeros((8, 8, 8), np.float32))))
    shifted = np.eye(4)
    shifted[:3, 3] = 1, 2, 3
    crop = nifti(tmp_path / "crop.nii", np.full((2, 2, 2), 4, np.uint8), shifted)

    write_mask(read_mask(str(crop), scan, {"4": "1"}), scan, tmp_path / "full.nii.gz")

    found = np.argwhere(nibabel.load(tmp_path / "full.nii.gz").get_fdata() == 1)
    assert (found.min(0).tolist(), found.max(0).tolist()) == ([1, 2, 3], [2, 3, 4])
    with pytest.raises(InputError, match="its header puts it somewhere else"):
        read_mask(str(nifti(tmp_path / "stray.nii", np.ones((8, 8, 8), np.uint8), shifted)), scan, {})


def test_sites_with_other_spacings_orientations_and_scales_give_the_same_input(tmp_path):
    x, y, z = np.meshgrid(*[np.linspace(-1, 1, 24)] * 3, indexing="ij")
    fine = np.exp(-4 * ((x - 0.3) ** 2 + y**2 + 2 * (z + 0.2) ** 2)).astype(np.float32)
    coarse = fine.reshape(24, 24, 12, 2).mean(3)[::-1] * 3000
    nifti(tmp_path / "a.nii", fine)
    nifti(tmp_path / "b.nii", coarse, np.diag([-1, 1, 2, 1]))
    sites = [read_data(table(tmp_path / f"{n}.csv", ["scan", "ill"], [[f"{n}.nii", n]]), SPEC) for n in "ab"]

    schema = plain_schema(sites, SPEC)

    first, second = (everything(schema, site) for site in sites)
    assert first.std() > 0.9 and (first - second).abs().mean() < 0.03


@pytest.fixture
def photos(tmp_path):
    rows = []
    for number in range(60):
        pixels = RNG.normal(100 + 40 * (number % 2), 20, (*RNG.integers(10, 20, 2), 3))
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{number}.png")
        rows.append([f"{number}.png", 30 + number % 4 // 2 * 40, number % 2, int(number % 4 == 3)])
    return table(tmp_path / "photos.csv", ["scan", "age", "bright", "ill"], rows)


@pytest.mark.slow
def test_columns_are_inputs_beside_the_image_only_if_listed(photos):
    data = {"source": "photos.csv", "files": "scan", "label": "ill", "image_size": 8, "use": ["age"]}
    table = {"rounds": 25, "data": data, "model": {"name": "cnn"}, "simulation": {"sites": 3}}

    result = unskew.simulate(unskew.Job.from_table(table, photos.parent), photos.parent / "run")

    assert result["accuracy"] == 1  # it takes both to tell
    model, row = unskew.load(photos.parent / "run"), {"scan": str(photos.parent / "3.png")}
    assert model.predict([row | {"age": 70}, row | {"age": 30}]).tolist() == ["1", "0"]
    assert local_schema(read_data(photos, SPEC), SPEC).input_shape == (3, 64, 64)


@pytest.mark.slow
def test_a_folder_of_series_trains_and_no_header_reaches_a_run(tmp_path):
    for number in range(90):
        stored = RNG.normal(1000 + 100 * (number % 2), 50, (RNG.integers(4, 7), 12, 16))
        dicom_series(
            tmp_path / "scans" / ("well", "ill")[number % 2] / str(number), stored, patient=f"Secret{number}"
        )
    starter = starter_job([str(tmp_path / "scans")], tmp_path, label=None, columns=None)
    (tmp_path / "job.toml").write_text(starter.text)

    result = unskew.simulate(
        unskew.Job.load(tmp_path / "job.toml", ["rounds=15", "simulation.sites=3"]), tmp_path / "run"
    )

    assert result["accuracy"] == 1
    assert unskew.load(tmp_path / "run").predict(tmp_path / "scans/ill/1").tolist() == ["ill"]
    assert not any(b"Secret" in file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("ids", "keys", "people"),
    [
        ("P1 P2 P1 P3", {}, 3),
        ("P1 P2 P1 P3", {"group": False}, 4),
        ("A1 A1 A1 A1", {}, 4),
        ("X X Y Y", {}, 4),
    ],
)
def test_without_a_column_for_it_the_headers_say_whose_a_scan_is(tmp_path, ids, keys, people):
    rows = [
        (dicom_series(tmp_path / f"s{at}", RNG.random((2, 4, 4)) * 99, patient=id_).name, "ab"[at % 2])
        for at, id_ in enumerate(ids.split())
    ]
    raw = read_data(table(tmp_path / "rows.csv", ["scan", "ill"], rows), SPEC.model_copy(update=keys))
    assert len(set(raw.people())) == people


def test_a_mask_in_black_and_white_among_several_structures_is_named(tmp_path):
    for name, array in {"scan": RNG.random((4, 4)), "two": 2 * np.eye(4), "white": 255 * np.eye(4)}.items():
        np.save(tmp_path / name, array)
    rows = table(
        tmp_path / "rows.csv", ["scan", "mask"], [["scan.npy", f"{n}.npy"] for n in ("two", "white")]
    )
    with pytest.raises(InputError, match=r"white\.npy: it has the labels 0 and 255.*data\.relabel"):
        read_data(rows, MASKS)
    relabelled = read_data(rows, MASKS.model_copy(update={"relabel": {"255": "2"}}))
    assert len(local_schema(relabelled, MASKS).target.labels) == 3


@pytest.mark.parametrize("spec", [SPEC, MASKS])
def test_a_scan_whose_header_is_in_centimetres_is_refused(tmp_path, spec):
    nifti(tmp_path / "mask.nii", np.ones((9, 9, 9), np.uint8))
    for name, unit in {"a": 1, "b": 1, "small": 0.1}.items():
        nifti(tmp_path / f"{name}.nii", RNG.random((9, 9, 9)), np.diag([unit, unit, unit, 1]))
    rows = table(tmp_path / "rows.csv", ["scan", "mask", "ill"], [(f"{n}.nii", "mask.nii", n) for n in "ab"])
    schema = local_schema(read_data(rows, spec), spec)
    with pytest.raises(InputError, match=r"small\.nii: .* 0\.1 times as long .* millimetres"):
        everything(schema, read_data(tmp_path / "small.nii", spec, labelled=False))


def test_split_writes_tables_that_lead_to_the_same_files(photos):
    keys = {"source": "photos.csv", "files": "scan", "label": "ill", "use": ["age"]}
    job = unskew.Job.from_table({"data": keys, "simulation": {"sites": 2}}, photos.parent)

    files = write_split(job, photos.parent / "elsewhere").values()

    served = unskew.Job.load(photos.parent / "elsewhere/job.toml").data
    rows = [read_data(photos, job.data), RawData.concat([read_data(file, served) for file in files])]
    whole, parts = (
        sorted(zip(own.fingerprints(), own.labels, own.numbers("age"), strict=True)) for own in rows
    )
    assert whole == parts


def test_a_job_cannot_make_up_paths():
    with pytest.raises(InputError, match="can't make paths"):
        unskew.Job.from_table({"data": {"files": "scan", "derive": {"Scan": "'/srv/other.dcm'"}}})


def test_init_writes_a_job_for_generation(tmp_path):
    rows = table(
        tmp_path / "rows.csv", ["ask", "reply"], [[f"What is {n} and 1?", "None"] for n in range(30)]
    )
    starter = starter_job([str(rows)], tmp_path, label="reply", columns=None, task="generation", text="ask")
    (tmp_path / "job.toml").write_text(starter.text)

    job = unskew.Job.load(tmp_path / "job.toml")

    assert job.model.generates and len(read_data(rows, job.data)) == 30


def test_init_finds_the_paths_and_the_masks(photos):
    text = starter_job([str(photos)], photos.parent, label="ill", columns=None).text
    assert 'files = ["scan"]' in text and "segmentation" not in text
    for number in range(6):
        size = Image.open(photos.with_name(f"{number}.png")).size
        Image.fromarray(255 * np.eye(*size[::-1], dtype=np.uint8)).save(photos.with_name(f"m{number}.png"))
    table(photos, ["truth", "picture"], [[f"m{number}.png", f"{number}.png"] for number in range(6)])

    photos.with_name("job.toml").write_text(
        starter_job([str(photos)], photos.parent, label=None, columns=None).text
    )

    job = unskew.Job.load(photos.with_name("job.toml"))
    assert (job.data.files, job.data.label, job.model.name) == (("picture",), "truth", "unet")


@pytest.mark.parametrize(
    ("scan", "mask", "message"),
    [
        ("gone.npy", "mask.npy", r"line 2, column 'scan': there is no .*gone\.npy"),
        ("scan.npy", "small.npy", r"small\.npy: its size is \[3, 4\], and .*scan\.npy has \[6, 6\]"),
        ("scan.npy", "scan.npy", "a mask holds whole numbers"),
        ("torn.nii.gz", "mask.npy", r"Can't use .*torn\.nii\.gz"),
        ("objects.npy", "mask.npy", r"Can't use .*objects\.npy"),
    ],
)
def test_a_bad_file_is_named_before_training(tmp_path, scan, mask, message):
    arrays = {
        "scan": RNG.random((6, 6)),
        "mask": np.eye(6),
        "small": np.ones((3, 4)),
        "objects": np.array([{}]),
    }
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    torn = nifti(tmp_path / "torn.nii.gz", RNG.random((30, 30, 30)))
    torn.write_bytes(torn.read_bytes()[:9000])
    with pytest.raises(InputError, match=message) as caught:
        read_data(table(tmp_path / "rows.csv", ["scan", "mask"], [[scan, mask]]), MASKS)
    assert scan not in caught.value.public


def test_a_patch_and_its_mask_are_cut_from_the_same_place(tmp_path):
    mask = np.zeros((40, 90), np.uint8)
    mask[3:6, 80:84] = 1
    np.save(tmp_path / "mask.npy", mask)
    np.save(tmp_path / "scan.npy", mask * 9.0)
    spec = MASKS.model_copy(update={"image_size": 16, "augment": ("flip",)})
    raw = read_data(table(tmp_path / "rows.csv", ["scan", "mask"], [["scan.npy", "mask.npy"]]), spec)

    x, y = (
        local_schema(raw, spec).encode(raw).pair(torch.zeros(60, dtype=torch.long), np.random.default_rng(0))
    )

    assert x.shape == (60, 1, 16, 16) and (x[:, 0] > 1).equal(y == 1)
    assert 20 < y.flatten(1).any(1).sum() < 45  # by chance alone, 2 would hold it
