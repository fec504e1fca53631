"""A loop over a loader that is stopped and resumed, beside one that never stops."""

import itertools
import random

import torch

import portackpt


class Counting(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows, self.count = torch.zeros(100_000), 0

    def __iter__(self):
        while self.count < 12:
            self.count += 1
            yield self.count
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def go(loader, file=None, stop=None, **options):
    """Three epochs' batches and draws. `stop` counts the batches and the ends of epochs."""
    state = {"rng": portackpt.RNG(), "loader": loader, "epoch": 0, "seen": []}
    if file and stop is None:
        portackpt.restore(state, file, **options)

    def steps():
        while state["epoch"] < 3:
            getattr(loader.sampler, "set_epoch", id)(state["epoch"])
            for batch in loader:
                yield state["seen"].append((batch.tolist(), torch.rand(()).item()))
            state["epoch"] += 1
            yield

    running = steps()
    list(itertools.islice(running, stop))
    if stop is not None:
        portackpt.save(state, file)
    return state["seen"]


def assert_goes_on(file, make, stop):
    """`make` returns a new loader."""

    def seeded(seed, *arguments):
        torch.manual_seed(seed)
        random.seed(seed)
        return go(make(), *arguments)

    expected = seeded(0)
    seeded(0, file, stop)
    assert seeded(1, file) == expected
