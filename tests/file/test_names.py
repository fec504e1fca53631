import datetime
import math

import h5py
import numpy as np
import torch
from support.trees import assert_same, round_trip

import portackpt

AWKWARD = ["", ".", "..", "/", "a/b", "a", "%", "%2F", "@1", "@None", "@=x", "\0", "\ud800", "\n"]
RESERVED = [".order", ".object", ".keys", ".value", ".metadata", ".tensors", ".checksums"]


def test_keys_with_a_slash_and_their_prefix_both_come_back():
    tree = {"a/b": torch.ones(2), "a": {"b": torch.zeros(2)}}
    assert_same(round_trip(tree), tree)


def test_keys_inserted_in_reverse_alphabetical_order_keep_it():
    assert list(round_trip(dict.fromkeys("zyxcba", 0))) == list("zyxcba")


def test_any_text_is_a_key():
    keys = [*AWKWARD, *RESERVED, "日本", "x" * 4096, "x" * 4097, "/" * 5000, "é" * 3000]
    tree = {key: index for index, key in enumerate(keys)}
    assert_same(round_trip(tree), tree)


def test_a_key_keeps_its_type():
    keys = [
        *(1, "1", b"1", -1, 2**63, -(2**63), 10**5000, 1.5, 1j, None, "None", (1,), ("1",), ()),
        *(frozenset({1, 2}), range(2), torch.float32, torch.device("cpu"), datetime.date.min),
        *(np.int64(7), math.nan, float("nan")),
    ]
    tree = [{key: index for index, key in enumerate(keys)}, {True: 0, 0: 1}, {1.0: 0, False: 1}]
    assert_same(round_trip(tree), tree)


def test_a_tensor_that_is_a_key_is_the_tensor_elsewhere_in_the_tree():
    one, other = torch.ones(2), torch.zeros(2)
    loaded = round_trip({"by_tensor": {one: "one", other: "other"}, "tensors": [other, one]})
    assert [loaded["by_tensor"][tensor] for tensor in loaded["tensors"]] == ["other", "one"]


def test_ordinary_names_stay_as_they_are(file):
    names = ["weight", "layer.0.bias", "with space", "日本", "a-b_c", "0", "a@b"]
    portackpt.save(dict.fromkeys(names, 1), file)
    with h5py.File(file) as theirs:
        assert {name for name in theirs if not name.startswith(".")} == set(names)


def test_a_wide_dict_keeps_its_order():
    tree = {f"layer{index * 7919 % 3000}": index for index in range(3000)}
    assert list(round_trip(tree).items()) == list(tree.items())
