import fsspec
import pytest


@pytest.fixture(params=["disk", "memory"])
def directory(request, tmp_path):
    """A folder that is not there yet."""
    if request.param == "disk":
        yield str(tmp_path / "runs" / "first run [é]")
    else:
        yield f"memory://{tmp_path.name}/first run [é]"
        fsspec.filesystem("memory").store.clear()
