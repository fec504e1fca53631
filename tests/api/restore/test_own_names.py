"""What the caller put in the tree is filled, so the loop's own names for it stay right."""

import argparse
import collections
import dataclasses
import gc
import io

import numpy as np
import pytest
import torch
from support.processes import in_fresh_process
from support.resuming import Run, descend
from support.training import Net, batch
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError

pytestmark = pytest.mark.unjudged


class EarlyStopping:
    def __init__(self):
        self.best, self.waited, self.seen = float("inf"), 0, []

    def update(self, loss):
        self.waited = 0 if loss < self.best else self.waited + 1
        self.best = min(self.best, loss)
        self.seen.append(loss)
        self.last = loss


class Loop(Run):
    def __init__(self, order, seed):
        model, self.history, self.stopper = Net(order, seed), [], EarlyStopping()
        replay = np.zeros((8, 2), np.float32)
        self.rewards, self.seen = replay[:, 1], self.stopper.seen
        self.tree = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
        self.tree |= {"history": self.history, "stopper": self.stopper, "replay": replay}

    def step(self, number):
        loss = self.tree["model"](batch(len(self.history)) + self.rewards.sum()).pow(2).mean()
        self.history.append(descend(self.tree["optimizer"], loss))
        self.stopper.update(self.history[-1])
        self.rewards[number] = self.stopper.best

    def outcome(self):
        own = {"history": self.history, "seen": self.seen, "replay": self.tree["replay"]}
        return {**super().outcome(), **own, "stopper": vars(self.stopper)}


def resume(file):
    return Loop.resumed(file)


def test_a_loop_that_goes_on_with_its_own_names_continues(file):
    expected = Loop.saved(file)
    assert in_fresh_process(resume, file) == expected


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int


class Log(list):
    def extend(self, items):
        raise AssertionError("restore goes past a subclass's methods")


class Reviving:
    def __init__(self, n):
        self.n, self.call = n, self.get

    def get(self):
        return self.n

    def __getstate__(self):
        return {"n": self.n}

    def __setstate__(self, state):
        self.__init__(state["n"])


MUTABLE = {
    "list": lambda n: [0.5] * n,
    "packed list": lambda n: [0.5] * (20 * n),
    "subclass": lambda n: Log([n] * n),
    "dict": lambda n: {f"key {i + n}": i for i in range(n)},
    "ordered": lambda n: collections.OrderedDict.fromkeys(range(n, 0, -1)),
    "defaultdict": lambda n: collections.defaultdict(list, {n: [n]}),
    "counter": lambda n: collections.Counter("a" * n + "b" * (n == 3)),
    "set": lambda n: set(range(n, 2 * n)),
    "deque": lambda n: collections.deque(range(n), maxlen=5),
    "bytearray": lambda n: bytearray(b"x" * n),
    "namespace": lambda n: argparse.Namespace(n=n),
    "dataclass": lambda n: Point([n]),
    "array": lambda n: np.full((2, 3000), n),
    "strided array": lambda n: np.full((3000, 4), n)[:, ::2],
    "structured array": lambda n: np.full(3, n, [("a", "f4"), ("b", "i8")]),
    "object array": lambda n: np.array([n, None]),
}
AROUND = {
    "dict": lambda x: x,
    "list": lambda x: [x, 1],
    "tuple": lambda x: (1, (x,)),
    "beside a tensor": lambda x: {"x": x, "t": torch.ones(1)},
    "namespace": lambda x: argparse.Namespace(x=[x]),
}


@pytest.mark.parametrize("make", MUTABLE.values(), ids=MUTABLE)
def test_each_mutable_thing_stays_the_same_object_wherever_it_is(file, make):
    portackpt.save(saved := {name: put(make(2)) for name, put in AROUND.items()}, file)
    for start in (0, 3):
        own = {name: make(start) for name in AROUND}
        portackpt.restore(target := {name: put(own[name]) for name, put in AROUND.items()}, file)
        assert_same(own, {name: make(2) for name in AROUND}, strides=False)
        assert_same(target, saved, strides=False)
        assert target["tuple"][1][0] is own["tuple"]
        assert target["namespace"].x[0] is own["namespace"]


def test_an_object_with_setstate_stays_the_same_and_its_methods_are_bound_to_it(file):
    portackpt.save({"x": Reviving(2)}, file)
    portackpt.restore({"x": (own := Reviving(0))}, file)
    assert own.call() == 2
    assert own.call.__self__ is own


def test_an_attribute_that_methods_make_late_is_as_it_was_saved(file):
    used, fresh = EarlyStopping(), EarlyStopping()
    used.update(1.0)
    portackpt.save({"a": EarlyStopping(), "b": used}, file)
    portackpt.restore({"a": used, "b": fresh}, file)
    assert (hasattr(used, "last"), fresh.last) == (False, 1.0)


def test_objects_that_share_a_list_or_lead_back_to_each_other_still_do(file):
    def build(*losses):
        history, model, stopper = list(losses), nn.Linear(1, 1), EarlyStopping()
        model.history, stopper.history, stopper.itself = history, history, stopper
        return {"stopper": stopper, "model": model, "history": history}

    portackpt.save(build(1.0, 2.0), file)
    stopper, model, history = (target := build()).values()
    portackpt.restore(target, file)
    assert history == [1.0, 2.0]
    assert stopper.history is model.history is target["history"] is history
    assert stopper.itself is stopper


class Rebinding:
    def __init__(self, history):
        self.history = history

    def state_dict(self):
        return {"history": self.history}

    def load_state_dict(self, state):
        self.history = state["history"]


class Refilling(Rebinding):
    def load_state_dict(self, state):
        self.history.clear()
        self.history.extend(state["history"])


@pytest.mark.parametrize("cls", [Rebinding, Refilling])
def test_a_list_that_load_code_has_too_stays_shared(file, cls):
    portackpt.save({"history": (saved := [1, 2]), "logger": cls(saved)}, file)
    portackpt.restore({"history": (history := []), "logger": (logger := cls(history))}, file)
    assert (history, logger.history is history) == ([1, 2], True)


def test_a_constant_that_others_may_share_is_replaced(file):
    portackpt.save({"point": Point(1)}, file)
    portackpt.restore(target := {"point": (default := Point(0))}, file)
    assert (target["point"], default) == (Point(1), Point(0))


def test_the_frames_in_a_deque_are_replaced_since_they_may_be_views_of_the_data(file):
    data = np.zeros((4, 2))
    portackpt.save({"frames": collections.deque(np.ones((2, 2)))}, file)
    portackpt.restore({"frames": (frames := collections.deque(data[:2]))}, file)
    assert (np.sum(frames), data.sum()) == (4, 0)


def test_lists_under_tuples_as_keys_are_filled(file):
    portackpt.save({"by pair": {(0, 1): [1], (1, 0): [2]}}, file)
    portackpt.restore({"by pair": {(1, 0): (own := [])}}, file)
    assert own == [2]


class Logging:
    def __init__(self, count):
        self.count, self.log = count, io.StringIO()

    def __getstate__(self):
        return {"count": self.count}

    def __del__(self):
        self.log.close()


def test_no_finalizer_closes_what_the_target_holds(file):
    portackpt.save({"x": Logging(3)}, file)
    portackpt.restore({"x": (own := Logging(0))}, file)
    gc.collect()
    assert (own.count, own.log.closed) == (3, False)


def test_one_list_that_was_two_is_replaced_at_its_second_path(file):
    portackpt.save({"a": [1], "b": [2]}, file)
    portackpt.restore(target := dict.fromkeys("ab", one := []), file)
    assert (target, one) == ({"a": [1], "b": [2]}, [1])


class Buffer:
    def __init__(self, value, family):
        self.data = family.full((4, 2), value)
        self.column = np.asarray(self.data)[:, 1]


@pytest.mark.parametrize("family", [np, torch])
def test_attributes_that_are_views_of_each_other_get_new_memory_and_still_are(file, family):
    portackpt.save({"buffer": Buffer(1.0, family)}, file)
    old = (own := Buffer(0.0, family)).data
    portackpt.restore({"buffer": own}, file)
    own.data += 1
    assert (own.column.tolist(), old.sum()) == ([2.0] * 4, 0)


@pytest.mark.parametrize("view", [lambda a: a[:, 1], lambda a: a[::-1], torch.from_numpy])
def test_an_attribute_that_is_a_view_of_an_array_in_the_tree_stays_one(file, view):
    def build(start):
        model, replay = nn.Linear(1, 1), np.arange(start, start + 8.0).reshape(4, 2)
        model.view = view(replay)
        return {"model": model, "replay": replay}

    portackpt.save(build(1), file)
    portackpt.restore(target := build(0), file)
    target["replay"] += 1
    assert target["model"].view.tolist() == build(2)["model"].view.tolist()


@pytest.mark.parametrize("rows", [4, 2000])
def test_arrays_that_overlap_in_the_target_must_agree_in_the_file(file, rows):
    data = np.zeros((rows, 2))
    portackpt.save({"data": data + 1, "column": np.append(np.ones(rows - 1), 2)}, file)
    with pytest.raises(MismatchError, match="tied in the target but differ"):
        portackpt.restore({"data": data, "column": data[:, 1]}, file)
    assert not data.any()
    portackpt.save({"data": data + 1, "column": np.ones(rows)}, file)
    portackpt.restore({"data": data, "column": data[:, 1]}, file)
    assert data.all()


def test_arrays_that_cannot_be_filled_and_that_no_loop_holds_are_replaced(file):
    saved = {"empty": np.ones(2), "episodes": [np.ones(2), np.ones(3)], "read-only": np.ones(2)}
    portackpt.save(saved, file)
    own = np.zeros(0), [np.zeros(5)], np.broadcast_to(0.0, 2)
    portackpt.restore(target := dict(zip(saved, own, strict=True)), file)
    assert_same(target, saved)


@dataclasses.dataclass
class Record:
    loss: float


class Recorder:
    def __init__(self):
        self.records = []

    def add(self, loss):
        self.records.append(Record(loss))


def test_a_class_that_the_targets_methods_make_needs_no_trust(file):
    (saved := Recorder()).add(0.5)
    portackpt.save({"recorder": saved}, file)
    portackpt.restore({"recorder": (own := Recorder())}, file)
    assert own.records == [Record(0.5)]
    portackpt.save({"recorder": [Record(0.5)]}, file)
    with pytest.raises(portackpt.UntrustedError):
        portackpt.restore({"recorder": []}, file)


def test_a_defaultdicts_factory_needs_no_trust(file):
    (saved := collections.defaultdict(Recorder))["train"].add(0.5)
    portackpt.save({"meters": saved}, file)
    portackpt.restore({"meters": (own := collections.defaultdict(Recorder))}, file)
    assert own["train"].records == [Record(0.5)]


def test_a_tuple_in_a_list_keeps_its_new_values_through_other_objects_load_code(file):
    portackpt.save({"pairs": [(1, [2])], "logger": Rebinding([])}, file)
    portackpt.restore({"pairs": (pairs := [(0, [])]), "logger": Rebinding([])}, file)
    assert pairs == [(1, [2])]
