"""HDF5 datatypes as our dtypes, and a dataset's bytes in C order, a piece at a time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from h5py import h5d, h5r, h5s, h5t

from ..._core import DTYPES
from ..writer import Streamed
from . import refusals

_PIECE = 16 << 20
_LARGEST_PIECE = 256 << 20
# libhdf5 keeps some kilobytes for each chunk that one read touches.
_CHUNKS_IN_A_PIECE = 1 << 14
# By size, exponent bits, mantissa bits and bias. h5py would widen them.
_SHORT_FLOATS = {(2, 8, 7, 127): "bfloat16", (1, 5, 2, 15): "float8_e5m2"}
_COMPLEX32 = np.dtype([("r", "<f2"), ("i", "<f2")])


def dtype_of(datatype: Any, annotation: object) -> tuple[str, Any] | None:
    """Our name for a numeric datatype, and the datatype to read it as."""
    size = datatype.get_size()
    if datatype.get_class() == h5t.FLOAT:
        _, _, exponent, _, mantissa = datatype.get_fields()
        if name := _SHORT_FLOATS.get((size, exponent, mantissa, datatype.get_ebias())):
            little_endian = datatype.copy()
            little_endian.set_order(h5t.ORDER_LE)
            return name, little_endian
    try:
        dtype = datatype.dtype.newbyteorder("<")
    except (TypeError, ValueError):  # NumPy has nothing like it
        return None
    if dtype == _COMPLEX32:
        return "complex32", h5t.py_create(dtype)
    if annotation == "bfloat16" and datatype.get_class() == h5t.OPAQUE and size == 2:
        return "bfloat16", datatype.copy()  # as Keras writes it
    if dtype.name not in DTYPES:
        return None
    is_annotated = dtype.kind == "u" and annotation in DTYPES and DTYPES[annotation][0] == size
    return str(annotation) if is_annotated else dtype.name, h5t.py_create(np.dtype(dtype.str))


def offset_of(dataset: Any, read_as: Any, nbytes: int, file_size: int) -> int | None:
    """Where in the file its bytes lie, if they are there in one run and need no conversion."""
    offset = dataset.get_offset()  # only a contiguous dataset has one
    if not nbytes or offset is None or offset + nbytes > file_size:
        return None
    return (
        offset if dataset.get_storage_size() == nbytes and dataset.get_type() == read_as else None
    )


def streamed(file: Any, dataset: Any, read_as: Any, path: str) -> Streamed:
    """For a dataset that has yet to be read. It is not kept open, since that takes much memory."""
    reference = h5r.create(dataset, b".", h5r.OBJECT)
    return Streamed(functools.partial(_pieces, file, reference, read_as, path))


def _pieces(file: Any, reference: Any, read_as: Any, path: str) -> Iterator[np.ndarray[Any, Any]]:
    with refusals.reading(path):
        dataset = h5r.dereference(reference, file.id)
        shape, item_size = dataset.shape, read_as.get_size()
        if 0 in shape:
            return
        properties, space = dataset.get_create_plist(), dataset.get_space()
        chunk = properties.get_chunk() if properties.get_layout() == h5d.CHUNKED else None
        for start, count in _slabs(shape, chunk, item_size):
            if shape:
                space.select_hyperslab(start, count)
            # Zeros, since libhdf5 may leave alone what was never written.
            piece = np.zeros(count, f"V{item_size}")
            memory = h5s.create_simple(count) if shape else h5s.ALL
            dataset.read(memory, space, piece, mtype=read_as)
            yield piece


def _slabs(
    shape: tuple[int, ...], chunk: tuple[int, ...] | None, item_size: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The start and count of each piece. Where memory allows, no chunk is inflated twice."""
    if not shape:
        yield (), ()
        return
    size = _PIECE
    if chunk:
        layer = chunk[0] * math.prod(shape[1:]) * item_size
        most = _CHUNKS_IN_A_PIECE * math.prod(chunk) * item_size
        size = min(max(size, layer), _LARGEST_PIECE, most)
    elements = max(1, size // item_size)
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= elements)
    inner = shape[axis + 1 :]
    step = elements // math.prod(inner)
    if chunk and step > chunk[axis]:
        step -= step % chunk[axis]
    for outer in itertools.product(*map(range, shape[:axis])):
        for at in range(0, shape[axis], step):
            count = (*(1 for _ in outer), min(step, shape[axis] - at), *inner)
            yield (*outer, at, *(0 for _ in inner)), count
