"""State in attributes that load code resets, that points at other state, or that is transformed."""

import collections
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError


def full(value):
    return torch.full((2,), float(value))


def holder(**attributes):
    module = nn.Linear(1, 1)
    vars(module).update(attributes)
    return module


def restored(file, saved, target, **options):
    portackpt.save(saved, file)
    portackpt.restore(target, file, **options)
    return target


@pytest.mark.parametrize(
    ("make", "reset"),
    [
        (lambda v: {"k": full(v)} if v else {}, lambda m: m.x.clear()),
        (
            lambda v: SimpleNamespace(t=full(v)),
            lambda m: setattr(m, "x", SimpleNamespace(t=full(0))),
        ),
        (lambda v: [full(v)], lambda m: m.x.clear()),
        (lambda v: [full(v)], lambda m: setattr(m, "x", [])),
        (lambda v: (full(v), full(v)), lambda m: setattr(m, "x", None)),
        (full, lambda m: m.x.resize_(0)),
    ],
)
def test_an_attribute_outlasts_load_code_that_resets_it(file, make, reset):
    def hook(module, _):
        reset(module)

    (target := holder(x=make(0))).register_load_state_dict_post_hook(hook)
    assert_same(restored(file, holder(x=make(5)), target).x, make(5))


def with_two_buffers(value):
    module = nn.Module()
    module.register_buffer("a", full(value))
    module.register_buffer("b", full(2 * value))
    module.current = module.a
    return module


def test_an_attribute_points_at_the_buffer_that_it_did(file):
    saved = with_two_buffers(1)
    saved.current = saved.b
    target = restored(file, saved, with_two_buffers(0))
    assert target.current is target.b


@pytest.mark.parametrize("alias", [lambda t: t, torch.Tensor.detach])
def test_an_attribute_that_was_no_alias_of_a_buffer_gets_its_own_values(file, alias):
    saved, target = with_two_buffers(1), with_two_buffers(0)
    saved.current, target.current = full(6), alias(target.a)
    restored(file, {"m": saved, "last": saved.current}, {"m": target, "last": full(0)})
    assert_same([target.a, target.current], [full(1), full(6)])


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        (
            [holder(h=SimpleNamespace(t=full(v))) for v in (1, 2)],
            [holder(h=h) for h in [SimpleNamespace(t=full(0))] * 2],
        ),
        ((full(1), full(2).numpy()), (tensor := full(0), tensor.numpy())),
        ((np.ones(2), np.zeros(2)), (np.ones(2),) * 2),
    ],
)
def test_two_values_for_one_place_are_refused(file, saved, target):
    with pytest.raises(MismatchError, match="tied in the target but differ"):
        restored(file, saved, target)


def test_a_tensor_that_overlaps_itself_is_refused(file):
    target = [torch.zeros(4).unfold(0, 2, 1)]
    with pytest.raises(MismatchError, match="no room for the values"):
        restored(file, saved := [torch.arange(6.0).view(3, 2)], target)
    assert torch.equal(restored(file, saved, [target[0].clone()])[0], saved[0])


class Doubled:
    def __init__(self, value):
        self.t = full(value)

    def __getstate__(self):
        return {"t": self.t * 2}

    def __setstate__(self, state):
        self.t = state["t"] / 2


class InTuple(Doubled):
    def __getstate__(self):
        return (self.t,)

    def __setstate__(self, state):
        (self.t,) = state


@pytest.mark.parametrize("cls", [Doubled, InTuple])
@pytest.mark.parametrize("hold", [lambda each: holder(x=each), lambda each: {"x": each}])
def test_a_transformed_state_goes_through_setstate(file, cls, hold):
    restored(file, hold(cls(3)), hold(own := cls(0)))
    assert_same(own.t, full(3))


class Replay(list):
    def __init__(self, value):
        super().__init__([full(value)])
        self.priorities, self.generator = [full(value)], torch.Generator().manual_seed(value)


@pytest.mark.parametrize("in_module", [False, True])
def test_a_containers_attributes_are_restored(file, in_module):
    saved, target = (
        holder(x=Replay(v)) if in_module else SimpleNamespace(x=Replay(v)) for v in (3, 0)
    )
    restored(file, saved, target)
    assert_same(target.x.priorities, [full(3)])
    assert target.x.generator.initial_seed() == 3


def test_an_empty_defaultdict_gets_its_tensors(file):
    saved, target = (holder(x=collections.defaultdict(list)) for _ in "ab")
    saved.x["a"].append(full(1))
    assert_same(restored(file, saved, target).x, saved.x)


class Hook(Doubled):
    def __call__(self, *_):
        pass


def test_a_hook_with_state_is_named_unless_it_is_an_attribute(file):
    saved, target, hooks = holder(), holder(), [Hook(3), Hook(0)]
    for module, hook in zip((saved, target), hooks, strict=True):
        module.register_forward_hook(hook)
    with pytest.raises(MismatchError, match="in an attribute of the module"):
        restored(file, saved, target)
    restored(file, saved, target, exclude=".hooks")
    restored(file, saved, holder())
    saved.hook, target.hook = hooks
    restored(file, saved, target)
    assert_same(hooks[1].t, full(3))


def test_an_array_that_could_not_be_stored_is_named(file):
    with pytest.raises(MismatchError, match=r"x is not stored .* plain array"):
        restored(file, holder(x=np.ma.ones(2)), holder(x=np.ma.zeros(2)))


def test_a_numpy_view_of_a_buffer_still_follows_it(file):
    saved, target = with_two_buffers(1), with_two_buffers(0)
    saved.view, target.view = saved.b.numpy(), target.b.numpy()
    restored(file, saved, target).b += 1
    assert target.view.tolist() == [3, 3]


def test_a_view_on_the_meta_device_gets_its_values(file):
    saved, target = nn.Linear(2, 2), nn.Linear(2, 2, device="meta")
    saved.row, target.row = saved.weight.detach()[1], target.weight.detach()[1]
    assert torch.equal(restored(file, saved, target, device="cpu").row, saved.row)


class Remembering(nn.Module):
    def forward(self, x):
        self.x = x
        return self


def test_an_attribute_goes_on_requiring_a_gradient(file):
    saved, target = Remembering()(full(1)), Remembering()(full(0).requires_grad_())
    assert restored(file, saved, target).x.requires_grad
