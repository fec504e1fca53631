"""The collective loop under FSDP2 on one rank: NCCL with a GPU, and gloo without one.

A run that is stopped and resumed has to end with the bits of one that was not. One rank shows that
DTensors on the device and the group's own collectives work. It sends nothing between ranks.
"""

import argparse
import os
import signal
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import portackpt

STEPS, WIDTH = 10, 256


def run(folder, mesh, seed, stop_at=None):
    """The steps that it began and ended at, and the weights."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(), nn.Linear(WIDTH, 1))
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    state = {"model": model, "optimizer": optimizer, "rng": portackpt.RNG()}
    with portackpt.CheckpointManager(
        folder, keep_last=2, stop_signals=[signal.SIGTERM], collective=True
    ) as manager:
        step = done = manager.restore_latest(state) or 0
        for step in range(done + 1, STEPS + 1):
            inputs = torch.randn(64, WIDTH, device=mesh.device_type)
            nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == stop_at:
                signal.raise_signal(signal.SIGTERM)
            stops = manager.should_stop()
            if stops or step % 2 == 0:
                manager.save(step, state)
            if stops:
                break
    weights = {name: each.full_tensor().cpu() for name, each in model.state_dict().items()}
    portackpt.save(model, folder / "model.h5", collective=True)
    assert_equal(portackpt.load(folder / "model.h5", device="cpu", rebuild=False), weights)
    return (done, step), weights


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), expected, rtol=0, atol=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".")
    options = parser.parse_args()
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    backend, device = ("nccl", "cuda") if has_nccl else ("gloo", "cpu")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if has_nccl:
        torch.cuda.set_device(0)
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="bench-") as name:
        folder, start = Path(name).absolute(), time.perf_counter()
        dist.init_process_group(
            backend, f"file://{folder}/store", timedelta(seconds=60), world_size=1, rank=0
        )
        mesh = init_device_mesh(device, (1,))
        _, expected = run(folder / "whole", mesh, seed=0)
        first, _ = run(folder / "stopped", mesh, seed=0, stop_at=5)
        second, weights = run(folder / "stopped", mesh, seed=1)
        assert (first, second) == ((0, 5), (5, STEPS)), (first, second)
        assert_equal(weights, expected)
        dist.destroy_process_group()
    seconds = time.perf_counter() - start
    print(f"One {backend} rank on {device} stopped and resumed exactly, in {seconds:.1f} s")


if __name__ == "__main__":
    main()
