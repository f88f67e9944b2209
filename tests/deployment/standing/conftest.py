import shutil

import pytest
from standing_rig import OPERATOR, StandingRig

from unskew.kits.provision import provision


@pytest.fixture
def standing(tmp_path, homes):
    """Makes a rig with this many sites, whose data and kits the test may change."""
    rigs = []

    def make(sites=3):
        shutil.copytree(homes(sites), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("logs"))
        provision(tmp_path / "kits", operators=[OPERATOR])
        rigs.append(StandingRig(tmp_path))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.__exit__()
