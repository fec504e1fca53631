import argparse
import collections
import datetime as dt
import decimal
import fractions
import io
import math
import pathlib
import re
import struct
import types
import uuid
import zoneinfo

import h5py
import ml_dtypes
import numpy as np
import pytest
import torch
from support import forging
from support.trees import assert_same, round_trip

import portackpt

NAN_WITH_PAYLOAD = struct.unpack("<d", bytes.fromhex("efbeadde0000f8ff"))[0]
ZONE = dt.timezone(dt.timedelta(hours=-3, minutes=-30), "Newfoundland")

VALUES = {
    "constants": [None, ..., True, False],
    "int": [0, -1, 2**63 - 1, -(2**63), 2**63, -(2**63) - 1, 10**6000, -(10**100)],
    "float": [0.0, -0.0, 0.1, math.inf, -math.inf, math.nan, NAN_WITH_PAYLOAD, 5e-324],
    "complex": [1j, complex(-0.0, math.nan)],
    "str": ["", " ", "naïve 日本語 🙂", "a\0b", "end\0", "\0", "\ud800", "é" * 70_000],
    "bytes": [b"", b"\0", b"\xff\0", bytes(range(256)) * 300, bytearray(b"a\0"), bytearray()],
    "sequences": [[], (), [[], ()], (1, "a", None), [1, 1.0, True], list("abcdefghijkl")],
    "long_sequences": [
        list(range(100_000)),
        tuple(index / 7 for index in range(20)),
        [True, False] * 10,
        [1j] * 20,
        ["", "a", "日本"] * 10,
        [""] * 20,
        ["a\0"] * 20,
        ["\udc80"] * 20,
        ["a"] * 20 + ["b" * 5000],
        [*range(20), 2**64],
        [*range(20), True],
        [*range(20), 1.0],
        [None] * 20,
        [math.nan, -0.0] * 10,
    ],
    "sets": [set(), frozenset(), {1, "a", (2, 3), None}, frozenset({frozenset({1})}), {*range(40)}],
    "mappings": [
        {},
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.defaultdict(None, a=1),
        collections.Counter("abracadabra"),
    ],
    "deque": [
        collections.deque(),
        collections.deque([1, "a"], 5),
        collections.deque(range(20)),
        collections.deque(range(20), 20),
    ],
    "range_and_slice": [range(0), range(10**30, 0, -3), slice(None), slice(1, "a", 2.0)],
    "paths": [pathlib.Path("/a/b c"), pathlib.PurePosixPath("."), pathlib.PureWindowsPath("C:/a")],
    "namespaces": [argparse.Namespace(lr=0.1, tags=["a"]), types.SimpleNamespace(z=1, a=None)],
    "dates": [
        dt.datetime(2024, 2, 29, 23, 59, 59, 999_999, fold=1),
        dt.datetime(1, 1, 2, tzinfo=ZONE),
        dt.datetime(2024, 1, 1, tzinfo=dt.timezone.utc),
        dt.date.max,
        dt.time(1, 2, 3, 4, ZONE),
        dt.timedelta(days=-1, microseconds=1),
    ],
    "other_standard_types": [
        decimal.Decimal("-1.50"),
        fractions.Fraction(-1, 3),
        uuid.UUID(int=7),
        re.compile("a+", re.IGNORECASE),
    ],
    "torch": [
        torch.Size(),
        torch.Size([2, 3]),
        torch.Size([1] * 20),
        torch.bfloat16,
        torch.qint8,
        torch.device("cuda", 3),
        torch.device("cpu"),
        torch.sparse_coo,
        torch.channels_last,
        torch.per_channel_affine,
        torch.__version__,
    ],
    "numpy_numbers": [
        np.arange(6).astype(dtype).reshape(2, 3)
        for dtype in [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    ],
    "numpy_scalars": [
        np.float64(0.1),
        np.float32("nan"),
        np.bool_(True),
        np.uint64(2**64 - 1),
        np.complex64(1j),
        np.str_("a"),
        np.bytes_(b"a"),
        np.datetime64("2024-01-01"),
        np.timedelta64(3, "ms"),
        ml_dtypes.bfloat16(1.5),
    ],
    "numpy_shapes": [
        np.array(1.5),
        np.empty((0, 3)),
        np.arange(10_000.0),
        np.arange(10_000.0)[::-3],
        np.arange(10_000).reshape(100, 100).T,
        np.broadcast_to(np.float32(2), (50, 50)),
    ],
    "numpy_others": [
        np.array(["a", "日本"]),
        np.array([b"a", b""]),
        np.array([], "U3"),
        np.arange(3, dtype=">i4"),
        np.array(["2024-01-01"], "datetime64[s]"),
        np.array([(1, [2.0, 3.0])], [("a", "i2"), ("b", "f4", (2,))]),
        np.array([{"a": 1}, None, [1]], object),
        np.float32,
        np.dtype("float16"),
        np.dtype([("a", ">u2")]),
    ],
}


@pytest.mark.parametrize("kind", VALUES)
def test_values_keep_their_exact_type_and_need_no_trust(kind):
    assert_same(round_trip(VALUES[kind]), VALUES[kind])


@pytest.mark.parametrize(
    "root",
    [None, 3, "a", (), [1] * 20, range(3), np.ones(2), torch.ones(2), torch.float16],
    ids=repr,
)
def test_the_root_need_not_be_a_container(root):
    assert_same(round_trip(root), root)


def test_a_named_time_zone_comes_back():
    zone = zoneinfo.ZoneInfo("Europe/Oslo")
    assert round_trip(dt.datetime(2024, 7, 1, tzinfo=zone)).tzinfo is zone


def test_namespace_path_and_numpy_scalars_beside_the_weights_load_with_no_trusted():
    args = argparse.Namespace(data=pathlib.Path("/data"), best=np.float64(0.25))
    tree = {"model": torch.nn.Linear(2, 2).state_dict(), "args": args, "epoch": np.int64(3)}
    assert_same(round_trip(tree), tree)


def test_a_fortran_array_keeps_its_order_and_loaded_arrays_are_writable():
    arrays = [np.asfortranarray(np.eye(3)[:2]), np.ones(5000), np.array(["a"])]
    loaded = round_trip(arrays)
    assert [a.strides for a in loaded] == [a.strides for a in arrays]
    assert all(a.flags.writeable for a in loaded)


def test_h5py_reads_plain_values_as_native_datasets(file):
    tree = {"step": 3, "lr": 0.5, "done": True, "name": "é", "z": 1 + 2j, "loss": [0.25] * 100}
    portackpt.save({**tree, "nested": {"pair": (7, 8)}}, file)
    with h5py.File(file) as theirs:
        read = {name: theirs[name][()] for name in tree}
        assert theirs["loss"].shape == (100,)
        assert theirs["nested/pair/1"][()] == 8
    assert {**read, "name": read["name"].decode(), "loss": list(read["loss"])} == tree


def test_a_mutable_object_reached_twice_comes_back_as_one():
    shared = [
        [],
        [0] * 20,
        {},
        {1},
        collections.deque(),
        argparse.Namespace(),
        bytearray(b"a"),
        np.ones(2),
        np.ones(5000),
        np.array(["a"]),
        torch.ones(2),
    ]
    first, second = round_trip([shared, list(shared)])
    assert [one is other for one, other in zip(first, second, strict=True)] == [True] * len(shared)


def test_a_shared_container_is_a_hard_link(file):
    shared = {"a": 1}
    portackpt.save({"one": shared, "other": shared}, file)
    with h5py.File(file) as theirs:
        assert theirs["one"] == theirs["other"]


def test_equal_but_distinct_objects_stay_distinct():
    tree = [
        [],
        [],
        [0] * 20,
        [0] * 20,
        {},
        {},
        np.ones(2),
        np.ones(2),
        torch.ones(2),
        torch.ones(2),
    ]
    assert len(set(map(id, round_trip(tree)))) == len(tree)


def test_cycles_come_back_as_cycles():
    root = {"list": [], "space": argparse.Namespace()}
    pair = (root["list"], 1)
    root["list"] += [root, root["list"], pair]
    root["space"].me = root["space"]
    root["pair"] = pair
    loaded = round_trip(root)
    assert loaded["list"][0] is loaded
    assert loaded["list"][1] is loaded["pair"][0] is loaded["list"][2][0] is loaded["list"]
    assert loaded["space"].me is loaded["space"]


def test_a_cycle_that_starts_at_a_tuple_closes_on_that_tuple():
    root = ([],)
    root[0].append(root)
    loaded = round_trip(root)
    assert loaded[0][0] is loaded


def nested(depth):
    tree = 1
    for _ in range(depth):
        tree = [tree]
    return tree


def test_deep_nesting_comes_back():
    assert round_trip(nested(240)) == nested(240)


@pytest.mark.parametrize("depth", [251, 5000])
def test_nesting_past_the_limit_is_refused_before_anything_is_written(depth):
    file = io.BytesIO()
    with pytest.raises(portackpt.LimitError, match=r"<BytesIO>: .* nested .*; flatten"):
        portackpt.save(nested(depth), file)
    assert file.getvalue() == b""


needs_strings = pytest.mark.skipif(np.__version__ < "2", reason="StringDType came with NumPy 2")


@needs_strings
@pytest.mark.parametrize("is_missing", [False, True])
@pytest.mark.parametrize("missing", [None, math.nan, "n/a", "pandas.NA"])
def test_strings_keep_their_missing_value(missing, is_missing):
    missing = pytest.importorskip("pandas").NA if missing == "pandas.NA" else missing
    dtype = np.dtypes.StringDType(na_object=missing, coerce=is_missing)
    array = np.array(["a", missing if is_missing else "None"], dtype)
    for rebuild in True, False:
        loaded = round_trip(array, rebuild=rebuild)
        assert (loaded.dtype, repr(loaded)) == (dtype, repr(array))


@needs_strings
@pytest.mark.parametrize("missing", [None, math.nan])
def test_a_missing_string_is_read_from_a_file_that_does_not_name_the_missing_value(file, missing):
    array = np.array(["a", missing], np.dtypes.StringDType(na_object=missing))
    root = forging.nodes_of({"names": array})
    del root.at("names/dtype").children[".na_object"]
    forging.write(root, file)
    assert repr(portackpt.load(file)["names"]) == repr(array)


@needs_strings
def test_a_missing_value_of_another_kind_is_refused_by_save():
    array = np.array(["a"], np.dtypes.StringDType(na_object=object()))
    with pytest.raises(portackpt.UnsupportedError, match=r"names.* na_object .*use None"):
        round_trip({"names": array})
    assert round_trip(array.astype(np.dtypes.StringDType(na_object=None))).tolist() == ["a"]
