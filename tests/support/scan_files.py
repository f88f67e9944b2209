"""Scans written by other libraries than the one that reads them: nibabel and pydicom."""

import csv

import nibabel
import numpy as np
import pydicom
from pydicom import uid


def nifti(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine), path)
    return path


def dicom_series(folder, stored, slopes=None, modality="CT", places=None, series=None, patient=""):
    """Axial slices [D, H, W], 2.5 mm apart, in files whose names and numbers are in no order."""
    folder.mkdir(parents=True, exist_ok=True)
    series, study = series or uid.generate_uid(), uid.generate_uid()
    for index, name in enumerate(np.random.default_rng(0).permutation(len(stored))):
        file = pydicom.Dataset()
        file.SOPClassUID = uid.CTImageStorage if modality == "CT" else uid.MRImageStorage
        file.SOPInstanceUID, file.SeriesInstanceUID, file.StudyInstanceUID = uid.generate_uid(), series, study
        file.Modality, file.PatientName, file.InstanceNumber = modality, "Secret^Patient", int(name)
        file.PatientID = patient
        file.ImagePositionPatient = [-10, 20, 2.5 * (index if places is None else places[index])]
        file.ImageOrientationPatient, file.PixelSpacing = [1, 0, 0, 0, 1, 0], [0.8, 0.5]
        file.set_pixel_data(stored[index].astype(np.uint16), "MONOCHROME2", 16)
        if modality == "CT":
            file.RescaleSlope, file.RescaleIntercept = 1 if slopes is None else slopes[index], -1024
        file.save_as(folder / f"IM{series[-6:]}{name}", enforce_file_format=True)
    return folder


def table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def blobs(rng, size):
    """A volume with a bright and a dark box in noise, and its mask."""
    mask, (a, b, c) = np.zeros(size, np.uint8), rng.integers(0, np.subtract(size, (7, 11, 7)))
    mask[a : a + 7, b : b + 5, c : c + 7], mask[a : a + 7, b + 5 : b + 11, c : c + 7] = 1, 2
    return rng.normal(np.choose(mask, (0, 4, -4))).astype(np.float32), mask
