"""What the valid vectors name. The files never change, so nothing here may be renamed or moved."""

import collections
import dataclasses
import enum

import torch

import portackpt

Point = collections.namedtuple("Point", "y x")


class Colour(enum.Enum):
    RED = "r"


class Metres(float):
    pass


class Options(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Marked(torch.Tensor):
    pass


@dataclasses.dataclass
class Settings:
    rate: float

    def doubled(self):
        return 2 * self.rate


class Pickled:
    def __init__(self, number):
        self.number = number

    def __getstate__(self):
        return [self.number]

    def __setstate__(self, state):
        [self.number] = state


class Interval:
    def __init__(self, low, high):
        self.ends = low, high


class Position:
    """Its state is no dict."""

    def __init__(self, steps):
        self.steps = steps

    def state_dict(self):
        return [self.steps]

    def load_state_dict(self, state):
        [self.steps] = state


class Countdown(torch.optim.SGD):
    """An optimizer with a state dict of its own design."""

    def state_dict(self):
        return {"left": 3}

    def load_state_dict(self, state):
        self.left = state["left"]


class Kit:
    """A plain helper object."""

    def __init__(self, model):
        self.critic = torch.nn.Linear(2, 1, bias=False).double()
        self.optimizer = torch.optim.SGD([model.bias, self.critic.weight], lr=0.5, momentum=0.5)


class Forwarding:
    """A wrapper around an optimizer."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Measured(torch.Tensor):
    def __getstate__(self):
        return [self.unit]

    def __setstate__(self, state):
        [self.unit] = state


def negate(module, inputs, output):
    return -output


def note_loading(module, *arguments):
    module.was_loaded = True


def describe(module, state, prefix, metadata):
    metadata["unit"] = "m"


portackpt.register(Interval, lambda i: dict(enumerate(i.ends)), lambda s: Interval(s[0], s[1]))

TRUSTED = [Point, Colour, Metres, Options, Marked, Settings, Settings.doubled, Pickled, Interval]
TRUSTED += [Position, Countdown, negate, note_loading, describe, Kit, Forwarding, Measured]
