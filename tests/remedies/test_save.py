"""Following the remedy of an error of `save` gives a file with the right values."""

import ast
import collections
import fractions
import functools
import io
import math
import sys
import threading
import zoneinfo

import ml_dtypes
import numpy as np
import pytest
import torch
from support.training import assert_same_training, fresh, trained
from support.trees import assert_same, round_trip

import portackpt
from portackpt import LimitError, MismatchError, PortackptWarning, UnsupportedError, _core
from portackpt._engine import registry

pytestmark = [
    pytest.mark.unjudged,
    pytest.mark.filterwarnings("ignore:.*(quantized tensor creation|nested tensors)"),
]

VALUES = torch.arange(4.0)


def double(x):
    return 2 * x


def nested(depth, wrap=lambda inner: {"x": inner}):
    tree = 1
    for _ in range(depth):
        tree = wrap(tree)
    return tree


def freed():
    tensor = VALUES.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def refilled(tensor):
    tensor.untyped_storage().resize_(VALUES.nbytes)
    return tensor.copy_(VALUES)


def packed():
    return torch.quantize_per_tensor(torch.arange(8.0), 1.0, 0, torch.quint4x2)


def of_an_unknown_dtype():
    if not hasattr(ml_dtypes, "bcomplex32"):
        pytest.skip("the format has every dtype of this ml_dtypes")
    return np.ones(2, ml_dtypes.bcomplex32)


def sparse(index):
    return torch.sparse_coo_tensor([[index]], [1.0], (2,), check_invariants=False)


def keyless_zone():
    header = b"TZif" + bytes(35) + b"\1\0\0\0\4"
    return zoneinfo.ZoneInfo.from_file(io.BytesIO(header + bytes(6) + b"UTC\0"))


def counter():
    return collections.defaultdict(functools.partial(bytes, 9), a=1)


class Broken:
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


# The remedy, what provokes it, and what following it makes of that.
CHANGES = [
    ("defined at the top of a module", lambda: lambda x: 2 * x, lambda _: double),
    ("store its name instead", lambda: math, lambda module: module.__name__),
    ("materialise it first", lambda: VALUES.to("meta"), lambda t: torch.ones_like(t, device="cpu")),
    ("materialise it first", freed, refilled),
    ("call unbind", lambda: torch.nested.nested_tensor([VALUES, VALUES[:2]]), lambda t: t.unbind()),
    ("call to_dense", VALUES.to_mkldnn, lambda t: t.to_dense()),
    ("correct the tensors that it", lambda: sparse(5), lambda _: sparse(1)),
    ("the tensor that it is a view of", lambda: packed()[2:4], lambda _: packed()),
    ("convert it with astype", of_an_unknown_dtype, lambda array: array.astype(np.int8)),
    (
        "store its fields in a dict",
        lambda: np.array([(1, "a")], [("n", "i4"), ("o", "O")]),
        lambda array: {name: array[name].copy() for name in array.dtype.names},
    ),
    ("make it with ZoneInfo", keyless_zone, lambda _: zoneinfo.ZoneInfo("UTC")),
    ("store its items in a dict", counter, dict),
    (
        "store its integers instead",
        lambda: fractions.Fraction(1, 3**99999),
        lambda f: f.as_integer_ratio(),
    ),
]
LIMITS = [
    ("reshape it", lambda: torch.ones([1] * (_core.MAX_RANK + 1)), torch.flatten),
    ("flatten the tree", lambda: nested(260), lambda _: {"x." * 260: 1}),
    ("use a simpler key", lambda: {tuple(range(70_000)): 1}, lambda _: {range(70_000): 1}),
    ("use a list", lambda: {n * sys.hash_info.modulus for n in range(300)}, list),
]


@pytest.mark.parametrize(("remedy", "make", "change"), CHANGES + LIMITS)
def test_a_value_that_is_changed_as_advised_is_saved(file, remedy, make, change):
    value = make()
    with pytest.raises((UnsupportedError, LimitError), match=remedy):
        portackpt.save({"value": value}, file)
    tree = {"value": change(value)}
    assert_same(round_trip(tree, trusted=[double]), tree)


def advised_exclusion(tree, file):
    with pytest.raises(UnsupportedError, match="leave it out with exclude=") as raised:
        portackpt.save(tree, file)
    return ast.literal_eval(str(raised.value).rpartition("exclude=")[2])


@pytest.mark.parametrize("make", [make for _, make, _ in CHANGES])
def test_the_advised_exclusion_saves_the_rest(file, make):
    tree = {"run": {"value": make(), "rest": VALUES}}
    portackpt.save(tree, file, exclude=advised_exclusion(tree, file))
    assert_same(portackpt.load(file), {"run": {"rest": VALUES}})


@pytest.mark.parametrize("key", ["a/b", "*", "re?t", "[r]est", ".hidden", "", 3, (1, 2), None])
def test_the_advised_exclusion_takes_only_its_own_key(file, key):
    tree = {key: threading.Lock(), "rest": VALUES}
    portackpt.save(tree, file, exclude=advised_exclusion(tree, file))
    assert_same(portackpt.load(file), {"rest": VALUES})


@pytest.mark.parametrize(
    "hold",
    [
        lambda bad: [1, bad, 2],
        lambda bad: (1, bad),
        lambda bad: {bad, 1},
        lambda bad: np.array([bad]),
        lambda bad: slice(bad),
        lambda bad: functools.partial(double, bad),
    ],
)
def test_the_advised_exclusion_inside_another_value_gives_a_file_that_loads(file, hold):
    tree = {"value": hold(threading.Lock()), "rest": VALUES}
    portackpt.save(tree, file, exclude=advised_exclusion(tree, file))
    assert_same(portackpt.load(file, trusted=[double])["rest"], VALUES)


def test_no_exclusion_is_advised_that_would_spoil_the_file(file):
    with pytest.raises(UnsupportedError, match=r"defined at the top of a module$"):
        portackpt.save({"counts": collections.defaultdict(lambda: 0, a=1)}, file)
    assert round_trip(collections.defaultdict(int, a=1)) == {"a": 1}


class Reduced:
    def __init__(self, values):
        self.values = values

    def __reduce__(self):
        return type(self), (self.values,)


class Unreadable(Reduced):
    def __reduce__(self):
        raise TypeError("not picklable")


class Wrapper(torch.Tensor):
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape)
        tensor.inner = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


@pytest.fixture
def _unregister(monkeypatch):
    monkeypatch.setattr(registry, "REGISTERED", dict(registry.REGISTERED))
    yield
    registry.kind_of_class.cache_clear()


@pytest.mark.usefixtures("_unregister")
@pytest.mark.parametrize(
    ("cls", "field"), [(Reduced, "values"), (Unreadable, "values"), (Wrapper, "inner")]
)
def test_a_class_that_is_registered_as_advised_is_saved(file, cls, field):
    with pytest.raises(UnsupportedError, match=r"store its class with portackpt\.register"):
        portackpt.save({"value": cls(VALUES)}, file)
    portackpt.register(cls, lambda obj: getattr(obj, field), cls)
    assert_same(getattr(round_trip({"value": cls(VALUES)}, trusted=[cls])["value"], field), VALUES)


def test_an_object_whose_state_dict_is_mended_is_saved(file):
    tree = {"value": Broken()}
    with pytest.raises(UnsupportedError, match="fix that method"):
        portackpt.save(tree, file)
    tree["value"].count = 3
    assert round_trip(tree, trusted=[Broken])["value"].count == 3


def test_a_higher_recursion_limit_saves_a_deep_tree(file):
    tree, limit = nested(200), sys.getrecursionlimit()
    try:
        sys.setrecursionlimit(300)
        with pytest.raises(LimitError, match=r"flatten it or raise sys\.setrecursionlimit"):
            portackpt.save(tree, file)
        assert round_trip({"x." * 200: 1}) == {"x." * 200: 1}
    finally:
        sys.setrecursionlimit(limit)
    assert round_trip(tree) == tree


@pytest.mark.parametrize(
    ("wrong", "remedy", "right", "kept"),
    [
        ("a", "exclude both or neither", ["a", "b"], ["step"]),
        ("a", "exclude both or neither", [], ["a", "b", "step"]),
        ("", "name the parts to leave out", "step", ["a", "b"]),
        ("stp", "correct or remove it", "step", ["a", "b"]),
        ("stp", "correct or remove it", [], ["a", "b", "step"]),
    ],
)
def test_an_exclusion_that_is_corrected_as_advised_works(file, wrong, remedy, right, kept):
    tree = {"a": VALUES, "b": VALUES, "step": 3}
    with pytest.raises(MismatchError, match=remedy):
        portackpt.save(tree, file, exclude=wrong)
    portackpt.save(tree, file, exclude=right)
    assert_same(portackpt.load(file), {key: tree[key] for key in kept})


def test_an_object_is_saved_in_the_tree_in_place_of_the_metadata(file):
    with pytest.raises(UnsupportedError, match="put it in the tree instead"):
        portackpt.save({}, file, metadata={"function": double})
    assert round_trip({"function": double}, trusted=[double]) == {"function": double}


def test_an_optimizer_that_is_saved_with_its_model_follows_the_paths(file):
    run, target = trained(), fresh()
    with pytest.warns(PortackptWarning, match="save the model too"):
        portackpt.save({"optimizer": run["optimizer"], "half": run["model"].a}, file)
    portackpt.save(run, file)
    portackpt.restore(target, file)
    assert_same_training(target, run)


def test_an_instance_of_rng_brings_the_stream_back(file):
    with pytest.raises(UnsupportedError, match=r"write RNG\(\)"):
        portackpt.save({"rng": portackpt.RNG}, file)
    portackpt.save({"rng": portackpt.RNG()}, file)
    drawn = torch.rand(3)
    with pytest.raises(MismatchError, match=r"write RNG\(\)"):
        portackpt.restore({"rng": portackpt.RNG}, file)
    portackpt.restore({"rng": portackpt.RNG()}, file)
    assert_same(torch.rand(3), drawn)
