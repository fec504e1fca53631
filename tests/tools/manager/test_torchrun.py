"""How the ranks' processes end, under the real launcher."""

import pytest
from support.processes import run_python

import portackpt

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]

# The last save's thread is held up until the program has run its last line.
PROGRAM = """
import sys, threading, time
import torch, torch.distributed as dist
import portackpt
from portackpt._file.sharded import saving

folder, ending = sys.argv[1:]
ended, write_shards = threading.Event(), saving.write_shards

def held_up(*arguments):
    ended.wait()
    time.sleep(0.3)
    if ending == "fails" and rank == 1:
        raise OSError("no room")
    write_shards(*arguments)

saving.write_shards = held_up
dist.init_process_group("gloo")
rank = dist.get_rank()
manager = portackpt.CheckpointManager(folder, collective=True)
manager.save(1, {"own": torch.full((1000,), rank)})
if ending != "keeps its group":
    dist.destroy_process_group()
ended.set()
"""


def torchrun(folder, ending, **options):
    (program := folder / "program.py").write_text(PROGRAM)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = [*launch, "--nproc-per-node=2", program, folder / "run", ending]
    return run_python(*arguments, env={"GLOO_SOCKET_IFNAME": "lo"}, **options)


@pytest.mark.parametrize("ending", ["keeps its group", "destroys its group"])
def test_a_program_that_ends_during_a_save_finishes_it_and_exits_cleanly(tmp_path, ending):
    assert "terminate called" not in torchrun(tmp_path, ending).stderr
    assert portackpt.CheckpointManager(tmp_path / "run").steps() == [1]
    portackpt.verify(tmp_path / "run" / "step-000000001.h5")


def test_a_last_save_that_fails_on_one_rank_fails_the_job(tmp_path):
    done = torchrun(tmp_path, "fails", check=False)
    assert done.returncode == 1
    assert "OSError: no room" in done.stderr
    assert portackpt.CheckpointManager(tmp_path / "run").steps() == []
