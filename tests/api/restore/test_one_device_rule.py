"""`load`, `restore`, `clone` and `move` put an optimizer's state where torch's own step does."""

import pytest
import torch
from support.training import Net, fresh, trained
from torch import optim

import portackpt

# The others need sparse gradients, or a closure's history.
NAMES = sorted(
    name
    for name, cls in vars(optim).items()
    if isinstance(cls, type) and issubclass(cls, optim.Optimizer)
    if name not in ("Optimizer", "SparseAdam", "LBFGS")
)


def devices(run):
    state = run["optimizer"].state
    return {
        (name, key): str(value.device)
        for name, parameter in run["model"].named_parameters()
        for key, value in state[parameter].items()
        if isinstance(value, torch.Tensor)
    }


def placed_by_each(run, file, device, make):
    portackpt.save(run, file)
    restored = fresh(Net(bias=False).to(device), make)
    portackpt.restore(restored, file)
    loaded = portackpt.load(file, device=device, trusted=[Net])
    cloned = portackpt.clone(run, device)
    return [devices(each) for each in (restored, loaded, cloned, portackpt.move(run, device))]


def test_all_four_agree_with_torch_for_every_optimizer(accelerator, file):
    for name in NAMES:

        def make(parameters, name=name):
            options = {"momentum": 0.9} if name == "SGD" else {}
            return getattr(optim, name)(parameters, **options)

        here, there = (trained(Net(bias=False).to(each), make) for each in ("cpu", accelerator))
        expected_here, expected_there = devices(here), devices(there)
        assert expected_here, name
        assert placed_by_each(here, file, accelerator, make) == [expected_there] * 4, name
        assert placed_by_each(there, file, "cpu", make) == [expected_here] * 4, name


@pytest.mark.parametrize("name", ["LBFGS", "SparseAdam"])
def test_all_four_agree_on_state_that_was_made_on_the_cpu(accelerator, file, name):
    run = fresh(Net(bias=False), getattr(optim, name))
    for parameter in run["model"].parameters():
        ones = torch.ones_like(parameter)
        parameter.grad = ones.to_sparse() if name == "SparseAdam" else ones
    run["optimizer"].step(lambda: torch.tensor(1.0))
    run["model"].zero_grad()
    found = placed_by_each(run, file, accelerator, getattr(optim, name))
    assert found == [dict.fromkeys(found[0], accelerator)] * 4
    assert found[0]


def test_state_that_is_kept_apart_stays_there_while_its_parameter_does(accelerator, file):
    run = trained(Net(bias=False).to(accelerator))
    for state in run["optimizer"].state.values():
        state["exp_avg"] = state["exp_avg"].cpu()
    expected = devices(run)
    assert placed_by_each(run, file, accelerator, optim.Adam) == [expected] * 4
