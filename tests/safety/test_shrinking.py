"""A large restore may read through a mapping. A file that is cut short meanwhile is an error."""

import sys

import pytest
from support.processes import run_python

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux reads through a mapping"
)

# The cut comes a little later each time, so that it lands before, in and after each pass.
_CUTTING = """
import faulthandler, os, sys, threading
import numpy as np, portackpt

faulthandler.enable()
path, saved = sys.argv[1], {"w": np.arange(1, 5 << 20, dtype=np.int64)}
target = {"w": np.zeros_like(saved["w"])}

def restore(delay):
    portackpt.save(saved, path, fsync=False)
    target["w"][:] = 0
    cut = threading.Timer(delay, os.truncate, (path, 5000))
    reading = []
    def start(done, total):
        if not reading:
            reading.append(cut.start())
            if not delay:
                cut.join()
    try:
        portackpt.restore(target, path, progress=start)
    except portackpt.CorruptError as error:
        assert "cut short" in str(error), error
        assert "partly" in str(error) or not target["w"].any(), error
        print("refused")
    else:
        assert (target["w"] == saved["w"]).all()
    cut.join()

for step in range(8):
    restore(step / 2000)
"""


def test_a_file_that_is_cut_short_during_a_restore_is_an_error(file):
    assert "refused" in run_python("-c", _CUTTING, str(file)).stdout
