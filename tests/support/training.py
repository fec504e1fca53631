"""Small models, and training steps that depend on nothing but their number."""

import copy

import torch
from torch import nn

from support.trees import assert_same


class Net(nn.Module):
    """Its layers have one shape, so state on the wrong one raises no error by itself."""

    def __init__(self, order="ab", seed=0, dropout=0.0, bias=True):
        super().__init__()
        for name in order:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed + ord(name))
                self.add_module(name, nn.Linear(4, 4, bias=bias))
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        hidden = self.drop(self.a(x.to(self.a.weight.device)).tanh())
        return self.b(hidden.to(self.b.weight.device))


def batch(step):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(step))


def train(model, *optimizers, steps=range(3), after_step=None, loss_of=None):
    for step in steps:

        def closure(step=step):
            model.zero_grad()
            loss = loss_of(model, step) if loss_of else model(batch(step)).pow(2).mean()
            loss.backward()
            return loss

        for optimizer in optimizers:
            optimizer.step(closure)
        if after_step:
            after_step(step)


def trained(model=None, make=torch.optim.Adam, **options):
    """A tree of a model and its optimizer, three steps in."""
    model = Net() if model is None else model
    optimizer = make(model.parameters(), **options)
    train(model, optimizer)
    return {"model": model, "optimizer": optimizer}


def fresh(model=None, make=torch.optim.Adam, **options):
    """Like `trained`, with other weights, the other order and no steps."""
    model = Net("ba", seed=9) if model is None else model
    return {"model": model, "optimizer": make(model.parameters(), **options)}


def weights(model):
    return {
        name: value.detach().cpu().clone() for name, value in sorted(model.state_dict().items())
    }


def state_by_name(model, optimizer):
    return {
        name: dict(sorted(copy.deepcopy(optimizer.state.get(parameter, {})).items()))
        for name, parameter in sorted(model.named_parameters())
    }


def assert_same_training(actual, expected):
    assert_same(weights(actual["model"]), weights(expected["model"]))
    assert_same(*(state_by_name(tree["model"], tree["optimizer"]) for tree in (actual, expected)))
