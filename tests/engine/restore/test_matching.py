"""Containers, plain values and bare tensors in the target."""

import argparse
import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from support.training import Net, assert_same_training, fresh, train, trained, weights
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError


def test_parts_without_tensors_are_taken_whole(file):
    saved = {
        "step": 3,
        "history": [0.5, {"a": 1}],
        "args": argparse.Namespace(lr=1),
        "n": np.ones(2),
    }
    portackpt.save({**saved, "best": torch.ones(2), "x": torch.ones(1)}, file)
    target = {"step": 0, "history": [], "args": None, "n": np.zeros(2), "best": None}
    report = portackpt.restore(target | {"x": torch.zeros(1)}, file)
    assert report.restored == [*target, "x"]
    portackpt.restore(target, file, strict=False)
    assert_same(target, {**saved, "best": torch.ones(2)})


def test_a_plain_value_in_a_tuple_at_the_root_is_an_error_that_save_warns_of(file):
    with pytest.warns(
        portackpt.PortackptWarning, match="the saved object is a tuple.*a list instead"
    ):
        portackpt.save((Net(), 3), file)
    with pytest.raises(MismatchError, match=r"1 is an int inside a tuple.*in a list"):
        portackpt.restore((Net(), 0), file, strict=False)
    target = [Net(), 0]
    portackpt.restore(target, file)
    assert target[1] == 3


def test_a_root_dict_may_leave_out_entries_but_not_bare_tensors(file):
    portackpt.save({**trained(), "step": 3, "ema": {"w": torch.ones(1)}}, file)
    report = portackpt.restore({"model": Net()}, file)
    assert (report.skipped, report.unexpected) == (["optimizer", "step", "ema"], [])
    portackpt.save({"model": Net(), "bare": torch.ones(1), "flat.key": torch.ones(1)}, file)
    with pytest.raises(MismatchError, match="bare is in the file but not in the target"):
        portackpt.restore({"model": Net()}, file)
    assert portackpt.restore({"model": Net()}, file, strict=False).unexpected == [
        "bare",
        "flat.key",
    ]


@pytest.mark.parametrize(
    ("saved", "target", "extra"),
    [
        ({"run": {"model": Net(), "step": 1}}, {"run": {"model": Net()}}, "run/step"),
        ([Net(), torch.ones(1)], [Net()], "1"),
    ],
)
def test_an_extra_entry_anywhere_else_is_unexpected(file, saved, target, extra):
    portackpt.save(saved, file)
    with pytest.raises(MismatchError, match=f"{extra} is in the file but not in the target"):
        portackpt.restore(target, file)


@pytest.mark.parametrize("strict", [True, False])
def test_matching_nothing_shows_keys_from_both_sides(file, strict):
    portackpt.save({"encoder.weight": torch.ones(1)}, file)
    with pytest.raises(MismatchError, match=r"nothing matches.*encoder\.weight.*a/weight"):
        portackpt.restore(Net(), file, strict=strict)


def test_keys_of_any_type_match_in_any_order(file):
    keys = [1, "1", (1, 2), (2, 1), "a/b", "a", "a.b", 2.5, None, "", "x..y"]
    portackpt.save({key: torch.tensor([number]) for number, key in enumerate(keys)}, file)
    target = {key: torch.tensor([-1]) for key in reversed(keys)}
    portackpt.restore(target, file)
    assert [target[key].item() for key in keys] == list(range(len(keys)))


@dataclasses.dataclass(frozen=True)
class Run:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    step: int


def test_an_object_that_holds_state_is_filled_without_being_trusted(file):
    tree = trained()
    portackpt.save(Run(**tree, step=3), file)
    target = Run(**fresh(), step=0)
    portackpt.restore(target, file)
    assert target.step == 3
    assert_same_training(vars(target), tree)


def test_an_optimizer_that_is_created_is_bound_to_the_targets_parameters(file):
    tree = trained()
    portackpt.save({**tree, "best": tree["model"].state_dict()}, file)
    target = {"model": Net("ba", seed=9), "optimizer": None, "best": None}
    portackpt.restore(target, file)
    assert_same(weights(target["model"]), dict(sorted(target["best"].items())))
    for each in (tree, target):
        train(each["model"], each["optimizer"])
    assert_same_training(target, tree)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(4, 3).t(),
        lambda: torch.zeros(3, 8)[:, ::2],
        lambda: torch.zeros(3, 4, dtype=torch.float64),
        lambda: torch.zeros(3, 4, dtype=torch.complex64).conj(),
        lambda: torch.zeros(3, 4, requires_grad=True),
        torch.inference_mode()(lambda: torch.zeros(4, 3).t()),
    ],
)
def test_a_tensor_keeps_its_own_layout_and_dtype(file, make):
    values = torch.randn(3, 4)
    portackpt.save(values, file)
    target = make()
    strides = target.stride()
    portackpt.restore(target, file)
    assert target.stride() == strides
    assert torch.equal(target, values.to(target.dtype))


def test_views_of_one_storage_stay_views(file):
    flat = torch.randn(12)
    portackpt.save({"flat": flat, "rows": flat.view(3, 4)[1:], "wide": flat[:1].expand(5)}, file)
    own = torch.zeros(12)
    target = {"flat": own, "rows": own.view(3, 4)[1:], "wide": own[:1].expand(5)}
    portackpt.restore(target, file)
    assert torch.equal(own, flat)
    assert target["rows"].data_ptr() == own[4:].data_ptr()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_takes_another_number_of_entries(file, layout):
    values = torch.ones(3, 3).tril()
    portackpt.save([values.to_sparse(layout=layout)], file)
    target = [torch.eye(3).to_sparse(layout=layout)]
    portackpt.restore(target, file)
    assert torch.equal(target[0].to_dense(), values)
    with pytest.raises(MismatchError, match=r"sparse float32\[3, 3\] in the file but float32"):
        portackpt.restore([torch.eye(3)], file)


def test_complex_values_are_not_cut_down_to_real_ones(file):
    portackpt.save({"x": torch.ones(2, dtype=torch.complex64)}, file)
    with pytest.raises(MismatchError, match=r"complex64\[2\] in the file but float32\[2\]"):
        portackpt.restore({"x": torch.zeros(2)}, file)


class Average:
    def __init__(self, value, size=3):
        self.shadow, self.count, self.decay = torch.full((size,), value), int(value), lambda: value

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        self.shadow.copy_(state["shadow"])
        self.count, self.decay = state["count"], state["decay"]


@pytest.mark.parametrize("size", [3, 9_000_000])
def test_anything_with_a_state_dict_is_restored_and_keeps_its_own_functions(file, size):
    portackpt.save({"average": Average(2.0, size)}, file)
    target = Average(5.0, size)
    portackpt.restore({"average": target}, file)
    assert torch.equal(target.shadow, torch.full((size,), 2.0))
    assert (target.count, target.decay()) == (2, 5.0)


def test_the_shapes_in_a_state_dict_are_checked_first(file):
    portackpt.save({"average": Average(2.0)}, file)
    target = Average(5.0, size=4)
    with pytest.raises(MismatchError, match=r"average/shadow is float32\[3\] in the file"):
        portackpt.restore({"average": target}, file)
    assert target.count == 5


def test_generators_of_every_library_draw_the_same_next(file):
    def make(seed):
        return [
            random.Random(seed),
            np.random.default_rng(seed),
            np.random.RandomState(seed),
            torch.Generator().manual_seed(seed),
        ]

    def draw(generators):
        return [
            *(g.random() for g in generators[:3]),
            torch.rand(1, generator=generators[3]).item(),
        ]

    saved, target = make(1), make(2)
    draw(saved)
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    assert draw(target) == draw(saved)


def test_a_loaded_rng_waits_for_apply(file):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    portackpt.save(portackpt.RNG(), file)
    first, second = draw(), None
    rng = portackpt.load(file)
    second = draw()
    rng.apply()
    assert (draw(), draw()) == (first, second)
    assert torch.equal(rng.state_dict()["torch"], torch.get_rng_state())


def test_the_report_prints_what_is_out_of_the_ordinary(file):
    portackpt.save({"model": Net(dropout=0.5), "step": 1}, file)
    assert repr(portackpt.restore({"model": Net()}, file)).splitlines() == [
        "RestoreReport: 4 restored",
        "  skipped (1):",
        "    step",
        "  differences (1):",
        "    model/drop/p: 0.5 in the file, 0.0 in the target",
    ]


@pytest.mark.parametrize("saved", [[1, "two"], list(range(100))])
@pytest.mark.parametrize("length", [0, 2])
def test_a_root_list_of_plain_values_is_refilled(file, saved, length):
    portackpt.save(saved, file)
    target = [0] * length
    portackpt.restore(target, file)
    assert target == saved


@pytest.mark.parametrize("alias_first", [False, True])
def test_a_second_path_that_the_file_lacks_is_not_missing(file, alias_first):
    saved, target = trained(), fresh()
    portackpt.save(saved, file)
    aliases = {"a": target["model"].a, "w": target["model"].b.weight, "o": target["optimizer"]}
    report = portackpt.restore(aliases | target if alias_first else target | aliases, file)
    assert report.missing == []
    assert_same_training(target, saved)


class Batch(dict):
    def __init__(self, value):
        super().__init__(x=torch.full((2,), value))
        self.mask, self.number = torch.full((2,), -value), value


def test_the_attributes_of_a_dict_subclass_are_restored_too(file):
    portackpt.save({"batch": Batch(3)}, file)
    batch = Batch(0)
    portackpt.restore({"batch": batch}, file)
    assert (batch["x"].tolist(), batch.mask.tolist(), batch.number) == ([3, 3], [-3, -3], 3)


class Cached:
    def __init__(self, value):
        self.table, self.cache = torch.tensor(value), torch.tensor(value)

    def __getstate__(self):
        return {"table": self.table}


def test_what_getstate_leaves_out_is_left_alone(file):
    portackpt.save([Cached(1)], file)
    target = Cached(2)
    portackpt.restore([target], file)
    assert (target.table.item(), target.cache.item()) == (1, 2)


def test_a_state_dict_as_the_target_reports_no_frozen_parameters(file):
    portackpt.save(Net(), file)
    assert portackpt.restore(Net(seed=9).state_dict(), file).differences == []


def test_an_expanded_tensor_takes_only_values_that_were_expanded(file):
    target = torch.zeros(2).expand(3, 2)
    portackpt.save(torch.randn(3, 2), file)
    with pytest.raises(MismatchError, match="an expanded tensor in the target but not in the file"):
        portackpt.restore(target, file)
    portackpt.save(torch.arange(2.0).expand(3, 2), file)
    portackpt.restore(target, file)
    assert target.tolist() == [[0, 1]] * 3


def test_a_named_tuple_is_matched_by_its_field_names(file):
    portackpt.save(collections.namedtuple("State", "a b")(torch.ones(1), torch.zeros(1)), file)
    target = collections.namedtuple("State", "b a")(torch.empty(1), torch.empty(1))
    portackpt.restore(target, file)
    assert (target.a.item(), target.b.item()) == (1, 0)
    with pytest.raises(MismatchError, match="1 is missing"):
        portackpt.restore(collections.namedtuple("State", "a c")(*target), file)


def test_state_that_is_restored_in_inference_mode_can_step(file):
    tree, target = trained(), fresh()
    portackpt.save(tree, file)
    with torch.inference_mode():
        portackpt.restore(target, file)
    for each in (tree, target):
        train(*each.values())
    assert_same_training(target, tree)


@pytest.mark.parametrize("is_root", [False, True])
def test_a_user_dict_takes_a_saved_dict(is_root, file):
    saved = {"weight": torch.ones(2), "plain": {"step": 3}, "list": [torch.ones(1)]}
    portackpt.save(saved if is_root else {"a": saved}, file)
    weight, plain = torch.zeros(2), collections.UserDict(step=0)
    target = collections.UserDict(
        weight=weight, plain=plain, list=collections.UserList([torch.zeros(1)])
    )
    portackpt.restore(target if is_root else {"a": target}, file)
    assert (weight.tolist(), plain["step"], target["list"][0].item()) == ([1, 1], 3, 1)
