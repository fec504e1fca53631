"""Ctrl-C at each moment of starting a save. The next save must land last, and nothing may hang."""

import faulthandler
import gc
import itertools
import threading
import time
import warnings

import numpy as np
import pytest
from support import faults
from support.processes import in_fresh_process

import portackpt
from portackpt._storage import bases

pytestmark = pytest.mark.unjudged

QUEUE_AND_MANAGER = ("_api/background", "_storage/pending", "_storage/locks", "_tools/manager/api")
INTERRUPTS = {
    "lines that order saves": lambda work, n: faults.interrupted(work, n, QUEUE_AND_MANAGER),
    "every line": faults.interrupted,
    "every call": faults.interrupted_anywhere,
}
HOWS = [pytest.param(h, marks=[pytest.mark.slow] * h.startswith("every")) for h in INTERRUPTS]


def tree(number):
    return {"frozen": np.arange(1000.0), "number": number}


def each_moment(how):
    """Yields a function that runs its argument and interrupts it, a little later each time."""
    # A descriptor that an interrupt leaks would lengthen each later save, and the end never come.
    bases.Descriptors = lambda listed=bases.Descriptors(): listed  # noqa: B008
    came = [True]
    for number in itertools.takewhile(lambda _: came.pop(), itertools.count()):
        faulthandler.dump_traceback_later(20, exit=True)
        yield lambda work, number=number: came.append(INTERRUPTS[how](work, number))
        gc.enable()
    faulthandler.cancel_dump_traceback_later()
    assert number > 30


def interrupt_save_async(file, how):
    def start(number, seconds=0.0):
        slowly = {"progress": lambda *_: time.sleep(seconds), "fsync": False}
        return portackpt.save_async(tree(number), file, **slowly)

    start(0).result()
    for interrupt in each_moment(how):
        start(1, 0.001)
        interrupt(lambda: start(2, 0.002))
        portackpt.save(tree(3), file, fsync=False)
        portackpt.save_async(0, file.with_name("later.h5"), fsync=False).result()
        for thread in threading.enumerate():  # also one that the queue has lost sight of
            if thread.name == "portackpt save" and thread.is_alive():
                thread.join()
        assert portackpt.load(file)["number"] == 3


@pytest.mark.parametrize("how", HOWS)
def test_the_save_after_an_interrupted_save_async_stays(file, how):
    in_fresh_process(interrupt_save_async, file, how)


def interrupt_a_manager(folder, how, background, goes_back):
    warnings.simplefilter("ignore", portackpt.PortackptWarning)
    options = {"background": background, "incremental": not how.startswith("every")}
    for run, interrupt in enumerate(each_moment(how)):
        with portackpt.CheckpointManager(folder / str(run), 1, **options) as manager:
            manager.save(2, tree(1))
            interrupt(lambda: manager.save(1 if goes_back else 3, tree(2)))
            step = manager.restore_latest(target := tree(0))
            assert (step, target["number"]) in [(2, 1), (1 if goes_back else 3, 2)]
            manager.save(3, tree(3))
        assert (manager.restore_latest(target), target["number"]) == (3, 3)
        assert manager.steps() == [3] or options["incremental"]  # which keeps its base


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize(
    ("background", "goes_back"), [(True, False), pytest.param(False, True, marks=pytest.mark.slow)]
)
def test_a_manager_goes_on_after_an_interrupted_save(tmp_path, how, background, goes_back):
    in_fresh_process(interrupt_a_manager, tmp_path, how, background, goes_back)
