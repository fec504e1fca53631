"""Stopping and going on in a fresh process gives the bits of a run that never stopped."""

import random

import numpy as np
import pytest
import torch
from support.processes import in_fresh_process
from support.training import Net, batch, fresh, train, trained, weights
from support.trees import assert_same
from torch import nn, optim
from torch.nn.utils import prune
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR, AveragedModel
from torch.utils.data import DataLoader

import portackpt

BEFORE, AFTER = range(4), range(4, 9)


def subclasses(module, base):
    found = (v for n, v in vars(module).items() if isinstance(v, type) and not n.startswith("_"))
    return sorted(cls.__name__ for cls in found if issubclass(cls, base) and cls is not base)


class Lookup(nn.Module):
    def __init__(self, order):
        super().__init__()
        for name in order:
            torch.manual_seed(ord(name))
            self.add_module(name, nn.Embedding(9, 4, sparse=True))

    def forward(self, x):
        index = (x.abs() * 3).long().clamp(max=8)
        return self.a(index) * self.b(index.flip(0)).tanh()


def with_optimizer(order, name):
    options = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.5, "centered": True}}
    options |= {"Adam": {"amsgrad": True}, "LBFGS": {"max_iter": 2, "lr": 0.1}}
    order = "ab" if name == "LBFGS" else order
    model = Lookup(order) if name == "SparseAdam" else Net(order, bias=name != "Muon")
    optimizer = getattr(optim, name)(model.parameters(), **options.get(name, {}))
    return {"model": model, "optimizer": optimizer}, lambda s: train(model, optimizer, steps=s)


SCHEDULERS = {
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
    "ConstantLR": lambda o: lr.ConstantLR(o, total_iters=6),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 7),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 3, 2),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.01, 0.1, 3, mode="exp_range", gamma=0.9),
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.8),
    "LambdaLR": lambda o: lr.LambdaLR(o, lambda step: 1 / (1 + step)),
    "LinearLR": lambda o: lr.LinearLR(o, total_iters=7),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [2, 6]),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, lambda step: 1 - step / 20),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, 0.1, total_steps=12),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, 12, 2.0),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, patience=2),
    "SequentialLR": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.StepLR(o, 2)], [5]),
    "StepLR": lambda o: lr.StepLR(o, 3),
    "SWALR": lambda o: SWALR(o, 0.01, anneal_epochs=7),
    "nested": lambda o: lr.ChainedScheduler(
        [
            lr.SequentialLR(
                o, [lr.LambdaLR(o, lambda n: (n + 1) / 3), lr.MultiStepLR(o, [4])], [2]
            ),
            lr.ExponentialLR(o, 0.9),
        ]
    ),
}


def with_scheduler(order, name):
    model = Net(order)
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = SCHEDULERS[name](optimizer)

    def schedule(step):
        scheduler.step(*([float(step)] if name == "ReduceLROnPlateau" else []))

    tree = {"scheduler": scheduler, "optimizer": optimizer, "model": model}
    return tree, lambda steps: train(model, optimizer, steps=steps, after_step=schedule)


def with_dropout_and_noise(order):
    model = Net(order, dropout=0.5)
    optimizer = optim.Adam(model.parameters())

    def loss_of(model, step):
        return model(batch(step) * random.gauss(1, 0.1) + np.random.normal()).pow(2).mean()

    tree = {"model": model, "optimizer": optimizer, "rng": portackpt.RNG()}
    return tree, lambda steps: train(model, optimizer, steps=steps, loss_of=loss_of)


def with_shuffling(order, own_generator):
    model = Net(order)
    optimizer = optim.Adam(model.parameters())
    generator = torch.Generator().manual_seed(ord(order[0])) if own_generator else None
    loader = DataLoader(batch(0), batch_size=2, shuffle=True, generator=generator)

    def run(epochs):
        for _ in epochs:
            for x in loader:
                train(model, optimizer, steps=[0], loss_of=lambda m, _, x=x: m(x).pow(2).mean())

    return {"model": model, "optimizer": optimizer, "order": generator or portackpt.RNG()}, run


def with_scaler(order):
    model = Net(order)
    optimizer = optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**14, growth_interval=3)

    def run(steps):
        for step in steps:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(batch(step) * 4).float().pow(2).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    return {"model": model, "optimizer": optimizer, "scaler": scaler}, run


def with_two_optimizers(order):
    model = Net(order)
    both = [optim.Adam(model.a.parameters()), optim.RMSprop(model.b.parameters())]
    return {"model": model, "optimizers": both}, lambda steps: train(model, *both, steps=steps)


def with_groups(order):
    model = Net(order)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.3},
        {"params": [p for p in model.parameters() if p.dim() == 1], "lr": 0.1},
    ]
    optimizer = optim.AdamW(groups)
    scheduler = lr.CosineAnnealingLR(optimizer, 9)
    return (model, optimizer, scheduler), lambda steps: train(
        model, optimizer, steps=steps, after_step=lambda _: scheduler.step()
    )


def with_average(order):
    model = Net(order)
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    average = AveragedModel(model)
    return {"model": average, "live": model, "optimizer": optimizer}, lambda steps: train(
        model, optimizer, steps=steps, after_step=lambda _: average.update_parameters(model)
    )


class Recurrent(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)
        self.hidden = start

    def forward(self, x):
        out, self.hidden = self.lstm(x, self.hidden and tuple(h.detach() for h in self.hidden))
        return out


def with_layer(order, name):
    torch.manual_seed(ord(order[0]))
    parametrizations = nn.utils.parametrizations
    layer = {
        "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
        "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
        "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
        "pruned": lambda: prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5),
        "batch_norm": lambda: nn.BatchNorm1d(4),
        "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()),
        "hidden_created_late": lambda: Recurrent(None),
        "hidden_from_the_start": lambda: Recurrent((torch.zeros(1, 4), torch.zeros(1, 4))),
        "fake_quantize": lambda: torch.ao.quantization.default_per_channel_weight_fake_quant(),
        "channels_last": lambda: nn.Sequential(
            nn.Unflatten(1, (4, 1, 1)), nn.Conv2d(4, 4, 3, padding=1), nn.Flatten()
        ).to(memory_format=torch.channels_last),
    }[name]()
    model = nn.Sequential(Net(order), layer)
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    return {"model": model, "optimizer": optimizer}, lambda s: train(model, optimizer, steps=s)


def _model(tree):
    return tree[0] if isinstance(tree, tuple) else tree["model"]


def resume(file, scenario, *arguments):
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    tree, run = globals()[scenario]("ba", *arguments)
    with torch.no_grad():
        for parameter in _model(tree).parameters():
            if not nn.parameter.is_lazy(parameter):
                parameter.add_(1)
    portackpt.restore(tree, file)
    run(AFTER)
    return weights(_model(tree))


def assert_continues(file, scenario, *arguments):
    tree, run = scenario("ab", *arguments)
    run(BEFORE)
    portackpt.save(tree, file)
    saved = weights(_model(tree))
    run(AFTER)
    expected = weights(_model(tree))
    assert any(not torch.equal(saved[name], expected[name]) for name in saved)
    assert_same(in_fresh_process(resume, file, scenario.__name__, *arguments), expected)


@pytest.mark.parametrize("name", subclasses(optim, optim.Optimizer))
def test_every_optimizer_continues_in_a_reordered_model(file, name):
    assert_continues(file, with_optimizer, name)


@pytest.mark.parametrize("name", [*subclasses(lr, lr.LRScheduler), "SWALR", "nested"])
def test_every_scheduler_continues(file, name):
    assert_continues(file, with_scheduler, name)


@pytest.mark.parametrize(
    "scenario",
    [with_dropout_and_noise, with_scaler, with_two_optimizers, with_groups, with_average],
)
def test_training_continues(file, scenario):
    assert_continues(file, scenario)


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_shuffling_loader_continues_from_the_end_of_an_epoch(file, own_generator):
    assert_continues(file, with_shuffling, own_generator)


@pytest.mark.parametrize(
    "name",
    [
        *("weight_norm", "spectral_norm", "old_spectral_norm", "orthogonal", "pruned"),
        *("batch_norm", "lazy", "hidden_created_late", "hidden_from_the_start"),
        *("fake_quantize", "channels_last"),
    ],
)
def test_layers_with_unusual_state_continue(file, name):
    assert_continues(file, with_layer, name)


def test_restoring_takes_no_step_beside_a_scaler(file):
    tree, run = with_scaler("ab")
    run(BEFORE)
    portackpt.save(tree, file)
    target, _ = with_scaler("ba")
    steps = []
    target["optimizer"].register_step_pre_hook(lambda *_: steps.append(1))
    portackpt.restore(target, file)
    assert not steps
    assert target["scaler"].state_dict() == tree["scaler"].state_dict()


@pytest.mark.parametrize("strict", [True, False])
def test_lbfgs_refuses_another_order(file, strict):
    portackpt.save(trained(make=optim.LBFGS, max_iter=2), file)
    with pytest.raises(portackpt.MismatchError, match=r"LBFGS.*same order"):
        portackpt.restore(fresh(make=optim.LBFGS), file, strict=strict)
