"""Layers with values that change as they run."""

from collections import deque

import numpy as np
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


class Accumulating(torch.nn.Module):
    """Its output depends on each kind of value that is outside the state dict."""

    def __init__(self):
        super().__init__()
        self.running, self.first = torch.zeros(()), None
        self.register_buffer("total", torch.zeros(()), persistent=False)
        self.histogram, self.drift = np.zeros(3), np.float32(0)
        self.means, self.window, self.counts = [], deque(maxlen=3), {"calls": 0}
        self.batch, self.listeners = None, []

    def forward(self, hidden):
        mean = hidden.detach().mean()
        self.batch = hidden
        self.listeners.append(print)
        self.running = 0.9 * self.running + 0.1 * mean
        self.first = mean if self.first is None else (self.first + mean) / 2
        self.late = getattr(self, "late", 0) + mean
        self.total.add_(mean)
        self.histogram[len(self.means) % 3] += 1
        self.drift = self.drift + np.float32(0.1)
        self.means.append(hidden.mean())
        self.window.append(mean.item())
        self.counts["calls"] += 1
        tensors = self.running + self.first + self.late + self.total + self.means[0].detach()
        numbers = self.histogram[0] + self.drift + sum(self.window) + self.counts["calls"]
        return hidden * (1 + (tensors + float(numbers)) / 100)
