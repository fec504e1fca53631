"""One training loop for one process and for any number of ranks. Run it again, and it goes on.

python examples/fsdp.py run --steps 10
torchrun --standalone --nproc-per-node 2 examples/fsdp.py run --steps 20
torchrun --standalone --nproc-per-node 3 examples/fsdp.py run --steps 30
"""

import argparse
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import portackpt


def main(directory, steps, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    rank, ranks = 0, 1
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl")
        rank, ranks = dist.get_rank(), dist.get_world_size()
        fully_shard(model, mesh=init_device_mesh(device, (ranks,)))  # which moves it there
    else:
        model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(1 + rank)  # so that each rank draws its own batches

    state = {"model": model, "optimizer": optimizer, "rng": portackpt.RNG()}
    with portackpt.CheckpointManager(
        directory, keep_last=3, stop_signals=[signal.SIGTERM], collective=True
    ) as manager:
        step = done = manager.restore_latest(state) or 0
        for step in range(done + 1, steps + 1):
            inputs = torch.randn(64, 8, device=device)
            nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
            optimizer.step()
            optimizer.zero_grad()
            stops = manager.should_stop()
            if stops or step % 5 == 0 or step == steps:
                manager.save(step, state)
            if stops:
                break

    if rank == 0:
        print(f"trained from step {done} to {step} on {ranks} ranks")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    main(**vars(parser.parse_args()))
