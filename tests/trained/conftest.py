from types import SimpleNamespace

import pytest
from support.saved_runs import CLINIC, clinic_rows, save_run, write_pictures, write_rows


@pytest.fixture(scope="session")
def clinic(tmp_path_factory):
    root = tmp_path_factory.mktemp("clinic")
    rows = clinic_rows()
    file = write_rows(root / "clinic.csv", rows)
    network, samples = save_run(root / "run", file, CLINIC)
    return SimpleNamespace(run=root / "run", file=file, rows=rows, network=network, samples=samples)


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    folder = write_pictures(root / "images")
    save_run(root / "run", folder, {"image_size": 12}, {"name": "cnn", "norm": "batch"}, steps=15)
    return SimpleNamespace(run=root / "run", folder=folder)
