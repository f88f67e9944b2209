import shutil
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))

from rig import Rig


@pytest.fixture(scope="session")
def homes(tmp_path_factory):
    """Digits split among a number of sites, with their kits: made once, and only read."""
    made = {}

    def home(sites):
        if sites not in made:
            with Rig(tmp_path_factory.mktemp(f"home{sites}")) as rig:
                rig.prepare(sites)
            made[sites] = rig.folder
        return made[sites]

    return home


@pytest.fixture
def rig(tmp_path, homes):
    with Rig(tmp_path, homes(3)) as rig:
        yield rig


@pytest.fixture
def rig4(tmp_path, homes):
    with Rig(tmp_path, homes(4)) as rig:
        yield rig


@pytest.fixture
def own_rig(tmp_path, homes):
    """Three sites whose data and kits the test may change."""
    shutil.copytree(homes(3), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("logs"))
    with Rig(tmp_path) as rig:
        yield rig
