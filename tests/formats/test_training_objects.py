"""What a training script pickles whole, rather than as a state dict."""

import functools
import random

import numpy as np
import pytest
import torch
from support.trees import assert_same, bits
from torch import nn
from torch.optim import lr_scheduler as schedulers

import portackpt

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def decay(step, rate=0.5):
    return rate**step


class Decay:
    def __init__(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        return 1 / self.calls


SCHEDULERS = {
    "steps": lambda adam: schedulers.MultiStepLR(adam, [1, 4]),
    "cyclic": lambda adam: schedulers.CyclicLR(adam, 0.01, 0.1, 3),
    "one cycle": lambda adam: schedulers.OneCycleLR(adam, 0.1, 10),
    "functions": lambda adam: schedulers.LambdaLR(adam, [decay, functools.partial(decay, rate=2)]),
    "objects": lambda adam: schedulers.LambdaLR(adam, [Decay(), Decay()]),
    "nested": lambda adam: schedulers.SequentialLR(
        adam, [schedulers.LinearLR(adam), schedulers.StepLR(adam, 1)], [3]
    ),
}


def start(name):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    adam = torch.optim.Adam([{"params": layer.parameters()} for layer in reversed(model)])
    return {"scheduler": SCHEDULERS[name](adam), "adam": adam, "model": model}


def train(run):
    for _ in range(2):
        run["adam"].zero_grad()
        run["model"](torch.ones(3)).square().sum().backward()
        run["adam"].step()
        run["scheduler"].step()
    return list(map(bits, run["model"].parameters()))


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_run_that_was_pickled_whole_goes_on_exactly(name):
    train(run := start(name))
    torch.save(run, "in.pt")
    assert_same(portackpt.load("in.pt")["adam"], run["adam"].state_dict())
    assert len(portackpt.convert("in.pt", "out.pt")) == 3
    portackpt.restore(fresh := start(name), "in.pt")
    assert train(fresh) == train(run)


class Average:
    def __init__(self):
        self.mean = torch.randn(2)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


def test_a_trusted_object_with_a_state_dict_is_rebuilt():
    tree = {"average": Average(), "scaler": torch.amp.GradScaler("cpu", 8.0)}
    torch.save(tree, "in.pt")
    found = portackpt.load("in.pt", trusted=[Average])
    assert_same(*({k: each.state_dict() for k, each in t.items()} for t in (found, tree)))
    assert_same(portackpt.load("in.pt", rebuild=False)["average"], vars(tree["average"]))


def generators(seed):
    return [
        torch.Generator().manual_seed(seed),
        random.Random(seed),
        np.random.default_rng(seed),
        np.random.RandomState(seed),
    ]


def draw(each):
    return [
        torch.rand((), generator=each[0]).item(),
        each[1].gauss(0, 1),
        each[2].normal(),
        each[3].normal(),
    ]


def test_generators_go_on_with_their_streams():
    draw(saved := generators(1))
    torch.save(saved, "in.pt")
    portackpt.restore(fresh := generators(2), "in.pt")
    assert draw(portackpt.load("in.pt")) == draw(fresh) == draw(saved)


def test_a_lazy_layer_that_has_not_run_loads():
    torch.save(state := nn.LazyBatchNorm1d().state_dict(), "in.pt")
    assert list(map(type, portackpt.load("in.pt").values())) == list(map(type, state.values()))


def test_a_quantized_model_is_not_taken_for_an_empty_one():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 5)))
    torch.save(model, "in.pt")
    portackpt.convert("in.pt", "out.safetensors")
    weights = bits(model[0].weight().int_repr())
    assert weights in map(bits, portackpt.load("out.safetensors").values())
