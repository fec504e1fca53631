"""NumPy's .npz and .npy. Arrays of numbers become tensors; others, such as text, stay arrays."""

from __future__ import annotations

import io
import math
from typing import Any

from numpy.lib import format as npy

from .._file import dtypes, strides
from .blobs import Blob, Part, cut_short, heads
from .described import Contents, Tensor, View
from .pickles.resolver import Resolver
from .pickles.unpickler import sizes

EXTENSION = ".npy"
SHORT_FLOATS = ("bfloat", "float8")

_LARGEST_HEADER = 10_240  # NumPy reads none that is larger
_HEADERS_AT_ONCE = 1000


def can_hold(dtype: str) -> bool:
    """Ask only of a dtype at hand: for one that NumPy lacks, this imports the slow ml_dtypes."""
    return not dtype.startswith(SHORT_FLOATS) and dtypes.to_numpy(dtype) is not None


def read(part: Part, resolver: Resolver) -> Contents:
    resolver.allow(len(part.members))
    members, tree = list(part.members.items()), {}
    for at in range(0, len(members), _HEADERS_AT_ONCE):
        some = dict(members[at : at + _HEADERS_AT_ONCE])
        for name, head in zip(some, heads(some.values(), _LARGEST_HEADER), strict=True):
            tree[name.removesuffix(EXTENSION)] = _array(some[name], io.BytesIO(head), resolver)
    return Contents(tree)


def read_npy(part: Part, resolver: Resolver) -> Contents:
    head = io.BytesIO(part.head(_LARGEST_HEADER))
    return Contents(_array(Blob(part, 0, part.size), head, resolver))


def _array(blob: Blob, head: io.BytesIO, resolver: Resolver) -> Any:
    # The third version is the second in UTF-8, which matters only to the names of fields.
    is_first = npy.read_magic(head) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    try:
        shape, is_fortran, dtype = read_header(head)
    except MemoryError:  # how Python's parser says that a text is nested too deeply
        raise cut_short(f"the header of {blob.name or 'the array'} is not valid") from None
    start, shape = head.tell(), sizes(shape)
    resolver.spend_parsing(blob, blob.size if dtype.hasobject else start)
    if dtype.hasobject:
        (file := io.BytesIO(blob.contents())).seek(start)
        found, end = resolver.unpickle(file), file.tell()
    else:
        end = start + math.prod(shape) * dtype.itemsize
    if end != blob.size:
        if isinstance(blob.home, Part) and not blob.member:
            blob.home.refuse_another_at(end)
        raise cut_short(f"the size of {blob.name or 'the array'} does not fit its shape")
    if dtype.hasobject:
        return found
    if not can_hold(dtype.name):
        resolver.allow(start)
        return npy.read_array(io.BytesIO(blob.contents()), allow_pickle=False)
    steps = strides.c_strides(shape[::-1])[::-1] if is_fortran and 0 not in shape else None
    return Tensor(View(blob, dtype.name, shape, start, steps, not dtype.isnative))
