"""A model and an optimizer that nearly fill memory leave no room for a second copy."""

import resource
import sys

import numpy as np
import pytest
import torch
from support.processes import in_fresh_process
from torch import nn

import portackpt

SIZE, ALLOWED = 36 << 20, 128 << 20  # each tensor is larger than what is allowed


class Trainer:
    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def limit_memory(more):
    with open("/proc/self/status") as status:
        used = next(int(line.split()[1]) for line in status if line.startswith("VmData")) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + more,) * 2)


def restore_under_a_limit(file, form):
    torch.set_num_threads(1)
    model = nn.ParameterList([torch.ones(SIZE)])
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    momentum = optimizer.state[model[0]]["momentum_buffer"] = torch.full((SIZE,), 2.0)
    tree = {"model": model, "optimizer": optimizer}
    target = Trainer(tree) if form == "trainer" else tree
    portackpt.save(Trainer(tree).state_dict() if form == "flat" else target, file, fsync=False)
    model[0].detach().zero_(), momentum.zero_()
    del momentum  # or it could not be freed
    copied = 2 * SIZE if form == "trainer" else 0  # load code gets a copy of its object's state
    limit_memory(ALLOWED + 4 * copied)
    with pytest.raises(RuntimeError, match="allocate"):
        torch.empty(SIZE + copied)
    if form == "live":
        portackpt.restore(target, file)
    else:
        with pytest.warns(portackpt.PortackptWarning, match="by position"):
            portackpt.restore(target, file)
    momentum = optimizer.state[model[0]]["momentum_buffer"]
    return [bound.item() for each in (model[0].detach(), momentum) for bound in each.aminmax()]


class Replay:
    def __init__(self):
        self.rows, self.count = np.ones(SIZE, np.float32), 0


def replace_under_a_limit(file):
    torch.set_num_threads(1)
    tree = {"model": (model := nn.Linear(1, 1)), "replay": (replay := Replay())}
    model.tables = {"big": [torch.ones(SIZE)]}
    portackpt.save(tree, file, fsync=False)
    model.tables["big"][0].zero_(), replay.rows.fill(0)
    limit_memory(ALLOWED)
    portackpt.restore(tree, file)
    return model.tables["big"][0].min().item(), replay.rows.min()


@pytest.mark.unjudged
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
def test_an_old_attribute_is_gone_before_the_new_one_is_read(file):
    assert in_fresh_process(replace_under_a_limit, file) == (1, 1)
    file.unlink()


@pytest.mark.unjudged
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
@pytest.mark.parametrize("form", ["live", "flat", "trainer"])
def test_restoring_copies_only_what_load_code_is_given(file, form):
    assert in_fresh_process(restore_under_a_limit, file, form) == [1, 1, 2, 2]
    file.unlink()
