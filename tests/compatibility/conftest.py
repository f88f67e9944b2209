import shutil

import pytest
from support.releases import RELEASES, ROOT, STORED, Version, unpack_release, write_data


@pytest.fixture(scope="session")
def _current(tmp_path_factory):
    yield (version := Version(ROOT / "src", tmp_path_factory.mktemp("current-logs")))
    version.close()


@pytest.fixture(scope="session")
def _releases():
    yield (started := {})
    for version in started.values():
        version.close()


@pytest.fixture(params=RELEASES)
def number(request):
    """Of a release. A test that is for one only says so with `parametrize`."""
    return request.param


@pytest.fixture
def current(_current):
    yield _current
    _current.end_processes()


@pytest.fixture
def release(_releases, number, tmp_path_factory):
    if number not in _releases:
        if (source := unpack_release(number, tmp_path_factory.mktemp("release"))) is None:
            pytest.skip("needs git and the release's commit")
        _releases[number] = Version(source, tmp_path_factory.mktemp("release-logs"))
    yield _releases[number]
    _releases[number].end_processes()


@pytest.fixture
def work(tmp_path, number):
    """A copy of what the release stored, beside the data that it was trained on."""
    shutil.copytree(STORED / number, tmp_path, dirs_exist_ok=True)
    write_data(tmp_path)
    return tmp_path
