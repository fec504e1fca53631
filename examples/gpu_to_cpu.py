"""Train on a GPU, then load the result, and go on training it, on a CPU."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import portackpt


def build(device):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)).to(device)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def train(model, optimizer, device):
    for _ in range(50):
        x = torch.randn(64, 8).to(device)
        loss = (model(x) - x.sum(1, keepdim=True)).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def main(device, file):
    run = build(device)
    print(f"loss on {device}: {train(**run, device=device):.3f}")
    portackpt.save(run, file)

    # With the model's code at hand, fill objects that you built on the CPU ...
    resumed = build("cpu")
    portackpt.restore(resumed, file)
    print(f"loss after going on, on the CPU: {train(**resumed, device='cpu'):.3f}")

    # ... or have both rebuilt from the file alone.
    loaded = portackpt.load(file, device="cpu")
    print("rebuilt on", next(loaded["model"].parameters()).device)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main("cuda" if torch.cuda.is_available() else "cpu", Path(folder) / "run.h5")
