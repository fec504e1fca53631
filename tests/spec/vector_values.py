"""What the valid vectors of values and tensors hold. Like the files, these never change."""

import argparse
import collections
import datetime as dt
import decimal
import fractions
import functools
import pathlib
import re
import types
import uuid
import zoneinfo

import numpy as np
import torch

from spec import vector_classes as own


def scalars():
    numbers = [True, -(2**63), -(2**80), -0.0, float("inf"), 1 + 2j]
    return {"numbers": numbers, "nothing": [None, ...], "text": ["", "größe", "a\0b", "\udc80"]}


def bare_value():
    return b"\0bytes" * 700


def keys():
    names = ["z", "a/b", "", ".", "@1", "5%", "\n\udc80", "1", "fc.weight", "ключ"]
    return dict.fromkeys([*names, 2, -3, None, True, False, (1, "a"), 2.5, 2**70, "k" * 4097], 0)


def packed():
    return [[True] * 16, list(range(20)), (0.5,) * 16, [1j] * 16, {*"abcdefghijklmno", "", "pq"}]


def containers():
    state = collections.OrderedDict(b=1, a=2)
    state._metadata = {"": {"version": 1}}
    return {
        "mappings": [state, collections.Counter("aab"), collections.defaultdict(list, a=[]), {}],
        "sequences": [(), torch.Size([2]), collections.deque([1], 4), {2, 1}, frozenset("a")],
        "numbered": {str(i): None for i in range(11)},
    }


def times():
    zone = dt.timezone(dt.timedelta(hours=-3), "west")
    moment = dt.datetime(2020, 2, 29, 1, 2, 3, 4, zoneinfo.ZoneInfo("UTC"), fold=1)
    return [dt.date(2020, 2, 29), dt.time(1, 2, tzinfo=zone), moment]


def records():
    return {
        "steps": [range(1, 9, 2), slice(None, 2)],
        "paths": [pathlib.Path("a/b"), pathlib.PurePosixPath("/a"), pathlib.PureWindowsPath("C:/")],
        "numbers": [decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5)],
        "others": [bytearray(b"ab"), re.compile("a+", re.I)],
        "namespaces": [argparse.Namespace(rate=0.5), types.SimpleNamespace(a=1)],
        "torch": [torch.device("cpu"), torch.float16, torch.strided, torch.channels_last],
    }


def arrays():
    return {
        "numbers": [np.asfortranarray(np.arange(6, dtype="i2").reshape(2, 3)), np.float32(0.1)],
        "others": [np.array(["a", "bc"]), np.array([None, 1]), np.datetime64("2020-02-29")],
        "dtype": np.dtype([("a", ">i4"), ("b", "f4", (2,))]),
    }


def objects():
    length = own.Metres(1.5)
    length.note = "rough"
    settings = own.Settings(0.5)
    return {
        "containers": [own.Point(1, 2), own.Options(a=1)],
        "objects": [settings, own.Pickled(3), own.Interval(1, 2), own.Colour.RED, length],
        "callables": [settings.doubled, functools.partial(torch.nn.functional.elu, alpha=2.0)],
    }


def dense():
    marked = torch.arange(2.0).as_subclass(own.Marked)
    marked.unit = "m"
    return {
        "scalar": torch.tensor(1.5, requires_grad=True),
        "empty": torch.zeros(2, 0),
        "parameter": torch.nn.Parameter(torch.arange(3.0)),
        "transposed": torch.arange(6).view(2, 3).T,
        "expanded": torch.arange(2.0).expand(3, 2),
        "33 dimensions": torch.arange(2.0).view([1] * 32 + [2]),
        "subclass": marked,
    }


def ties():
    base, shared, loop = torch.arange(10.0), [1], []
    loop.append(loop)
    tensors = {"a": base, "same": base, "twin": base.detach(), "view": base[4:6]}
    return {**tensors, "lists": [shared, shared], "loop": loop}


def sparse():
    values = torch.arange(4.0).view(2, 2)
    repeated = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), check_invariants=True)
    blocked = [values.to_sparse_bsr((1, 2)), values.to_sparse_bsc((2, 1))]
    return [repeated, values.to_sparse(), values.to_sparse_csr(), values.to_sparse_csc(), *blocked]


def quantized():
    values = torch.arange(6.0).view(2, 3) / 2
    kinds = torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4
    scales, zeros = torch.tensor([0.5, 0.25], dtype=torch.float64), torch.tensor([0, 1])
    by_channel = torch.quantize_per_channel(values, scales, zeros, 0, torch.qint8)
    return [by_channel, *(torch.quantize_per_tensor(values, 0.5, 1, kind) for kind in kinds)]


def tensor_of(dtype):
    raw = torch.arange(16) % (2 if dtype == "bool" else 251)
    return raw.to(torch.uint8).view(getattr(torch, dtype))


TREES = [scalars, bare_value, keys, packed, containers, times, records, arrays, objects]
TREES += [dense, ties, sparse, quantized]
