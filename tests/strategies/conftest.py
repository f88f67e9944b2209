import pytest


@pytest.fixture
def lab(tmp_path):
    from support.lab import Lab

    return Lab(tmp_path)
