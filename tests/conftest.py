import os

# Tests run side by side, and start processes of their own: one thread each keeps them from fighting.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import settings

import unskew  # noqa: F401  (turns Flower's telemetry off before any test imports it)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_state(tmp_path_factory, monkeypatch):
    """A site remembers its rosters from job to job, and must not from test to test."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state" / os.urandom(8).hex()))
