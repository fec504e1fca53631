"""Writes varied files with torch, safetensors and NumPy, and compares what is read from each.

The judge is the library's own reader. portackpt must give the same, or refuse the file.

    PYTHONPATH=tests python -m support.other_formats --cases 5000
"""

import argparse
import collections
import datetime
import decimal
import gzip
import io
import pickle
import random
import sys
import traceback
import warnings
import zipfile

import numpy as np
import safetensors.torch
import torch
from torch import nn

import portackpt
from support import hostile
from support.trees import assert_same

_COMMON = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64"
_OLD_TORCH = f"{_COMMON} bfloat16 complex128".split()  # torch cannot read others in its old format
_SAFETENSORS = f"{_COMMON} uint16 uint64 bfloat16 float8_e4m3fn float8_e5m2".split()
_NEWER = [name for name in ("float8_e8m0fnu", "float4_e2m1fn_x2") if hasattr(torch, name)]
_TORCH = [*_SAFETENSORS, "complex128", "complex32", "bits8", *_NEWER]
_NUMPY = [
    *f"{_COMMON} uint32 complex128 >f4 >i8 >c8 >f2 U3 >U2 S4 V3 M8[s] m8[ns] longdouble".split(),
    [("a", "i2"), ("größe", ">f4", (2,))],
    [("名", "u1"), ("inner", [("b", "S2")])],
]
_NAMES = ["w", "a.b", "a", "a/b", "", ".", "..", ".order", "@1", "0", "1", "%41", "é\n", "x.npy"]
_VALUES = [
    *(None, True, -3, 2**70, -0.0, float("nan"), 1j, "", "text\0", b"\xff", bytearray(b"a"), ...),
    *(torch.Size([2, 3]), torch.bfloat16, torch.int4, torch.device("cuda", 1), torch.strided),
    *(torch.channels_last, range(3), slice(1, None), decimal.Decimal("1.50"), frozenset({1, "a"})),
    *(datetime.datetime(2020, 1, 2, fold=1), datetime.timedelta(-1), np.dtype(">f4")),
]


def _shape(draw):
    return draw.choices([0, 1, 2, 3, 5, 40], [1, 4, 6, 6, 4, 1], k=draw.randrange(4))


def _tensor(draw, dtypes):
    dtype, shape = getattr(torch, draw.choice(dtypes)), _shape(draw)
    raw = torch.tensor(list(draw.randbytes(997)), dtype=torch.uint8)
    size = torch.Size(shape).numel() * dtype.itemsize
    raw = raw.repeat(size // 997 + 1)[:size].clone()
    return (raw % 2 if dtype == torch.bool else raw).view(dtype).reshape(shape)


def _view(draw, base):
    views = [lambda t: t, torch.detach, lambda t: t.unsqueeze(0).expand(3, *t.shape)]
    if base.dim():
        views += [lambda t: t[1:], lambda t: t[..., ::2], lambda t: t.movedim(0, -1)]
        views += [lambda t: t.unfold(0, min(2, len(t)), 1)] if base.numel() else []
    if base.dtype in (torch.complex64, torch.complex128):
        views += [torch.conj, lambda t: t.conj().imag]
    return draw.choice(views)(base)


def _special(draw):
    values = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(draw.randrange(99)))
    (marked := values[0].clone()).unit = "volt"
    makers = [
        lambda: nn.Parameter(values, draw.random() < 0.5),
        lambda: values.requires_grad_(),
        lambda: marked,
        lambda: values.relu().to_sparse(draw.choice([1, 3])),
        lambda: torch.sparse_coo_tensor([[1, 1, 0]], values[0, :3], (2, 6)),
        lambda: draw.choice([torch.Tensor.to_sparse_csr, torch.Tensor.to_sparse_csc])(values[0]),
        lambda: values[0].to_sparse_bsr((2, 3)),
        lambda: torch.quantize_per_tensor(
            values, 0.1, 3, draw.choice([torch.quint8, torch.qint32])
        ),
        lambda: torch.quantize_per_tensor(values, 0.1, 3, torch.qint8)[1].t(),
        lambda: torch.quantize_per_channel(
            values, values[0, :, 0].abs(), torch.arange(4), 1, torch.qint8
        ),
        lambda: values[None].to(memory_format=torch.channels_last),
        lambda: nn.BatchNorm1d(2).state_dict(),
    ]
    return draw.choice(makers)()


def _array(draw):
    if draw.random() < 0.1:
        return np.array([{"a": 1}, None, "text", 2.5], object).reshape(
            2, 2, order=draw.choice("CF")
        )
    dtype, shape = np.dtype(draw.choice(_NUMPY)), _shape(draw)
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape) * draw.randrange(9) % 97
    array = np.zeros(shape, dtype)
    array[...] = numbers.astype("S3") if dtype.kind == "V" and not dtype.names else numbers
    return draw.choice([array, array.T, np.asfortranarray(array), np.atleast_1d(array)[::-2]])


def _tree(draw, dtypes, tensors, depth=0):
    """`tensors` gathers the dense ones, so that later leaves can be their views."""
    if depth > draw.randrange(4):
        if (choice := draw.random()) < 0.6:
            base = draw.choice(tensors) if tensors and choice < 0.25 else _tensor(draw, dtypes)
            tensors.append(_view(draw, base))
            return tensors[-1]
        plain = [_special, _array, _array, lambda draw: draw.choice(_VALUES)]
        return draw.choice(plain)(draw)
    items = [_tree(draw, dtypes, tensors, depth + 1) for _ in range(draw.randrange(5))]
    keys = draw.sample([*_NAMES, 0, -1, 2.5, None, (1, "a"), b"k"], len(items))
    if cls := draw.choice([dict, dict, collections.OrderedDict, collections.Counter, None, None]):
        return cls(dict(zip(keys, items, strict=True)))
    return draw.choice([list, tuple, collections.deque])(items)


def _by_torch(draw, file):
    is_zip, protocol = draw.random() < 0.6, draw.choice([1, 2, 2, 3, 4, 5])
    tree = _tree(draw, _TORCH if is_zip else _OLD_TORCH, [])
    torch.save(tree, file, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    return lambda file: torch.load(file, weights_only=False)


def _by_pickle(draw, file):
    pickle.dump([_array(draw), _special(draw), draw.choice(_VALUES)], file, draw.randrange(6))
    return pickle.load


def _by_safetensors(draw, file):
    names = draw.sample(_NAMES, draw.randrange(6))
    metadata = {draw.choice(_NAMES): draw.choice(_NAMES) for _ in range(draw.randrange(4))}
    tensors = {name: _tensor(draw, _SAFETENSORS) for name in names}
    file.write(safetensors.torch.save(tensors, metadata or None))
    return lambda file: safetensors.torch.load(file.read())


def _as_documented(array):
    """An array of numbers becomes a tensor, which has the machine's byte order."""
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        return array
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def _by_npy(draw, file):
    version = draw.choice([None, None, (2, 0), (3, 0)])
    np.lib.format.write_array(file, _array(draw), version)
    return lambda file: _as_documented(np.load(file, allow_pickle=True))


def _by_npz(draw, file):
    arrays = {name: _array(draw) for name in draw.sample(_NAMES, draw.randrange(5))}
    draw.choice([np.savez, np.savez_compressed])(file, **arrays)

    def read(file):
        with np.load(file, allow_pickle=True) as archive:
            return {name: _as_documented(archive[f"{name}.npy"]) for name in archive}

    return read


WRITERS = [_by_torch, _by_torch, _by_torch, _by_pickle, _by_safetensors, _by_npy, _by_npz]
_PACKERS = [gzip.compress, lambda raw: hostile.zipped({"f": raw}, zipfile.ZIP_DEFLATED)]


def run_case(number):
    """How it ended. It raises an error if portackpt gives anything else than the library."""
    draw, file = random.Random(number), io.BytesIO()
    write = WRITERS[number % len(WRITERS)]
    try:
        read = write(draw, file)
        expected = read(io.BytesIO(raw := file.getvalue()))
    except Exception as error:
        return f"the library failed: {str(error)[:40]}"
    try:
        found = portackpt.load(io.BytesIO(draw.choice([bytes] * 6 + _PACKERS)(raw)))
    except (portackpt.UnsupportedError, portackpt.UntrustedError) as refusal:
        return f"refused: {refusal.problem.partition(' at ')[0][-70:]}"
    if write is _by_safetensors:  # its reader has no fixed order
        found, expected = (dict(sorted(each.items())) for each in (found, expected))
    assert_same(found, expected, strides=write in (_by_torch, _by_pickle))
    return "the same"


def sweep(numbers):
    """How many cases ended in each way, and the traceback of each that failed."""
    ends, failures = collections.Counter(), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for number in numbers:
            try:
                ends[run_case(number)] += 1
            except Exception:
                failures[number] = traceback.format_exc(-1)[-400:]
    return ends, failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, default=5000, help="1 replays the first alone")
    options = parser.parse_args()
    ends, failures = sweep(range(options.first, options.first + options.cases))
    for number, details in failures.items():
        print(f"case {number}: {details.splitlines()[-1]}")
    print(dict(ends), len(failures), "failures")
    sys.exit(bool(failures))
