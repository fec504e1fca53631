"""Long sequences of like records, which are stored as columns and behave as their rows would."""

import collections
import copy
import dataclasses
import datetime as dt
import enum
import json
import shutil
import struct
import subprocess
import sys
from unittest import mock

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
from spec.vector_values import tensor_of
from support import thresholds
from support.trees import assert_same, round_trip

import portackpt
from portackpt.__main__ import main
from portackpt._engine import encode
from portackpt._file.columns.rows import Column
from portackpt._formats import open_file
from portackpt._tools.diff.api import compare

N = encode.SHORTEST_FOLDED
Step = collections.namedtuple("Step", "seen action reward following")
SIGNALLING = struct.unpack("<d", struct.pack("<Q", 0x7FF0000000000001))[0]


@dataclasses.dataclass
class Point:
    step: int
    tags: list


@dataclasses.dataclass(slots=True)
class Slotted:
    step: int


class Phase(enum.Enum):
    TRAIN = 1
    TEST = 2


class Agent:
    def __init__(self, memory=()):
        self.memory = collections.deque(memory, maxlen=1000)
        self.last = self.memory[-1].following if self.memory else None

    def state_dict(self):
        return {"memory": list(self.memory)}

    def load_state_dict(self, state):
        self.memory = collections.deque(state["memory"], maxlen=1000)


class Decay(torch.optim.lr_scheduler.ConstantLR):
    def state_dict(self):
        return {"rates": self.rates}


TRUSTED = [Step, Point, Slotted, Phase, Agent]


def log():
    return [{"step": n, "loss": 1 / (n + 1), "best": n % 3 == 0} for n in range(N)]


def replay(make=np.array):
    seen = [make([n, n + 0.5]) for n in range(N + 1)]
    following = [None if n % 50 == 49 else seen[n + 1] for n in range(N)]
    return [Step(seen[n], n % 4, np.float32(n), following[n]) for n in range(N)]


def stored_type(file, path):
    with h5py.File(file) as opened:
        return opened[path].attrs["type"].decode()


def as_rows(tree, file):
    with mock.patch.object(encode, "SHORTEST_FOLDED", 10**9):
        portackpt.save(tree, rows := file.with_name("rows.h5"))
    return rows


ROWS = {
    "dict": lambda n: {"z": n, 3: -0.0, "a/b": SIGNALLING, "": 1j * n, "none": None},
    "order": lambda n: {"a": n, "b": n} if n % 2 else {"b": n, "a": n},
    "two forms": lambda n: {"loss": n / 2} if n % 10 else {"eval_loss": n, "epoch": n},
    "mixed types": lambda n: {"x": [n, float(n), n == 2, None, str(n), b"ab", ...][n % 7]},
    "large integers": lambda n: {"x": 1 << (n % 70), "n": n},
    "texts": lambda n: (["", "a\0", "\ud800", "é" * n, "x" * 5000][n % 5], n),
    "nested": lambda n: [n, {"inner": (n, [n, n + 1]), "empty": {}}, collections.OrderedDict(a=n)],
    "lists": lambda n: {
        "ids": list(range(16 + n % 3)),
        "mixed": [n, 0.5] * 8,
        "few": [n] * (n % 2),
    },
    "dataclass": lambda n: Point(n, ["a", "b"]),
    "slots": Slotted,
    "values": lambda n: (dt.datetime(2020, 1, 1) + dt.timedelta(n), Phase(1 + n % 2), torch.int8),
    "numpy": lambda n: (np.full(n % 2 + 1, n), np.array(n / 2), np.zeros(0), np.float16(n)),
    "strided": lambda n: (np.full((2, 3), n, order="F"), np.arange(8)[::2], torch.ones(2, 3).T),
    "tensors": lambda n: (torch.tensor(n), torch.full((2, 2), n, dtype=torch.bfloat16)),
    "one scalar": lambda n: None if n % 2 else n,
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_types_order_and_bits_stay_whether_rows_are_made_in_bulk_or_one_by_one(row, file):
    tree = {"rows": [row(n) for n in range(N)], "other": 1}
    portackpt.save(tree, file)
    assert stored_type(file, "rows") == "columns"
    assert_same(portackpt.load(file, trusted=TRUSTED), tree, strides=False)
    assert_same(portackpt.load(file, trusted=TRUSTED, select="**"), tree, strides=False)
    rows = as_rows(tree, file)
    assert_same(portackpt.load(file, rebuild=False), portackpt.load(rows, rebuild=False))
    with open_file(file) as one, open_file(rows) as other:
        assert compare(one, other) == []


@pytest.mark.parametrize(("count", "stored"), [(N - 1, "list"), (N, "columns")])
def test_only_a_long_sequence_is_stored_as_columns(count, stored, file):
    portackpt.save({"log": log()[:count]}, file)
    assert stored_type(file, "log") == stored
    assert portackpt.load(file) == {"log": log()[:count]}


def test_h5py_reads_a_column_and_the_file_is_smaller_than_torchs(file):
    rows = [each for _ in range(20) for each in log()]
    portackpt.save({"log": rows}, file)
    with h5py.File(file) as opened:
        assert opened["log/.column/loss"][()].tolist() == [each["loss"] for each in rows]
    torch.save({"log": rows}, other := file.with_suffix(".pt"))
    assert file.stat().st_size < other.stat().st_size


@pytest.mark.parametrize("make", [tuple, lambda rows: collections.deque(rows, maxlen=999)])
def test_a_tuple_and_a_deque_stay_so_also_at_the_root(make):
    assert_same(round_trip(make(log())), make(log()))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "bits8", "uint3", "uint32", "complex64"])
def test_tensors_of_any_dtype_have_memory_of_their_own(name):
    rows = [(n, tensor_of(name)) for n in range(N)]
    loaded = round_trip(rows)
    assert_same(loaded, rows)
    assert loaded[0][1].untyped_storage().nbytes() == rows[0][1].nbytes


NOT_COLUMNS = {
    "module": lambda n: {"layer": torch.nn.Identity()},
    "parameter": lambda n: (n, torch.nn.Parameter(torch.ones(1))),
    "large array": lambda n: (n, np.zeros(4097, np.uint8)),
    "array": lambda n: np.full(2, n),
    "names": lambda n: "x" * (5000 if n == 7 else 1),
    "set": lambda n: (n, {n}),
    "keys that differ": lambda n: {f"key{n}": n},
    "equal keys": lambda n: {[1, True, 1.0][n % 3]: n},
    "nothing but None": lambda n: {"a": None},
}


@pytest.mark.parametrize("row", NOT_COLUMNS.values(), ids=NOT_COLUMNS)
def test_other_sequences_are_stored_item_by_item(row, file):
    tree = {"rows": [row(n) for n in range(N)]}
    portackpt.save(tree, file)
    assert stored_type(file, "rows") == "list"
    assert_same(portackpt.load(file), tree)


def test_the_largest_array_in_a_column_has_4096_bytes(file):
    portackpt.save({"rows": [(n, np.zeros(4096, np.uint8)) for n in range(N)]}, file)
    assert stored_type(file, "rows") == "columns"


def shared_trees():
    rows, arrays, tensors = log(), replay(), replay(torch.tensor)
    yield {"before": rows[3], "log": rows, "after": rows[7], "again": rows, "recent": rows[-9:]}
    yield {"log": rows + rows, "copy": rows[::-1], "wrapped": [(each,) for each in rows]}
    yield {"first": arrays[0].seen, "replay": arrays, "last": arrays[-1].following, "a": arrays[:]}
    yield {"replay": tensors, "twin": tensors[5].seen.detach(), "view": tensors[9].seen[1:]}
    yield {"rows": [{"a": each.seen, "b": each.seen.detach()} for each in tensors]}
    yield {"whole": (whole := torch.rand(N, 2)), "rows": list(enumerate(whole))}
    chain = log()
    chain[9]["before"] = chain[8]
    yield {"chain": chain}
    cycle = log()
    cycle[4]["all"] = cycle
    yield {"cycle": cycle, "row": cycle[4]}
    loop = tuple(log())
    loop[4]["all"] = loop
    yield {"loop": loop}
    owner = {"name": "shared"}
    owner["rows"] = tuple((n, inner) for inner in [{"owner": owner}] for n in range(N))
    yield {"owner": owner, "inner": owner["rows"][0][1]}


@pytest.mark.parametrize("tree", list(shared_trees()))
def test_what_is_one_object_stays_one(tree, file):
    portackpt.save(tree, file)
    assert_same(portackpt.load(file, trusted=TRUSTED), tree)
    assert_same(
        portackpt.load(file, trusted=TRUSTED, device={"": "cpu", next(iter(tree)): "cpu"}), tree
    )
    portackpt.convert(file, copied := file.with_name("copy.h5"))
    assert_same(portackpt.load(copied, trusted=TRUSTED), tree)


def test_a_row_that_a_row_of_another_form_holds_stays_one():
    tested = {"accuracy": 0.5}
    loaded = round_trip([*({"step": n, "best": tested} for n in range(N)), tested])
    assert loaded[0]["best"] is loaded[-1]


def test_tensors_that_overlap_a_cell_go_on_doing_so():
    rows = replay(torch.tensor)
    loaded = round_trip({"rows": rows, "view": rows[9].seen[1:]}, trusted=TRUSTED)
    loaded["view"].fill_(-1)
    assert loaded["rows"][9].seen.tolist() == [9, -1]


def test_an_object_and_its_state_dict_share_the_rows(file):
    agent = Agent(replay())
    portackpt.save({"agent": agent}, file)
    assert_same(vars(portackpt.load(file, trusted=TRUSTED)["agent"]), vars(agent))
    portackpt.restore({"agent": (fresh := Agent())}, file, trusted=TRUSTED)
    assert_same(fresh.memory, agent.memory)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_a_run_is_resumed_without_a_node_for_any_row(make, file):
    tree = {"model": torch.nn.Linear(2, 2), "log": log(), "replay": replay(make)}
    portackpt.save(tree, file)
    own = [{"step": -1}]
    target = {"model": torch.nn.Linear(2, 2), "log": own, "replay": []}
    with mock.patch.object(Column, "cell", side_effect=AssertionError):
        portackpt.restore(target, file, trusted=TRUSTED)
        portackpt.load(file, trusted=TRUSTED)
        portackpt.load(file, select="model")
        portackpt.restore({"model": target["model"]}, file, exclude="model/bias")
        portackpt.verify(file)
    assert target["log"] is own
    assert_same(target, tree)


def test_a_target_with_as_many_rows_is_filled_in_place(file):
    portackpt.save(tree := {"replay": replay(torch.tensor)}, file)
    target = copy.deepcopy(tree)
    seen = target["replay"][7].seen.zero_()
    portackpt.restore(target, file)
    assert target["replay"][7].seen is seen
    assert_same(target, tree)


def test_a_cell_has_its_path_in_every_call(file):
    pairs = [{"w": torch.full([2], n)} for n in range(N)]
    portackpt.save({"log": log(), "replay": replay(torch.tensor), "pairs": pairs}, file)
    assert portackpt.load(file, select="log/7/loss") == {"log": {7: {"loss": 1 / 8}}}
    with portackpt.open(file) as opened:
        assert opened["log/7/step"] == 7
        assert opened["replay/3/3"][1:].tolist() == [4.5]
        assert "log/255/best" in opened
        assert "log/256" not in opened
    portackpt.convert(file, flat := file.with_suffix(".safetensors"), select="replay/9")
    assert safetensors.torch.load_file(flat)["replay.9.0"].tolist() == [9, 9.5]
    portackpt.convert(
        file,
        joined := file.with_name("joined.h5"),
        edits=portackpt.Concat(["pairs/4/w", "pairs/9/w"], "both"),
    )
    assert portackpt.load(joined, select="both")["both"].tolist() == [4, 4, 9, 9]
    portackpt.convert(file, half := file.with_name("half.h5"), dtype=torch.float16)
    assert_same(portackpt.load(half, rebuild=False)["replay"][9][0], torch.tensor([9, 9.5]).half())


@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.bfloat16}, {"arrays": "numpy"}, {"mmap": True}, {"device": "meta"}],
    ids=str,
)
@pytest.mark.parametrize("select", [None, "**"])
def test_the_options_of_load_reach_the_cells(options, select, file):
    portackpt.save(tree := {"replay": replay(torch.tensor), "arrays": replay()}, file)
    found, expected = (
        portackpt.load(each, trusted=TRUSTED, select=select, **options)
        for each in (file, as_rows(tree, file))
    )
    assert repr(found) == repr(expected)


def test_a_cell_that_an_object_refers_to_keeps_the_dtype_of_its_state(file):
    scheduler = Decay(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]))
    scheduler.rates = [(n, torch.tensor(0.1)) for n in range(N)]
    scheduler.rate = scheduler.rates[-1]
    portackpt.save(scheduler, file)
    loaded = portackpt.load(file, dtype=torch.bfloat16, trusted=[Decay])
    assert loaded.rate is loaded.rates[-1]
    assert loaded.rate[1].dtype == torch.float32


def test_the_cells_go_to_a_device(accelerator):
    loaded = round_trip(replay(torch.tensor), trusted=TRUSTED, device=accelerator)
    assert loaded[3].seen.device.type == torch.device(accelerator).type
    assert_same(round_trip(loaded, trusted=TRUSTED, device="cpu"), replay(torch.tensor))


def test_a_device_for_one_row_reaches_a_tensor_that_is_no_cell():
    overlapping = torch.arange(N + 1.0).unfold(0, 2, 1)
    loaded = round_trip({"rows": list(enumerate(overlapping))}, device={"rows/3": "meta"})
    assert [n for n, each in loaded["rows"] if each.is_meta] == [3]


@pytest.mark.parametrize("flags", [[], ["--all"], ["--json"], ["--stats"]])
def test_the_command_lists_what_it_lists_for_rows(flags, file):
    portackpt.save(tree := {"log": log(), "steps": [(n, torch.ones(2)) for n in range(N)]}, file)
    found, expected = (listed(each, flags) for each in (file, as_rows(tree, file)))
    assert found == expected


def listed(file, flags):
    command = [sys.executable, "-m", "portackpt", "inspect", *flags, file]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(text)["entries"] if "--json" in flags else text.splitlines()[2:]


def test_a_sequence_is_converted_by_itself_or_with_references_among_its_rows(file):
    model, rows = torch.nn.Identity(), log()
    model.recent = rows[:]
    portackpt.save({"log": rows, "model": model}, file)
    portackpt.convert(file, other := file.with_name("other.h5"), subtree="log")
    assert portackpt.load(other) == rows
    portackpt.convert(file, other, rename={"log": "history"})
    loaded = portackpt.load(other)
    assert loaded["history"] == rows
    assert loaded["model"].recent[9] is loaded["history"][9]


def test_exclude_reaches_into_rows_and_leaves_no_trace(file):
    rows = [{"step": n, "note": f"private {n}"} for n in range(N)]
    portackpt.save({"log": rows}, file, exclude="log/*/note")
    assert b"private" not in file.read_bytes()
    with pytest.raises(portackpt.MismatchError, match="same object"):
        portackpt.save({"log": rows, "best": rows[3]}, file, exclude="best")
    portackpt.save({"all": rows, "even": [*rows[::2], *rows[::2]]}, file)
    portackpt.convert(file, part := file.with_name("part.h5"), select="even")
    assert b"private 3\0" not in part.read_bytes()
    assert b"private 33" not in part.read_bytes()
    agent = Agent(Step(None, f"private {n}", n, [n]) for n in range(N))
    portackpt.save({"agent": agent}, file, exclude="agent/memory")
    assert b"private" not in file.read_bytes()


def test_a_secret_in_the_rows_of_an_attribute_is_left_out(file):
    model = torch.nn.Linear(1, 1)
    model.calls = [{"n": n, "api_key": "hunter2hunter2"} for n in range(N)]
    with pytest.warns(UserWarning, match="secret"):
        portackpt.save(model, file)
    assert b"hunter2" not in file.read_bytes()


def test_a_class_needs_trust(file):
    portackpt.save({"rows": [Point(n, []) for n in range(N)]}, file)
    with pytest.raises(portackpt.Error, match="Point"):
        portackpt.load(file)


def test_damage_names_the_sequence_and_changes_nothing(file):
    rows = [{"step": n, "loss": n + 0.25} for n in range(1000)]
    portackpt.save({"w": torch.ones(2), "log": rows}, file)
    data = bytearray(file.read_bytes())
    data[data.index(struct.pack("<d", 777.25))] ^= 1
    file.write_bytes(data)
    target = {"w": torch.zeros(2), "log": []}
    for read in (portackpt.load, portackpt.verify, lambda f: portackpt.restore(target, f)):
        with pytest.raises(portackpt.CorruptError, match="data of log fails"):
            read(file)
    assert_same(target, {"w": torch.zeros(2), "log": []})
    assert portackpt.load(file, select="w")["w"].tolist() == [1, 1]


def test_other_ways_to_save_store_columns_too(file):
    tree = {"log": log(), "replay": replay(torch.tensor)}
    future = portackpt.save_async(tree, file, compress=True, metadata={"history": log()})
    expected = copy.deepcopy(tree)
    tree["replay"][0].seen.zero_()
    future.result()
    assert_same(portackpt.load(file, trusted=TRUSTED), expected)
    with portackpt.open(file) as opened:
        assert opened.metadata == {"history": log()}
    with portackpt.Writer(file) as writer:
        writer.add("run/log", log())
    assert stored_type(file, "run/log") == "columns"
    assert portackpt.load(file) == {"run": {"log": log()}}


def test_a_buffer_that_has_grown_is_stored_as_its_new_rows(file):
    random = np.random.default_rng(0)
    rows = [(n, random.random(256)) for n in range(1010)]
    portackpt.save({"rows": rows[:1000]}, base := file.with_name("base.h5"))
    portackpt.save({"rows": rows}, file, base=base, compress=True)
    assert file.stat().st_size < base.stat().st_size / 20
    assert_same(portackpt.load(file), {"rows": rows})


@pytest.mark.unjudged
def test_a_file_whose_columns_are_in_a_lost_base_is_still_listed(file, capsys):
    rows = [(n, np.full(64, n)) for n in range(N)]
    portackpt.save({"rows": rows}, base := file.with_name("base.h5"))
    portackpt.save({"rows": rows, "step": 77}, file, base=base)
    base.unlink()
    for flags in ([], ["--all"], ["--json"]):
        assert main(["inspect", *flags, str(file)]) == 0
        text = capsys.readouterr().out
        assert all(each in text for each in ("is missing", "rows", "columns", "77"))


@pytest.mark.skipif(not shutil.which("h5repack"), reason="needs h5repack")
def test_a_file_that_an_hdf5_program_has_rewritten_still_has_its_rows(file):
    agent = Agent(replay(torch.tensor))
    portackpt.save({"agent": agent, "log": log()}, file)
    subprocess.run(["h5repack", file, other := file.with_name("other.h5")], check=True)
    loaded = portackpt.load(other, foreign=True, trusted=TRUSTED)
    assert loaded["log"] == log()
    assert_same(vars(loaded["agent"]), vars(agent))


@pytest.mark.unjudged
def test_a_column_that_h5py_has_put_in_holds_plain_values(file):
    portackpt.save({"log": log()}, file)
    with h5py.File(file, "r+") as opened:
        del opened["log/.column/step"]
        opened["log/.column/step"], opened["log/.column/phase"] = np.arange(N) * 2, ["train"] * N
    expected = [each | {"step": 2 * each["step"], "phase": "train"} for each in log()]
    assert_same(portackpt.load(file, foreign=True), {"log": expected})


@pytest.mark.unjudged
def test_any_tree_of_shared_parts_comes_back():
    hypothesis, st = map(pytest.importorskip, ("hypothesis", "hypothesis.strategies"))
    leaves = [1, 2.5, None, "a", True]

    @hypothesis.settings(max_examples=150)
    @hypothesis.given(st.lists(st.tuples(st.integers(0, 5), st.lists(st.integers(0), max_size=4))))
    def check(recipe):
        made = [*leaves, np.ones(2), torch.ones(2)]
        for kind, picks in recipe:
            items = [made[-1 - each % len(made)] for each in picks]
            named = dict(zip("abcd", items, strict=False))
            made.append([items, items, tuple(items), named, Point(0, items), np.ones(2)][kind])
        with thresholds.at_zero():
            assert_same(round_trip(made[-3:], trusted=TRUSTED), made[-3:])

    check()
