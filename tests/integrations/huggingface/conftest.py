import pytest


@pytest.fixture(scope="session")
def runs():
    """`support.trainers`, imported late so that `make test` collects these files without peft."""
    pytest.importorskip("peft")
    from support import trainers

    return trainers
