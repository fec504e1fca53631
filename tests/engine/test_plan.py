"""A plan is data: it prints the same in any process, and holds no function."""

import dataclasses
import functools
import types

import numpy as np
import pytest
import torch

import portackpt
from portackpt._api.restore import PreparedRestore
from portackpt._engine import match
from portackpt._engine.plan import Action, Converter
from portackpt._engine.planner import Planner


@pytest.fixture
def plans(monkeypatch):
    """The plan of each restore."""
    found, run = [], PreparedRestore.run

    def noting(self, *arguments):
        found.append(self.plan)
        return run(self, *arguments)

    monkeypatch.setattr(PreparedRestore, "run", noting)
    return found


def small_run(steps=0):
    model = torch.nn.Linear(2, 3, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer, "losses": [0.5] * steps, "step": steps}


def test_it_prints_one_line_for_each_step(file, plans):
    portackpt.save(small_run(1), file)
    portackpt.restore(small_run(), file)
    assert str(plans[0]).splitlines() == [
        "fill model/weight from model/weight (float32[3, 2])",
        "replace the contents of losses from losses (a list)",
        "replace step from step (an int)",
        "run DropState on optimizer (phase: first)",
        "run LoadOptimizer on optimizer (phase: optimizers)",
        "  with optimizer/state/model/weight (a dict, on cpu)",
    ]


class Tracked(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.scale = torch.ones(1, requires_grad=True)
        self.table = np.zeros(2)
        self.register_buffer("links", torch.eye(2).to_sparse())

    def get_extra_state(self):
        return {"calls": 1}

    def set_extra_state(self, state):
        pass


def large_run():
    model = Tracked()
    optimizer = torch.optim.Adam([*model.parameters()])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": portackpt.RNG()}


def held_by(value):
    """All that the plan's own structures hold, down to the objects of the target and the file."""
    yield value
    if isinstance(value, (Action, Converter)):
        assert dataclasses.is_dataclass(value) or not vars(value)
        value = vars(value)
    if isinstance(value, (dict, types.MappingProxyType)):
        value = list(value.values())
    for each in value if isinstance(value, (tuple, list, set, frozenset)) else ():
        yield from held_by(each)


def test_it_holds_no_function_and_twins_print_alike(file, plans):
    portackpt.save(large_run(), file)
    portackpt.restore(large_run(), file)
    portackpt.restore(large_run(), file)
    assert str(plans[0]) == str(plans[1])
    assert len({type(step.action) for step in plans[0].loads}) == 5
    functions = (types.FunctionType, types.MethodType, functools.partial)
    assert [each for each in held_by(plans[0]) if isinstance(each, functions)] == []


def test_the_matcher_shows_a_kind_nothing_but_the_planner(file, monkeypatch):
    shown = []
    finish = match._Matcher._finish
    monkeypatch.setattr(
        match._Matcher,
        "_finish",
        lambda self, target: shown.extend(dir(self)) or finish(self, target),
    )
    portackpt.save(small_run(), file)
    portackpt.restore(small_run(), file)
    public = {name for name in shown if name[0] != "_"}
    assert public == {name for name in vars(Planner) if name[0] != "_"}
