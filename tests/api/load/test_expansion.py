"""Small files that stand for far more than they hold."""

import collections
import fractions
import itertools
import resource
import sys

import numpy as np
import pytest
import torch
from support import forging
from support.forging import doubled, function, group, reference
from support.fuzzing.campaign import limit_memory
from support.fuzzing.samples import Mode
from support.processes import in_fresh_process
from support.trees import round_trip
from torch import nn

import portackpt
from portackpt import LimitError, UnsupportedError

pytestmark = pytest.mark.unjudged

ENDLESS = range(10**12)
LAST = reference("levels/60")


def keyed(key):
    return group("dict", {"@=a": 1, ".keys": group("dict", {"@=a": key})})


def chain(kind, count, **others):
    links = [
        group(kind, {"0" if kind == "tuple" else "start": reference(f"levels/{n}"), **others})
        for n in range(count)
    ]
    return group("list", [1, *links])


def module(cls, **parts):
    return group("module", {".object": group("dict", parts)}, cls)


def dtype(description):
    return group("numpy_dtype", {"description": description})


def array(kind, shape, data):
    fields = {"dtype": dtype(kind), "shape": shape, "scalar": False, "data": data}
    return group("numpy_other", fields)


def shared_dtypes():
    levels = ["<i1"]
    for level in range(60):
        formats = group("list", [reference(f"levels/{level}")] * 2)
        fields = {"names": ["a", "b"], "formats": formats, "offsets": [0, 0], "itemsize": 1}
        levels.append(group("dict", fields))
    return {"levels": group("list", levels), "a": dtype(LAST)}


def copies_of_one_dataset():
    shared = forging.value(bytes(1 << 20))
    return {"a": group("list", [group("bytearray", {"bytes": shared}) for _ in range(2000)])}


def hidden_state_dicts():
    level = group("module", {"weight": torch.ones(1)})
    for _ in range(18):
        level = group("module", {"a": level, "b": level})
    return {f".hidden{n}": group("module", {"a": level}) for n in range(100)}


def optimizers_with_the_same_members():
    groups = group("list", [group("dict", {"params": [f"p{n}" for n in range(20_000)]})])
    return {str(n): group("optimizer", {"param_groups": groups}) for n in range(1000)}


def endless_optimizer_state():
    layer = nn.Linear(1, 1)
    optimizer = torch.optim.ASGD(layer.parameters())
    optimizer.state[layer.weight].update(step=1, eta=ENDLESS, mu=1)
    root = forging.nodes_of({"layer": layer, "optimizer": optimizer})
    return root.children


def strewn_tensors():
    tensor = with_attrs(torch.ones(2), strides=(16_000,))["a"]
    return {"a": group("list", [forging.copied(tensor) for _ in range(5000)])}


def with_attrs(obj, **attrs):
    node = forging.value(obj)
    node.attrs.update(attrs)
    return {"a": node}


def linked_text():
    text = forging.value("a" * (1 << 20))
    text.data = bytes(text.data)  # inline
    return {"a": group("list", [text] * 2000)}


# The root's children, and how loading ends.
FILES = {
    "a doubled key": (lambda: {"levels": doubled("tuple", "levels"), "a": keyed(LAST)}, "Limit"),
    "a doubled member": (
        lambda: {"levels": doubled("tuple", "levels"), "a": group("set", [LAST])},
        "Limit",
    ),
    "a doubled hook id": (
        lambda: {
            "levels": doubled("tuple", "levels"),
            "a": group("hooks", [group("tuple", [LAST, function("torch.relu")])]),
        },
        "Format",
    ),
    "a doubled enum value": (
        lambda: {
            "levels": doubled("list", "levels"),
            "a": group("enum", {"value": LAST}, f"{Mode.__module__}.Mode"),
        },
        "Unsupported",
    ),
    "a doubled string": (
        lambda: {"levels": doubled("list", "levels"), "a": array("T", (1,), group("list", [LAST]))},
        "Format",
    ),
    "a doubled dtype": (shared_dtypes, "Unsupported"),
    "a doubled list": (lambda: {"levels": doubled("list", "levels")}, "loaded"),
    "a deep key": (
        lambda: {"levels": chain("tuple", 1000), "a": keyed(reference("levels/1000"))},
        "Limit",
    ),
    "slices in slices": (lambda: {"levels": chain("slice", 10_001, stop=1, step=1)}, "Limit"),
    "a reference to itself": (lambda: {"a": reference("a")}, "Format"),
    "a tuple in itself": (lambda: {"a": group("tuple", [reference("a")] * 2)}, "Limit"),
    "colliding members": (
        lambda: {"a": group("set", [n * sys.hash_info.modulus for n in range(2000)])},
        "Limit",
    ),
    "a range as names": (
        lambda: {"a": module("torch.nn.Module", **{".buffers": ENDLESS})},
        "Unsupported",
    ),
    "a range as arguments": (
        lambda: {"a": group("partial", {"function": list, "args": ENDLESS, "keywords": {}})},
        "Format",
    ),
    "a range as a state": (
        lambda: {"a": group("python_generator", {"version": 3, "words": ENDLESS, "gauss": None})},
        "Unsupported",
    ),
    "a range as a shape": (lambda: {"a": array("<U1", ENDLESS, b"")}, "Format"),
    "a range as a dtype's shape": (lambda: {"a": dtype(("<i1", ENDLESS))}, "Format"),
    "a string as a size": (lambda: {"a": array("<U1", ("a", 10**12), b"")}, "Format"),
    "empty strings": (lambda: {"a": array("|V0", (10**12,), b"")}, "loaded"),
    "a size as bytes": (lambda: {"a": group("bytearray", {"bytes": 10**12})}, "Format"),
    "a long fraction": (
        lambda: {"a": group("fraction", {"numerator": 1 << 10**6, "denominator": 3})},
        "Unsupported",
    ),
    "a billion layers": (
        lambda: {
            "a": module(
                "torch.nn.GRU", _all_weights=[[0]], _flat_weights_names=[], num_layers=10**9
            )
        },
        "Unsupported",
    ),
    "a range as a layer's names": (
        lambda: {"a": module("torch.nn.GRU", _all_weights=[["a"]], _flat_weights_names=ENDLESS)},
        "Unsupported",
    ),
    "a range as an optimizer's scalar": (endless_optimizer_state, "Unsupported"),
    "copies of one dataset": (copies_of_one_dataset, "Limit"),
    "links to one text": (linked_text, "loaded"),
    "hidden state dicts": (hidden_state_dicts, "Limit"),
    "shared members": (optimizers_with_the_same_members, "Limit"),
    "huge strides": (lambda: with_attrs(torch.ones(2, 2), strides=(2**62, 2**40)), "loaded"),
    "a huge offset": (lambda: with_attrs(torch.ones(2), storage=0, storage_offset=2**62), "loaded"),
    "strewn tensors": (strewn_tensors, "loaded"),
    "a huge empty shape": (lambda: {"a": torch.ones(2**40, 0), "b": np.ones((0, 2**40))}, "loaded"),
    "a huge quantized shape": (
        lambda: with_attrs(
            torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), shape=(2**40,)
        ),
        "Format",
    ),
}


def outcome_of(file):
    try:
        portackpt.load(file, trusted=Mode)
    except portackpt.Error as error:
        return type(error).__name__.removesuffix("Error")
    return "loaded"


def load_each(folder):
    outcomes = {}
    for name, (make, _) in FILES.items():
        resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
        forging.write(group("dict", make()), folder / "run.h5")
        limit_memory()
        outcomes[name] = outcome_of(folder / "run.h5")
    return outcomes


@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory is Linux's")
def test_each_file_is_loaded_or_refused_within_200_megabytes(tmp_path):
    assert in_fresh_process(load_each, tmp_path) == {name: end for name, (_, end) in FILES.items()}


def nested(wrap, levels, value=1):
    for _ in range(levels):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: {nested(lambda x: (x, x), 17): 1}, LimitError),
        (lambda: {tuple(range(70_000))}, LimitError),
        (lambda: {n * sys.hash_info.modulus: n for n in range(300)}, LimitError),
        (lambda: fractions.Fraction(1 << 70_000), UnsupportedError),
        (lambda: range(1 << 70_000), UnsupportedError),
        (lambda: np.dtype([(str(n), "i1") for n in range(17_000)]), UnsupportedError),
    ],
)
def test_save_refuses_what_load_would(make, error, file):
    with pytest.raises(error, match=r"run\.h5: (.* of )?a "):
        portackpt.save({"a": make()}, file)
    assert not file.exists()


def test_large_keys_within_the_limits_come_back():
    tree = [{nested(lambda x: (x, x), 10): 1}, {tuple(range(60_000))}, set(range(1000))]
    assert round_trip(tree) == tree


@pytest.mark.parametrize(
    ("wrap", "levels"),
    [(lambda x: [x], 248), (lambda x: collections.deque([x]), 248), (nn.Sequential, 245)],
)
def test_the_deepest_tree_loads_within_the_usual_recursion_limit(wrap, levels):
    loaded = round_trip(nested(wrap, levels, nn.ReLU()))
    for _ in range(levels):
        [loaded] = loaded
    assert type(loaded) is nn.ReLU


def test_layers_that_each_refer_to_the_next_load_however_many_they_are():
    layers = nn.ModuleList(nn.Identity() for _ in range(1000))
    for layer, following in itertools.pairwise(layers):
        layer.following = [following]
    loaded = list(round_trip(layers))
    assert [layer.following for layer in loaded[:-1]] == [[layer] for layer in loaded[1:]]
    assert loaded[-1](1) == 1


def test_a_record_that_refers_to_its_own_tensor_is_refused(file):
    records = group("dict", {".state": reference(".state")})
    children = {"w": reference(".state"), ".state": torch.ones(2), ".tensors": records}
    forging.write(group("dict", children), file)
    with pytest.raises(portackpt.FormatError, match="is not a tensor_object"):
        portackpt.load(file)
