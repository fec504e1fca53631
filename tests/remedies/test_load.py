"""Following the remedy of an error of `load` gives the saved values."""

import ast
import collections
import dataclasses
import sys
import types

import numpy as np
import pytest
import torch
from support import forging
from support.processes import run_python
from support.training import Net, weights
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import DeviceError, PortackptWarning, UnsupportedError, UntrustedError
from portackpt._engine import registry

pytestmark = [
    pytest.mark.unjudged,
    pytest.mark.filterwarnings("ignore:.*(quantized tensor creation|ComplexHalf)"),
]

VALUES = torch.arange(4.0)
TREE = {"values": VALUES, "step": 3}


@pytest.mark.parametrize(
    ("wrong", "remedy", "right"),
    [
        ({"mmap": True, "pin_memory": True}, "pass either mmap or", {"mmap": True}),
        ({"select": []}, "name a path", {"select": ["values", "step"]}),
        ({"select": []}, "pass None", {"select": None}),
        ({"select": ["step", "value"]}, "did you mean values", {"select": ["step", "values"]}),
        ({"device": {"value": "cpu"}}, "correct or remove it", {"device": {"values": "cpu"}}),
        ({"device": "cuda:99"}, "such as 'cpu'", {"device": "cpu"}),
        ({"map_location": "cuda:99"}, "such as 'cpu'", {"map_location": "cpu"}),
        ({"arrays": "cupy"}, "takes one of .*'torch'", {"arrays": "torch"}),
        ({"dtype": "float32"}, "takes a floating-point torch.dtype", {"dtype": torch.float32}),
        ({"trusted": True}, "takes a list of the classes", {"trusted": [Net]}),
    ],
)
def test_an_argument_that_is_corrected_as_advised_works(file, wrong, remedy, right):
    portackpt.save(TREE, file)
    with pytest.raises((portackpt.Error, TypeError, ValueError), match=remedy):
        portackpt.load(file, **wrong)
    assert_same(portackpt.load(file, **right), TREE)


def test_tied_tensors_load_on_one_device(file):
    portackpt.save({"a": VALUES, "b": VALUES}, file)
    with pytest.raises(DeviceError, match="give both the same device"):
        portackpt.load(file, device={"a": "cpu", "b": "meta"})
    assert_same(portackpt.load(file, device={"a": "cpu", "b": "cpu"}), {"a": VALUES, "b": VALUES})


def test_a_quantized_tensor_loads_on_the_cpu_beside_meta_tensors(file):
    quantized = torch.quantize_per_tensor(VALUES, 1.0, 0, torch.qint8)
    portackpt.save({"q": quantized, "values": VALUES}, file)
    with pytest.raises(DeviceError, match="send it to 'cpu' with `device`"):
        portackpt.load(file, device="meta")
    assert_same(portackpt.load(file, device={"": "meta", "q": "cpu"})["q"], quantized)


def test_asking_for_the_cpu_ends_the_warning_about_an_absent_device(file):
    root = forging.nodes_of(TREE)
    root.children["values"].attrs["device"] = "cuda:99"
    forging.write(root, file)
    with pytest.warns(PortackptWarning, match="pass device='cpu'"):
        portackpt.load(file)
    assert_same(portackpt.load(file, device="cpu"), TREE)


def test_an_untrusted_class_loads_with_the_advised_list_or_as_state(file):
    portackpt.save(model := Net(), file)
    with pytest.raises(UntrustedError, match="alone with rebuild=False") as raised:
        portackpt.load(file)
    trusted = ast.literal_eval(str(raised.value).partition("trusted=")[2].partition(", or")[0])
    assert_same(weights(portackpt.load(file, trusted=trusted)), weights(model))
    assert_same(dict(sorted(portackpt.load(file, rebuild=False).items())), weights(model))


def test_a_class_that_cannot_be_imported_is_installed_passed_or_built(file, monkeypatch):
    cls = type("Gone", (Net,), {"__module__": "uninstalled"})
    portackpt.save(model := cls(), file)
    remedies = "install its package, pass the object itself in `trusted`, or .* use `restore`"
    with pytest.raises(UnsupportedError, match=remedies):
        portackpt.load(file, trusted=["uninstalled"])
    passed, built = portackpt.load(file, trusted=[cls]), cls(seed=9)
    portackpt.restore(built, file)
    monkeypatch.setitem(sys.modules, "uninstalled", types.SimpleNamespace(Gone=cls))
    for made in (passed, built, portackpt.load(file, trusted=["uninstalled"])):
        assert_same(weights(made), weights(model))


def with_lambda():
    model = nn.Linear(2, 2)
    model.activation = lambda x: x
    return model


class Unpicklable(nn.Linear):
    def __getstate__(self):
        raise TypeError("not picklable")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (with_lambda, {}),
        (lambda: torch.jit.script(nn.Linear(2, 2)), {}),
        (lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2))), {}),
        (lambda: Unpicklable(2, 2), {"trusted": [Unpicklable]}),
        (lambda: nn.Linear(2, 2), {"arrays": "numpy"}),
    ],
)
def test_a_model_that_cannot_be_rebuilt_is_restored_read_as_state_or_left(file, build, options):
    portackpt.save({"model": (model := build()), "step": 3}, file)
    with pytest.raises(UnsupportedError, match=r"`restore`, pass rebuild=False .* with `select`"):
        portackpt.load(file, **options)
    portackpt.restore({"model": (target := build())}, file)
    assert_same(weights(target), weights(model))
    state = portackpt.load(file, rebuild=False, **options)["model"]
    assert_same({key: torch.as_tensor(state[key]) for key in sorted(state)}, weights(model))
    assert portackpt.load(file, select="step", **options) == {"step": 3}


def test_a_model_that_was_saved_in_part_is_restored_or_read_as_state(file):
    portackpt.save(model := nn.Linear(2, 2), file, exclude="bias")
    with pytest.raises(UnsupportedError, match="with `restore`, or pass rebuild=False"):
        portackpt.load(file)
    with pytest.raises(portackpt.MismatchError, match="pass strict=False"):
        portackpt.restore(nn.Linear(2, 2), file)
    portackpt.restore(target := nn.Linear(2, 2), file, strict=False)
    assert_same(target.weight, model.weight)
    assert_same(dict(portackpt.load(file, rebuild=False)), {"weight": model.weight.detach()})


def changed(make, before, after, file):
    """Saves an instance of a class with some fields, and returns that class with others."""
    portackpt.save({"config": make("Config", before)(VALUES)}, file)
    return make("Config", after)


@pytest.mark.parametrize("make", [collections.namedtuple, dataclasses.make_dataclass])
def test_a_class_that_gained_a_field_is_read_as_state(file, make):
    cls = changed(make, ["old"], ["old", "new"], file)
    with pytest.raises(UnsupportedError, match="pass rebuild=False to `load` without `trusted`"):
        portackpt.load(file, trusted=[cls])
    state = portackpt.load(file, rebuild=False)["config"]
    assert_same(state["old"] if isinstance(state, dict) else state[0], VALUES)


class Point:
    def __init__(self, x):
        self.x = x


def test_a_class_that_was_registered_when_it_was_saved_is_registered_again(file):
    def register():
        portackpt.register(Point, lambda point: point.x, Point)

    def forget():
        del registry.REGISTERED[Point]
        registry.kind_of_class.cache_clear()

    register()
    portackpt.save(Point(3), file)
    forget()
    with pytest.raises(UnsupportedError, match=r"call portackpt\.register for that class"):
        portackpt.load(file, trusted=[Point])
    register()
    try:
        assert portackpt.load(file, trusted=[Point]).x == 3
    finally:
        forget()


def test_a_class_that_is_of_another_kind_now_is_read_as_state(file):
    portackpt.save({"x": type("Thing", (Point,), {})(3)}, file)
    trusted = [type("Thing", (dict,), {})]
    with pytest.raises(
        UnsupportedError, match=r"this process; .*rebuild=False .* without `trusted`"
    ):
        portackpt.load(file, trusted=trusted)
    assert portackpt.load(file, rebuild=False) == {"x": {"x": 3}}


class OwnBits(np.random.PCG64):
    pass


def test_a_generator_on_bits_of_its_own_is_restored(file):
    portackpt.save({"rng": (saved := np.random.Generator(OwnBits(1))), "step": 3}, file)
    with pytest.raises(UnsupportedError, match="fill them with `restore`, or leave it out"):
        portackpt.load(file)
    assert portackpt.load(file, select="step") == {"step": 3}
    portackpt.save(saved, file)  # the root cannot be left out
    with pytest.raises(UnsupportedError, match=r"fill them with `restore`$"):
        portackpt.load(file)
    portackpt.restore(target := np.random.Generator(OwnBits(2)), file)
    assert target.random() == saved.random()


@pytest.mark.parametrize("make", [VALUES.to_sparse, lambda: VALUES.to(torch.complex32)])
def test_a_tensor_that_numpy_has_no_array_for_loads_as_a_tensor(file, make):
    portackpt.save(tree := {"tensor": make(), "step": 3}, file)
    with pytest.raises(UnsupportedError, match='arrays="torch", or leave it out with `select`'):
        portackpt.load(file, arrays="numpy")
    assert_same(portackpt.load(file, arrays="torch"), tree)
    assert portackpt.load(file, arrays="numpy", select="step") == {"step": 3}


@pytest.mark.parametrize(
    "make",
    [
        lambda: forging.group("from_the_future"),
        lambda: forging.atoms.text("unsupported", "a lambda"),
    ],
)
def test_select_leaves_out_what_this_library_cannot_make(file, make):
    root = forging.nodes_of(TREE)
    root.children["other"] = make()
    forging.write(root, file)
    with pytest.raises(UnsupportedError, match="leave it out with `select`"):
        portackpt.load(file, rebuild=False)
    assert_same(portackpt.load(file, rebuild=False, select=list(TREE)), TREE)


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from portackpt import UnsupportedError, load
f = sys.argv[1]
try:
    load(f)
except UnsupportedError as error:
    print(eval(str(error).partition("install it, or read the values with ")[2])["bias"].tolist())
"""


def test_values_are_read_with_the_advised_call_where_torch_is_not_installed(file):
    portackpt.save(model := nn.Linear(2, 2), file)
    assert run_python("-c", WITHOUT_TORCH, file).stdout.strip() == str(model.bias.tolist())


def test_a_dataclass_that_gained_a_field_keeps_the_targets_or_needs_a_default(file):
    cls = changed(dataclasses.make_dataclass, ["old"], ["old", "new"], file)
    portackpt.restore({"config": (config := cls(0, 7))}, file)
    assert_same(dataclasses.asdict(config), {"old": VALUES, "new": 7})
    with pytest.raises(UnsupportedError, match="give the field a default"):
        portackpt.restore({"config": None}, file, trusted=[cls])
    cls = dataclasses.make_dataclass("Config", ["old", ("new", int, 5)])
    cls.__module__ = type(config).__module__
    portackpt.restore(target := {"config": None}, file, trusted=[cls])
    assert_same(dataclasses.asdict(target["config"]), {"old": VALUES, "new": 5})
