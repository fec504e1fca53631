import pytest


@pytest.fixture
def directory(tmp_path):
    """Where to save."""
    return tmp_path / "run"
