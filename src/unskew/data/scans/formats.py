"""One scan or mask from its file, and a mask back into a file. SimpleITK reads the medical formats."""

from __future__ import annotations

import itertools
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unskew.base.files import replacing
from unskew.base.text import printable
from unskew.data.images.decoding import full_size, label_pixels
from unskew.data.limits import IMAGE_SUFFIXES, MAX_MAGNITUDE
from unskew.errors import InputError, UnskewError

VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha")
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")

_MODALITY = "0008|0060"
_PATIENT = "0010|0020"
_POSITION = "0020|0032"
_AIR = -500  # in Hounsfield units; other scans have no such values
_UPRIGHT = "LPS"  # DICOM's own: the axes run to the patient's left, back and head

# What a voxel's value means: 0 to 255 in a photograph; the same in every scan, as in CT; nothing by itself,
# as in MRI; or probably nothing, in a file that doesn't say what it is.
Scale = Literal["bytes", "absolute", "relative", "unknown"]


@dataclass(frozen=True, eq=False)
class Scan:
    """`voxels` are [C, H, W] or [C, D, H, W]. A volume's axes run to the head, the back and the left.

    `image` is SimpleITK's, turned in that way from the file's own `orientation`.
    """

    path: str
    voxels: NDArray[Any]
    scale: Scale
    image: Any = None
    orientation: str | None = None
    is_photograph: bool = False
    patient: str = ""  # DICOM's ID

    @property
    def size(self) -> tuple[int, ...]:
        return self.voxels.shape[1:]

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """Millimetres, along the axes of `size`."""
        return None if self.image is None else self.image.GetSpacing()[::-1][-len(self.size) :]

    @property
    def mask_suffix(self) -> str:
        return ".png" if self.is_photograph else ".npy" if self.image is None else ".nii.gz"


def read_scan(path: str, *, is_mask: bool = False) -> Scan:
    """A DICOM file's slope and intercept, or a NIfTI file's, are applied. NaN is left as it is."""
    with _reading(path):
        if not Path(path).exists():
            raise ValueError("there is no such file or folder")
        if path.lower().endswith(tuple(IMAGE_SUFFIXES)):
            pixels = label_pixels(path)[None] if is_mask else full_size(path)
            return Scan(path, pixels, "bytes" if pixels.itemsize == 1 else "absolute", is_photograph=True)
        scan = Scan(path, _array(path), "absolute") if path.lower().endswith(".npy") else _medical(path)
        if scan.voxels.dtype.kind == "f" and np.fmax.reduce(np.abs(scan.voxels), None) >= MAX_MAGNITUDE:
            raise ValueError("it has a value that is infinite or beyond 4e18")
        return scan


def series_in(folder: str) -> tuple[str, ...]:
    with _reading(folder):
        import SimpleITK as sitk

        sitk.ProcessObject.SetGlobalWarningDisplay(False)
        return tuple(sitk.ImageSeriesReader.GetGDCMSeriesIDs(folder))


def aligned(scan: Scan, first: Scan, *, is_mask: bool = False) -> NDArray[Any]:
    """The voxels of another of a row's files, on the grid of its `first`."""
    if scan.image is None or first.image is None or len(scan.size) != len(first.size):
        return _by_position(scan, first)
    import SimpleITK as sitk

    if _is_same_grid(scan.image, first.image):
        return scan.voxels
    if not _lies_within(scan.image, first.image, wholly=is_mask):
        raise unreadable(
            scan.path, f"its header puts it somewhere else than {first.path}; give it that scan's geometry"
        )
    how = sitk.sitkNearestNeighbor if is_mask else sitk.sitkLinear
    return _voxels(sitk.Resample(scan.image, first.image, sitk.Transform(), how), len(first.size))


def as_stored(mask: NDArray[np.uint8], scan: Scan) -> NDArray[np.uint8]:
    """A mask on the scan's `voxels`, in the order in which SimpleITK, Pillow or NumPy reads its file."""
    if scan.image is None:
        return mask
    import SimpleITK as sitk

    return np.asarray(sitk.GetArrayFromImage(_mask_image(mask, scan)))


def write_mask(mask: NDArray[np.uint8], scan: Scan, path: Path) -> None:
    """In the scan's own geometry, and with nothing else of its header."""
    with replacing(path) as scratch:
        if scan.image is None:
            with scratch.open("wb") as file:
                Image.fromarray(mask).save(file, "PNG") if scan.is_photograph else np.save(file, mask)
            return
        import SimpleITK as sitk

        named = scratch.with_name(scratch.name + scan.mask_suffix)  # the library goes by the name
        try:
            sitk.WriteImage(_mask_image(mask, scan), named)
            scratch.write_bytes(named.read_bytes())
        except RuntimeError as error:
            raise OSError(f"cannot write {path}: {_cause(error)}") from error
        finally:
            named.unlink(missing_ok=True)


def unreadable(path: str, problem: str) -> InputError:
    return InputError(
        f"Can't use {printable(path, 400)}: {printable(problem, 600)}.",
        public="one of its files can't be used",
    )


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            "Reading DICOM and NIfTI needs SimpleITK. To install: pip install 'unskew[scans]'",
            public="it has not installed SimpleITK",
        ) from error
    except UnskewError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
        raise unreadable(path, _cause(error)) from error


def _cause(error: Exception) -> str:
    """SimpleITK begins with places in its own source."""
    return str(error).strip().rpartition("\n")[2].removeprefix("sitk::ERROR: ").rstrip(".")


def _array(path: str) -> NDArray[Any]:
    array = np.load(path, allow_pickle=False)
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or not array.size:
        raise ValueError("it must hold one array of real numbers")
    if array.ndim == 3 and array.shape[2] in (1, 3) and array.shape[0] > 4:
        array = array.transpose(2, 0, 1)
    if array.ndim == 2 or (array.ndim == 3 and array.shape[0] > 4):
        array = array[None]
    if array.ndim not in (3, 4):
        raise ValueError(f"its shape is {list(array.shape)}, and not that of an image or a volume")
    return np.asarray(array)


def _medical(path: str) -> Scan:
    import SimpleITK as sitk

    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    image, (modality, patient) = _series(path) if Path(path).is_dir() else _single(path)
    if image.GetDimension() == 4:  # such as the sequences of an MRI study
        image = sitk.Compose([image[:, :, :, at] for at in range(image.GetSize()[3])])
    if image.GetDimension() > 3:
        raise ValueError("it has more than four dimensions")
    dimensions, orientation = 3 if image.GetDepth() > 1 else 2, None
    if dimensions == 3:
        orientation = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection())
        image = image if orientation == _UPRIGHT else sitk.DICOMOrient(image, _UPRIGHT)
    voxels = _voxels(image, dimensions)
    is_ct = modality == "CT" if modality else np.fmin.reduce(voxels, None) < _AIR
    scale: Scale = "absolute" if is_ct else "relative" if modality else "unknown"
    return Scan(path, voxels, scale, image, orientation, patient=patient)


def _single(path: str) -> tuple[Any, list[str]]:
    """The image, and its modality and patient."""
    import SimpleITK as sitk

    image = sitk.ReadImage(path, imageIO="" if path.lower().endswith(VOLUME_SUFFIXES) else "GDCMImageIO")
    return image, [
        image.GetMetaData(key).strip() if image.HasMetaDataKey(key) else "" for key in (_MODALITY, _PATIENT)
    ]


def _series(folder: str) -> tuple[Any, list[str]]:
    """Slices go by their positions, whatever their files are called."""
    import SimpleITK as sitk

    reader = sitk.ImageSeriesReader()
    if len(series := series_in(folder)) != 1:
        raise ValueError(f"it holds {len(series)} DICOM series; give a folder that has the files of one")
    first, header = _single((files := reader.GetGDCMSeriesFileNames(folder, series[0]))[0])
    if len(files) == 1:
        return first, header
    reader.SetFileNames(files)
    reader.MetaDataDictionaryArrayUpdateOn()
    if first.GetNumberOfComponentsPerPixel() == 1:  # or every slice is cast to the first one's type
        reader.SetOutputPixelType(sitk.sitkFloat32)
    image = reader.Execute()
    if not reader.HasMetaDataKey(0, _POSITION):
        raise ValueError("its files have no positions, so they make no volume; list each file by itself")
    places = [reader.GetMetaData(at, _POSITION).split("\\") for at in range(len(files))]
    steps = np.linalg.norm(np.diff(np.array(places, float), axis=0), axis=1)
    if steps.max() >= 1.25 * steps.min():
        raise ValueError("its slices are not evenly spaced, so some are missing or repeated")
    return image, header


def _voxels(image: Any, dimensions: int) -> NDArray[Any]:
    import SimpleITK as sitk

    size = image.GetSize()[:dimensions][::-1]
    return np.moveaxis(np.asarray(sitk.GetArrayFromImage(image)).reshape(*size, -1), -1, 0)


def _by_position(scan: Scan, first: Scan) -> NDArray[Any]:
    """A file without a geometry can only be matched voxel for voxel, and a volume's axes would be a guess."""
    if len(first.size) == 3 and (scan.image is None) != (first.image is None):
        raise unreadable(scan.path, f"only one of it and {first.path} says how it lies; save both as NIfTI")
    if scan.size != first.size:
        raise unreadable(scan.path, f"its size is {list(scan.size)}, and {first.path} has {list(first.size)}")
    return scan.voxels


def _is_same_grid(image: Any, other: Any) -> bool:
    near = min(other.GetSpacing()) / 10
    return bool(image.GetSize() == other.GetSize() and np.allclose(_corners(image), _corners(other), 0, near))


def _corners(image: Any) -> NDArray[np.float64]:
    ends = itertools.product(*((0, side - 1) for side in image.GetSize()))
    return np.array([image.TransformIndexToPhysicalPoint(end) for end in ends])


def _lies_within(image: Any, other: Any, *, wholly: bool) -> bool:
    if image.GetDimension() != other.GetDimension():
        return False
    points = _corners(image) if wholly else _corners(image).mean(0, keepdims=True)
    places = np.array([other.TransformPhysicalPointToContinuousIndex(point) for point in points.tolist()])
    return bool(((places > -0.51) & (places < np.array(other.GetSize()) - 0.49)).all())


def _mask_image(mask: NDArray[np.uint8], scan: Scan) -> Any:
    import SimpleITK as sitk

    image = sitk.GetImageFromArray(mask.reshape(scan.image.GetSize()[::-1]), isVector=False)
    image.CopyInformation(scan.image)
    return image if scan.orientation in (None, _UPRIGHT) else sitk.DICOMOrient(image, scan.orientation)
