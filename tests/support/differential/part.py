"""What the features that add something to a run have in common."""

import numpy as np
import torch


def copied(value):
    """A deep copy that shares nothing, not even within itself. Parameters as keys are kept."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return np.array(value)
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(copied(item) for item in value)
    return value


class Helper:
    """A plain object, without a state dict."""


class Part:
    is_exact = True  # False if the right result of a restore is not the saved run's values

    def __init__(self, run, name):
        self.run, self.name = run, name.replace("-", "_")
        self.build()

    def pick(self, question, options):
        return self.run.pick(f"{self.name} {question}", options)

    def random(self, label, *shape):
        return self.run.random(f"{self.name} {label}", *shape)

    def build(self):
        """Makes the objects and puts them in the run's tree."""
        raise NotImplementedError

    def step(self, batch):
        """Follows each step of the optimizer."""

    def before_restore(self):
        """What only the twin goes through."""

    def values(self):
        """All the state, read afresh from the tree."""
        raise NotImplementedError

    def take(self, saved):
        """Restores from the same part of the saved run, with torch and assignments alone."""
        raise NotImplementedError
