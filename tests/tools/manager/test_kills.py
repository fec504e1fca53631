import multiprocessing
import os
import random
import runpy
import signal
import time
from pathlib import Path

import pytest
from support.processes import TIMEOUT

import portackpt

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "managed_training.py")
# Runs the example as a script. The fork server has only imported torch, which saves seconds.
SCRIPT = """
import os, runpy, sys, torch
torch.set_num_threads(1)
sys.stdout = os.fdopen(os.dup(output.fileno()), "w")
sys.argv = [example, directory]
runpy.run_path(example, run_name="__main__")
"""


def run(directory, kill_after=None, delay=0.0):
    """The step that it resumed from, and its exit status. It is killed after so many saves."""
    context = multiprocessing.get_context("forkserver")
    reading, writing = context.Pipe(duplex=False)
    names = {"output": writing, "example": EXAMPLE, "directory": str(directory)}
    child = context.Process(target=exec, args=(SCRIPT, names))
    child.start()
    writing.close()
    with reading, open(reading.fileno(), closefd=False) as lines:
        try:
            assert reading.poll(TIMEOUT)
            start = int(lines.readline().split()[-1])
            if kill_after is None:
                child.join(TIMEOUT)
            else:
                for _ in range(kill_after):
                    lines.readline()
                time.sleep(delay)
        finally:
            child.kill()
            child.join()
    return start, child.exitcode


@pytest.mark.slow
@pytest.mark.unjudged
def test_a_run_that_is_killed_ten_times_ends_with_the_same_bits(tmp_path):
    calm, killed = tmp_path / "calm", tmp_path / "killed"
    assert run(calm) == (0, 0)

    seed = random.SystemRandom().getrandbits(32)
    print(f"{seed=}")
    chance = random.Random(seed)
    runs = [run(killed, chance.randint(1, 3), chance.uniform(0, 0.01)) for _ in range(10)]
    assert [status for _, status in runs] == [-signal.SIGKILL] * 10
    runs.append(run(killed))
    starts = [start for start, _ in runs]
    assert runs[-1][1] == 0
    assert starts == sorted(starts)
    assert 0 < starts[-1] < runpy.run_path(EXAMPLE)["STEPS"]

    assert sorted(os.listdir(killed)) == sorted(os.listdir(calm))
    assert portackpt.CheckpointManager(calm).steps()[-1] == 300
    for path in calm.iterdir():
        assert (killed / path.name).read_bytes() == path.read_bytes()
