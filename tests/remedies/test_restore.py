"""Following the remedy of an error of `restore` puts the saved values in the target."""

import ast
import dataclasses
import types

import numpy as np
import pytest
import torch
from support.training import Net, assert_same_training, fresh, trained, weights
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError, UnsupportedError, UntrustedError

pytestmark = pytest.mark.unjudged

A, B = torch.arange(4.0), torch.ones(4)


def zeros(*keys, size=4):
    return {key: torch.zeros(size) for key in keys}


def tied():
    return dict.fromkeys("ab", torch.zeros(4))


def read_only():
    array = np.zeros(4, "f4")
    array.flags.writeable = False
    return array


def freed():
    tensor = torch.zeros(4)
    tensor.untyped_storage().resize_(0)
    return tensor


SAVED = {"a": A, "b": B}
BUILD, SKIP = "build the target as it was", "pass strict=False to skip it"
MOVED = "use `rename` for what has moved, and `select` or strict=False"


def case(remedy, wrong, right=None, expected=SAVED, saved=SAVED, first=None, **options):
    """`wrong` and `right` make targets. `first` and `options` are the arguments for each."""
    return pytest.param(remedy, saved, wrong, first or {}, right or wrong, options, expected)


@pytest.mark.parametrize(
    ("remedy", "saved", "wrong", "first", "right", "options", "expected"),
    [
        case(BUILD, lambda: zeros("a"), lambda: zeros("a", "b")),
        case(SKIP, lambda: zeros("a"), expected={"a": A}, strict=False),
        case(SKIP, lambda: zeros(*"abc"), expected={**SAVED, **zeros("c")}, strict=False),
        case(MOVED, lambda: zeros(*"ac"), expected={"a": A, "c": B}, rename={"b": "c"}),
        case(MOVED, lambda: zeros(*"ac"), expected={"a": A, **zeros("c")}, select="a"),
        case(MOVED, lambda: zeros(*"ac"), expected={"a": A, **zeros("c")}, strict=False),
        case("pass attributes=True", lambda: zeros(*"ab", size=2), attributes=True),
        case("the same outer keys", lambda: zeros(*"xy"), lambda: zeros(*"ab")),
        case(
            "`rename`", lambda: zeros(*"xy"), expected={"x": A, "y": B}, rename={"a": "x", "b": "y"}
        ),
        case("untie them", tied, lambda: zeros(*"ab")),
        case("only one with `select`", tied, expected=dict.fromkeys("ab", A), select="a"),
        case(
            "memory of its own with clone",
            lambda: {**zeros("b"), "a": torch.zeros(1).expand(4)},
            lambda: {"a": torch.zeros(1).expand(4).clone(), **zeros("b")},
        ),
        case("restore before offloading", lambda: {"a": freed()}, lambda: zeros(*"ab")),
        case(
            "rename the other one too",
            lambda: zeros(*"ab"),
            expected={"a": B, "b": A},
            first={"rename": {"a": "b"}},
            rename={"a": "b", "b": "a"},
        ),
        case(
            "leave it out with `select`",
            lambda: zeros("b"),
            expected={"b": A},
            first={"rename": {"a": "b"}},
            rename={"a": "b"},
            select="a",
        ),
        case(
            "`rename` are paths in the file",
            lambda: zeros(*"ac"),
            expected={"a": A, "c": B},
            first={"rename": {"c": "b"}},
            rename={"b": "c"},
        ),
    ],
)
def test_a_target_or_a_call_that_is_changed_as_advised_is_restored(
    file, remedy, saved, wrong, first, right, options, expected
):
    portackpt.save(saved, file)
    with pytest.raises((MismatchError, UnsupportedError), match=remedy):
        portackpt.restore(wrong(), file, **first)
    portackpt.restore(target := right(), file, **options)
    assert_same(target, expected)


@pytest.mark.parametrize(
    ("saved", "own"), [(3, 0), (A.numpy(), read_only()), (A.numpy(), np.zeros(0))]
)
def test_what_cannot_be_replaced_is_held_in_a_list_or_loaded(file, saved, own):
    portackpt.save(saved, file)
    with pytest.raises((MismatchError, UnsupportedError), match=r"; use `load`$"):
        portackpt.restore(own, file)
    assert_same(portackpt.load(file), saved)
    portackpt.save((saved, B), file)
    with pytest.raises((MismatchError, UnsupportedError), match="put it in a list, or use `load`"):
        portackpt.restore((own, torch.zeros(4)), file)
    assert_same(portackpt.load(file), (saved, B))
    portackpt.restore(target := [own, torch.zeros(4)], file)
    assert np.array_equal(target[0], saved)


def test_strict_is_not_advised_where_nothing_fits(file):
    def layers(a, b):
        return nn.ModuleDict({"a": nn.Linear(a, a), "b": nn.Linear(b, b)})

    portackpt.save(model := layers(2, 3), file)
    with pytest.raises(MismatchError, match="use `rename`") as raised:
        portackpt.restore(target := layers(3, 2), file, strict=False)
    assert "strict=False" not in str(raised.value)
    portackpt.restore(target, file, rename={"a": "b", "b": "a"})
    assert_same(weights(target.a), weights(model.b))


def test_a_bare_model_is_restored_to_the_advised_entry(file):
    portackpt.save(model := Net(), file)
    target = {"model": Net(seed=9)}
    with pytest.raises(MismatchError, match=r"call restore\(target\['model'\], f\)"):
        portackpt.restore(target, file)
    portackpt.restore(target["model"], file)
    assert_same(weights(target["model"]), weights(model))


@dataclasses.dataclass
class Config:
    rate: float = 0.1


def test_an_untrusted_class_is_trusted_or_left_out(file):
    portackpt.save(tree := {"run": {"config": Config(0.5), "a": A}}, file)
    target = {"run": {"config": None, **zeros("a")}}
    with pytest.raises(UntrustedError, match="or leave it out with `select`") as raised:
        portackpt.restore(target, file)
    portackpt.restore(target, file, select="run/a")
    assert_same(target, {"run": {"config": None, "a": A}})
    trusted = ast.literal_eval(str(raised.value).partition("trusted=")[2].partition(", or")[0])
    portackpt.restore(target, file, trusted=trusted)
    assert_same(target, tree)


def test_a_model_that_is_saved_itself_leaves_no_buffer_on_the_meta_device(file):
    def build(device):
        model = nn.Linear(2, 2, device=device)
        model.register_buffer("table", A.to(device), persistent=False)
        return model

    portackpt.save(build("cpu").state_dict(), file)
    with pytest.raises(MismatchError, match="or save the model itself"):
        portackpt.restore(build("meta"), file, device="cpu")
    portackpt.save(build("cpu"), file)
    portackpt.restore(target := build("meta"), file, device="cpu")
    assert_same(target.table, A)


def test_a_target_that_is_partly_restored_is_restored_again_or_built_anew(file):
    def fail(*_):
        hook.remove()
        raise RuntimeError("once")

    portackpt.save(run := trained(), file)
    target = fresh()
    hook = target["optimizer"].register_load_state_dict_post_hook(fail)
    with pytest.raises(portackpt.Error, match="restore it again or build it anew"):
        portackpt.restore(target, file)
    for each in (target, fresh()):
        portackpt.restore(each, file)
        assert_same_training(each, run)


def test_a_model_is_restored_before_it_is_offloaded(file):
    portackpt.save(model := Net(), file)
    target, hook = Net(seed=9), types.SimpleNamespace(offload=True)
    target.a._hf_hook = hook  # as Accelerate marks it
    with pytest.raises(UnsupportedError, match="restore the model first"):
        portackpt.restore(target, file)
    portackpt.restore(target := Net(seed=9), file)
    assert_same(weights(target), weights(model))


def test_a_module_is_restored_once_its_load_code_is_mended(file):
    portackpt.save(model := Net(), file)
    target = Net(seed=9)
    hook = target.register_load_state_dict_pre_hook(lambda _, state, *__: state.pop("a.bias"))
    with pytest.raises(MismatchError, match="make that code keep or set"):
        portackpt.restore(target, file)
    hook.remove()
    portackpt.restore(target, file)
    assert_same(weights(target), weights(model))
