import collections
import copy
import datetime
import io

import h5py
import numpy as np
import pytest
import torch
from support import forging
from support.processes import run_python
from torch import nn

import portackpt
from portackpt._file import atoms
from portackpt._file.native import open_sealed
from portackpt._tools.diff import api
from portackpt._tools.stats import batches

pytestmark = pytest.mark.unjudged

NAN, INF = float("nan"), float("inf")
t = torch.tensor


@pytest.fixture
def diff(command):
    """The lines that name a change."""

    def run(old, new, *options, metadata=(None, None)):
        portackpt.save(old, "old.h5", metadata=metadata[0], fsync=False)
        portackpt.save(new, "new.h5", metadata=metadata[1], fsync=False)
        outcome = command("diff", "old.h5", "new.h5", *options)
        assert outcome.err == ""
        assert outcome.status == (outcome.rows != ["no differences"])
        return outcome.rows[:-1]

    return run


def run_of(dropout=0.1, lr=0.01, extra=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(dropout), *[nn.Linear(2, 2)] * extra)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)
    return {"model": model, "optimizer": optimizer}


def test_equal_trees_do_not_differ_even_with_nan_and_cycles(diff):
    tree = {**run_of(), "nan": [NAN, t([NAN]), np.array([NAN])], "rng": portackpt.RNG()}
    tree["self"] = tree
    assert diff(tree, tree) == []


def test_added_removed_and_changed_paths_come_with_sizes_and_a_count(command, diff):
    old = {"w": t([1.0, 2.0, 3.0]), "gone": nn.Linear(2, 2), "step": 1}
    diff(old, {"w": t([1.0, 2.5, 2.75]), "step": 2, "new": torch.ones(500)})
    assert command("diff", "old.h5", "new.h5").out.splitlines() == [
        "changed  w: 2 of 3 elements differ, by at most 0.5, relative change 0.149",
        "removed  gone: torch.nn.Linear (24 B)",
        "changed  step: 1 -> 2",
        "added    new: float32[500] (2.0 kB)",
        "1 added, 2 changed, 1 removed",
    ]


def one(count, detail="", relative=None):
    more = "" if relative is None else f", relative change {relative:.3g}"
    return f"x: 1 of {count} elements differ{detail}{more}"


def pair(dtype, old, new):
    return t([old, 0]).to(dtype), t([new, 0]).to(dtype)


def bytes_as(dtype, old, new):
    return [each.view(dtype) for each in pair(torch.uint8, old, new)]


CHANGES = {
    "zero": (*pair(torch.float32, 0.0, -0.0), one(2, ", in the sign of zero")),
    "nan": (t([1.0, NAN]), t([NAN, NAN]), one(2, ", 1 with a NaN")),
    "inf": (t([1.0, INF]), t([INF, INF]), one(2, ", by at most inf")),
    "masked": (t([2.0, -INF]), t([3.0, -INF]), one(2, ", by at most 1", 0.5)),
    "from zero": (*pair(torch.float32, 0, 2), one(2, ", by at most 2", INF)),
    "large int": (*pair(torch.int64, 2**62, 2**62 + 1), one(2, ", by at most 1", 2**-62)),
    "far ints": (*pair(torch.int8, -128, 127), one(2, ", by at most 255", 255 / 128)),
    "vast": (
        np.full(9, 1e308),
        np.array([-1e308] + [1e308] * 8),
        one(9, ", by at most inf", 2 / 3),
    ),
    "tiny": (
        np.array([3e-300, 4e-300]),
        np.array([3e-300, 5e-300]),
        one(2, ", by at most 1e-300", 0.2),
    ),
    "bfloat16": (*pair(torch.bfloat16, 1, 1.5), one(2, ", by at most 0.5", 0.5)),
    "float8": (*pair(torch.float8_e4m3fn, 1, 3), one(2, ", by at most 2", 2)),
    "int4": (*bytes_as(torch.int4, 15, 2), one(2, ", by at most 3", 3)),
    "bits": (*bytes_as(torch.bits8, 1, 2), one(2)),
    "complex": (np.array([0j, 1]), np.array([3 + 4j, 1]), one(2, ", by at most 5", 5)),
    "bool": (*pair(torch.bool, 1, 0), one(2)),
    "scalar": (t(0.1), t(0.3), "x: 0.1 -> 0.3"),
    "scalar int": (t([2**62]), t([2**62 + 1]), f"x: {2**62} -> {2**62 + 1}"),
    "scalar bool": (t(True), t(False), "x: True -> False"),
    "scalar array": (np.array(1.5), np.array(NAN), "x: 1.5 -> nan"),
    "scalar float8": (*(t(n).to(torch.float8_e4m3fn) for n in (1.0, 3.0)), "x: 1.0 -> 3.0"),
    "scalar nans": (t(NAN), -t(NAN), "x: nan -> nan (they differ in what is not shown)"),
    "scalar dtype": (3, t(4.0), "x: int 3 -> float32[] 4.0"),
    "dtype": (t([0, 0]).int(), t([0.0, 0]), "x: int32[2] (8 B) -> float32[2] (8 B)"),
    "shape": (torch.ones(0, 2), torch.ones(0), "x: float32[0, 2] (0 B) -> float32[0] (0 B)"),
    "array": (t([1]), np.array([1]), "x: type tensor -> ndarray"),
    "sparse": (
        t([0, 1]).to_sparse(),
        t([0, 4]).to_sparse(),
        "x/values: 1 -> 4",
    ),
    "float": (0.0, -0.0, "x: 0.0 -> -0.0"),
    "number": (1, True, "x: int 1 -> bool True"),
    "none": (None, {"a": t([1])}, "x: none None -> dict (8 B)"),
    "text": ("a", "abc", "x: 'a' -> 'abc'"),
    "bytes": (bytes(5000), bytes(4999) + b"a", "x: 1 of 5,000 bytes differ"),
    "packed": ([0.5] * 20, [0.5] * 19 + [1.0], one(20, ", by at most 0.5", 20**-0.5)),
    "half packed": ([1] * 16, [1] * 15 + [None], "x/15: int 1 -> none None"),
    "names": (["a"] * 20, ["a"] * 19 + ["long"], one(20)),
    "container": ([1], (1,), "x: type list -> tuple"),
    "order": ({"a": 1, "b": 2}, {"b": 2, "a": 1}, "x: its items are in another order"),
    "key": (
        {0.5: 1},
        {np.float32(0.5): 1},
        "x/.keys/@=0%2E5: float 0.5 -> numpy_scalar float32[] 0.5",
    ),
    "date": (datetime.date(2020, 1, 1), datetime.date(2021, 1, 1), "x/year: 2020 -> 2021"),
    "maxlen": (collections.deque(maxlen=2), collections.deque(maxlen=3), "x/.maxlen: 2 -> 3"),
    "class": (nn.ReLU(), nn.GELU(), "x: class torch.nn.ReLU -> torch.nn.GELU"),
    "mode": (nn.ReLU(), nn.ReLU().eval(), "x/training: True -> False"),
    "gradient": (t([1.0]), t([1.0], requires_grad=True), "x: requires_grad False -> True"),
}


@pytest.mark.parametrize(("old", "new", "line"), CHANGES.values(), ids=CHANGES)
def test_each_kind_of_change_is_found_and_measured(diff, old, new, line):
    [found] = diff({"x": old}, {"x": new})
    assert found == f"changed {line}"


def test_a_change_past_what_is_shown_is_still_found(diff):
    [line] = diff("a" * 5000, "a" * 5000 + "b")
    assert line.startswith("changed the root: 'aaa")
    assert line.endswith("(they differ in what is not shown)")


def test_a_setting_is_reported_once(diff):
    assert diff(run_of(), run_of(dropout=0.5, lr=0.02)) == [
        "changed model/1/p: 0.1 -> 0.5",
        "changed optimizer/param_groups/0/lr: 0.01 -> 0.02",
        "changed optimizer/defaults/lr: 0.01 -> 0.02",
    ]
    assert diff(run_of(), run_of(extra=True)) == [
        "added model/2: torch.nn.Linear (24 B)",
        "added optimizer/state/model/2: dict (24 B)",
        "added optimizer/param_groups/0/params/2: str 'model/2/weight'",
        "added optimizer/param_groups/0/params/3: str 'model/2/bias'",
    ]


def test_a_buffer_outside_the_state_dict_is_compared(diff):
    old = nn.Module()
    old.register_buffer("mask", t([1]), persistent=False)
    new = copy.deepcopy(old)
    new.mask += 2
    assert diff(old, new) == ["changed mask: 1 -> 3"]


def test_ties_devices_and_metadata_count_unless_only_values_are_asked_for(command, diff):
    w = torch.ones(2)
    trees, metadata = ([w, w], (w, w.clone())), ({"a": 1}, None)
    assert diff(*trees, metadata=metadata) == [
        "changed the root: type list -> tuple",
        "changed 1: no longer tied to 0",
        "removed .metadata/a: int 1",
    ]
    assert diff(*trees, "--values", metadata=metadata) == []
    assert diff([w, w.detach()], [w, w]) == ["changed 1: now the same object as 0"]
    assert len(diff([w], [w + 1], "--values")) == 1
    root = forging.nodes_of([w])
    root.at("0").attrs["device"] = "cuda:0"
    forging.write(root, "gpu.h5")
    assert command("diff", "old.h5", "gpu.h5").rows[0] == "changed 0: device cpu -> cuda:0"
    assert command("diff", "old.h5", "gpu.h5", "--values").status == 0


def test_a_flat_state_dict_is_compared_with_a_module_tensor_by_tensor(diff):
    inner = nn.Sequential(nn.ReLU(), nn.BatchNorm1d(2), nn.Sequential(nn.Dropout()))
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": inner, "c": nn.Tanh()})
    flat = copy.deepcopy(model.state_dict())
    assert diff({"model": flat}, {"model": model}, "--values") == []
    assert diff(model, flat, "--values") == []
    flat["b.1.bias"][0] += 2
    flat["b.1.extra"] = flat["d.weight"] = t([1])
    del flat["a.bias"]
    assert diff(model, flat, "--values") == [
        "removed a/bias: float32[2] (8 B)",
        "changed b/1/bias: 1 of 2 elements differ, by at most 2, relative change inf",
        "added b/1/extra: int64[1] 1",
        "added d.weight: int64[1] 1",
    ]


def test_dotted_keys_match_nesting_but_hide_no_difference(diff):
    assert diff({"a.b": {"c": 1}}, {"a": {"b.c": 1}}, "--values") == []
    assert diff({"a.b": 1}, {"a": {"b": 2}}) == [
        "changed a: dotted keys -> nested",
        "changed a/b: 1 -> 2",
    ]
    both = {"a": {"b": 1}, "a.b": 2, "a..value": 3}
    assert diff({"a": {"b": 1}}, both, "--values") == ["added a.b: int 2", "added a..value: int 3"]


class Counter:
    def state_dict(self):
        return collections.OrderedDict(count=3)

    def load_state_dict(self, state):
        pass


def test_an_object_has_the_values_of_its_state_dict(diff):
    assert diff({"x": Counter()}, {"x": Counter().state_dict()}, "--values") == []


class Metered(io.BytesIO):
    total = 0

    def readinto(self, into):
        self.total += len(into)
        return super().readinto(into)


def test_data_is_read_once_and_a_piece_at_a_time(monkeypatch):
    monkeypatch.setattr(batches, "PIECE", 1 << 18)
    old = {"small": torch.ones(3), "large": torch.randn(500_001), "odd": torch.ones(7).char()}
    new = {**old, "large": old["large"].clone()}
    new["large"][::999] *= 1.5
    new["large"][-1] += 1
    gaps = (old["large"].double() - new["large"].double()).abs()
    streams, reports = [Metered(), Metered()], [0]
    for tree, stream in zip((old, new), streams, strict=True):
        portackpt.save(tree, stream)
        stream.seek(0)
    [change] = api.compare(*map(open_sealed, streams), progress=lambda n, _: reports.append(n))
    count = gaps.count_nonzero()
    assert change.detail == (
        f"{count} of 500,001 elements differ, by at most {gaps.max():.3g}, "
        f"relative change {gaps.norm() / old['large'].double().norm():.3g}"
    )
    assert max(np.diff(reports)) == batches.PIECE
    assert streams[0].total < 1.1 * old["large"].nbytes


@pytest.mark.parametrize("at", [0, 1 << 15, 70_000, -1])
def test_the_relative_change_is_to_all_of_the_old_tensor(diff, monkeypatch, at):
    monkeypatch.setattr(batches, "PIECE", 1 << 18)
    old = torch.linspace(9, 1, 200_000)
    new = old.clone()
    new[at] = 0
    relative = torch.dist(old.double(), new.double()) / old.double().norm()
    [line] = diff(old, new)
    assert line.endswith(f"relative change {relative:.3g}")


def test_sorting_puts_nans_and_then_the_largest_relative_changes_first(diff):
    changes = {
        "text": ("a", "b"),
        "small": (t([100.0, 100]), t([100.0, 110])),
        "step": (t(4.0), t(5.0)),
        "flag": (True, False),
        "large": (t([0.01, 0]), t([0.03, 0])),
        "inf": (t([1.0, 1]), t([1.0, INF])),
        "lr": (0.1, 0.05),
        "from zero": (t([0, 0]), t([0, 1])),
        "loss": (0.5, NAN),
        "nan": (t([1.0, 1]), t([2.0, NAN])),
    }
    old, new = ({name: both[side] for name, both in changes.items()} for side in (0, 1))
    plain, ordered = diff(old, new), diff(old, new, "--sort", "relative")
    assert diff(old, new, "--sort", "tree") == plain
    names = ["nan", "loss", "inf", "from zero", "large", "lr", "step", "small", "text", "flag"]
    assert ordered == [plain[list(changes).index(name)] for name in names]


def test_damage_is_an_error_that_names_its_file(command, diff, tmp_path):
    diff(*[{"w": torch.full((100,), 7).char()}] * 2)
    damaged = tmp_path / "new.h5"
    damaged.write_bytes(damaged.read_bytes().replace(b"\7" * 100, b"\6" * 100))
    status, out, err = command("diff", "old.h5", "new.h5", "--foreign")
    assert (status, out) == (2, "")
    assert err.startswith("portackpt: error: new.h5: the data of w fails its checksum")
    assert err.endswith("checksum; use another copy of the file\n")


def test_an_edit_made_with_h5py_shows_with_foreign(command, diff):
    diff(*[{"w": torch.zeros(4)}] * 2)
    with h5py.File("new.h5", "r+") as edited:
        edited["w"][1] = 3
    status, _, err = command("diff", "old.h5", "new.h5")
    assert (status, "read it with --foreign" in err) == (2, True)
    found = command("diff", "--foreign", "old.h5", "new.h5")
    line = "changed w: 1 of 4 elements differ, by at most 3, relative change inf"
    assert (found.err, found.rows[:1]) == ("", [line])
    assert command("inspect", "--foreign", "new.h5").rows[1] == "w float32[4] cpu 16 B"
    status, _, err = command("verify", "--foreign", "new.h5")
    assert (status, "edited or damaged" in err) == (1, True)
    assert err.endswith(
        "; to accept an edit, copy the file with `portackpt convert --accept-edits`\n"
    )


def test_it_needs_no_torch(diff):
    diff(run_of(), run_of(lr=1))
    code = (
        "import sys; from portackpt.__main__ import main; "
        "print(main(['diff', 'old.h5', 'new.h5']), 'torch' in sys.modules)"
    )
    assert run_python("-c", code).stdout.endswith("1 False\n")


def test_a_part_that_only_load_would_use_is_compared(command):
    root = forging.nodes_of({"net": nn.Linear(1, 1), "other": t([5.0])})
    forging.write(root, "old.h5")
    root.at("net/.object").children["bias"] = atoms.text("reference", "other")
    forging.write(root, "new.h5")
    rows = command("diff", "old.h5", "new.h5").rows
    assert any(row.startswith("changed net/bias: ") and row.endswith(" -> 5.0") for row in rows)
