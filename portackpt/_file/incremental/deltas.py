"""Finds the elements in which datasets differ from a base's: spec/incremental.md, "A delta"."""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from ... import _core
from .. import atoms, comparing, dtypes
from ..node import Node
from ..streaming import read_pieces
from ..writer import Streamed

PIECE_SIZE = 8 << 20  # a multiple of every segment's size
HELD_IN_MEMORY = 16 << 20  # of the positions, and of the values
_LARGEST_SHARE = 0.75  # of a dataset's size; beyond that, compressing all of it does as well
_HEADERS = 600  # in bytes
_SAMPLE_SIZE = 16 << 10
_SAMPLED_FROM = 1 << 20
_ROW = struct.Struct("<3Q")

_Range = tuple[Node, int, int]  # a dataset of the base, a start and a size


def can_change_into(old: Node, new: Node) -> bool:
    return (old.dtype, len(old.shape), old.shape[1:]) == (new.dtype, len(new.shape), new.shape[1:])


def find(
    base: _core.SealedFile, old_of: Mapping[Node, Node], least: float, stack: contextlib.ExitStack
) -> dict[Node, dict[str, Node]]:
    """The children of each delta that is worth having, unless all together save less than `least`.

    They can be written until `stack` closes.
    """
    reader = _core.Reader(base)
    hopeless = _changed_throughout(reader, _changed_throughout(reader, old_of, 1), 4)
    old_of = {new: old for new, old in old_of.items() if new not in hopeless}
    spare = sum(node.nbytes for node in old_of) - least
    ranges = (
        (old, start, min(PIECE_SIZE, new.nbytes - start))
        for new, old in old_of.items()
        for start in range(0, new.nbytes, PIECE_SIZE)
    )
    stored, found = _read(reader, ranges), {}
    spool = functools.partial(tempfile.SpooledTemporaryFile, HELD_IN_MEMORY)
    positions, values = stack.enter_context(spool()), stack.enter_context(spool())
    for node in old_of:
        if spare < 0:
            break
        if children := _delta(node, stored, positions, values):
            found[node] = children
        spare -= size_of(children) if children else node.nbytes
    return found if spare >= 0 else {}


def size_of(children: Mapping[str, Node]) -> int:
    return sum(each.nbytes for each in children.values())


def _changed_throughout(
    reader: _core.Reader, old_of: Mapping[Node, Node], count: int
) -> dict[Node, Node]:
    """Samples spare a pass over what changes at every step, such as an optimizer's moments."""
    sampled, hopeful = set(), set()
    samples, again = itertools.tee(
        (node, start, sample)
        for node in old_of
        if node.nbytes >= _SAMPLED_FROM
        for start, sample in comparing.samples(node, _SAMPLE_SIZE, count)
    )
    stored = _read(reader, ((old_of[node], start, sample.size) for node, start, sample in again))
    for (node, _, sample), before in zip(samples, stored, strict=True):
        sampled.add(node)
        now, item = (sample.ctypes.data, sample.size), dtypes.item_size(node.dtype)
        changes = _core.find_changes(*(before or (0, 0)), *now, item)
        if sum(map(len, itertools.chain(*changes))) < _LARGEST_SHARE * sample.size:
            hopeful.add(node)
    return {new: old for new, old in old_of.items() if new in sampled and new not in hopeful}


def _delta(
    node: Node, stored: Iterator[tuple[int, int] | None], positions: IO[bytes], values: IO[bytes]
) -> dict[str, Node] | None:
    """It takes one range from `stored` for each piece of the dataset."""
    item, starts = dtypes.item_size(node.dtype), (positions.tell(), values.tell())
    table, segment, sizes = bytearray(), 0, (0, 0)
    is_worth_it = True
    for now, before in zip(comparing.spans(node, PIECE_SIZE), stored, strict=False):
        if before is None or not is_worth_it:
            is_worth_it = False
            continue
        for where, what in _core.find_changes(*before, *now, item):
            if what:
                sizes = sizes[0] + positions.write(where), sizes[1] + values.write(what)
                table += _ROW.pack(segment, *sizes)
            segment += 1
        is_worth_it = sum(sizes) + len(table) + _HEADERS < _LARGEST_SHARE * node.nbytes
    if not is_worth_it:
        positions.seek(starts[0])
        values.seek(starts[1])
        return None
    return {
        ".segments": Node(
            {}, None, "uint64", (len(table) // _ROW.size, 3), len(table), bytes(table)
        ),
        ".positions": _dataset("uint8", positions, starts[0], sizes[0]),
        ".values": _dataset(node.dtype, values, starts[1], sizes[1]),
    }


def _dataset(dtype: str, spool: IO[bytes], start: int, size: int) -> Node:
    data: Any = Streamed(functools.partial(_pieces, spool, start, size))
    if size <= atoms.LARGEST_INLINE:
        data = b"".join(data.pieces())
    return Node({}, None, dtype, (size // dtypes.item_size(dtype),), size, data)


def _pieces(spool: IO[bytes], start: int, size: int) -> Iterator[bytes]:
    spool.seek(start)
    return read_pieces(spool, size)


def _read(reader: _core.Reader, ranges: Iterable[_Range]) -> Iterator[tuple[int, int] | None]:
    """The address and size of what the base has of each range, or None if that is damaged.

    Several are read at once, so that a URL gets few requests.
    """
    room = np.empty(2 * PIECE_SIZE, np.uint8)
    address, ranges = room.ctypes.data, iter(ranges)
    while True:
        requests, used = [], 0
        for node, start, size in ranges:
            start, end = min(start, node.nbytes), min(start + size, node.nbytes)
            requests.append((node.id, start, end - start, address + used))
            if (used := used + size) >= PIECE_SIZE:
                break
        if not requests:
            return
        damaged = set[int | None](reader.read_into(requests, True, None, None))
        for dataset, _, size, at in requests:
            yield None if dataset in damaged else (at, size)
