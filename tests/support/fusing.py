"""One model in several layouts of its weights, and the edits that lead from one to another."""

import torch
from torch import nn

from portackpt import Concat, Split, Transpose

SIZES = {"q": 6, "k": 2, "v": 2}


class Turned(nn.Module):
    """A linear layer that keeps its weight transposed."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / 3)
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Attention(nn.Module):
    def __init__(self, layout):
        super().__init__()
        layer, self.calls = Turned if "turned" in layout else nn.Linear, 0
        for name, size in ({"qkv": 10} if "fused" in layout else SIZES).items():
            self.add_module(name, layer(6, size))
        self.out = nn.Linear(6, 6)

    def forward(self, x):
        self.calls += 1
        if hasattr(self, "qkv"):
            q, k, v = self.qkv(x).split(list(SIZES.values()), -1)
        else:
            q, k, v = self.q(x), self.k(x), self.v(x)
        return self.out(q.tanh() * (k.sigmoid() + v).repeat(1, 3)) + x


PARTS, WHOLE = [f"model/*/{name}" for name in SIZES], "model/*/qkv"
CHANGES = {
    "fuse": ("apart", "fused", [Concat(PARTS, WHOLE)]),
    "split": ("fused", "apart", [Split(WHOLE, PARTS)]),
    "transpose": ("apart", "turned", [Transpose("model/*/[qkv]")]),
    "fuse and transpose": ("apart", "fused, turned", [Concat(PARTS, WHOLE), Transpose(WHOLE)]),
    "transpose and split": ("fused, turned", "apart", [Transpose(WHOLE), Split(WHOLE, PARTS)]),
    "split columns": ("fused, turned", "turned", [Split(WHOLE, PARTS, -1, [6, 2, 2])]),
}


def model_of(layout, seed):
    torch.manual_seed(seed)
    return nn.Sequential(Attention(layout), Attention(layout))


def run_of(layout, seed, optimizer=lambda p: torch.optim.Adam(p, 0.01), *, is_named=False):
    model = model_of(layout, seed)
    members = model.named_parameters() if is_named else model.parameters()
    return {"model": model, "optimizer": optimizer(members)}


def _batch(step):
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(step))


def train(run, steps):
    for step in steps:
        run["model"](_batch(step)).square().mean().backward()
        run["optimizer"].step()
        run["optimizer"].zero_grad()
    return run


def outputs_of(model):
    with torch.no_grad():
        return model(_batch(99))
