"""Branch one run into several, each with its own copy of the weights and of Adam's moments."""

import torch
from torch import nn

import portackpt


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(64, 8, generator=torch.Generator().manual_seed(step))
        loss = (model(x) - x.sum(1, keepdim=True)).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def main():
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    train(model, optimizer, range(30))

    for rate in (0.1, 0.01, 0.001):
        trial, trial_optimizer = portackpt.clone((model, optimizer))
        trial_optimizer.param_groups[0]["lr"] = rate
        print(f"clone at {rate}: {train(trial, trial_optimizer, range(30, 60)):.6f}")
    print(f"original at 0.01: {train(model, optimizer, range(30, 60)):.6f}")


if __name__ == "__main__":
    main()
