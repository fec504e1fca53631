"""Edits torch, safetensors and NumPy files: their pickles by the opcode, and all by the byte."""

import argparse
import collections
import datetime
import gzip
import io
import json
import pathlib
import pickle
import pickletools
import random
import struct
import sys
import zipfile

import numpy as np
import safetensors.torch
import torch
from torch import nn

import portackpt
from support import hostile, subclasses

from . import checks
from .campaign import Campaign
from .samples import Point

_NUMBERS = [0, 1, 2, 3, -1, 255, 2**16, 2**31, 2**40, 2**63, -(2**63), 2**70]
_VALUES = [
    *_NUMBERS,
    None,
    True,
    0.5,
    "",
    "cpu",
    "O",
    "\0",
    "\ud800",
    b"\1" * 8,
    (),
    [],
    {},
    (1, 1),
]
_NAMES = """
    os.system builtins.eval builtins.getattr builtins.bytearray builtins.range
    copyreg._reconstructor
    copyreg.__newobj__ collections.deque collections.Counter datetime.datetime decimal.Decimal
    fractions.Fraction re._compile uuid.UUID numpy.dtype numpy._core.multiarray.scalar torch.Size
    torch.device torch.bfloat16 torch.QUInt4x2Storage torch.ComplexDoubleStorage
    torch.nn.parameter.Parameter torch.storage._load_from_bytes torch.nn.Linear
    torch._utils._rebuild_tensor_v3 torch._utils._rebuild_device_tensor_from_numpy
    torch._utils._rebuild_wrapper_subclass torch._utils._rebuild_meta_tensor_no_storage
    jax._src.array._reconstruct_array flax.core.frozen_dict.FrozenDict joblib.numpy_pickle.Wrapper
""".split()  # noqa: SIM905
_OPCODES = [bytes([code]) for code in b"()]}N2R0tbaselQ\x81\x85\x86\x8f\x90\x91"]


class _AsJax:
    """It pickles as JAX's arrays do. JAX itself does not survive the fuzzer's forks."""

    def __reduce__(self):
        return _reconstruct_array, (*np.ones(2, "f4").__reduce__(), {"weak_type": True})


def _reconstruct_array():
    """It is renamed in the pickle."""


def model():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))


def target():
    net = model()
    optimizer, wrapped = torch.optim.Adam(net.parameters()), subclasses.model(0, nested=True)
    return {"model": net, "optimizer": optimizer, "wrapped": wrapped}


def _trees():
    run, base, marked = target(), torch.randn(3, 4), torch.ones(2)
    run["model"](torch.randn(3, 2)).sum().backward()
    run["optimizer"].step()
    marked.note = base
    yield {key: each.state_dict() for key, each in run.items()}
    yield {"model": model(), "args": argparse.Namespace(at=pathlib.Path("a"), f=print)}
    yield {
        "optimizer": run["optimizer"],
        "scheduler": torch.optim.lr_scheduler.LambdaLR(run["optimizer"], abs),
        "others": (torch.Generator(), np.random.default_rng(0), torch.amp.GradScaler("cpu")),
    }
    yield [base, base.t(), base[1], marked, nn.Parameter(base), base.to(torch.cfloat).conj()]
    yield {
        "sparse": (base.to_sparse(), base.to_sparse_csr()),
        "tensor": torch.quantize_per_tensor(base, 0.1, 2, torch.qint8),
        "channel": torch.quantize_per_channel(base, base[0].abs(), base[0].long(), 1, torch.qint8),
    }
    yield {"model": {key: each.numpy() for key, each in model().state_dict().items()}}
    yield {"model": model().to("meta").state_dict(), "optimizer": base.t().to("meta")}
    yield {"wrapped": subclasses.model(1, nested=True), "point": Point(1, base)}
    yield {
        "arrays": (np.ones((2, 2), order="F"), np.zeros(1, "i2,U2"), np.array([{}, 1], object)),
        np.int64(3): collections.defaultdict(list, a={1, 2}, b=collections.deque([b"x"])),
        (1, 2): (datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), range(3), 1j),
    }


def _written(write, *args, **options):
    write(*args, file := io.BytesIO(), **options)
    return file.getvalue()


def samples():
    found = []
    for tree in _trees():
        found += [_written(torch.save, tree, pickle_protocol=protocol) for protocol in (2, 5)]
        found.append(_written(torch.save, tree, _use_new_zipfile_serialization=False))
    arrays = {"a": np.ones((2, 3), ">f4", order="F"), "b": np.array(["x"]), "c": np.array([{}])}
    with torch.serialization.skip_data():
        found.append(_written(torch.save, model().state_dict()))
    own_name = f"{__name__}\n".encode()
    found.append(pickle.dumps([_AsJax()], 2).replace(own_name, b"jax._src.array\n"))
    found += [_written(lambda file, array=array: np.save(file, array)) for array in arrays.values()]
    return [
        *found,
        found[0] + found[2],
        *(gzip.compress(each, mtime=0) for each in (found[0], found[2], found[-1])),
        hostile.zipped({"model.pt": found[5]}, zipfile.ZIP_DEFLATED),
        hostile.first_torch_file().rstrip(b"\0") + bytes(512),
        pickle.dumps({"w": torch.ones(2), "n": np.arange(3)}, 5),
        _written(torch.jit.save, torch.jit.trace(model(), torch.ones(2, 2))),
        safetensors.torch.save(
            {f"model.{k}": v for k, v in model().state_dict().items()}, {"a": "b"}
        ),
        _written(lambda file: np.savez(file, **arrays)),
        _written(lambda file: np.savez_compressed(file, **arrays)),
    ]


def _split(raw):
    """The opcodes of the pickles that it starts with, and then the rest."""
    file, starts = io.BytesIO(raw), []
    while raw[file.tell() :].startswith(b"\x80") and len(starts) < 10_000:
        try:
            starts += [start for _, _, start in pickletools.genops(file)]
        except ValueError:
            break
    ends = [*starts[1:], file.tell()]
    pieces = [raw[start:end] for start, end in zip(starts, ends, strict=False)]
    return [each for each in pieces if each[:1] != pickle.FRAME], raw[file.tell() :]


def _edit_bytes(raw, draw):
    at, size = draw.randrange(len(raw) + 1), draw.choice([1, 1, 2, 4, 8])
    number = (draw.choice(_NUMBERS) % 256**size).to_bytes(size, "little")
    new = draw.choice([number, draw.randbytes(size), b"", str(draw.choice(_NUMBERS)).encode()])
    return raw[:at] + new + (b"" if draw.random() < 0.05 else raw[at + size :])


def _edit_pickle(raw, draw):
    opcodes, rest = _split(raw)
    at = draw.randrange(len(opcodes))
    alike = [each for each in opcodes if each[0] == opcodes[at][0]]
    # Most edits keep the stack as it was, or nearly every file would fail in the unpickler.
    if opcodes[at][:1] == pickle.GLOBAL and draw.random() < 0.7:
        opcodes[at] = "c{}\n{}\n".format(*draw.choice(_NAMES).rsplit(".", 1)).encode()
    elif draw.random() < 0.3:
        opcodes[at] = draw.choice(alike)
    elif draw.random() < 0.8:
        earlier = b"h%c" % draw.randrange(40)
        other = draw.choice([earlier, hostile.opcodes(draw.choice(_VALUES))])
        opcodes.insert(at, pickle.POP + other)
    else:
        opcodes[at : at + draw.randrange(3)] = draw.choices(_OPCODES, k=draw.randrange(3))
    return b"".join(opcodes) + rest


def _edit_header(raw, draw):
    end = 8 + struct.unpack_from("<Q", raw)[0]
    header = json.loads(raw[8:end])
    entry = header[draw.choice(list(header))]
    values = [each for each in _VALUES if type(each) is not bytes]
    values += ["F4", "BOOL", "C64", draw.choices(_NUMBERS, k=draw.randrange(4))]
    entry[draw.choice([*entry, "model.0.bias"])] = draw.choice(values)
    return hostile.safetensors_file(header, raw[end:])


def _edit_member(raw, draw):
    """With a sound checksum, so that the edit reaches what parses it."""
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        if any(member.file_size and not member.CRC for member in archive.infolist()):
            return _edit_bytes(raw, draw)  # it was written under skip_data
        members = {name: archive.read(name) for name in archive.namelist()}
    weights = [30 if name.endswith("data.pkl") else 1 for name in members]
    [name] = draw.choices(list(members), weights)
    members[name] = edited(members[name], draw)
    return hostile.zipped(members, draw.choice([zipfile.ZIP_STORED] * 3 + [zipfile.ZIP_DEFLATED]))


def _edit_gzipped(raw, draw):
    return gzip.compress(edited(gzip.decompress(raw), draw), mtime=0)


_EDITS = {
    b"PK": _edit_member,
    b"\x1f\x8b": _edit_gzipped,
    **dict.fromkeys((b"\x80\2", b"\x80\5"), _edit_pickle),
}


def edited(raw, draw):
    if draw.random() < 0.15:
        return _edit_bytes(raw, draw)
    return _EDITS.get(raw[:2], _edit_header if raw[8:9] == b"{" else _edit_bytes)(raw, draw)


class FormatCampaign(Campaign):
    def prepare(self, packages):
        sys.modules["jax"] = None  # so its arrays are read as if it were not installed
        self._corpus = samples()
        for raw in self._corpus:
            self._exercise(raw, random.Random(0))

    def _write(self, raw):
        self._file.write_bytes(raw)

    def _exercise(self, raw, draw):
        self._write(raw)
        found = checks.exercise(self._file, target, draw, self._watch, self._check)
        try:
            portackpt.convert(self._file, "memory://case.h5")
        except portackpt.Error:
            return found
        portackpt.verify("memory://case.h5")
        return found + 1

    def run_case(self, number):
        draw = random.Random(number)
        raw = edited(draw.choice(self._corpus), draw)
        self._counts[1] += 1
        self._counts[2] += self._exercise(raw, draw)
