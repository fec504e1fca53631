"""A model and an optimizer that nearly fill memory leave no room for a second copy."""

import resource
import sys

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


def restore_under_a_limit(file, form):
    torch.set_num_threads(1)
    model = nn.ParameterList([torch.ones(SIZE)])
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    momentum = optimizer.state[model[0]]["momentum_buffer"] = torch.full((SIZE,), 2.0)
    tree = {"model": model, "optimizer": optimizer}
    target = Trainer(tree) if form == "trainer" else tree
    portackpt.save(Trainer(tree).state_dict() if form == "flat" else target, file, fsync=False)
    model[0].detach().zero_(), momentum.zero_()
    del momentum  # or its memory would not be the optimizer's alone
    with open("/proc/self/status") as status:
        used = next(int(line.split()[1]) for line in status if line.startswith("VmData")) << 10
    copied = 2 * SIZE if form == "trainer" else 0  # load code gets a copy of its object's state
    resource.setrlimit(resource.RLIMIT_DATA, (used + ALLOWED + 4 * copied,) * 2)
    with pytest.raises(RuntimeError, match="allocate"):
        torch.empty(SIZE + copied)
    if form == "live":
        portackpt.restore(target, file)
    else:
        with pytest.warns(portackpt.PortackptWarning, match="by position"):
            portackpt.restore(target, file)
    momentum = optimizer.state[model[0]]["momentum_buffer"]
    return [bound.item() for each in (model[0].detach(), momentum) for bound in each.aminmax()]


@pytest.mark.unjudged
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
@pytest.mark.parametrize("form", ["live", "flat", "trainer"])
def test_restoring_copies_only_what_load_code_is_given(file, form):
    assert in_fresh_process(restore_under_a_limit, file, form) == [1, 1, 2, 2]
    file.unlink()
