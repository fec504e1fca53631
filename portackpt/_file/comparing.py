"""Checksums of datasets that are yet to be written, and comparisons of them with a file's."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import struct
from collections.abc import Generator, Iterator, Mapping, Sequence

import numpy as np

from .. import _core
from . import dtypes
from .node import Node
from .pieces import Piece, pieces
from .writer import Bytes, InMemory, Staged

PIECE_SIZE = 16 << 20  # a multiple of every block size
_SAMPLED_PIECE = 1 << 20
_BATCH = 256
_CHECKSUM = struct.Struct("<I")

Digests = dict[int | None, bytes]


def first_checksums(nodes: Sequence[Node], block_size: int) -> Iterator[tuple[Node, bytes]]:
    """Of each dataset's first block, as a file would store it."""
    near = [node for node in nodes if type(node.data) is InMemory]
    for batch in (near[start : start + _BATCH] for start in range(0, len(near), _BATCH)):
        sums = _core.crc32c([(node.data.address, min(node.nbytes, block_size)) for node in batch])
        yield from zip(batch, map(_CHECKSUM.pack, sums), strict=True)
    for node in (node for node in nodes if type(node.data) is not InMemory):
        with contextlib.closing(spans(node, block_size)) as parts:
            yield node, _CHECKSUM.pack(*_core.crc32c([next(parts)]))


def contents(node: Node) -> bytes:
    if type(node.data) is bytes:
        return node.data
    if type(node.data) is InMemory:
        return ctypes.string_at(node.data.address, node.nbytes)
    return b"".join(map(bytes, _pieces(node, PIECE_SIZE))) if node.nbytes else b""


def checksums(node: Node, block_size: int) -> bytes:
    sums = []
    for address, size in spans(node, PIECE_SIZE):
        starts = range(0, size, block_size)
        sums += _core.crc32c([(address + at, min(block_size, size - at)) for at in starts])
    return b"".join(map(_CHECKSUM.pack, sums))


def equal_among(
    base: _core.SealedFile, nodes: Mapping[int | None, Node], digests: Digests | None
) -> list[Node]:
    """Those whose bytes are those of the dataset with their id, if that passes its checksums."""
    if digests is None:
        return [nodes[each] for each in _compared(base, nodes)]
    own = {each: _digest(node) for each, node in nodes.items()}
    unknown = {each: node for each, node in nodes.items() if each not in digests}
    digests.update((each, own[each]) for each in _compared(base, unknown))
    return [node for each, node in nodes.items() if digests.get(each) == own[each]]


def _digest(node: Node) -> bytes:
    digest = hashlib.sha256()
    for address, size in spans(node, PIECE_SIZE):
        digest.update((ctypes.c_char * size).from_address(address))
    return digest.digest()


def _compared(base: _core.SealedFile, nodes: Mapping[int | None, Node]) -> list[int | None]:
    near = {each: node for each, node in nodes.items() if type(node.data) is InMemory}
    requests = [(each, 0, node.nbytes, node.data.address) for each, node in near.items()]
    differing: set[int | None] = set(base.differing(requests))
    for each in (each for each in nodes if each not in near):
        for number, (address, size) in enumerate(spans(nodes[each], PIECE_SIZE)):
            if base.differing([(each, number * PIECE_SIZE, size, address)]):
                differing.add(each)
                break
    return [each for each in nodes if each not in differing]


def spans(node: Node, size: int) -> Generator[tuple[int, int]]:
    """The address and length of each `size` bytes. They stay there until the next are asked for."""
    if type(node.data) is InMemory:
        for start in range(0, node.nbytes, size):
            yield node.data.address + start, min(size, node.nbytes - start)
        return
    room, used = np.empty(min(size, node.nbytes), np.uint8), 0
    for piece in _pieces(node, size):
        while len(piece):
            part, piece = piece[: len(room) - used], piece[len(room) - used :]
            room[used : used + len(part)] = part
            used = (used + len(part)) % len(room)
            if not used:
                yield room.ctypes.data, len(room)
    if used:
        yield room.ctypes.data, used


def samples(node: Node, size: int, count: int) -> Iterator[tuple[int, Bytes]]:
    """Up to `size` bytes from each of `count` places, with their starts. A stream gives none."""
    source, item = node.data, dtypes.item_size(node.dtype)
    starts = [(2 * n + 1) * node.nbytes // (2 * count) // size * size for n in range(count)]
    if type(source) is InMemory:
        for start in starts:
            raw = ctypes.string_at(source.address + start, min(size, node.nbytes - start))
            yield start, np.frombuffer(raw, np.uint8)
    elif type(source) is Staged:
        end = 0
        for piece in pieces(node.shape, item, _SAMPLED_PIECE):
            begin, end = end, end + piece.size
            for start in (start for start in starts if begin <= start < end):
                yield start, _copied(source, piece)[start - begin :][:size].copy()


def _copied(source: Staged, piece: Piece) -> Bytes:
    room = np.empty(piece.size, np.uint8)
    source.stager.copy([(room, piece.of(source.owner))])
    return room


def _pieces(node: Node, largest: int) -> Iterator[Bytes]:
    source = node.data
    if type(source) is Staged:
        for piece in pieces(node.shape, dtypes.item_size(node.dtype), largest):
            yield _copied(source, piece)
    else:
        for each in [source] if type(source) is memoryview else source.pieces():
            yield np.frombuffer(each, np.uint8)
