"""Agreement between the ranks of the default process group."""

from __future__ import annotations

import torch
import torch.distributed as dist


def on_any_rank(flag: bool) -> bool:
    """A collective if there is a process group, so every rank has to call it."""
    if not (dist.is_available() and dist.is_initialized()):
        return flag
    # The config reads like "cpu:gloo,cuda:nccl". NCCL alone takes no CPU tensor.
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    vote = torch.tensor([int(flag)], device="cpu" if "cpu" in devices else devices[0])
    dist.all_reduce(vote, dist.ReduceOp.MAX)
    return bool(vote)
