"""Trains with FSDP2, and goes on from its checkpoint on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/fsdp.py run --steps 10
torchrun --standalone --nproc-per-node 3 examples/fsdp.py run --steps 20
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from portackpt.distributed import StorageReader, StorageWriter


def state_of(model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def resume(model, optimizer, directory):
    """Returns the number of steps that are done."""
    state = state_of(model, optimizer, 0)
    dcp.load(state, storage_reader=StorageReader(directory))
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return state["step"]


def main(directory, steps, device):
    dist.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    done = resume(model, optimizer, directory) if (directory / "index.h5").exists() else 0
    for step in range(done, steps):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(64, 8, device=device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    dcp.save(state_of(model, optimizer, max(done, steps)), storage_writer=StorageWriter(directory))
    if dist.get_rank() == 0:
        print(f"trained from step {done} to {steps} on {dist.get_world_size()} ranks")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    main(**vars(parser.parse_args()))
