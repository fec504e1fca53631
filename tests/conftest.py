import contextlib
import gc
import inspect
import multiprocessing.forkserver
import os
import shutil
from pathlib import Path

import pytest
import torch
from support import judge, processes, spool, thresholds

TESTS = Path(__file__).parent

with contextlib.suppress(ModuleNotFoundError):  # `make gpu-check` runs without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        max_examples=50,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "unjudged: the HDF5 tools do not examine the files that this test writes"
    )
    config.addinivalue_line(
        "markers", "device: it takes `accelerator` or `cuda`; see `make gpu-check`"
    )
    spool.install()
    search = [str(TESTS / "support" / "startup"), str(TESTS), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search))


@pytest.fixture(autouse=True)
def _judge_every_file(request, tmp_path_factory):
    """h5py, h5dump and h5repack examine whatever a test or its child processes saved."""
    if request.node.get_closest_marker("unjudged"):
        yield
        return
    folder = tmp_path_factory.getbasetemp() / f"spool-{os.urandom(8).hex()}"
    folder.mkdir()
    multiprocessing.forkserver.ensure_running()  # first, or it would keep this folder for good
    os.environ[spool.VARIABLE] = str(folder)
    yield
    os.environ.pop(spool.VARIABLE, None)
    for path in folder.glob("*.h5"):
        judge.judge(path)
    shutil.rmtree(folder)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"accelerator", "cuda"} & set(item.fixturenames):
            item.add_marker(pytest.mark.device)


def pytest_collection_finish():
    """Each full collection would go through all that has been imported."""
    gc.freeze()


def pytest_generate_tests(metafunc):
    """The tests of `restore`, `clone` and `move` run twice, so that size cannot hide a fault."""
    path = metafunc.definition.path
    if path.parent.name == "restore" or path.name in ("test_clone.py", "test_move.py"):
        metafunc.parametrize("_thresholds", ["usual", "zero"], indirect=True)


@pytest.fixture(autouse=True)
def _thresholds(request):
    is_zero = getattr(request, "param", "") == "zero"
    with thresholds.at_zero() if is_zero else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def file(tmp_path):
    """Where to save."""
    return tmp_path / "run.h5"


_NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["sim:0", pytest.param("cuda:0", marks=_NEEDS_CUDA)])
def accelerator(request):
    """The name of a device that is not the CPU.

    A test that takes this runs in a process of its own, so it has to be a top-level function
    whose other arguments can be pickled.
    """
    return request.param


@pytest.fixture(params=[pytest.param("cuda:0", marks=_NEEDS_CUDA)])
def cuda(request):
    """For what the simulated device cannot do: pinned memory, streams, generators."""
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.funcargs.get("accelerator", "").startswith("sim"):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    processes.with_simulated_device(pyfuncitem.obj, **{n: pyfuncitem.funcargs[n] for n in names})
    return True
