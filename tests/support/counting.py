"""Layers with numbers that change as they run."""

import torch


class Annealing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.temperature = 0, 2.0

    def forward(self, hidden):
        self.calls += 1
        self.temperature = max(0.1, self.temperature * 0.9)
        return hidden / self.temperature + self.calls / 100


class Caching(torch.nn.Module):
    """It would fail if it got the saved length without the table."""

    def __init__(self):
        super().__init__()
        self.length = 1
        self.register_buffer("table", torch.ones(1), persistent=False)

    def forward(self, hidden):
        while self.length < hidden.shape[-1]:
            self.length *= 2
            self.table = torch.ones(self.length)
        return hidden * self.table[hidden.shape[-1] - 1]
