"""Bytes in pieces of a fixed size, so that a file to convert may be larger than memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO

import numpy as np

from .._errors import CorruptError
from .derived.arrays import Array
from .file import File
from .node import Node, datasets_under
from .writer import Bytes

PIECE_SIZE = 16 << 20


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


class PieceReader:
    """Hands out a checkpoint's verified bytes, and knows which datasets nobody has asked for."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._unread = {node: None for node in datasets_under(file.root) if node.data is None}
        file.require(self._unread)
        self.nbytes = sum(node.nbytes for node in self._unread)

    def pieces(self, node: Node) -> Iterator[Bytes]:
        self._unread.pop(node, None)
        most = piece_size(self._file, node)
        for start in range(0, node.nbytes, most):
            piece = np.empty(min(most, node.nbytes - start), np.uint8)
            self._file.read_into([(node.id, start, piece.size, piece.ctypes.data)])
            yield piece

    def derive(self, array: Array) -> Node:
        """Like `File.derive`, for a dataset that is going to be read in place of its sources."""
        for source in array.sources():
            self._unread.pop(source, None)
        return self._file.derive(array)

    def check_unread(self) -> None:
        """A damaged source is an error, even where the target has no room for the damaged part."""
        self._file.check(self._unread)
