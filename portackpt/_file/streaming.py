"""Bytes in pieces of a fixed size, so that a file to convert may be larger than memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from .._errors import CorruptError
from .derived.arrays import Array
from .file import File
from .node import Node, datasets_under
from .writer import Bytes

PIECE_SIZE = 16 << 20
_JOINED = 1 << 20  # for a writer that copies a piece, which should still be in the cache then


def piece_size(file: File, node: Node) -> int:
    """Each piece of a transposed dataset takes a pass over all of the stored one."""
    return PIECE_SIZE if file.origin(node) == (node.id,) else 4 * PIECE_SIZE


def read_pieces(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        piece = file.read(min(size, PIECE_SIZE))
        if not piece:
            raise CorruptError("the file ends in the middle of a tensor", "use another copy")
        size -= len(piece)
        yield piece


def batches(
    file: File, nodes: Iterable[Node | memoryview], limit: float = math.inf
) -> Iterator[Bytes]:
    """Their bytes, joined. Small ones are read in one call, so that a URL gets few requests.

    A batch that is larger than `limit` is of one dataset. A memoryview is a value that a conversion
    has made, such as an optimizer's names.
    """
    pieces: list[tuple[int | None, int, int, int]] = []
    used = 0

    def read() -> Bytes:
        room = np.empty(used, np.uint8)
        address = room.ctypes.data
        file.read_into([(key, start, size, address + at) for key, start, size, at in pieces])
        return room

    for node in nodes:
        if isinstance(node, memoryview):
            if pieces:
                yield read()
                pieces, used = [], 0
            yield np.frombuffer(node, np.uint8)
            continue
        most = piece_size(file, node)
        for start in range(0, node.nbytes, most):
            size = min(most, node.nbytes - start)
            if pieces and used + size > min(most, limit):
                yield read()
                pieces, used = [], 0
            pieces.append((node.id, start, size, used))
            used += size
    if pieces:
        yield read()


class PieceReader:
    """Hands out a checkpoint's verified bytes, and knows which datasets nobody has asked for."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._unread = {node: None for node in datasets_under(file.root) if node.data is None}
        file.require(self._unread)
        self.nbytes = sum(node.nbytes for node in self._unread)

    def pieces(self, nodes: Sequence[Node]) -> Iterator[Bytes]:
        """Their bytes, joined."""
        for node in nodes:
            self._unread.pop(node, None)
        return batches(self._file, nodes, _JOINED)

    def derive(self, array: Array) -> Node:
        """Like `File.derive`, for a dataset that is going to be read in place of its sources."""
        for source in array.sources():
            self._unread.pop(source, None)
        return self._file.derive(array)

    def check_unread(self) -> None:
        """A damaged source is an error, even where the target has no room for the damaged part."""
        self._file.check(self._unread)
