"""bitsandbytes' paged state: managed memory that torch takes for the CPU's, with two marks."""

import weakref

import pytest
import torch
from support.training import Net, fresh, train, trained, weights
from support.trees import assert_same

import portackpt

MANAGED = weakref.WeakValueDictionary()  # by address


def paged_like(parameter):
    made = torch.zeros(parameter.shape)
    made.is_paged, made.page_deviceid = True, parameter.device.index
    MANAGED[made.data_ptr()] = made
    return made


class Paged(torch.optim.Optimizer):
    """It fails where bitsandbytes would: on a false mark, and on plain state that is elsewhere."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state["state1"] = paged_like(parameter)
            if getattr(momentum := state["state1"], "is_paged", False):
                assert MANAGED.get(momentum.data_ptr()) is momentum
            else:
                assert momentum.device == parameter.device
            momentum.add_(parameter.grad.to(momentum.device))
            parameter.detach().sub_(momentum.to(parameter.device), alpha=0.01)


def loaded(tree, file, device):
    portackpt.save(tree, file)
    return portackpt.load(file, trusted=[Net, Paged], device=device)


def cloned(tree, file, device):
    return portackpt.clone(tree, device)


def moved(tree, file, device):
    return portackpt.move(tree, device or tree["model"].a.weight.device)


def restored(tree, file, device):
    portackpt.save(tree, file)
    target = fresh(Net().to(device or tree["model"].a.weight.device), Paged)
    portackpt.restore(target, file)
    return target


def test_the_step_after_paged_state_is_copied_works(accelerator, file):
    expected = trained(Net().to(accelerator), Paged)
    train(*expected.values(), steps=[3])
    for way in (loaded, cloned, moved, restored):
        for device in (None, "cpu"):
            tree = way(trained(Net().to(accelerator), Paged), file, device)
            train(*tree.values(), steps=[3])
            assert str(tree["model"].a.weight.device) == (device or accelerator)
            torch.testing.assert_close(weights(tree["model"]), weights(expected["model"]))


def test_a_paged_tensor_comes_back_on_its_device_with_its_other_attributes(accelerator, file):
    paged = paged_like(torch.empty(3, device=accelerator)).add_(2)
    paged.note = "kept"
    for made in (loaded(paged, file, None), portackpt.clone(paged)):
        assert (str(made.device), made.cpu().tolist()) == (accelerator, [2.0] * 3)
        assert not {"is_paged", "page_deviceid"} & set(vars(made))
    for made in (loaded(paged, file, "cpu"), portackpt.clone(paged, "cpu")):
        assert vars(made) == {"note": "kept"}
    assert loaded([paged, torch.ones(3)], file, None)[1].is_cpu
    assert vars(paged) == {"is_paged": True, "page_deviceid": 0, "note": "kept"}


@pytest.mark.parametrize("name", ["is_paged", "page_deviceid"])
def test_one_such_attribute_alone_is_the_users(file, name):
    setattr(tensor := torch.ones(2), name, 1)
    assert_same(made := loaded(tensor, file, None), tensor)
    assert vars(made) == {name: 1}
