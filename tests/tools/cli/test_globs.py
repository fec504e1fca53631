"""`inspect` and `diff` take the patterns of `select`, and match what it matches."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import portackpt

pytestmark = pytest.mark.unjudged

PATTERNS = [
    ["model/*/weight"],
    ["**/bias"],
    ["model/[!0]"],
    ["model.?.0"],
    ["model/0", "model/0/bias", "list/1"],
    ["*/1"],
    ["a[1]"],
]


def tree_of(seed, is_flat):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    model = model.state_dict() if is_flat else model
    return {"model": model, "list": [torch.rand(2), torch.rand(2)], "a[1]": torch.rand(2)}


def leaves(tree, path=""):
    if isinstance(tree, torch.Tensor):
        return [path[1:]]
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [each for key, item in items for each in leaves(item, f"{path}/{key}")]


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("patterns", PATTERNS, ids=" ".join)
def test_each_command_takes_the_tensors_that_load_selects(command, patterns, is_flat):
    def tensors(paths):
        return sorted(path.replace(".", "/") for path in paths)

    portackpt.save(tree_of(0, is_flat), "old.h5", fsync=False)
    portackpt.save(tree_of(1, is_flat), "new.h5", fsync=False)
    selected = tensors(leaves(portackpt.load("old.h5", select=patterns, rebuild=False)))
    assert selected
    for options in [], ["--stats"]:
        document = json.loads(command("inspect", "old.h5", "--json", *options, *patterns).out)
        assert tensors(each["path"] for each in document["entries"] if each["dtype"]) == selected
    assert tensors(each["path"] for each in document["stats"]) == selected
    assert command("inspect", "old.h5", *patterns).rows[0].split()[1] == str(len(selected))
    changes = command("diff", "old.h5", "new.h5", "--values", *patterns).rows[:-1]
    assert tensors(row.split()[1][:-1] for row in changes) == selected


def test_the_outline_shows_matches_under_their_groups(command):
    layers = nn.Sequential(*[nn.Linear(2, 2) for _ in range(6)])
    tree = {"layers": layers, "tie": layers[0].bias, "betas": (0.9, 0.99), "step": 1}
    portackpt.save(tree, "run.h5", metadata={"a": 1})
    assert command("inspect", "run.h5", "**/bias", "t*", "betas/1").rows == [
        "run.h5: 6 tensors, 48 B",
        "layers Sequential 48 B",
        "{0..5} Linear 8 B",
        "bias float32[2] cpu 8 B",
        "tie float32[2] cpu tied to layers/0/bias",
        "betas tuple[2]",
        "1 float 0.99",
    ]


@pytest.mark.parametrize(
    "arguments",
    [["inspect"], ["inspect", "--json"], ["inspect", "--stats"], ["diff", "run.h5"]],
    ids=" ".join,
)
def test_a_pattern_that_matches_nothing_is_an_error(command, arguments):
    portackpt.save({"weight": torch.ones(1)}, "run.h5")
    status, out, err = command(*arguments, "run.h5", "w*", "weigth*")
    assert (status, out) == (2, "")
    assert "nothing matches 'weigth*' (did you mean weight?) in `PATH`" in err


@pytest.fixture
def diff(command):
    def run(old, new, *options):
        portackpt.save(old, "old.h5", fsync=False)
        portackpt.save(new, "new.h5", fsync=False, metadata={"loss": 1})
        outcome = command("diff", "old.h5", "new.h5", *options)
        assert (outcome.status, outcome.err) == (outcome.rows != ["no differences"], "")
        return outcome.rows[:-1]

    return run


def test_diff_looks_inside_what_was_added_removed_or_replaced(diff):
    old = {"gone": nn.Linear(2, 2), "was": {"bias": 1}, "step": 1}
    new = {"was": torch.ones(2), "step": 2, "new": [{"bias": 2, "other": 3}]}
    assert diff(old, new, "**/bias") == [
        "removed gone/bias: float32[2] (8 B)",
        "removed was/bias: int 1",
        "added new/0/bias: int 2",
    ]
    assert diff(old, new, "gone") == ["removed gone: torch.nn.Linear (24 B)"]


def test_diff_matches_settings_metadata_and_ties_with_what_is_not_matched(diff):
    old = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1), nn.Linear(2, 2))
    old[2].weight = old[0].weight
    new = copy.deepcopy(old).eval()
    new[1].p, new[2].weight = 0.2, nn.Parameter(new[0].weight.clone())
    assert diff(old, new, "1", "*/p") == [
        "changed 1/training: True -> False",
        "changed 1/p: 0.1 -> 0.2",
    ]
    assert diff(old, new, "2/w*") == ["changed 2/weight: no longer tied to 0/weight"]
    assert diff(old, new, ".metadata/l*") == ["added .metadata/loss: int 1"]
    assert diff(old, new, "*/bias") == []


def test_diff_takes_a_glob_that_matches_in_either_layout(diff):
    flat, nested = {"a.b.w": 1, "a.b.x": 1}, {"a": {"b": {"w": 2, "x": 2}}}
    for pattern in "*/w", "*/*/w":
        assert diff(flat, nested, pattern) == ["changed a/b/w: 1 -> 2"]
    assert diff(flat, nested, "a")[0] == "changed a: dotted keys -> nested"


def test_diff_reads_only_what_is_matched(command, diff):
    diff(*[{"w": torch.full((100,), 7).char(), "b": torch.ones(2)}] * 2)
    file = Path("new.h5")
    file.write_bytes(file.read_bytes().replace(b"\7" * 100, b"\6" * 100))
    assert [command("diff", "old.h5", file, path).status for path in "bw"] == [0, 2]
