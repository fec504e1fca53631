"""Listed classes cannot be steered to run, hand out or overwrite what a file chooses."""

import argparse
import collections
import functools
import types

import pytest
import torch
from support import forging
from support.forging import function, group
from support.trees import round_trip
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler

import portackpt
from portackpt import FormatError, UnsupportedError, UntrustedError

pytestmark = [pytest.mark.unjudged, pytest.mark.filterwarnings("ignore:.*deprecated")]


def with_attributes(obj, **attributes):
    vars(obj).update(attributes)
    return obj


def sgd():
    return torch.optim.SGD([torch.ones(1, requires_grad=True)])


def pruned(**attributes):
    layer = prune.identity(nn.Linear(1, 1), "weight")
    with_attributes(*layer._forward_pre_hooks.values(), **attributes)
    return layer


def normed(change, name):
    layer = change(nn.Linear(1, 1))
    with_attributes(*layer._forward_pre_hooks.values(), name=name)
    return layer


def with_a_class_as_a_load_hook():
    layer = nn.Identity()
    layer._register_load_state_dict_pre_hook(nn.Module)
    return layer


def with_a_property(name):
    layer = parametrizations.weight_norm(nn.Linear(1, 1))
    layer.parametrizations._modules[name] = nn.Identity()
    return layer


def with_a_key_that_arrives_late():
    """Loading starts at the keys, so they are still empty when the table is built."""
    table = nn.ParameterDict()
    table._keys["compile"] = table
    return table._keys


# Listed classes alone, arranged so that torch's code would call a callable of the file's, hand out
# a method that is not listed, or assign to an attribute of the file's choosing.
STEERED = {
    "called by __setstate__": lambda: with_attributes(sgd(), _patch_step_function=list),
    "a hook's method": lambda: pruned(apply_mask=nn.Identity()),
    "a layer's method": lambda: with_attributes(nn.ParameterDict(), _key_to_attr=str),
    "a special method": lambda: with_attributes(nn.ReLU(), __torch_function__=nn.Identity()),
    "a lazy layer's class": lambda: with_attributes(nn.ReLU(), cls_to_become=nn.Linear),
    "a method as a key": lambda: with_attributes(nn.ParameterDict(), _keys={"compile": None}),
    "a key in a cycle": with_a_key_that_arrives_late,
    "pruning a method": lambda: pruned(_tensor_name="_key_to_attr"),
    "weight norm of a table": lambda: normed(nn.utils.weight_norm, "_modules"),
    "spectral norm of the class": lambda: normed(nn.utils.spectral_norm, "__class__"),
    "a class as a load hook": with_a_class_as_a_load_hook,
    "a special method as a property": lambda: with_a_property("__del__"),
    "a table as the state": lambda: with_attributes(sgd(), state=nn.ParameterDict()),
    "layers to make up": lambda: with_attributes(nn.GRU(1, 1), all_weights=[[0]], num_layers=10**4),
}


@pytest.mark.filterwarnings("ignore::portackpt.PortackptWarning")
@pytest.mark.parametrize("name", STEERED)
def test_listed_classes_cannot_be_steered(name, file, monkeypatch):
    with monkeypatch.context() as patch:  # as a writer that checks nothing
        patch.setattr("portackpt._engine.encode.Encoder.validate", lambda *_: None)
        patch.setattr(torch.optim.SGD, "state_dict", lambda _: {})
        patch.setattr(nn.Module, "state_dict", lambda *_, **__: {})
        portackpt.save(STEERED[name](), file)
    with pytest.raises(UnsupportedError, match=r"run\.h5: cannot rebuild .*: it is an? "):
        portackpt.load(file)


@pytest.mark.parametrize(
    "parts",
    [
        {"_modules": group("dict", {"0": function("torch.relu")})},
        {"0": function("torch.relu"), ".modules": ["0"]},
        {".hooks": group("dict", {"_modules": group("hooks")})},
    ],
)
def test_a_module_holds_only_modules_as_its_layers(parts, file):
    forging.write(group("module", {".object": group("dict", parts)}, "torch.nn.Sequential"), file)
    with pytest.raises(UnsupportedError, match="it is a module"):
        portackpt.load(file)


@pytest.mark.parametrize("cls", [nn.ParameterDict, prune.Identity])
def test_a_class_whose_constructor_would_get_past_the_checks_needs_trust_as_a_value(cls):
    with pytest.raises(UntrustedError, match=cls.__name__):
        round_trip([cls])
    assert round_trip([cls], trusted=cls) == [cls]


ADDRESS = {"data": (1, False), "shape": (1,), "typestr": "|u1"}
UNSAFE_VALUES = [
    lambda: with_attributes(torch.ones(1), data_ptr=functools.partial(int, 1)),
    lambda: argparse.Namespace(__array_interface__=ADDRESS),
    lambda: types.SimpleNamespace(__deepcopy__=nn.Identity()),
    lambda: with_attributes(collections.OrderedDict(), values=list),
    lambda: collections.defaultdict(functools.partial(bytes, 10**12)),
    lambda: collections.defaultdict(functools.partial(list, range(10**12))),
]


@pytest.mark.parametrize("make", UNSAFE_VALUES)
def test_an_unsafe_value_is_neither_saved_nor_loaded(make, file, monkeypatch):
    with pytest.raises(UnsupportedError, match=r"a is a .* whose .*exclude=\['a'\]"):
        portackpt.save({"a": make()}, file)
    with monkeypatch.context() as patch:
        patch.setattr("portackpt._engine.encode.Encoder.validate", lambda *_: None)
        patch.setattr(torch.Tensor, "data_ptr", property(lambda t: super(torch.Tensor, t).data_ptr))
        root = forging.nodes_of({"a": make()})
    forging.write(root, file)
    with pytest.raises(UnsupportedError, match=r"cannot rebuild a: it is a .* whose "):
        portackpt.load(file)


def stay_as_you_are(module, mode=True):
    return module


def test_a_trusted_function_may_replace_a_method_and_plain_values_may_hide_one():
    layer = with_attributes(nn.Identity(), type="encoder", forward=torch.relu)
    layer.train = types.MethodType(stay_as_you_are, layer)
    loaded = round_trip(layer, trusted=stay_as_you_are)
    assert (loaded.eval().training, loaded.type, loaded(-torch.ones(1))) == (True, "encoder", 0)


def chained(optimizer):
    return lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, 1)])


@pytest.mark.parametrize("is_nested", [False, True])
def test_restore_does_not_replace_a_schedulers_methods(is_nested, file):
    state = chained(sgd()).state_dict()
    (state["_schedulers"][0] if is_nested else state)["get_last_lr"] = list
    portackpt.save({"scheduler": state}, file)
    scheduler = chained(sgd())
    with pytest.raises(FormatError, match="'get_last_lr' hides a method; report"):
        portackpt.restore({"scheduler": scheduler}, file)
    assert scheduler.get_last_lr() == scheduler._schedulers[0].get_last_lr() == [0.001]


def test_restore_does_not_give_an_empty_parameter_dict_a_method_as_a_key(file):
    saved = with_attributes(nn.ParameterDict(), _keys={"compile": torch.ones(1)})
    portackpt.save(nn.ModuleList([nn.Linear(1, 1), saved]), file)
    target = nn.ModuleList([nn.Linear(1, 1), nn.ParameterDict()])
    with pytest.raises(portackpt.MismatchError, match="1/_keys/compile is float32"):
        portackpt.restore(target, file, attributes=True)
    portackpt.restore(target, file, attributes=True, strict=False)
    assert list(target[1].values()) == []


@pytest.mark.parametrize("name", ["mean", "std", "scale", "count"])
def test_restore_fills_an_empty_attribute_named_like_a_method_of_another_class(name, file):
    portackpt.save(with_attributes(nn.Linear(1, 1), **{name: torch.arange(3.0)}), file)
    target = with_attributes(nn.Linear(1, 1), **{name: None})
    portackpt.restore(target, file)
    assert getattr(target, name).tolist() == [0, 1, 2]


def test_restore_takes_only_a_dict_as_the_attributes_of_a_schedule(file):
    scheduler = lr_scheduler.LambdaLR(sgd(), lambda step: 1)
    portackpt.save({"a": {**scheduler.state_dict(), "lr_lambdas": [[((), 1)]]}}, file)
    with pytest.raises(FormatError, match="whose schedules are not functions"):
        portackpt.restore({"a": scheduler}, file)
