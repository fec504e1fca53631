"""`attributes=True` takes what otherwise stays the target's."""

import numpy as np
import pytest
import torch
from support.processes import in_fresh_process
from support.resuming import Run, descend, lists
from support.training import Net, batch, weights
from support.trees import assert_same
from torch import nn
from torch.utils.data import TensorDataset

import portackpt
from portackpt import Difference, MismatchError


class Schedule:
    def __init__(self, count=0, phase="warm"):
        self.count, self.phase = count, phase


def configured(seed, dropout, count, phase, training):
    model = Net(seed=seed, dropout=dropout).train(training)
    model.count, model.phase, model.is_late = count, phase, count > 0
    model.schedule = Schedule(count, phase)
    return model


def settings(model):
    return {
        "model/drop/p": model.drop.p,
        "model/count": model.count,
        "model/phase": model.phase,
        "model/is_late": model.is_late,
        "model/training": model.training,
        "model/schedule/count": model.schedule.count,
        "model/schedule/phase": model.schedule.phase,
    }


@pytest.fixture
def pair(file):
    """A model that was saved, and one in which every setting differs."""
    saved = configured(0, 0.5, 7, "cool", training=False)
    portackpt.save({"model": saved}, file)
    return saved, configured(9, 0.1, 0, "warm", training=True)


def test_plain_values_stay_the_targets_on_request_and_are_listed(file, pair):
    saved, target = pair
    before = settings(target)
    report = portackpt.restore({"model": target}, file, attributes=False)
    assert settings(target) == before
    for path, value in settings(saved).items():
        assert Difference(path, value, before[path]) in report.differences


def test_plain_values_are_taken_also_inside_helper_objects(file, pair):
    saved, target = pair
    schedule = target.schedule
    report = portackpt.restore({"model": target}, file, attributes=True)
    assert_same(settings(target), settings(saved))
    assert not any(module.training for module in target.modules())
    assert target.schedule is schedule
    assert report.differences == []


def test_only_selected_plain_values_are_taken(file, pair):
    _, target = pair
    portackpt.restore({"model": target}, file, attributes=True, select=["model/a", "model/drop"])
    assert (target.drop.p, target.count, target.schedule.count) == (0.5, 0, 0)


def test_a_parameter_never_takes_another_shape_and_nothing_changes(file, pair):
    _, target = pair
    target.b = nn.Linear(4, 2)
    before = settings(target), weights(target)
    with pytest.raises(MismatchError, match="model/b/weight"):
        portackpt.restore({"model": target}, file, attributes=True)
    assert_same((settings(target), weights(target)), before)


def test_a_function_stays_the_targets(file):
    saved, target = Net(), Net(seed=9)
    saved.activation, target.activation = (lambda x: x), (lambda x: x)
    own = target.activation
    portackpt.save(saved, file)
    portackpt.restore(target, file, attributes=True)
    assert target.activation is own


def with_buffer(tensor, **options):
    module = nn.Linear(2, 2)
    module.register_buffer("table", tensor, **options)
    return module


@pytest.mark.parametrize("attributes", [False, True])
def test_a_non_persistent_buffer_is_taken_only_on_request(file, attributes):
    portackpt.save(with_buffer(torch.ones(3), persistent=False), file)
    target = with_buffer(torch.zeros(3), persistent=False)
    portackpt.restore(target, file, attributes=attributes)
    assert_same(target.table, torch.full((3,), float(attributes)))
    assert "table" not in target.state_dict()


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_takes_the_saved_shape_and_stays_the_same_object(file, rows, persistent):
    table, own = torch.randn(7, 4), torch.zeros(rows, 4)
    portackpt.save(with_buffer(table, persistent=persistent), file)
    target = with_buffer(own, persistent=persistent)
    portackpt.restore(target, file, attributes=True)
    assert target.table is own
    assert_same(own, table)


def test_a_tensor_in_the_tree_takes_the_saved_shape_only_on_request(file):
    memory, own = torch.randn(7, 4), torch.zeros(2, 4)
    portackpt.save({"memory": memory}, file)
    target = {"memory": own}
    with pytest.raises(MismatchError, match="memory"):
        portackpt.restore(target, file)
    assert_same(own, torch.zeros(2, 4))
    portackpt.restore(target, file, attributes=True)
    assert target["memory"] is own
    assert_same(own, memory)


def test_a_view_that_grows_does_not_write_past_its_end(file):
    portackpt.save({"memory": torch.ones(7)}, file)
    whole = torch.zeros(10)
    target = {"memory": whole[:2]}
    portackpt.restore(target, file, attributes=True)
    assert_same(target["memory"], torch.ones(7))
    assert_same(whole[2:], torch.zeros(8))


@pytest.mark.parametrize("family", [torch, np], ids=["torch", "numpy"])
def test_attributes_take_the_saved_shape_also_inside_helper_objects(file, family):
    saved, target = Net(), Net(seed=9)
    saved.seen, saved.schedule = family.arange(7), Schedule(family.arange(5))
    target.seen, target.schedule = family.arange(2), Schedule(family.arange(3))
    portackpt.save({"model": saved}, file)
    report = portackpt.restore({"model": target}, file, attributes=True)
    assert_same((target.seen, target.schedule.count), (saved.seen, saved.schedule.count))
    assert "model/seen" in report.restored


def test_a_module_that_is_only_held_in_a_list_is_restored_by_path(file):
    saved, target, teacher = Net(), Net(seed=9), Net("ba", seed=2)
    saved.teachers, target.teachers = [Net(seed=1)], [teacher]
    portackpt.save({"model": saved}, file)
    report = portackpt.restore({"model": target}, file, attributes=True)
    assert target.teachers[0] is teacher
    assert_same(weights(teacher), weights(saved.teachers[0]))
    assert not lists(report, "model/teachers")


def test_a_dataset_that_a_module_holds_is_restored(file):
    saved, target = Net(), Net(seed=9)
    saved.data, target.data = TensorDataset(batch(0)), TensorDataset(batch(1))
    portackpt.save({"model": saved}, file)
    portackpt.restore({"model": target}, file, attributes=True)
    assert_same(target.data.tensors[0], batch(0))


class Annealed(Run):
    """Keeps what it needs where `state_dict()` does not look."""

    def __init__(self, order, seed):
        model = Net(order, seed)
        model.temperature, model.schedule = 1.0, Schedule()
        model.register_buffer("queue", torch.zeros(1, 4))
        model.register_buffer("drift", torch.zeros(4), persistent=False)
        self.tree = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def step(self, number):
        model, optimizer = self.tree.values()
        model.temperature *= 0.9
        model.schedule.count += 1
        outputs = model(batch(model.schedule.count) + model.drift) / model.temperature
        model.queue = torch.cat([model.queue, outputs.detach()[:1]])
        model.drift = model.queue.mean(0)
        return descend(optimizer, outputs.pow(2).mean())


def resume(file):
    return Annealed.resumed(file, options={"attributes": True})


def test_a_run_that_keeps_its_state_in_attributes_continues(file):
    expected = Annealed.saved(file)
    assert in_fresh_process(resume, file) == expected
