"""Reads datasets of any size through one fixed buffer for each file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..._errors import naming
from ..._file.file import File
from ..._file.node import Node
from ..._storage.progress import Advance
from .elements import Array

# A multiple of every block size, so that no block is read twice.
PIECE = 16 << 20
# Bytes at a time, so few that the arithmetic's arrays stay in the cache. No element is cut.
STRETCH = 1 << 17

Datasets = tuple[Node, ...]  # one of each file
_Piece = tuple[Datasets, int, int, int]  # then its start, its size and its place in the buffers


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
