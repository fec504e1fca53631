"""A model whose weights alone are above 32 MiB."""

import torch
from torch import nn

WIDTH = 2100


class Wide(nn.Module):
    """Its layers have one shape, so state on the wrong one raises no error by itself."""

    def __init__(self, order="ab", seed=0):
        super().__init__()
        for name in order:
            torch.manual_seed(seed + ord(name))
            self.add_module(name, nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return self.b(self.a(x).tanh())


def batch(step):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(step))


def loss_of(model, step):
    return model(batch(step)).pow(2).mean()
