"""train.py FILE: trains a network to tell three spirals apart, for the C++ examples to use."""

import sys

import torch
from torch import nn

import portackpt


def make_model():
    return nn.Sequential(
        nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3)
    )


def make_spirals(count=300):
    labels = torch.arange(count) % 3
    radius = torch.linspace(0.1, 1, count)
    angle = 4 * radius + labels * 2 * torch.pi / 3
    return torch.stack([radius * angle.cos(), radius * angle.sin()], 1), labels


def train(model, optimizer, steps):
    points, labels = make_spirals()
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()


def main(file, steps=100):
    torch.manual_seed(0)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    train(model, optimizer, steps)
    points, labels = make_spirals()
    tree = {"model": model, "optimizer": optimizer, "step": steps}
    portackpt.save({**tree, "points": points, "labels": labels}, file)


if __name__ == "__main__":
    main(sys.argv[1])
