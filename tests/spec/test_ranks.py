"""spec/ranks.md is true of what ranks save, and its vectors restore as it says."""

import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from spec.make_vectors import VECTORS
from spec.spec_values import at, items_of, value_of
from support.ranks import on_ranks
from torch import nn

import portackpt
from spec import spec_shards

pytestmark = pytest.mark.unjudged

PAGES = "".join(page.read_text(encoding="utf-8") for page in VECTORS.parent.glob("*.md"))
MENTIONED = set(re.findall(r"`([^`]+)`", PAGES))
PLACES = [VECTORS / "directories/ranks", VECTORS / "valid/ranks.h5"]
LAYOUTS = ["fsdp", "zero", "pipeline"]


def assert_united(stored, expected):
    if isinstance(expected, dict):
        assert list(items_of(stored)) == list(expected)
        for name, child in items_of(stored).items():
            assert_united(child, expected[name])
    elif isinstance(expected, list):
        assert value_of(stored) == expected
    else:
        assert stored is expected


def target_with(*names):
    shapes = {"bottom": (20,), "rows": (4, 3), "top": (2,)}
    model = nn.Module()
    for name in names:
        model.register_parameter(name, nn.Parameter(torch.zeros(shapes[name])))
    model.tied = model.rows
    return {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), momentum=0.9),
        "array": np.zeros(20, np.float32),
        "own": torch.zeros(20),
        "position": 0,
        "step": 0,
    }


def assert_counts_up(target):
    assert (target["step"], target["array"].tolist()) == (3, list(range(20)))
    for parameter in target["model"].parameters():
        for each in (parameter, target["optimizer"].state[parameter]["momentum_buffer"]):
            assert each.flatten().tolist() == list(range(each.numel()))


def test_the_specifications_reader_reads_a_flattened_index_too():
    root = spec_shards.read(VECTORS / "directories/valid")
    assert at(root, "model/pinwheel").data == np.arange(42, dtype="<f4").tobytes()


@pytest.mark.parametrize("place", PLACES, ids=["directory", "merged"])
def test_one_process_restores_the_united_tree_of_the_vector_but_not_what_differed(place):
    target = target_with("bottom", "rows", "top")
    with pytest.raises(portackpt.MismatchError, match="own, position differed between the 2"):
        portackpt.restore(target, place)
    portackpt.restore(target, place, exclude=["own", "position"])
    assert_counts_up(target)


def _restore_the_vectors():
    rank, stages = dist.get_rank(), [("bottom", "rows"), ("rows", "top")]
    for place in PLACES:
        for names in (stages[rank], stages[1 - rank]):
            portackpt.restore(target := target_with(*names), place, collective=True)
            assert_counts_up(target)
            assert (target["own"][0], target["position"]) == (100 * rank, 10 + rank)
    target = {"generator": np.random.default_rng(0)}
    portackpt.restore(target, VECTORS / "valid/distinct.h5")
    return target["generator"].bit_generator.state["state"]


@pytest.mark.slow
def test_two_ranks_restore_their_own_from_the_vectors_also_with_their_stages_swapped():
    first, second = on_ranks(2, _restore_the_vectors)
    assert first == {"state": 5, "inc": 3} != second


def _save_each_layout(folder):
    from support.parallel import Run

    found = {}
    for layout in LAYOUTS:
        run = Run(layout).train(2)
        extra = {"plain": {f"of {run.rank}": 1}, "tensors": {f"of {run.rank}": torch.ones(30)}}
        tree = {**run.state, **extra, "array": np.arange(1000.0), "frozen": torch.ones(5000)}
        portackpt.save(tree, earlier := folder / f"{layout}-earlier", collective=True)
        run.train(1)
        portackpt.save(tree, folder / layout, collective=True, base=str(earlier))
        found[layout] = run.values()
    return found


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    if torch.__version__ < "2.7":
        pytest.skip("needs FSDP2 on a CPU")
    folder = tmp_path_factory.mktemp("ranks")
    return folder, on_ranks(2, _save_each_layout, folder)[0]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_two_ranks_save_is_as_specified(saved, layout):
    folder, values = saved[0], dict(saved[1][layout])
    root = spec_shards.read(folder / layout)
    own = spec_shards.own_roots(root)
    assert_united(root, spec_shards.unite(own))
    assert value_of(root.links["plain"]) == {"of 0": 1}
    assert list(value_of(root.links["tensors"])) == ["of 0", "of 1"]
    assert own[0].links["array"] is own[1].links["array"]
    assert root.links["array"].attrs["type"] == "ndarray"

    del values["rates"]
    members = [m for group in value_of(at(root, "optimizer/param_groups")) for m in group["params"]]
    member_of = {at(root, member): member for member in members}
    for (name, key), expected in values.items():
        node = at(root, f"model/{name.replace('.', '/')}")
        node = at(root, f"optimizer/state/{member_of[node]}/{key}") if key else node
        assert np.frombuffer(node.data, "<f4").reshape(node.shape).tolist() == expected

    names = [{p.name for p in (folder / n).glob("shard-*")} for n in (layout, f"{layout}-earlier")]
    assert names[0] & names[1]
    pending = [root]
    for node in pending:
        reserved = {name for name in node.links if name[0] == "." and not name[1:].isdecimal()}
        assert {*node.attrs, *reserved, node.attrs.get("type", "dict")} <= MENTIONED
        pending += set(node.links.values()).difference(pending)
