import collections
import dataclasses
import enum
import functools
import random
import threading
import typing

import h5py
import numpy as np
import pytest
import torch
from support.processes import in_fresh_process
from support.trees import assert_same, round_trip
from torch import nn

import portackpt
from portackpt import UnsupportedError


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def method(self):
        return self


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    width: int
    weight: torch.Tensor


class Slotted:
    __slots__ = ("__private", "set", "unset")

    def __init__(self):
        self.set, self.__private = 1, 2

    def private(self):
        return self.__private


class Point(typing.NamedTuple):
    x: int
    y: list


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class History(list):
    __slots__ = ("unit",)


class Locked:
    def __init__(self):
        self.count, self.lock = 3, threading.Lock()

    def __getstate__(self):
        return [self.count]

    def __setstate__(self, state):
        [self.count], self.lock = state, threading.Lock()


class Sampler:
    def __init__(self):
        self.position, self.size = 5, 100

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Meters(dict):
    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        self.update(state)


class Vocabulary:
    def __init__(self, words):
        self.words, self.lock = list(words), threading.Lock()


class Activated(nn.Linear):
    def __init__(self, slope):
        super().__init__(2, 2)
        self.slope, self.activation = slope, lambda x: x * slope


class Broken:
    def __setstate__(self, state):
        raise KeyError("renamed")


def double(x):
    return 2 * x


TRUSTED = [Plain, Plain.method, Frozen, Slotted, Point, Access, Dotted, History, Sampler, double]


def test_objects_of_trusted_classes_come_back_as_they_were():
    history = History([1, 2])
    history.unit = "s"
    plain = Plain(weight=torch.rand(2), **{"odd/name": 1})
    plain.me, plain.callback = plain, plain.method
    tree = [
        *(plain, plain, Frozen(2, torch.rand(2)), Slotted(), Point(1, [2]), history, Sampler()),
        *(Access.READ, Access.READ | Access.WRITE, {Access.WRITE: 1}, double, Plain),
        functools.partial(double, torch.rand(2)),
        collections.defaultdict(functools.partial(collections.defaultdict, Plain)),
    ]
    loaded = round_trip(tree, trusted=TRUSTED)
    assert_same(loaded, tree)
    assert loaded[3].private() == 2


def test_a_dict_whose_items_are_its_attributes_stays_one():
    loaded = round_trip(Dotted(lr=0.1), trusted=Dotted)
    loaded.decay = 0.5
    assert loaded == {"lr": 0.1, "decay": 0.5}


def test_getstate_and_setstate_are_used():
    loaded = round_trip(Locked(), trusted=Locked)
    assert (loaded.count, loaded.lock.locked()) == (3, False)


def test_an_object_with_a_state_dict_shows_that_as_its_paths(file):
    portackpt.save({"sampler": Sampler()}, file)
    assert portackpt.open(file).paths() == ["sampler/position"]
    assert portackpt.load(file, rebuild=False) == {"sampler": {"position": 5}}


def test_a_container_with_a_state_dict_is_not_rebuilt_without_its_items():
    assert round_trip(Meters(loss=1), rebuild=False) == {"loss": 1}
    with pytest.raises(UnsupportedError, match=r"a Meters, which is a container.*`restore`"):
        round_trip(Meters(loss=1), trusted=Meters)


def test_a_class_that_fails_to_rebuild_is_named_by_path():
    broken = Broken()
    broken.old = 1
    with pytest.raises(UnsupportedError, match=r"cannot rebuild a/0: KeyError\('renamed'\)"):
        round_trip({"a": [broken]}, trusted=Broken)


def test_generators_go_on_with_their_streams():
    generators = [
        random.Random(1),
        np.random.default_rng(2),
        np.random.Generator(np.random.Philox(3)),
        np.random.RandomState(4),
    ]
    for each in generators:
        each.random()
    loaded = round_trip(generators)
    assert [each.random() for each in loaded] == [each.random() for each in generators]


def load_without_registering(file):
    with pytest.raises(UnsupportedError, match=r"call portackpt\.register for that class"):
        portackpt.load(file, trusted=Vocabulary)
    return portackpt.load(file, rebuild=False)


def test_a_registered_class_is_taken_apart_and_rebuilt_as_it_says(file):
    portackpt.register(
        Vocabulary,
        lambda each: {"text": " ".join(each.words)},
        lambda state: Vocabulary(state["text"].split()),
    )
    vocabulary = Vocabulary(["a", "b"])
    portackpt.save([vocabulary, vocabulary], file)
    one, other = portackpt.load(file, trusted=Vocabulary)
    assert one is other
    assert one.words == ["a", "b"]
    with pytest.raises(portackpt.UntrustedError, match="Vocabulary"):
        portackpt.load(file)
    assert in_fresh_process(load_without_registering, file) == [{"text": "a b"}] * 2


def test_a_registered_module_keeps_its_paths_and_its_optimizer(file):
    def rebuild(state):
        module = Activated(state["slope"])
        module.weight, module.bias = state["parameters"]
        return module

    portackpt.register(
        Activated, lambda m: {"slope": m.slope, "parameters": [*m.parameters()]}, rebuild
    )
    model = Activated(3)
    portackpt.save({"model": model, "optimizer": torch.optim.SGD(model.parameters())}, file)
    loaded, optimizer = portackpt.load(file, trusted=Activated).values()
    assert loaded.activation(2) == 6
    assert optimizer.param_groups[0]["params"][0] is loaded.weight
    assert torch.equal(portackpt.open(file).tensor("model/weight"), model.weight)


def test_a_built_in_class_cannot_be_registered():
    with pytest.raises(ValueError, match="dict is built in"):
        portackpt.register(dict, list, dict)


def test_a_named_tuple_is_rebuilt_by_its_field_names(file):
    portackpt.save(collections.namedtuple("State", "a b")(1, 2), file)
    turned = collections.namedtuple("State", "b a")
    assert portackpt.load(file, trusted=[turned]) == turned(a=1, b=2)
    with pytest.raises(portackpt.UnsupportedError, match=r"\['a', 'b'\].* now has \['a', 'c'\]"):
        portackpt.load(file, trusted=[collections.namedtuple("State", "a c")])


def test_callables_that_are_not_rebuilt_come_back_as_plain_data():
    model = nn.Linear(1, 1)
    model.register_load_state_dict_pre_hook(double)
    callables = [model.forward, functools.partial(double, 1), functools.partial(model, 1)]
    hooks = list(model._load_state_dict_pre_hooks.values())
    _, method, partial, of_model, hook = round_trip([model, *callables, *hooks], rebuild=False)
    assert method == "torch.nn.modules.linear.Linear.forward"
    assert partial == {"function": f"{__name__}.double", "args": (1,), "keywords": {}}
    assert list(of_model["function"]) == list(hook["module"]) == ["weight", "bias"]


def dataclass_of(*fields, **options):
    return dataclasses.make_dataclass("Config", fields, namespace={"__module__": "x"}, **options)


def test_a_frozen_dataclass_with_slots_is_known_by_its_field_names(file):
    old, new = (dataclass_of(*order, frozen=True, slots=True) for order in ("ab", "ba"))
    portackpt.save([old(n, n / 2) for n in range(300)], file)
    assert portackpt.load(file, trusted=new) == [new(a=n, b=n / 2) for n in range(300)]
    with h5py.File(file) as stock:
        assert stock[".column/a"][...].tolist() == list(range(300))


def test_such_a_dataclass_is_still_read_from_a_list_of_its_fields(file):
    """That is how earlier releases stored it."""
    listing = dataclass_of("a", "b")
    listing.__getstate__, listing.__setstate__ = lambda self: [self.a, self.b], lambda *_: None
    portackpt.save({"config": listing(torch.ones(2), torch.ones(3))}, file)
    cls = dataclass_of("a", "b", frozen=True, slots=True)
    target = {"config": cls(torch.zeros(2), torch.zeros(3))}
    portackpt.restore(target, file)
    for tree in (target, portackpt.load(file, trusted=cls)):
        assert_same([tree["config"].a, tree["config"].b], [torch.ones(2), torch.ones(3)])


@pytest.mark.parametrize("options", [{}, {"frozen": True, "slots": True}])
def test_a_dataclass_gets_the_defaults_of_the_fields_that_it_has_gained(file, options):
    def config(*fields):
        return dataclass_of("a", *fields, **options)

    portackpt.save(config()(1), file)
    grown = config(("b", list, dataclasses.field(default_factory=list)), ("c", int, 3))
    assert portackpt.load(file, trusted=grown) == grown(1, [], 3)
    with pytest.raises(UnsupportedError, match="without its field 'b', which has no default"):
        portackpt.load(file, trusted=config("b"))
