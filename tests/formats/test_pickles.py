"""Pickles are data: what they hold comes out, and what they name is never run."""

import argparse
import collections
import datetime as dt
import decimal
import enum
import fractions
import io
import pathlib
import pickle
import re
import struct
import types
import uuid
import zipfile
import zoneinfo

import ml_dtypes
import numpy as np
import pytest
import torch
from support import hostile
from support.trees import assert_same, bits
from torch import nn

import portackpt

FORMATS = pytest.mark.parametrize("is_old", [False, True], ids=["zip", "old"])
PROTOCOLS = pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def saved(tree, is_old=False, protocol=2):
    torch.save(tree, "in.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=not is_old)
    return "in.pt"


def values():
    ring, grid = [1], np.arange(24.0).reshape(2, 3, 4)
    ring.append({"back": ring})
    return {
        "model": nn.BatchNorm1d(2).state_dict(),
        "ring": ring,
        "numbers": (
            2**70,
            -1,
            0.5,
            1j,
            True,
            None,
            decimal.Decimal("1.5"),
            fractions.Fraction(1, 3),
        ),
        "bytes": (b"", b"\xff\0", bytearray(b"\x80"), bytearray(), "\u00e9\n\\"),
        "sets": ({1, 2}, frozenset({("a", 1)}), collections.deque([1], 2)),
        "keys": {(1, ("a", 2.5)): 1, frozenset({3}): 2, None: 3, "long" * 2000: 4},
        "times": (dt.date(2020, 1, 2), dt.time(3, 4), dt.timedelta(1, 2)),
        "zoned": dt.datetime(2020, 1, 2, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        "others": (uuid.UUID(int=7), re.compile("a+", re.I), pathlib.PureWindowsPath("C:/a")),
        "steps": (range(9, 1, -2), slice(None, 3)),
        "spaces": (argparse.Namespace(a=1), types.SimpleNamespace(b=2)),
        "numpy": (grid, np.asfortranarray(grid), np.float32(2), np.ones(2, ml_dtypes.bfloat16)),
        "torch": (torch.__version__, torch.sparse_coo, torch.qint8),
        "negated": torch.randn(3, dtype=torch.complex64).conj().imag,
    }


@FORMATS
@PROTOCOLS
def test_every_protocol_gives_the_values(is_old, protocol):
    tree = values()
    found = portackpt.load(saved(tree, is_old, protocol))
    assert bits(found.pop("negated")) == bits(tree.pop("negated"))
    assert_same(found, tree)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_torch_did_not_write_is_read(protocol):
    tree = {"w": torch.randn(3, 2).t(), "permuted": np.ones((2, 3, 4)).cumsum(1).transpose(1, 0, 2)}
    found = portackpt.load(io.BytesIO(pickle.dumps(tree, protocol)))
    assert_same(found["w"], tree["w"])
    assert np.array_equal(found["permuted"], tree["permuted"])


def string(raw):
    return b"U" + bytes([len(raw)]) + raw


def from_python_2(body, storage):
    """Python 2 had 8-bit strings, and wrote an int beyond 32 bits with the opcode INT."""
    head = pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001, 2) + pickle.dumps({}, 2)
    keys = b"\x80\x02]" + string(b"94") + b"a."
    return head + b"\x80\x02" + body + b"." + keys + struct.pack("<q", 3) + storage


def test_a_file_of_python_2_loads_as_torch_loads_it():
    tensor = (
        b"ctorch._utils\n_rebuild_tensor\n((" + string(b"storage") + b"ctorch\nFloatStorage\n"
        + string(b"94") + string(b"cpu") + b"\x8a\x01\x03NtQK\x00\x8a\x01\x03\x85K\x01\x85tR"
    )  # fmt: skip
    scalar = (
        b"cnumpy.core.multiarray\nscalar\ncnumpy\ndtype\n" + string(b"f8")
        + b"K\x00K\x01\x87R(K\x03" + string(b"<")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        + string(struct.pack("<d", 0.1)) + b"\x86R"
    )  # fmt: skip
    pairs = {
        b"w": tensor,
        b"best": scalar,
        b"step": b"I5000000000\n",
        b"set": b"c__builtin__\nset\n)R",
    }
    items = b"".join(b"](" + string(key) + value + b"e" for key, value in pairs.items())
    body = b"ccollections\nOrderedDict\n](" + items + b"e\x85R"
    pathlib.Path("in.pt").write_bytes(from_python_2(body, struct.pack("<3f", 1, 2, 3)))
    expected = torch.load("in.pt", weights_only=False, encoding="latin1")
    assert expected["best"] == 0.1
    assert_same(portackpt.load("in.pt"), expected)


def test_a_tar_archive_of_the_first_releases_loads_as_torch_loads_it():
    pathlib.Path("in.pth").write_bytes(hostile.first_torch_file())
    expected = torch.load("in.pth", weights_only=False)
    assert expected["w"].tolist() == [[2, 4, 6], [3, 5, 7]]
    assert_same(portackpt.load("in.pth"), expected)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 3))
        self.layers[2].weight = self.layers[0].weight
        self.gain = nn.Parameter(torch.randn(3))
        self.register_buffer("mean", torch.randn(3))
        self.plain = torch.ones(3)

    def forward(self, x):
        return self.layers(x - self.mean) * self.gain + self.plain


def assert_restores(path, expected):
    found = portackpt.load(path)
    assert list(found) == list(expected)
    assert all(bits(found[key]) == bits(each) for key, each in expected.items())
    assert found["layers.0.weight"].data_ptr() == found["layers.2.weight"].data_ptr()
    portackpt.restore(fresh := Net(), path)
    assert list(map(bits, fresh.state_dict().values())) == list(map(bits, expected.values()))


@FORMATS
@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_a_whole_model_gives_its_state_dict(is_old, protocol):
    model = Net()
    model.register_buffer("cache", torch.ones(2), persistent=False)
    assert_restores(saved(model, is_old, protocol), model.state_dict())
    assert portackpt.convert("in.pt", "run.h5") == ["a model became its state dict"]


def test_a_wrapped_model_in_a_dict_is_restored():
    path = saved({"model": nn.DataParallel(model := Net()), "epoch": 3})
    portackpt.restore({"model": (fresh := Net())}, path)
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_gives_its_state_dict(how):
    model = Net().eval()
    made = torch.jit.script(model) if how == "script" else torch.jit.trace(model, torch.ones(2, 3))
    torch.jit.save(made, "in.pt")
    assert_restores("in.pt", torch.jit.load("in.pt").state_dict())
    torch.jit.save(torch.jit.freeze(made), "frozen.pt")
    with pytest.raises(portackpt.UnsupportedError, match="is frozen"):
        portackpt.load("frozen.pt")


class Settings:
    def __init__(self):
        self.rate, self.mean, self.me = 0.1, torch.ones(2), self


class Table(dict):
    pass


class Ordered(collections.OrderedDict):
    pass


class Mode(enum.Enum):
    FAST = 1


class Marked(torch.Tensor):
    pass


@PROTOCOLS
def test_another_object_is_data(protocol):
    model = nn.Linear(2, 2)
    tree = {"model": model.state_dict(), "settings": Settings(), "table": Table(a=1)}
    path = saved({**tree, "mode": Mode.FAST}, protocol=protocol)
    found = portackpt.load(path, rebuild=False)
    assert found["settings"].pop("me") is found["settings"]
    assert_same(found["settings"], {"rate": 0.1, "mean": torch.ones(2)})
    assert found["table"] == {"a": 1}
    assert found["mode"] == {"function": f"{Mode.__module__}.Mode", "args": (1,)}
    assert_same(portackpt.load(path, select="model"), {"model": tree["model"]})
    report = portackpt.restore({"model": nn.Linear(2, 2)}, path)
    assert report.skipped == ["settings", "table", "mode"]
    assert portackpt.convert(path, "run.h5") == []
    with portackpt.open("run.h5") as converted:
        assert converted.info("settings").class_name == f"{Settings.__module__}.Settings"
        assert converted["settings/rate"] == 0.1


def test_a_trusted_class_is_rebuilt_as_from_a_checkpoint():
    tree = [Settings(), Table(a=1), Ordered(a=1), torch.ones(2).as_subclass(Marked)]
    with pytest.raises(portackpt.UntrustedError, match="rebuild=False"):
        portackpt.load(saved(tree))
    assert_same(portackpt.load("in.pt", trusted=[Settings, Table, Ordered, Marked]), tree)


Moments = collections.namedtuple("Moments", "count mean")


@PROTOCOLS
def test_a_named_tuple_keeps_its_items(protocol):
    path = saved(tree := {"adam": Moments(3, torch.randn(2))}, protocol=protocol)
    assert_same(portackpt.load(path, trusted=[Moments]), tree)
    portackpt.restore(target := {"adam": Moments(0, torch.zeros(2))}, path)
    assert_same(target, tree)


class Pair:
    def __init__(self, second):
        self.state = {"w": torch.zeros(2)}, second

    def __getstate__(self):
        return self.state

    def __setstate__(self, state):
        self.state = state


@pytest.mark.parametrize("second", [None, {"w": torch.ones(2)}])
def test_a_state_that_is_a_pair_is_not_taken_for_attributes_and_slots(second):
    assert_same(portackpt.load(saved(Pair(second)), trusted=[Pair]).state, Pair(second).state)
    assert "(__getstate__) are left out" in "".join(portackpt.convert("in.pt", "out.safetensors"))


def test_torchs_classes_need_no_more_trust_than_in_a_checkpoint():
    tree = [nn.ReLU, nn.Linear, torch.optim.AdamW, torch.optim.lr_scheduler.StepLR]
    assert portackpt.load(saved(tree)) == tree
    with pytest.raises(portackpt.UntrustedError, match=r"quantized\.modules\.linear\.Linear"):
        portackpt.load(saved([torch.ao.nn.quantized.Linear]))


def test_the_members_of_two_torch_files_are_never_mixed():
    with zipfile.ZipFile(saved(torch.ones(2))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["other/data/0"] = bytes(8)
    assert_same(portackpt.load(io.BytesIO(hostile.zipped(members))), torch.ones(2))
    members["other/data.pkl"] = members["in/data.pkl"]
    with pytest.raises(portackpt.FormatError, match="unpack it"):
        portackpt.load(io.BytesIO(hostile.zipped(members)))


def test_a_call_is_not_made_even_if_it_is_trusted():
    with pytest.raises(portackpt.UnsupportedError, match=r"mode: making it would call \S+Mode"):
        portackpt.load(saved({"mode": Mode.FAST}), trusted=[Mode])


def test_a_constant_that_is_used_often_is_not_mistaken_for_a_bomb():
    names, text = tuple(f"class {number}" for number in range(1000)), "x" * 100_000
    tree = {"names": [names] * 900, "texts": [text] * 900}
    assert portackpt.load(saved(tree)) == tree


@PROTOCOLS
@pytest.mark.parametrize("tree", [{"a": ...}, [np.ones(2)], collections.OrderedDict(a=1)])
def test_a_plain_pickle_is_known_in_every_protocol(tree, protocol):
    pathlib.Path("in.pkl").write_bytes(pickle.dumps(tree, protocol))
    assert_same(portackpt.load("in.pkl"), tree)
    assert portackpt.convert("in.pkl", "run.h5") == []
    pathlib.Path("in.pkl").write_bytes(pickle.dumps(tree, protocol) + bytes(9))
    assert "follows the pickle" in portackpt.convert("in.pkl", "run.h5")[0]
