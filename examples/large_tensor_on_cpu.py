"""Load a model onto a GPU, but keep its one large table, and that table's moments, on the CPU."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import portackpt


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(100_000, 16)
        self.head = nn.Linear(16, 1)

    def forward(self, ids):
        return self.head(self.table(ids).to(self.head.weight.device))


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(32)).pow(2).mean().backward()
    optimizer.step()


def main(device, file):
    model = Recommender()
    run = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    step(**run)
    portackpt.save(run, file)

    # The longest prefix wins, and optimizer state goes where its parameter goes.
    run = portackpt.load(file, device={"": device, "model/table": "cpu"}, trusted=[Recommender])
    step(**run)
    for name, parameter in run["model"].named_parameters():
        moment = run["optimizer"].state[parameter]["exp_avg"]
        print(f"{name} on {parameter.device}, its moments on {moment.device}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main("cuda" if torch.cuda.is_available() else "cpu", Path(folder) / "run.h5")
