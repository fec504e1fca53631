"""What the valid vectors of stateful objects hold. Like the files, these never change."""

import random

import numpy as np
import torch
from torch import nn

import portackpt
from spec import vector_classes as own

INPUT = torch.arange(8, dtype=torch.float64).view(4, 2).sin()


def _filled(model):
    """No random numbers, since their streams may change from one torch to the next."""
    model.double()
    for shift, parameter in enumerate(model.parameters()):
        values = torch.arange(parameter.numel(), dtype=torch.float64) + shift
        parameter.data.copy_(values.cos().view_as(parameter))
    return model


def untrained():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(_filled(model).parameters(), lr=0.125)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def train(run, steps):
    for _ in range(steps):
        run["optimizer"].zero_grad()
        (run["model"](INPUT) - INPUT).pow(2).mean().backward()
        run["optimizer"].step()
        run["scheduler"].step()
        run["step"] += 1
    return run


def modules():
    hooked = _filled(nn.Linear(2, 2))
    hooked.handle = hooked.register_forward_hook(own.negate)
    hooked.register_load_state_dict_pre_hook(own.note_loading)
    hooked.register_state_dict_post_hook(own.describe)
    hooked.register_buffer("cache", torch.ones(1), persistent=False)
    hooked.wiring = torch.arange(2)
    normed = _filled(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    return {"hooked": hooked, "normed": normed, "lazy": nn.LazyLinear(2)}


def not_rebuildable():
    model = _filled(nn.Linear(2, 2))
    model.activation = lambda x: x
    return {"model": model}


def optimizers():
    def stepped(parameters, make=torch.optim.SGD):
        optimizer = make(parameters, lr=0.5, momentum=0.5)
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.full_like(parameter, 2)
        optimizer.step()
        return optimizer

    positional = stepped([nn.Parameter(torch.ones(2))])
    positional.state["calls"] = {"count": 4}
    named = stepped([("fc.bias", nn.Parameter(torch.ones(2)))])
    designed = stepped([nn.Parameter(torch.ones(2))], own.Countdown)
    return {"positional": positional, "named": named, "own": designed}


def stateful():
    return {"scaler": torch.amp.GradScaler("cpu", init_scale=8.0), "position": own.Position(5)}


def generators():
    """Also seeds the global streams."""
    random.seed(1)
    np.random.seed(2)
    torch.manual_seed(3)
    return {
        "python": random.Random(4),
        "numpy": np.random.default_rng(5),
        "legacy": np.random.RandomState(6),
        "torch": torch.Generator().manual_seed(7),
        "global": portackpt.RNG(),
    }


def helpers(steps=1):
    """State that lies only among an object's parts, and a wrapper that counts as its optimizer."""
    model = _filled(nn.Linear(2, 2))
    model.kit = own.Kit(model)
    _filled(model.kit.critic)
    optimizer = own.Forwarding(torch.optim.SGD([model.weight], lr=0.5, momentum=0.5))
    for _ in range(steps):
        for each in (optimizer.inner, model.kit.optimizer):
            for parameter in each.param_groups[0]["params"]:
                parameter.grad = torch.ones_like(parameter)
            each.step()
            each.zero_grad()
    length = torch.full((1,), float(steps)).as_subclass(own.Measured)
    length.unit = "m" * steps
    return {"model": model, "optimizer": optimizer, "length": length}


def pickled(eps=0.25):
    """What only a pickle leads to: a whole module, meta tensors and a subclass's attributes."""
    from support.subclasses import Layout, Scaled

    codes, scale = torch.arange(4, dtype=torch.int8).view(2, 2), torch.full((2, 1), eps)
    return {
        "model": torch.nn.Sequential(torch.ao.quantization.MinMaxObserver(eps=eps)),
        "meta": torch.empty(2, 3, device="meta"),
        "turned": torch.empty(2, 3, dtype=torch.int8, device="meta").t(),
        "scaled": Scaled(codes, scale, Layout(1)),
    }
