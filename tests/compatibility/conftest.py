import shutil

import pytest
from support.releases import ROOT, STORED, Version, unpack_release, write_data


@pytest.fixture(scope="session")
def _current(tmp_path_factory):
    yield (version := Version(ROOT / "src", tmp_path_factory.mktemp("current-logs")))
    version.close()


@pytest.fixture(scope="session")
def _release(tmp_path_factory):
    if (source := unpack_release(tmp_path_factory.mktemp("release"))) is None:
        pytest.skip("needs git and the release's commit")
    yield (version := Version(source, tmp_path_factory.mktemp("release-logs")))
    version.close()


@pytest.fixture
def current(_current):
    yield _current
    _current.end_processes()


@pytest.fixture
def release(_release):
    yield _release
    _release.end_processes()


@pytest.fixture
def work(tmp_path):
    """A copy of what the release stored, beside the data that it was trained on."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    write_data(tmp_path)
    return tmp_path
