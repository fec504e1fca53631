import pytest
import torch
from support.trees import assert_same
from torch import nn

import portackpt


def run():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam([{"params": model[0].parameters()}, {"params": model[1].weight}])
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def test_a_run_within_a_tree_is_as_if_it_had_been_saved_alone():
    inner = run()
    portackpt.save({"a first": inner["model"][0], "run": inner}, "all.h5", metadata={"step": 3})
    assert portackpt.convert("all.h5", "run.h5", subtree="run") == []
    portackpt.save(inner, "alone.h5")
    assert_same(portackpt.load("run.h5"), portackpt.load("alone.h5"))
    assert portackpt.open("run.h5").paths() == portackpt.open("alone.h5").paths()
    assert portackpt.open("run.h5").metadata == {"step": 3}
    portackpt.restore(fresh := run(), "run.h5")
    assert_same(fresh["optimizer"].state_dict(), inner["optimizer"].state_dict())


@pytest.mark.parametrize("path", ["model", "model/1", "model/1/bias", "optimizer", "step"])
def test_any_part_can_be_rebuilt(path):
    portackpt.save({**run(), "step": 3}, "all.h5")
    assert portackpt.convert("all.h5", "part.h5", subtree=path) == []
    assert_same(portackpt.load("part.h5"), portackpt.open("all.h5").load(path))
    with pytest.raises(portackpt.UnsupportedError, match="would replace its source"):
        portackpt.convert("all.h5", "all.h5", subtree=path)


def test_a_way_back_to_the_rest_is_reported():
    tree = {"part": {"w": torch.ones(2)}}
    tree["part"]["up"] = tree
    portackpt.save(tree, "all.h5")
    [note] = portackpt.convert("all.h5", "part.h5", subtree="part")
    assert note.endswith("outside the part that was converted: up")
    assert_same(portackpt.load("part.h5", select="w"), {"w": torch.ones(2)})
