"""Reads datasets of any size through one fixed buffer for each file, and decodes their numbers."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..._errors import naming
from ..._file import dtypes
from ..._file.file import File
from ..._file.node import Node
from ..._storage.progress import Advance

# A multiple of every block size, so that no block is read twice.
PIECE = 16 << 20
# Bytes at a time, so few that the arithmetic's arrays stay in the cache. No element is cut.
STRETCH = 1 << 17

Datasets = tuple[Node, ...]  # one of each file
_Piece = tuple[Datasets, int, int, int]  # then its start, its size and its place in the buffers
Array = np.ndarray[Any, Any]
Decoder = Callable[[Array], Array]  # takes the bytes of whole elements

_HALVES = {"complex32": "float16", "bcomplex32": "bfloat16"}


def stretches(
    files: Sequence[File], sizes: Mapping[Datasets, int], advance: Advance
) -> Iterator[tuple[Datasets, int, Array]]:
    """The first `sizes` bytes of each, in order: a start, and a row of bytes for each file.

    Later reads overwrite the rows.
    """
    # Once it has freed a block this large, glibc stops handing smaller ones back to the system.
    # Otherwise the arithmetic gets fresh pages for each stretch, which doubles its time.
    np.empty(PIECE // 2, np.uint8)
    buffers = np.empty((len(files), PIECE), np.uint8)
    for batch in _batches(sizes):
        for side, file in enumerate(files):
            address = buffers[side].ctypes.data
            with naming(file.name):
                file.read_into(
                    [(each[side].id, start, size, address + at) for each, start, size, at in batch]
                )
        for each, start, size, at in batch:
            piece = buffers[:, at : at + size]
            for offset in range(0, size, STRETCH):
                yield each, start + offset, piece[:, offset : offset + STRETCH]
        if advance:
            advance(sum(size for _, _, size, _ in batch))


def _batches(sizes: Mapping[Datasets, int]) -> Iterator[list[_Piece]]:
    """Small datasets share a read, which matters where each request is slow."""
    batch: list[_Piece] = []
    used = 0
    for each, total in sizes.items():
        for start in range(0, total, PIECE):
            size = min(PIECE, total - start)
            if used + size > PIECE:
                yield batch
                batch, used = [], 0
            batch.append((each, start, size, used))
            used += size + -size % 64
    if batch:
        yield batch


@functools.cache
def decoder(dtype: str) -> Decoder | None:
    """None if the bits stand for no number. A packed element gives several."""
    if narrow := re.fullmatch(r"(u?int)([1-7])", dtype):
        unused = 8 - int(narrow[2])
        return lambda raw: raw.view(f"{narrow[1]}8") << unused >> unused
    if dtype == "float4_e2m1fn_x2" and (single := decoder("float4_e2m1fn")):
        return lambda raw: single(unpacked(raw, 2))
    if dtype in _HALVES and (half := decoder(_HALVES[dtype])):
        return lambda raw: half(raw).astype(np.float32).view(np.complex64)
    known = dtypes.to_numpy(dtype)
    if known is None:
        return None
    if known.type.__module__ == "numpy":
        return lambda raw: raw.view(known)
    if known.itemsize == 1:  # a table is several times faster than ml_dtypes' cast
        return np.arange(256, dtype=np.uint8).view(known).astype(np.float32).take
    return lambda raw: raw.view(known).astype(np.float32)


def unpacked(raw: Array, per_byte: int) -> Array:
    """A byte for each element. The first lies in the lowest bits."""
    bits = 8 // per_byte
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.ravel(raw[:, None] >> shifts & (1 << bits) - 1)


def widened(numbers: Array) -> Array:
    """As float64 or complex128, unless they are wider."""
    return numbers.astype(np.promote_types(numbers.dtype, np.float64), copy=False)
