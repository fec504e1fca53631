"""One small model, trained under each way to spread it over ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import portackpt

WORDS, WIDTH = 7, 8  # no number of ranks divides the first
ON_ANY = ["ddp", "fsdp", "tp", "replicated", "zero", "pipeline"]
ON_FOUR = ["fsdp+tp", "hsdp", "pipeline+fsdp", "tp+replicas"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)
        self.gain = nn.Parameter(torch.ones(1))  # most ranks have an empty part of it
        self.drop = nn.Dropout(0.2)

    def forward(self, x):
        return x + self.drop(self.down(self.up(x).tanh())) * self.gain


class Net(nn.Module):
    """It has a tie, a frozen parameter and an unused one. A stage lacks some of its layers."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleDict({str(n): Block() for n in range(4)})
        self.unused = nn.Linear(3, 5)
        self.head = nn.Linear(WIDTH, WORDS)
        self.blocks["1"].up.bias.requires_grad_(False)
        self.blocks["0"].twin = nn.Linear(WIDTH, 24)
        self.blocks["0"].twin.weight = self.blocks["0"].up.weight
        self.blocks["0"].twin.bias = self.blocks["0"].up.bias

    def forward(self, x):
        x = x if self.embed is None else self.embed(x)
        for block in self.blocks.values():
            x = block(x)
        return x if self.head is None else self.head(x)


def _mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


def sharded(whole, dim=0):
    """Every rank passes the same values. Without a `dim` it is replicated."""
    placement = Replicate() if dim is None else Shard(dim)
    return distribute_tensor(whole, _mesh(dist.get_world_size()), [placement])


def _fsdp(model, mesh):
    for block in model.blocks.values():
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _tp(model, mesh):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    for block in model.blocks.values():
        parallelize_module(block, mesh, plan)
    first = model.blocks["0"]
    first.twin.weight, first.twin.bias = first.up.weight, first.up.bias
    return model


def _stage(model, number, count):
    for name in [name for name in model.blocks if int(name) * count // 4 != number]:
        del model.blocks[name]
    if number > 0:
        model.embed = model.unused = None
    if number < count - 1:
        model.head = None
    return model


class Run:
    """`state` is the tree to save. "alone" is one process, and needs no group."""

    def __init__(self, layout, seed=0, device="cpu"):
        self.layout = layout
        self.rank = 0 if layout == "alone" else dist.get_rank()
        self.count = count = 1 if layout == "alone" else dist.get_world_size()
        self.stage, self.stages = 0, 1
        torch.manual_seed(seed)
        with torch.device(device):
            model = Net()
        if layout.startswith("pipeline"):
            self.stages = 2 if layout == "pipeline+fsdp" else count
            self.stage = self.rank * self.stages // count
            _stage(model, self.stage, self.stages)
        self.model = self.wrapped = model
        if layout in ("ddp", "zero"):
            self.wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        elif layout in ("fsdp", "hsdp"):
            _fsdp(model, _mesh(count) if layout == "fsdp" else _mesh(2, 2))
        elif layout == "pipeline+fsdp":
            _fsdp(model, _mesh(2, 2)["inner"])
        elif layout in ("tp", "tp+replicas"):
            _tp(model, _mesh(count) if layout == "tp" else _mesh(2, 2)["inner"])
        elif layout == "fsdp+tp":
            mesh = _mesh(2, 2)
            _fsdp(_tp(model, mesh["inner"]), mesh["outer"])
        elif layout == "replicated":
            self.mesh = _mesh(count)
            distribute_module(model.eval(), self.mesh)  # its dropout would need an accelerator
            first = model.blocks["0"]
            first.twin.weight, first.twin.bias = first.up.weight, first.up.bias
        parameters = list(model.parameters())
        groups = [
            {"params": [p for p in parameters if p.dim() > 1]},
            {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
        ]
        if layout == "zero":
            self.optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01)
        else:
            self.optimizer = torch.optim.AdamW(groups, lr=0.01, foreach=False)
        scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)
        has_own_data = layout in ("ddp", "zero", "fsdp", "hsdp") or self.stages > 1
        torch.manual_seed(seed + 1 + self.rank * has_own_data)
        self.state = {
            "model": self.wrapped,
            "optimizer": self.optimizer,
            "scheduler": scheduler,
            "rng": portackpt.RNG(),
        }

    def _through_stages(self, words):
        apart = self.count // self.stages
        x = words
        if self.stage > 0:
            dist.recv(x := torch.empty(*words.shape, WIDTH), self.rank - apart)
            x.requires_grad_()
        y = self.model(x)
        if self.stage == self.stages - 1:
            y.square().mean().backward()
        else:
            dist.send(y.detach(), self.rank + apart)
            dist.recv(gradient := torch.empty_like(y), self.rank + apart)
            y.backward(gradient)
        if self.stage > 0:
            dist.send(x.grad, self.rank - apart)

    def train(self, steps):
        for _ in range(steps):
            words = torch.randint(WORDS, (6,))
            if self.stages > 1:
                self._through_stages(words)
            elif self.layout == "replicated":
                words = DTensor.from_local(words, self.mesh, [Replicate()])
                self.model(words).square().mean().backward()
            else:
                self.wrapped(words).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.state["scheduler"].step()
        return self

    def values(self):
        """Each weight and each piece of optimizer state, whole, as torch itself gathers them."""
        state, found = getattr(self.optimizer, "optim", self.optimizer).state, {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            for key, value in {"": parameter, **state.get(parameter, {})}.items():
                whole = value.full_tensor() if isinstance(value, DTensor) else value
                found[name, key] = whole.detach().tolist()
        found["rates"] = [group["lr"] for group in self.optimizer.param_groups]
        every = [found] * self.count
        if self.count > 1:
            dist.all_gather_object(every, found)
        assert all(each["rates"] == found["rates"] for each in every)
        return {key: value for each in every for key, value in each.items()}
