import multiprocessing
import platform
import subprocess
from pathlib import Path

import pytest
from safety import shim
from support import outside, processes, spool


@pytest.fixture(scope="session")
def shimmed(tmp_path_factory):
    """Calls a test module's top-level function in one process where `shim.spoiled` works."""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("the shim needs glibc")
    library = tmp_path_factory.mktemp("shim") / "shim.so"
    source = Path(__file__).with_name("shim.c")
    compiler = outside.need_program("cc")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(library))
        patch.delenv(spool.VARIABLE, raising=False)
        pool = multiprocessing.get_context("spawn").Pool(1)

    def call(function, *arguments):
        job = function.__globals__["__file__"], function.__name__, arguments
        result, failure = pool.apply_async(shim.serve, job).get(processes.TIMEOUT)
        if failure:
            pytest.fail(f"in the shimmed process:\n{failure}", pytrace=False)
        return result

    with pool:
        yield call
