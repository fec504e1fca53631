"""Restoring an earlier step into the objects that went on leaves nothing of the later ones."""

import collections

import pytest
import torch
from support.trees import assert_same
from torch import nn

import portackpt

pytestmark = pytest.mark.unjudged

Transition = collections.namedtuple("Transition", "state")


class Memory:
    def __init__(self):
        self.items, self.best = collections.deque(maxlen=9), None

    def add(self, value):
        self.items.append(Transition(torch.tensor(value)))
        if value > 1:
            self.best = {"weight": torch.tensor(value)}


class Agent(nn.Module):
    def __init__(self, alpha=0.2):
        super().__init__()
        self.alpha, self.log_alpha = alpha, nn.Parameter(torch.zeros(()))
        self.memory, self.cached, self.updates = Memory(), None, 0

        def hook(*_):
            self.updates += 1

        self.register_forward_hook(hook)

    def forward(self, value):
        self.memory.add(value)
        self.log_alpha.data += value
        self.alpha = self.log_alpha.exp().item()
        if value > 1:
            self.cached = self.hidden = torch.tensor(value)
            self.visits = getattr(self, "visits", 0) + 1

    def state(self):
        own = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return {**own, "memory": vars(self.memory)}


@pytest.mark.parametrize("later", [[], [2.0, 3.0]])
def test_a_module_is_as_it_was(file, later):
    (saved := Agent())(1.0)
    portackpt.save(saved, file)
    target = Agent()
    for value in later:
        target(value)
    portackpt.restore(target, file)
    assert_same(target.state(), saved.state())


def test_a_plain_object_is_as_it_was(file):
    (saved := Memory()).add(1.0)
    portackpt.save({"memory": saved}, file)
    (own := Memory()).add(2.0)
    own.add(3.0)
    portackpt.restore({"memory": own}, file)
    assert_same(vars(own), vars(saved))


def test_items_that_the_loop_has_added_from_outside_are_refused(file):
    (model := nn.Linear(1, 1)).kept = [torch.ones(1)]
    portackpt.save(model, file)
    model.kept.append(torch.zeros(1))
    with pytest.raises(portackpt.MismatchError, match=r"kept/1 is nothing .*attributes=True"):
        portackpt.restore(model, file)
    portackpt.restore(model, file, attributes=True)
    assert_same(model.kept, [torch.ones(1)])
