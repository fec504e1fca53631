"""Work grows in step with the tree, and nothing is held or forgotten along the way."""

import gc
import signal
import sys
import threading
import time
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support.processes import TIMEOUT, in_fresh_process
from support.training import Net, fresh, trained
from torch import nn

import portackpt
from portackpt._storage import pending

pytestmark = pytest.mark.unjudged


def lines_run(call):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return count


def bytes_allocated(call):
    """The sum of each line's peak, which shows a copy that takes only one line."""
    total = level = 0

    def trace(frame, event, argument):
        nonlocal total, level
        current, peak = tracemalloc.get_traced_memory()
        total, level = total + peak - level, current
        tracemalloc.reset_peak()
        return trace

    before = sys.gettrace()
    tracemalloc.start()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
        tracemalloc.stop()
    return total


def assert_linear(measure, prepare):
    prepare(2)()  # imports and caches
    small, large = measure(prepare(100)), measure(prepare(400))
    assert large / small < (5 if measure is bytes_allocated else 4.25)  # tables grow in jumps


@pytest.mark.parametrize("measure", [lines_run, bytes_allocated])
def test_clone_is_linear_in_the_number_of_arrays(measure):
    def prepare(size):
        transitions = [(np.zeros(2), number, np.ones(2)) for number in range(size)]
        return lambda: portackpt.clone(transitions)

    assert_linear(measure, prepare)


def norms(size):
    tree = {"model": nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(size)))}
    return tree, tree


def named_optimizers(size):
    """Saved as state dicts, so that `param_names` are looked for under every model."""
    target = {}
    for number in range(size):
        model = target[f"model{number}"] = nn.Linear(1, 1)
        optimizer = target[f"optimizer{number}"] = torch.optim.Adam(model.named_parameters())
        model(torch.ones(1)).backward()
        optimizer.step()
    return {name: each.state_dict() for name, each in target.items()}, target


@pytest.mark.parametrize("build", [norms, named_optimizers])
def test_restore_is_linear(file, build):
    def prepare(size):
        saved, target = build(size)
        portackpt.save(saved, file)
        return lambda: portackpt.restore(target, file)

    assert_linear(lines_run, prepare)


@pytest.mark.parametrize(
    ("call", "argument", "pattern"),
    [
        ("load", "select", "layer{}/weight"),
        ("load", "select", "layer{}.w*"),
        ("restore", "select", "layer{}/weight"),
        ("restore", "exclude", "layer{}/weight"),
        ("restore", "edits", "layer{}/weight"),
        ("restore", "rename", "layer{}"),
        ("save", "exclude", "layer{}/weight"),
        ("convert", "exclude", "layer{}/weight"),
    ],
)
def test_a_path_for_each_layer_is_linear(file, call, argument, pattern):
    def prepare(size):
        tree = {f"layer{n}": {"weight": torch.ones(1), "step": n} for n in range(size)}
        portackpt.save(tree, file)
        given = [pattern.format(n) for n in range(size)]
        if argument == "edits":
            given = portackpt.Resize(given)
        elif argument == "rename":
            given = dict(zip(given, reversed(given), strict=True))
        ends = {"load": [file], "convert": [file, file.with_name("converted.h5")]}
        return lambda: getattr(portackpt, call)(*ends.get(call, [tree, file]), **{argument: given})

    assert_linear(lines_run, prepare)


class Average:
    def __init__(self):
        self.mean = torch.zeros(4)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


@pytest.mark.parametrize("shared", ["table", "owner"])
def test_save_is_linear_if_each_layer_holds_the_same_large_object(file, shared):
    def prepare(size):
        model, owner = nn.Sequential(*(nn.ReLU() for _ in range(size))), Average()
        owner.model, owner.table = model, {f"layer{n}": [n] for n in range(size)}
        for layer in model:
            layer.shared = owner if shared == "owner" else owner.table
        return lambda: portackpt.save(model, file)

    assert_linear(lines_run, prepare)


def with_more(tree):
    tree["model"].norm = nn.BatchNorm1d(4)
    return {**tree, "average": Average(), "table": torch.zeros(3), "step": 0}


def survivors_of_a_restore(file, keep_report):
    portackpt.restore(with_more(fresh(Net())), file)  # imports leave cycles of their own
    gc.collect()
    gc.disable()
    target = with_more(fresh())
    report = portackpt.restore(target, file)
    model, optimizer = target["model"], target["optimizer"]
    watched = {name: weakref.ref(value) for name, value in target.items() if name != "step"}
    watched |= {
        name: weakref.ref(value) for name, value in model.state_dict(keep_vars=True).items()
    }
    watched["moment"] = weakref.ref(optimizer.state[model.a.weight]["exp_avg"])
    watched["mean"] = weakref.ref(target["average"].mean)
    del target, model, optimizer
    if not keep_report:
        del report
    return [name for name, reference in watched.items() if reference() is not None]


@pytest.mark.parametrize("keep_report", [False, True])
def test_a_restored_target_is_freed_without_the_cycle_collector(file, keep_report):
    portackpt.save(with_more(trained()), file)
    assert in_fresh_process(survivors_of_a_restore, file, keep_report) == []


def is_blocked_in(code):
    """Whether the main thread waits on a lock somewhere below a call of `code`."""
    frame = sys._current_frames()[threading.main_thread().ident]
    if frame.f_code.co_filename != pending.__file__:
        return False
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


def save_from_a_handler_during_wait(second_fails):
    manager = portackpt.CheckpointManager("memory://run")
    entered, handled, finished = (threading.Event() for _ in range(3))
    opening = MemoryFileSystem._open

    def until_waiting():
        while not (finished.is_set() or is_blocked_in(type(manager).wait.__code__)):
            time.sleep(0.001)

    def held(self, path, mode="rb", *arguments, **options):
        """The first save is interrupted; the second goes on only once somebody waits for it."""
        if "r" not in mode and not entered.is_set():
            until_waiting()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            assert entered.wait(TIMEOUT)
        elif "r" not in mode:
            assert handled.wait(TIMEOUT)
            until_waiting()
            if second_fails:
                raise OSError("no room")
        return opening(self, path, mode, *arguments, **options)

    def on_signal(number, frame):
        entered.set()
        manager.save(2, {"x": torch.ones(2)})
        handled.set()

    MemoryFileSystem._open = held
    signal.signal(signal.SIGTERM, on_signal)
    try:
        with manager:
            manager.save(1, {"x": torch.zeros(2)})
            manager.wait()
        return MemoryFileSystem().exists(manager.path(2))
    except OSError as error:
        return str(error)
    finally:
        finished.set()


def test_a_save_from_a_signal_handler_that_interrupts_wait_is_waited_for():
    assert in_fresh_process(save_from_a_handler_during_wait, second_fails=False) is True


def test_the_failure_of_such_a_save_is_raised():
    assert "no room" in str(in_fresh_process(save_from_a_handler_during_wait, second_fails=True))
