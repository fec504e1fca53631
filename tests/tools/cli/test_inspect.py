import argparse
import datetime
import decimal
import json
import pathlib
import random
import re
import uuid

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import forging
from support.processes import run_python
from torch import nn

import portackpt
from portackpt._file.node import Node
from portackpt._tools.listing.folding import fold

pytestmark = pytest.mark.unjudged

WHEN = datetime.datetime(2020, 1, 2, 3, 4, tzinfo=datetime.timezone.utc)
# What was saved, and what JSON shows of it.
METADATA = {
    "val/loss": (0.25, 0.25),
    "none": (None, None),
    "nan": (float("nan"), "nan"),
    "huge": (1 << 20_000, hex(1 << 20_000)),
    "complex": (1 + 2j, "(1+2j)"),
    "bytes": (b"\x1b", r"b'\x1b'"),
    "long": ("é" * 5000, "é" * 5000),
    "nested": ({1: (True, {2}), "@1": [0.5] * 20}, {"@1": [True, [2]], "%401": [0.5] * 20}),
    "when": (WHEN, str(WHEN)),
    "path": (pathlib.PurePosixPath("a/b"), "a/b"),
    "decimal": (decimal.Decimal("1.50"), "1.50"),
    "uuid": (uuid.UUID(int=5), str(uuid.UUID(int=5))),
    "range": (range(3), "range(0, 3)"),
    "arguments": (argparse.Namespace(lr=0.1), {"lr": 0.1}),
    "torch": (torch.__version__, str(torch.__version__)),
    "dtype": (torch.half, "float16"),
    "device": (torch.device("cuda:1"), "cuda:1"),
    "size": (torch.Size([2, 3]), [2, 3]),
    "scalar": (np.float32(1.5), 1.5),
    "array": (np.arange(6, dtype=np.uint8).reshape(2, 3), [[0, 1, 2], [3, 4, 5]]),
    "loss": (torch.tensor(-2.5, dtype=torch.bfloat16), -2.5),
    "large": (torch.zeros(2000), "float32[2000]"),
}


def tied_model():
    model = nn.Sequential(nn.Embedding(100, 4), nn.Linear(4, 100, bias=False))
    model[1].weight = model[0].weight
    return model


def as_json(command, file):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(command("inspect", "--json", file).out, parse_constant=refuse)


def test_the_tree_shows_classes_shapes_devices_sizes_ties_and_values(command):
    tree = {"model": tied_model(), "sparse": torch.eye(2).to_sparse(), "betas": (0.9, 1), "step": 3}
    root = forging.nodes_of(tree, metadata={"note": "first"})
    root.at("model/0/weight").attrs["device"] = "cuda:0"
    forging.write(root, "run.h5")
    assert command("inspect", "run.h5") == (
        0,
        "run.h5: 2 tensors, 1.6 kB\n"
        "model       Sequential                    1.6 kB\n"
        "  0         Embedding                     1.6 kB\n"
        "    weight  float32[100, 4]       cuda:0  1.6 kB\n"
        "  1         Linear\n"
        "    weight  float32[100, 4]       cuda:0          tied to model/0/weight\n"
        "sparse      sparse float32[2, 2]  cpu       40 B\n"
        "betas       tuple[2]                              [0.9, 1]\n"
        "step        int                                   3\n"
        ".metadata   dict\n"
        "  note      str                                   'first'\n",
        "",
    )


@pytest.mark.parametrize(
    ("tree", "rows"),
    [
        (torch.ones(2), ["/ float32[2] cpu 8 B"]),
        (7, ["/ int 7"]),
        ({}, ["/ dict"]),
        (nn.Linear(1, 1, bias=False), ["/ Linear 4 B", "weight float32[1, 1] cpu 4 B"]),
    ],
    ids=["tensor", "int", "empty", "module"],
)
def test_any_root_is_shown(command, tree, rows):
    portackpt.save(tree, "run.h5")
    assert command("inspect", "run.h5").rows[1:] == rows
    assert as_json(command, "run.h5")["entries"][0]["path"] == ""


def test_repeated_layers_fold_but_one_that_differs_stands_out(command):
    layers = nn.ModuleList(nn.Linear(2, 3 if n == 40 else 2, bias=False) for n in range(48))
    portackpt.save({"layers": layers, "flat": nn.Sequential(layers).state_dict()}, "run.h5")
    assert command("inspect", "run.h5").rows[1:] == [
        "layers ModuleList 776 B",
        "{0..39,41..47} Linear 16 B",
        "weight float32[2, 2] cpu 16 B",
        "40 Linear 24 B",
        "weight float32[3, 2] cpu 24 B",
        "flat ordered_dict",
        "0.{0..39,41..47}.weight float32[2, 2] cpu tied to "
        "layers/0/weight, layers/1/weight, layers/2/weight, ...",
        "0.40.weight float32[3, 2] cpu tied to layers/40/weight",
    ]
    rows = command("inspect", "run.h5", "--all").rows
    assert sum(row.startswith("weight float32") for row in rows) == 48
    assert sum(" tied to layers/" in row for row in rows) == 48


def test_a_fold_never_passes_one_value_off_as_all(command):
    portackpt.save([{"lr": 0.1, "last": n == 9} for n in range(10)], "run.h5")
    assert command("inspect", "run.h5").rows[1:] == [
        "{0..9} dict",
        "lr float 0.1",
        "last bool False, True",
    ]


def test_several_numbers_fold_in_any_order():
    names = [f"h.{n}.expert.{e}.w1" for n in range(0, 24, 2) for e in range(8)]
    random.Random(0).shuffle(names)
    assert [label for label, _ in fold(names, [0] * 96)] == ["h.{0..22..2}.expert.{0..7}.w1"]


def expanded(label):
    """As a shell would."""
    if not (match := re.search(r"\{(.*?)\}", label)):
        return [label]
    numbers = []
    for run in match[1].split(","):
        first, last, step = [*map(int, (run if ".." in run else f"{run}..{run}").split("..")), 1][
            :3
        ]
        numbers += range(first, last + 1, step)
    rests = expanded(label[match.end() :])
    return [f"{label[: match.start()]}{number}{rest}" for number in numbers for rest in rests]


@given(st.dictionaries(st.tuples(st.integers(0, 5), st.integers(8, 13)), st.booleans(), min_size=9))
def test_a_label_spells_exactly_the_names_that_it_stands_for(cells):
    names, forms = [f"a{i}%2F{j}" for i, j in cells], list(cells.values())
    folds = fold(names, forms)
    assert sorted(p for _, positions in folds for p in positions) == list(range(len(names)))
    for label, positions in folds:
        assert expanded(label) == [names[position] for position in positions]
        assert len({forms[position] for position in positions}) == 1


def test_json_lists_every_path_as_h5py_sees_it(command):
    model = tied_model()
    portackpt.save({"model": model, "again": model[0], "step": 3, "a": np.ones(2)}, "run.h5")
    document = as_json(command, "run.h5")
    entries = {entry["path"]: entry for entry in document.pop("entries")}
    assert document == {
        "file": "run.h5",
        "format_version": 1,
        "portackpt_version": portackpt.__version__,
        "torch_version": torch.__version__,
        "metadata": {},
        "tensors": 1,
        "nbytes": 1600 + 8 + 16,
    }
    assert entries["model/1/weight"] == {
        "path": "model/1/weight",
        "type": "tensor",
        "class_name": None,
        "dtype": "float32",
        "shape": [100, 4],
        "device": "cpu",
        "nbytes": 1600,
        "tied_to": "model/0/weight",
    }
    again = entries["again"]
    assert (again["class_name"], again["tied_to"]) == ("torch.nn.Embedding", "model/0")
    assert (entries["step"]["value"], entries["a"]["dtype"]) == (3, "float64")
    leaves = [path for path, entry in entries.items() if entry["nbytes"] is not None]
    assert leaves == ["model/0/weight", "model/1/weight", "again/weight", "step", "a"]
    with h5py.File("run.h5") as judge:
        assert [entries[path]["nbytes"] for path in leaves] == [judge[p].nbytes for p in leaves]


def test_metadata_of_every_plain_kind_is_shown_without_torch_or_numpy(command):
    metadata = {name: saved for name, (saved, _) in METADATA.items()}
    portackpt.save(tied_model(), "run.h5", metadata=metadata)
    shown = {name: shown for name, (_, shown) in METADATA.items()}
    assert as_json(command, "run.h5")["metadata"] == shown
    code = (
        "import sys; from portackpt.__main__ import main; "
        "print([main(['inspect', 'run.h5', *o]) for o in ([], ['--json'])], "
        "{'torch', 'numpy', 'h5py', 'rich', 'fsspec'} & {*sys.modules})"
    )
    assert run_python("-c", code).stdout.endswith("[0, 0] set()\n")
    rows = command("inspect", "run.h5").rows
    assert {f"when datetime {WHEN}", "loss bfloat16[] cpu 2 B -2.5"} <= set(rows)
    assert f"long str 10.0 kB '{'é' * 56}..." in rows
    assert "é" * 5000 in command("inspect", "run.h5", "--all").out


def test_no_data_is_read(command, file):
    portackpt.save({"w": torch.full((100,), 7, dtype=torch.uint8), "t": "\7" * 5000}, file)
    file.write_bytes(file.read_bytes().replace(b"\7" * 100, b"\6" * 100))
    assert command("verify", file).status == 1
    assert command("inspect", file).rows[1:] == ["w uint8[100] cpu 100 B", "t str 5.0 kB"]
    assert command("inspect", file, "--json").status == 0


def test_a_value_that_does_not_fit_its_type_is_named(command):
    root = forging.nodes_of({"step": b"abc"})
    root.at("step").attrs["type"] = "float"
    forging.write(root, "run.h5")
    status, _, err = command("inspect", "run.h5")
    assert status == 2
    assert err.startswith("portackpt: error: run.h5: step breaks the format")


def test_shared_metadata_cannot_blow_up(command):
    shared = ["x" * 4000]
    for _ in range(16):
        shared = [shared, shared]
    portackpt.save(1, "run.h5", metadata={"shared": shared})
    assert len(command("inspect", "run.h5").rows) < 50
    status, _, err = command("inspect", "run.h5", "--json")
    assert (status, ".metadata repeats more than 16 MiB" in err) == (2, True)


def test_a_path_narrows_the_listing(command):
    tree = {"run": {"net": nn.Linear(2, 1), "step": 3}, "other": torch.ones(9)}
    portackpt.save(tree, "run.h5", metadata={"a": 1})
    assert command("inspect", "run.h5", "run/net/").rows == [
        "run.h5: 2 tensors, 12 B",
        "run/net Linear 12 B",
        "weight float32[1, 2] cpu 8 B",
        "bias float32[1] cpu 4 B",
    ]
    entries = json.loads(command("inspect", "--json", "run.h5", "run/step").out)["entries"]
    assert [(entry["path"], entry["value"]) for entry in entries] == [("run/step", 3)]
    status, _, err = command("inspect", "run.h5", "run/nets")
    assert (status, "did you mean run/net?" in err) == (2, True)


def test_repeats_show_their_own_values_and_ties_when_nothing_is_folded(command):
    w = torch.ones(1)
    portackpt.save([{"a": {"n": n}, "b": {"w": w}} for n in range(3)], "run.h5")
    rows = command("inspect", "--all", "run.h5").rows
    assert [row for row in rows if row.startswith("n ")] == ["n int 0", "n int 1", "n int 2"]
    assert rows.count("w float32[1] cpu tied to 0/b/w") == 2


def test_all_shows_what_lies_under_reserved_names(command):
    model = nn.Linear(1, 1, bias=False)
    model.notes = {"owner": "me"}
    model.weight.origin = "hub"
    portackpt.save({"model": model}, "run.h5")
    assert "me" not in command("inspect", "run.h5").out
    rows = command("inspect", "--all", "run.h5").rows
    assert {".object dict", "owner str 'me'", "origin str 'hub'"} <= set(rows)
    assert "origin str 'hub'" in command("inspect", "--all", "run.h5", "model/weight").rows
    entries = json.loads(command("inspect", "--all", "--json", "run.h5").out)["entries"]
    values = {entry["path"]: entry.get("value") for entry in entries}
    assert values["model/.object/notes/owner"] == "me"


@pytest.mark.unjudged
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_shared_groups_under_a_reserved_name_are_shown_once(command, options):
    root, shared = forging.nodes_of({"a": 1}), Node({}, {})
    for _ in range(40):
        shared = Node({}, {".x": shared, ".y": shared})
    root.children[".object"] = shared
    forging.write(root, "run.h5")
    assert 80 < len(command("inspect", "--all", "run.h5", *options).rows) < 100
