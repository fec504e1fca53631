"""The run that libtorch's `trainer` takes over, and checkpoints that two ranks save together.

Each rank imports this file by itself, so it imports nothing else of this folder.
"""

import torch
import torch.distributed as dist
from support.ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor

import portackpt


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4, bias=False)
        self.b = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.tied = self.b.weight

    def forward(self, x):
        return self.b(self.norm(self.a(x)).tanh()) @ self.tied


def make_run(algorithm="Adam", net=None, **options):
    net = net or Net()
    groups = [
        {"params": [net.a.weight, net.b.weight]},
        {"params": [net.norm.weight, net.norm.bias, net.b.bias], "lr": 0.003},
    ]
    optimizer = getattr(torch.optim, algorithm)(groups, **{"lr": 0.01, **options})
    return {"model": net, "optimizer": optimizer, "x": torch.randn(16, 4)}


def save_a_divided_run(layout, source, directory):
    """Each rank takes its part of the run in one file, and they save that together."""
    tree, rank = make_run(), dist.get_rank()
    net, groups = tree["model"], tree["optimizer"].param_groups
    if layout == "fsdp":
        fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
        tree = make_run(net=net)
    elif layout == "zero":
        groups = [{"params": each["params"]} for each in groups]
        tree["optimizer"] = ZeroRedundancyOptimizer(groups, torch.optim.Adam)
    else:
        for name in [("b", "tied"), ("a",)][rank]:
            setattr(net, name, None)
        kept = set(net.parameters())
        groups = [{"params": [p for p in each["params"] if p in kept]} for each in groups]
        tree["optimizer"] = torch.optim.Adam(groups)
    portackpt.restore(tree, source, collective=True)
    portackpt.save({**tree, "position": rank}, directory, collective=True)


def _save_a_layer(directory):
    torch.manual_seed(0)
    model, rank = nn.Linear(40, 50), dist.get_rank()
    whole = {name: each.clone() for name, each in model.state_dict().items()}
    columns = distribute_tensor(model.weight, init_device_mesh("cpu", (2,)), [Shard(1)])
    model.weight = nn.Parameter(columns)
    tree = {"model": model, "tied": model.weight, "own": torch.full((30,), rank), "step": 7}
    portackpt.save(tree, directory, collective=True)
    return whole


def saved_by_two_ranks(directory):
    """The state dict of `model`. Its weight is cut into columns and `tied`, and `own` differs."""
    return on_ranks(2, _save_a_layer, directory)[0]
