"""A reader that needs only h5py and spec/format.md. It lists a file as spec/vectors/README.md says.

It leaves the headers to libhdf5, so it never gives the verdicts invalid and limit.
"""

import re
import struct

import h5py
import numpy as np
from spec.spec_reader import crc32c, lookup3

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_NAMED_DTYPES = re.compile(
    r"bfloat16|bcomplex32|float8_(e5m2|e4m3fn|e4m3fnuz|e5m2fnuz|e8m0fnu)|float4_e2m1fn_x2"
    r"|float4_e2m1fn|float6_(e2m3fn|e3m2fn)|float8_(e3m4|e4m3|e4m3b11fnuz)"
    r"|u?int[1-7]|bits(1x8|2x4|4x2|8|16)"
)


class Refused(Exception):
    """Its argument is the verdict."""


def _refuse_if(finding, verdict):
    if finding:
        raise Refused(verdict)


def _is_sound(part, size, start, checksum=crc32c):
    stored = int.from_bytes(part[-4:], "little")
    return len(part) == size and part.startswith(start) and stored == checksum(part[:-4])


def _check_ends(file):
    mark, seal = _is_sound(file[48:64], 16, b"PORTCKPT"), _is_sound(file[-40:], 40, b"PORTSEAL")
    superblock = _is_sound(file[:48], 48, SIGNATURE, lookup3)
    _refuse_if(mark and file[56:60] != b"\1\0\0\0", "unsupported")
    _refuse_if(0 < len(file) < 64 and SIGNATURE.startswith(file[:8]), "damaged")
    is_hdf5 = any(file.startswith(SIGNATURE, at) for at in [0, *(512 << n for n in range(54))])
    _refuse_if(not mark and not (superblock and seal), "unsealed" if is_hdf5 else "other")
    _refuse_if(not mark or not superblock, "damaged")
    [end] = struct.unpack_from("<Q", file, 28)
    _refuse_if(len(file) == end, "unsealed")
    _refuse_if(len(file) != end + 40 or not seal, "damaged")
    metadata, crc = struct.unpack_from("<8xQ16xI", file, end)
    _refuse_if(crc32c(file[metadata:end]) != crc, "damaged")


def _plain(value):
    if isinstance(value, bytes):
        return value.decode()
    return tuple(value.tolist()) if isinstance(value, np.ndarray) else int(value)


def _bytes_of(dataset, table):
    stored = dataset.id.get_type()
    array = np.empty(dataset.shape, f"V{stored.get_size()}")
    if array.size:
        try:
            dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, array, mtype=stored)
        except OSError as error:  # a stream that does not inflate
            raise Refused("damaged") from error
    data, size = array.tobytes(), int(table.attrs["block_size"])
    if "first_block" in dataset.attrs:
        for block, at in enumerate(range(0, len(data), size), int(dataset.attrs["first_block"])):
            _refuse_if(crc32c(data[at : at + size]) != table[block], "damaged")
    return data


def _take_dtype(dataset, attrs):
    if name := attrs.pop("dtype", None):
        if _NAMED_DTYPES.fullmatch(name):
            return name
        attrs["type"] = f"dtype {name}"
    stored = dataset.id.get_type()
    if stored.get_class() == h5py.h5t.COMPOUND:  # NumPy has no complex32
        return f"complex{8 * stored.get_size()}"
    return "string" if dataset.dtype.kind == "S" else dataset.dtype.name


def _names_in(group):
    items = sorted((name for name in group if name[0] != "."), key=str.encode)
    if ".order" in group:
        items = group[".order"][()].decode().split("/")
    elif set(items) == set(numbers := [str(i) for i in range(len(items))]):
        items = numbers
    return items + sorted(set(group) - {*items, ".order", ".checksums"}, key=str.encode)


def line(path, attrs, dtype=None, shape=(), data=b""):
    shown = {k: list(v) if isinstance(v, tuple) else v for k, v in attrs.items()}
    if shown.get("required_features"):
        del shown["required_features"]
    pairs = [f'{k}="{v}"' if isinstance(v, str) else f"{k}={v}" for k, v in sorted(shown.items())]
    described = f"{dtype}{list(shape)}" if dtype else "group"
    return "\t".join([f"/{path}", described, " ".join(pairs), data.hex()]).rstrip("\t") + "\n"


def _lines(node, path, table, seen):
    if seen.setdefault(node.id, path) != path:
        yield f"/{path}\t= /{seen[node.id]}\n"
        return
    attrs = {name: _plain(value) for name, value in node.attrs.items()}
    if isinstance(node, h5py.Dataset):
        dtype, shape = _take_dtype(node, attrs), attrs.pop("shape", node.shape)
        attrs.pop("first_block", None)
        yield line(path, attrs, dtype, shape, _bytes_of(node, table))
        return
    yield line(path, attrs)
    for name in _names_in(node):
        yield from _lines(node[name], f"{path}/{name}".lstrip("/"), table, seen)


def listing(path):
    _check_ends(path.read_bytes())
    with h5py.File(path, "r") as file:
        features = set(file.attrs.get("required_features", b"").split())
        _refuse_if(features - {b"compression"}, "unsupported")
        return "".join(_lines(file["/"], "", file[".checksums"], {}))
