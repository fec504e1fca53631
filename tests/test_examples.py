import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support.processes import TIMEOUT, run_python

import portackpt

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, *arguments):
    """The lines that the example prints."""
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    sys.modules[name] = example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    lines = []
    example.print = lambda *words: lines.append(" ".join(map(str, words)))
    example.main(*arguments)
    return lines


def test_training_goes_on_from_a_gpu_on_the_cpu(accelerator, file):
    before, after, rebuilt = run("gpu_to_cpu", accelerator, file)
    assert float(after.split()[-1]) < float(before.split()[-1])
    assert rebuilt == "rebuilt on cpu"


def test_a_clone_at_the_same_rate_ends_like_the_original():
    losses = [line.split()[-1] for line in run("warm_start")]
    assert losses[1] == losses[3]
    assert len(set(losses)) == 3


def test_the_large_table_stays_on_the_cpu(accelerator, file):
    assert run("large_tensor_on_cpu", accelerator, file) == [
        "table.weight on cpu, its moments on cpu",
        f"head.weight on {accelerator}, its moments on {accelerator}",
        f"head.bias on {accelerator}, its moments on {accelerator}",
    ]


def test_the_loop_for_many_ranks_goes_on_exactly_in_one_plain_process(tmp_path):
    run("fsdp", tmp_path / "calm", 7)
    run("fsdp", tmp_path / "stopped", 3)
    assert run("fsdp", tmp_path / "stopped", 7) == ["trained from step 3 to 7 on 1 ranks"]
    ends = [portackpt.load(tmp_path / n / "step-000000007.h5") for n in ("calm", "stopped")]
    assert torch.equal(*(end["model"][0].weight for end in ends))


@pytest.mark.slow
@pytest.mark.unjudged
@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 cannot train on a CPU")
def test_that_loop_goes_on_under_torchrun_and_saves_when_it_is_told_to_stop(tmp_path):
    run("fsdp", tmp_path, 3)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", EXAMPLES / "fsdp.py", tmp_path, "--steps=1000000"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    manager, deadline = portackpt.CheckpointManager(tmp_path), time.monotonic() + TIMEOUT
    with subprocess.Popen(
        [sys.executable, *command], env=environment, stdout=subprocess.PIPE, text=True
    ) as torchrun:
        try:
            while manager.steps()[-1] < 20:
                assert torchrun.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.05)
        finally:
            torchrun.send_signal(signal.SIGTERM)
        printed = torchrun.communicate(timeout=TIMEOUT)[0]
    *_, last = steps = manager.steps()
    assert (printed, len(steps)) == (f"trained from step 3 to {last} on 2 ranks\n", 3)
    printed = run_python(EXAMPLES / "fsdp.py", tmp_path, "--steps", last + 1).stdout
    assert printed == f"trained from step {last} to {last + 1} on 1 ranks\n"
