"""Whatever the file holds under a matched path is restored or named, whatever a kind claims."""

import numpy as np
import pytest
import torch
from support import forging
from support.training import Net, fresh, trained
from torch.utils.data import TensorDataset

import portackpt
from portackpt import MismatchError
from portackpt._backends.torch.optimizers import matching
from portackpt._file import atoms


def test_state_that_a_faulty_kind_drops_is_named(file, monkeypatch):
    portackpt.save(trained(), file)
    monkeypatch.setattr(matching._OptimizerMatch, "_plan", lambda *_: None)
    with pytest.raises(MismatchError, match="optimizer/state/model/a/weight/step is float32"):
        portackpt.restore(fresh(), file)
    report = portackpt.restore(fresh(), file, strict=False)
    assert len(report.differences) == 4 * 3


class Helper:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Tracker:
    def __init__(self, cache):
        self.cache = cache

    def state_dict(self):
        return {"count": 1}

    def load_state_dict(self, state):
        pass


def holding(**attributes):
    model = Net()
    vars(model).update(attributes)
    return model


def test_all_that_is_left_is_in_one_error(file):
    saved = holding(
        kit=Helper(late=np.ones(2)), data=TensorDataset(torch.ones(2)), teachers=[Net()]
    )
    target = holding(kit=Helper(), data=TensorDataset(torch.zeros(2)), teachers=[Net(seed=9)])
    portackpt.save(saved, file)
    with pytest.raises(MismatchError, match=r"(?s)2 mismatches.*teachers/0 is.*kit/late is"):
        portackpt.restore(target, file)
    report = portackpt.restore(target, file, strict=False)
    assert {each.path for each in report.differences} == {"kit/late", "data", "teachers/0"}
    assert not target.data.tensors[0].any()

    portackpt.restore(target, file, attributes=True)
    assert target.kit.late.tolist() == target.data.tensors[0].tolist() == [1, 1]
    assert torch.equal(target.teachers[0].a.weight, saved.teachers[0].a.weight)


def test_two_saved_optimizers_for_one_of_the_target_are_not_both_restored(file):
    run = trained()
    other = trained(run["model"])["optimizer"]
    portackpt.save({**run, "second": other}, file)
    target = fresh()
    with pytest.raises(MismatchError, match="second/state/model/a/weight/step"):
        portackpt.restore({**target, "second": target["optimizer"]}, file)


def test_settings_in_sets_and_beside_other_values_are_compared(file):
    portackpt.save(holding(names={"a"}, options={"rate": 1, "dtype": torch.half}), file)
    target = holding(names={"a"}, options={"rate": 2, "dtype": torch.half})
    assert portackpt.restore(target, file, attributes=False).differences == [
        portackpt.Difference("options/rate", 1, 2)
    ]


def test_the_deepest_tree_of_tensors_restores(file):
    def nested(value):
        tree = torch.tensor(value)
        for _ in range(248):
            tree = {"x": tree}
        return tree

    portackpt.save(nested(1), file)
    tree = nested(0)
    portackpt.restore(tree, file)
    for _ in range(248):
        tree = tree["x"]
    assert tree.item() == 1


def test_a_reference_to_what_lies_among_other_parts_is_named(file):
    def build():
        model = Net()
        model.counter = Tracker(np.ones(2))
        model.kit = Helper(tracker=Helper(seen=model.counter.cache))
        return model

    root = forging.nodes_of(build())
    parts = root.at(".object/kit/tracker").children
    root.at("counter/.object").children["cache"] = parts["seen"]
    parts["seen"] = atoms.text("reference", "counter/.object/cache")
    forging.write(root, file)
    target = build()
    del target.kit.tracker.seen
    with pytest.raises(MismatchError, match=r"kit/tracker/seen is .* but nothing"):
        portackpt.restore(target, file)
