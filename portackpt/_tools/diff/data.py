"""Compares datasets of one dtype and shape, whatever their size, in two fixed buffers."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from ..._errors import naming
from ..._file import dtypes
from ..._file.file import File
from ..._file.node import Node
from ..._storage.progress import Advance

# A multiple of every block size, so that no block is read twice.
PIECE = 16 << 20
# Elements at a time, so few that the arithmetic's arrays stay in the cache and off fresh pages.
_STRETCH = 1 << 13

Pair = tuple[Node, Node]
_Array = np.ndarray[Any, Any]
_Piece = tuple[Pair, int, int, int]  # then its start, its size and its place in the buffers


class Tally:
    """The size of the change to one dataset."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._differing = self._nans = 0
        self._largest: float | None = None

    def add(self, old: _Array, new: _Array) -> None:
        """Takes the bytes of whole elements."""
        item = dtypes.item_size(self._node.dtype)
        bits = np.dtype(f"u{item}" if item <= 8 else f"V{item}")
        old, new = old.view(bits), new.view(bits)
        for start in range(0, len(old), _STRETCH):
            first, second = old[start : start + _STRETCH], new[start : start + _STRETCH]
            differs = first != second
            if count := int(np.count_nonzero(differs)):
                self._differing += count
                self._measure(first[differs], second[differs])

    def _measure(self, old: _Array, new: _Array) -> None:
        dtype = dtypes.to_numpy(self._node.dtype)
        if dtype is None or dtype.kind == "b" or self._node.type in ("str", "bytes"):
            return
        old, new = old.view(dtype), new.view(dtype)
        if dtype.kind in "iu":
            # Floats would lose small changes to large integers. What wraps here is right unsigned.
            gaps = (np.maximum(old, new) - np.minimum(old, new)).view(f"u{dtype.itemsize}")
        else:
            with np.errstate(all="ignore"):
                wide = np.complex128 if dtype.kind == "c" else np.float64
                gaps = np.abs(old.astype(wide) - new.astype(wide))
            is_nan = np.isnan(gaps)
            self._nans += int(np.count_nonzero(is_nan))
            gaps = gaps[~is_nan]
        if len(gaps):
            self._largest = max(self._largest or 0, gaps.max().item())

    def __str__(self) -> str:
        unit = "bytes" if self._node.type in ("str", "bytes") else "elements"
        parts = [f"{self._differing:,} of {math.prod(self._node.shape):,} {unit} differ"]
        if self._largest == 0:
            parts.append("in the sign of zero")
        elif self._largest is not None:
            style = "," if isinstance(self._largest, int) else ".3g"
            parts.append(f"by at most {self._largest:{style}}")
        if self._nans:
            parts.append(f"{self._nans:,} with a NaN")
        return ", ".join(parts)


def compare(old: File, new: File, pairs: Collection[Pair], advance: Advance) -> dict[Pair, Tally]:
    """A tally for each pair that differs."""
    tallies: dict[Pair, Tally] = {}
    buffers = np.empty((2, PIECE), np.uint8)
    for batch in _batches(pairs):
        for side, file in enumerate((old, new)):
            address = buffers[side].ctypes.data
            with naming(file.name):
                file.read_into(
                    [(pair[side].id, start, size, address + at) for pair, start, size, at in batch]
                )
        for pair, _, size, at in batch:
            first, second = buffers[:, at : at + size]
            if not _are_equal(first, second):
                tallies.setdefault(pair, Tally(pair[0])).add(first, second)
        if advance:
            advance(sum(size for _, _, size, _ in batch))
    return tallies


def _are_equal(first: _Array, second: _Array) -> bool:
    word = np.uint8 if len(first) % 8 else np.uint64
    return not (first.view(word) != second.view(word)).any()


def _batches(pairs: Collection[Pair]) -> Iterator[list[_Piece]]:
    """Small datasets share a read, which matters where each request is slow."""
    batch: list[_Piece] = []
    used = 0
    for pair in pairs:
        for start in range(0, pair[0].nbytes, PIECE):
            size = min(PIECE, pair[0].nbytes - start)
            if used + size > PIECE:
                yield batch
                batch, used = [], 0
            batch.append((pair, start, size, used))
            used += size + -size % 64
    if batch:
        yield batch
