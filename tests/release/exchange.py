"""`save FOLDER` writes training runs; `resume FOLDER` goes on with them under another torch.

Arithmetic may differ between versions, so the expected result is computed by the torch that
resumes, from the state dicts that torch.save wrote beside each checkpoint.
"""

import sys
from pathlib import Path

import torch
from support.trees import assert_same
from torch import nn, optim

import portackpt


def convolutions():
    return nn.Sequential(
        nn.Conv1d(6, 6, 3, padding=1),
        nn.BatchNorm1d(6),
        nn.MaxPool1d(1),
        nn.GELU(),
        nn.Dropout(0.2),
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    )


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.RMSNorm(4))


def recurrent():
    return nn.LSTM(4, 4, num_layers=2, dropout=0.2)


MODELS = [convolutions, transformer, recurrent]
OPTIMIZERS = [
    "ASGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]
SCHEDULERS = {
    "ConstantLR": {},
    "CosineAnnealingLR": {"T_max": 9},
    "CosineAnnealingWarmRestarts": {"T_0": 4},
    "CyclicLR": {"base_lr": 0.001, "max_lr": 0.01, "cycle_momentum": False},
    "ExponentialLR": {"gamma": 0.9},
    "LinearLR": {},
    "MultiStepLR": {"milestones": [2, 5]},
    "OneCycleLR": {"max_lr": 0.01, "total_steps": 9, "cycle_momentum": False},
    "PolynomialLR": {"total_iters": 9},
    "StepLR": {"step_size": 2},
}


def build(number):
    model = MODELS[number % len(MODELS)]()
    optimizer = getattr(optim, OPTIMIZERS[number])(model.parameters(), lr=0.01)
    name, options = list(SCHEDULERS.items())[number % len(SCHEDULERS)]
    scheduler = getattr(optim.lr_scheduler, name)(optimizer, **options)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": portackpt.RNG()}


def train(run):
    for _ in range(3):
        run["optimizer"].zero_grad()
        run["model"](torch.randn(5, 6, 4))[0].sin().sum().backward()
        run["optimizer"].step()
        run["scheduler"].step()
    return dict(run["model"].state_dict()), run["optimizer"].state_dict()["state"]


def save(number, stem):
    run = build(number)
    train(run)
    portackpt.save(run, f"{stem}.h5")
    states = {name: run[name].state_dict() for name in ("model", "optimizer", "scheduler")}
    torch.save((states, torch.get_rng_state()), f"{stem}.pt")


def resume(number, stem):
    by_torch = build(number)
    states, stream = torch.load(f"{stem}.pt", weights_only=False)
    for name, state in states.items():
        by_torch[name].load_state_dict(state)
    torch.set_rng_state(stream)
    expected = train(by_torch)

    restored = build(number)
    portackpt.restore(restored, f"{stem}.h5")
    assert_same(train(restored), expected)

    rebuilt = portackpt.load(f"{stem}.h5")
    rebuilt["rng"].apply()
    assert_same(train(rebuilt), expected)


if __name__ == "__main__":
    job = {"save": save, "resume": resume}[sys.argv[1]]
    for number, name in enumerate(OPTIMIZERS):
        job(number, Path(sys.argv[2], name))
        print(name)
