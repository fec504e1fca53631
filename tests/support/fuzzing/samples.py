"""Small trees that use every type between them. Each is also the target of a `restore`."""

import argparse
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import functools
import pathlib
import random
import re
import types
import typing
import uuid
import zoneinfo

import numpy as np
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler, swa_utils

import portackpt
from support import subclasses


class Mode(enum.Enum):
    FAST = 1


class Point(typing.NamedTuple):
    x: int
    y: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Options:
    width: int
    mode: Mode


class Tagged(torch.Tensor):
    pass


class Words:
    def __init__(self, text):
        self.text = text


class Sampler:
    def __init__(self):
        self.state = {"position": 5, "order": torch.arange(3), "seen": [torch.ones(1)]}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Average(Sampler):
    def __init__(self):
        self.state = nn.BatchNorm1d(2).state_dict()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.where, self.sizes = nn.Linear(2, 2), torch.device("cpu"), (1, 2)
        self.hidden = (torch.ones(2), {"a": torch.ones(1)})
        self.register_buffer("cache", torch.ones(2), persistent=False)

    def get_extra_state(self):
        return {"calls": 1}

    def set_extra_state(self, state):
        pass


portackpt.register(Words, lambda words: {"text": words.text}, lambda state: Words(state["text"]))
TRUSTED = [Mode, Point, Options, Tagged, Words, Sampler, Average, Net]
TRUSTED += [subclasses.Scaled, subclasses.Layout]


def scalars():
    values = [None, ..., True, 1, 2**70, 0.5, 1j, "a", "\0", b"b", "long" * 1100, torch.float32]
    packed = [list(range(16)), ("a",) * 16, [1j] * 16, set(range(16)), [0.5] * 600]
    return {"values": values, "packed": packed, "device": torch.device("cpu")}


def columns():
    seen = [np.full(2, n) for n in range(257)]
    rows = [{"n": n, "pair": (seen[n], seen[n + 1] if n % 9 else None)} for n in range(256)]
    return {"rows": rows, "best": rows[3], "tensors": [(n, torch.ones(1)) for n in range(256)]}


def containers():
    cycle = [collections.deque([1], 2), {1, (2, 3)}, frozenset("a"), torch.Size([1])]
    cycle.append((cycle,))
    keys = {1: 1, None: 2, (1, (2,)): torch.ones(1), 0.5: 3, "a/b": 4, "": 5}
    factory = collections.defaultdict(functools.partial(collections.deque, maxlen=2), a=[])
    return {"cycle": cycle, "keys": keys, "more": [factory, collections.Counter("ab"), keys]}


def records():
    zone = dt.timezone(dt.timedelta(hours=1), "one")
    return [
        *(range(3), slice(1, None), bytearray(b"a"), dt.date(2020, 1, 2), uuid.UUID(int=1)),
        *(pathlib.Path("a"), pathlib.PureWindowsPath("a"), dt.datetime(2020, 1, 2, tzinfo=zone)),
        *(dt.time(1, tzinfo=zoneinfo.ZoneInfo("UTC")), decimal.Decimal("1.5"), re.compile("a+")),
        *(fractions.Fraction(1, 3), argparse.Namespace(a=1), types.SimpleNamespace(a=1)),
    ]


def arrays():
    fields = np.dtype([("a", "<i2", (2,)), ("b", "U1")])
    numeric = [np.ones((2, 3), order="F"), np.float32(1), np.zeros(600), np.zeros((0, 2))]
    return [*numeric, fields, np.zeros(2, fields), np.array([None, "a"]), np.str_("a"), np.int8]


def generators():
    numpy = [np.random.Generator(np.random.Philox(1)), np.random.RandomState(1)]
    return [torch.Generator(), random.Random(1), *numpy, np.random.default_rng(1), portackpt.RNG()]


def dense():
    base = torch.arange(24.0)
    noted = nn.Parameter(torch.ones(2))
    noted.note = [1]
    return {
        "views": [base, base.detach(), base[2:8].view(2, 3).t(), base[4:].view(torch.int16)],
        "others": [torch.ones(3).expand(2, 3), torch.ones(()), torch.ones(0, 2), noted, noted],
        "dtypes": [
            torch.ones(5, dtype=each) for each in (torch.bool, torch.bfloat16, torch.cfloat)
        ],
    }


def sparse():
    eye = torch.eye(4)
    blocked = [eye.to_sparse_bsr((2, 2)), eye.to_sparse_bsc((2, 2))]
    return [eye.to_sparse(), eye.to_sparse(1), eye.to_sparse_csr(), eye.to_sparse_csc(), *blocked]


def quantized():
    values, scales, points = torch.ones(2, 3), torch.ones(2), torch.zeros(2, dtype=torch.long)
    return [
        *(torch.quantize_per_tensor(values, 0.5, 1, d) for d in (torch.qint8, torch.quint4x2)),
        torch.quantize_per_channel(values, scales, points, 0, torch.quint8),
        torch.quantize_per_channel(values, scales, points.float(), 0, torch.quint8),
    ]


def objects():
    values = [Options(1, Mode.FAST), Point(1, torch.ones(1)), Words("a"), torch.__version__]
    others = {"keyed": {Options(2, Mode.FAST): 1}, "tagged": torch.ones(2).as_subclass(Tagged)}
    return {"values": values, "sampler": Sampler(), "average": Average(), "net": Net(), **others}


def _trained(model, make):
    optimizer = make(model.parameters())

    def loss():
        value = sum(parameter.square().sum() for parameter in model.parameters())
        value.backward()
        return value

    optimizer.step(loss)
    return {"model": model, "optimizer": optimizer}


def training():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    run = _trained(model, optim.Adam)
    return {**run, "scheduler": lr_scheduler.StepLR(run["optimizer"], 1), "step": 1}


def schedules():
    run = _trained(nn.Linear(1, 1), functools.partial(optim.SGD, momentum=0.9))
    parts = [lr_scheduler.CyclicLR(run["optimizer"], 0.1, 1), swa_utils.SWALR(run["optimizer"], 1)]
    chained = lr_scheduler.ChainedScheduler(parts)
    return {**run, "scheduler": chained, "scaler": torch.amp.GradScaler("cpu")}


def state_dicts():
    return {name: each.state_dict() for name, each in training().items() if name != "step"}


def lone_optimizers():
    named = optim.Adagrad(nn.Linear(1, 1).named_parameters())
    return [
        named,
        *(_trained(nn.Linear(1, 1), each)["optimizer"] for each in (optim.LBFGS, optim.ASGD)),
    ]


def hooks():
    changes = (nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.weight_norm)
    pruned = prune.identity(prune.l1_unstructured(nn.Linear(2, 2), "weight", 1), "weight")
    return nn.Sequential(*(change(nn.Linear(2, 2)) for change in changes), pruned, nn.LazyLinear(2))


def layers():
    table = nn.ParameterDict({"a": torch.ones(1)})
    others = [nn.ParameterList([torch.ones(1)]), parametrizations.orthogonal(nn.Linear(2, 2))]
    return nn.ModuleList([nn.GRU(2, 2), table, nn.Conv1d(1, 1, 1), *others])


def restore_only():
    layer = nn.Linear(1, 1)
    layer.activation = lambda x: x
    optimizer = optim.SGD(layer.parameters())
    return [layer, optimizer, lr_scheduler.LambdaLR(optimizer, lambda step: 1)]


def made_of_tensors():
    return [subclasses.model(0, nested=True), subclasses.scaled(1)]


def lone_tensor():
    return torch.ones(2, 3).t()


SAMPLES = [
    *(scalars, containers, records, arrays, generators, dense, sparse, quantized, objects),
    *(training, schedules, state_dicts, lone_optimizers, hooks, layers, restore_only, lone_tensor),
    *(made_of_tensors, columns),
]
