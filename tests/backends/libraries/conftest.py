"""Libraries are imported inside functions, so `make test` collects these files without them."""

import pytest


@pytest.fixture
def file(file):
    """These are too large to leave behind."""
    yield file
    file.unlink(missing_ok=True)
