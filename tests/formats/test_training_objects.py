"""What a training script pickles whole, rather than as a state dict."""

import functools
import random
import sys

import numpy as np
import pytest
import torch
from support import subclasses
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


def observed(eps):
    return nn.Sequential(nn.Linear(2, 2), torch.ao.quantization.MinMaxObserver(eps=eps))


@pytest.mark.parametrize("is_imported", [True, False])
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_a_pickled_observer_keeps_its_eps(wrap, is_imported, monkeypatch):
    torch.save({"model": wrap(model := observed(0.25))}, "in.pt")
    with monkeypatch.context() as patch:
        if not is_imported:
            patch.delitem(sys.modules, type(model[1]).__module__)
        notes = portackpt.convert("in.pt", "run.h5")
    assert any("versions are not kept" in note for note in notes) != is_imported
    for path in "in.pt", "run.h5":
        portackpt.restore({"model": (fresh := observed(0.5))}, path)
        assert_same(fresh.state_dict(), model.state_dict())
    assert_same(portackpt.load("in.pt")["model"], wrap(model).state_dict())


def test_a_pickled_module_that_lacks_a_newer_buffer_is_brought_up_to_date():
    del (old := nn.BatchNorm1d(2)).num_batches_tracked
    old.running_mean += 1
    torch.save(old, "in.pt")
    portackpt.restore(fresh := nn.BatchNorm1d(2), "in.pt")
    assert fresh.running_mean.tolist() == [1, 1]


class Gauge(nn.Linear):
    def __init__(self, peak=0.0):
        super().__init__(2, 2)
        self.peak = torch.tensor(peak)


class Saving(Gauge):
    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}peak"] = self.peak

    def _load_from_state_dict(self, state, prefix, *rest):
        self.peak = state.pop(f"{prefix}peak", self.peak)
        super()._load_from_state_dict(state, prefix, *rest)


class Extra(Gauge):
    def get_extra_state(self):
        return self.peak

    def set_extra_state(self, state):
        self.peak = state


def add_highest(module, state, prefix, _):
    state[f"{prefix}highest"] = module.peak.item()


def take_highest(module, state, prefix, *_):
    module.peak = torch.tensor(state.pop(f"{prefix}highest", 0.0))


def hooked(peak=0.0):
    (module := Gauge(peak)).register_state_dict_post_hook(add_highest)
    module.register_load_state_dict_pre_hook(take_highest)
    return module


@pytest.mark.parametrize(
    ("make", "key"), [(Saving, "peak"), (Extra, "_extra_state"), (hooked, "highest")]
)
def test_a_pickled_module_that_adds_to_its_state_dict_is_refused_with_the_remedy(make, key):
    torch.save(model := nn.Sequential(make(3.0)), "in.pt")
    fresh = nn.Sequential(make())
    with pytest.raises(portackpt.MismatchError, match=rf"0/{key} is missing.*torch\.load"):
        portackpt.restore(fresh, "in.pt")
    assert bits(fresh[0].weight) != bits(model[0].weight)
    portackpt.restore(fresh, "in.pt", exclude=f"0/{key}")
    assert bits(fresh[0].weight) == bits(model[0].weight)
    portackpt.save(torch.load("in.pt", weights_only=False), "run.h5")
    portackpt.restore(fresh, "run.h5")
    assert fresh[0].peak == 3


@pytest.mark.parametrize("shift", [0.0, 1.0])
@pytest.mark.parametrize("form", [lambda model: model, nn.Module.state_dict])
def test_a_tensor_that_is_made_of_others_is_restored_and_rebuilt(form, shift):
    torch.save(form(model := subclasses.model(0, nested=True)), "in.pt")
    expected = bits(subclasses.values_of(model[0].weight))
    portackpt.convert("in.pt", "run.h5")
    for path in "in.pt", "run.h5":
        portackpt.restore(fresh := subclasses.model(1, nested=True, shift=shift), path)
        assert bits(subclasses.values_of(fresh[0].weight)) == expected
        found = portackpt.load(path, trusted=[subclasses.Scaled, subclasses.Layout])["0.weight"]
        assert bits(subclasses.values_of(found)) == expected
        assert not isinstance(found, nn.Parameter)
    with pytest.raises(portackpt.UntrustedError, match="Scaled"):
        portackpt.load("in.pt")
