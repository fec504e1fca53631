"""Saves that are killed, and the temporary files that they leave."""

import gc
import mmap
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
import torch
from safety.generations import MIB, generation, number_of, only_generation
from support.processes import TIMEOUT, in_fresh_process

import portackpt

fcntl = pytest.importorskip("fcntl")

pytestmark = [
    pytest.mark.unjudged,
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and knows processes by /proc"),
]

STARTED, FINISHED = 0, 1


def save_until_killed(file, trees, number, fsync, counters, ready):
    parent = os.getppid()
    try:
        while os.getppid() == parent:
            number += 1
            counters[STARTED] = number
            portackpt.save({"count": number, "tree": trees[number % 3]}, file, fsync=fsync)
            counters[FINISHED] = number
            if ready is not None:  # a child's first save is slow, so the moments would bunch there
                os.close(ready)
                ready = None
    finally:
        os._exit(1)


def kill_saves(file, kills):
    """The counters are in shared memory, so they tell which save was under way."""
    torch.set_num_threads(1)
    trees = [generation(number, MIB + 99_999) for number in range(3)]
    counters, moments = memoryview(mmap.mmap(-1, 16)).cast("q"), random.Random(0)
    durations = []
    for _ in range(9):
        start = time.perf_counter()
        portackpt.save({"count": 0, "tree": trees[0]}, file)
        durations.append(time.perf_counter() - start)
    gc.freeze()  # or each child would copy the pages that a collection touches
    number, tally = 0, Counter()
    while tally["old"] + tally["new"] < kills:
        waiting, ready = os.pipe()
        fsync = moments.random() < 0.75
        if (child := os.fork()) == 0:
            save_until_killed(file, trees, number, fsync, counters, ready)
        os.close(ready)
        os.read(waiting, 1)
        os.close(waiting)
        time.sleep(moments.uniform(0, 1.5 * sorted(durations)[4]))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        loaded = portackpt.load(file)
        number = loaded["count"]
        assert number in (counters[FINISHED], counters[STARTED])
        assert number_of(loaded["tree"]) == number % 3
        if counters[STARTED] == counters[FINISHED]:
            tally["between saves"] += 1
        else:
            tally["new" if number == counters[STARTED] else "old"] += 1
        others = len(os.listdir(file.parent)) - 1
        assert others <= 1  # the one before was cleared
        tally["left a temporary file"] += others
    return dict(tally)


@pytest.mark.parametrize("kills", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_killed_save_leaves_the_old_or_the_new_checkpoint_whole(file, kills):
    tally = in_fresh_process(kill_saves, file, kills)
    print(tally)
    assert tally["left a temporary file"] > 0
    portackpt.save(generation(1), file)
    assert only_generation(file) == 1


# The core alone, which starts much sooner than torch.
HOLD_A_SAVE = """
import os, sys
from portackpt import _core
writer = _core.Writer(os.fsencode(sys.argv[1]), False, 64)
print(flush=True)
sys.stdin.read()
os._exit(0)
"""


def saving(file, *wrapper):
    """A process that is in the middle of a save until its input is closed."""
    command = [*wrapper, sys.executable, "-c", HOLD_A_SAVE, file]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"\n"
    return process


def left_by_a_save_beside(file):
    portackpt.save(1, file.with_name("other.h5"))
    return len(os.listdir(file.parent)) - 1


def test_a_temporary_file_stays_while_its_process_lives_and_goes_before_that_is_reaped(file):
    with saving(file) as process:
        assert left_by_a_save_beside(file) == 1
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert left_by_a_save_beside(file) == 0


def test_a_save_leaves_another_one_of_the_same_process_alone(file):
    with portackpt.Writer(file) as writer:
        assert left_by_a_save_beside(file) == 1
        writer.add("step", 3)
    assert portackpt.load(file) == {"step": 3}


@pytest.mark.parametrize("host_name", ["", "hostname another"])
def test_a_containers_temporary_file_stays_while_it_runs_and_goes_after_a_restart(file, host_name):
    # Its writer's id is free out here, or is another process's.
    container = ["unshare", "--user", "--map-root-user", "--uts", "--pid", "--kill-child"]
    container += ["--mount-proc", "sh", "-c", f'{host_name}\nexec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.call([*container, "true"], timeout=TIMEOUT):
        pytest.skip("this system does not let a process make namespaces")
    with saving(file, *container) as process:
        assert left_by_a_save_beside(file) == 1
        [left] = file.parent.glob(".portackpt.*")
        process.kill()
        process.stdout.read()
        with open(left, "r+b") as opened:
            fcntl.lockf(opened, fcntl.LOCK_EX)  # waits until the kernel has closed its files
    with saving(file, *container):
        assert not left.exists()
    assert left_by_a_save_beside(file) == 0


@pytest.mark.parametrize(("hours", "is_locked", "left"), [(23, 0, 1), (25, 0, 0), (25, 1, 1)])
def test_another_machines_temporary_file_goes_after_a_day_unless_it_is_locked(
    file, hours, is_locked, left
):
    with open(temporary := file.with_name(".portackpt.1-2-3-4-5.0.tmp"), "wb") as opened:
        os.utime(temporary, (time.time() - 3600 * hours,) * 2)
        if is_locked:
            fcntl.lockf(opened, fcntl.LOCK_EX)
        assert left_by_a_save_beside(file) == left
