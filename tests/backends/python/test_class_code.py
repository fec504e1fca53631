"""Reading a class's bytecode. Each version of Python compiles these differently."""

import argparse
import asyncio
import dataclasses
import functools
import logging
import types

import pytest

from portackpt._backends.python import bytecode
from portackpt._backends.python.class_code import Attribute


def traced(method):
    def wrapper(*arguments):
        return method(*arguments)

    return wrapper


class Sample:
    def __init__(self, rate, depth=1, *, shared, **options):
        self.rate, self.constant = rate, 1
        doubled = 2 * rate
        self.through_a_local = doubled
        self.through_an_attribute = self.rate + 1
        self.chosen = 1 if depth else 2
        if depth:
            self.guarded = 3
        else:
            self.guarded = 4
        self.listed = [rate * i for i in range(depth)]
        self.option = options.get("option")
        self.own, self.shared, self.built = [], shared, 0
        self.leaf = dict(requires_grad=True)  # noqa: C408
        self._build()
        self.size, self.hook = depth, self._hook
        self.warm_up()
        if depth:
            self.conditional = 0

    def _hook(self):
        self.hooked += 1

    def warm_up(self):
        self.warmed += 1

    def _next(self):
        return self.indirect * 0.9

    def set_handed(self, value):
        self.handed = value

    @property
    def level(self):
        return self._level

    @level.setter
    def level(self, value):
        self._level = value

    def _build(self):
        self.built += 1

    @property
    def size(self):
        return self._size

    @size.setter
    def size(self, value):
        self._size = value

    def step(self, x):
        self.added += 1
        self.indirect = self._next()
        self.set_handed(self.handed * 0.9)
        self.level += 1
        for module in self.modules():
            module.age += 1
        self.bounded = max(0.1, self.bounded * 0.9)
        self.flipped = not self.flipped
        self.wrapped = self.wrapped + 1 if x else 0
        old = self.by_a_local
        self.by_a_local, self.overwritten = old + x, x
        self.by_name = getattr(self, "by_name", 0) + 1
        self.derived = 0.99**self.added
        self.own.append(x)
        self.nested[x].append(x)
        self.items[x] = x
        self.sliced[1:] = x
        self.tensor.data.mul_(x)
        self.converted = self.converted.to(x)
        self.defaulted = x or self.defaulted
        self.child.ticks += 1
        for layer in self.layers:
            layer.visits += 1
        if x < self.best:
            print(x)
            self.best = x
        try:
            self.tried += 1
        except TypeError:
            self.caught += 1

        def closure():
            self.enclosed += 1

        return closure

    @traced
    @functools.wraps(print)
    def decorated(self):
        self.counted += 1

    def load_state_dict(self, state):
        self.loaded = state["loaded"]


def of(name):
    return Attribute(object.__new__(Sample), name)


UPDATED = """added bounded flipped wrapped by_a_local by_name derived own nested items sliced tensor
    tried caught enclosed counted hooked warmed indirect handed _level"""
SETTINGS = "rate through_a_local through_an_attribute chosen guarded listed option shared _size"
NEITHER = "constant built overwritten converted defaulted best loaded ticks absent conditional"


@pytest.mark.parametrize("name", f"{UPDATED} {SETTINGS} {NEITHER}".split())
def test_state_is_told_from_settings(name):
    expected = name in UPDATED.split(), name in SETTINGS.split()
    assert (of(name).is_updated, of(name).is_setting) == expected


def test_an_update_through_the_holders_holder_counts():
    assert Attribute(object(), "ticks", of("child")).is_updated
    assert Attribute(object(), "visits", of("layers")).is_updated
    assert Attribute(object(), "age", of("child")).is_updated
    assert not Attribute(object(), "visits", of("child")).is_updated


def test_the_other_questions():
    assert (of("best").is_record, of("overwritten").is_compared) == (True, False)
    assert (of("loaded").is_loaded, of("loaded").is_assigned) == (True, False)
    assert (of("own").is_kept, of("shared").is_kept, of("overwritten").is_late) == (
        True,
        False,
        True,
    )
    assert of("leaf").is_made_with("requires_grad")
    assert not of("rate").is_made_with("requires_grad")
    assert of("through_a_local").may_follow_from("rate")
    assert not of("option").may_follow_from("rate")


@dataclasses.dataclass(frozen=True)
class Frozen:
    rate: float


@pytest.mark.parametrize(
    "holder", [Frozen(1), argparse.Namespace(rate=1), types.SimpleNamespace(rate=1)], ids=repr
)
def test_what_a_constructor_sets_by_name_is_a_setting(holder):
    assert Attribute(holder, "rate").is_setting


def test_any_method_can_be_read():
    classes = [c for m in (argparse, asyncio, logging) for c in vars(m).values() if type(c) is type]
    codes = [f.__code__ for c in classes for f in vars(c).values() if type(f) is types.FunctionType]
    assert sum(len(bytecode.writes_of(code, "self")) for code in codes) > 300
