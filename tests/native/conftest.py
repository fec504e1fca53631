import pytest
from native.builds import ROOT, build_library, run


@pytest.fixture(scope="session")
def library():
    """The folder of a build for this machine, with the test programs."""
    return build_library("native")


@pytest.fixture(scope="session")
def installed(library):
    """The prefix that it is installed under."""
    prefix = ROOT / "build/installed"
    run("cmake", "--install", library, "--prefix", prefix)
    return prefix
