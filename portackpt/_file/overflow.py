"""No conversion may wrap an integer or make a finite value infinite."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from .dtype_ranges import can_overflow, refuse_values
from .file import File
from .node import Node

PIECE_SIZE = 4 << 20


class Conversion(NamedTuple):
    """A dataset, or a sparse tensor, whose values end up in another dtype."""

    node: Node
    dtype: str
    path: str


def refuse_overflow(
    file: File, conversions: Iterable[Conversion], remedy: str = "give the target the saved dtype"
) -> set[Node]:
    """Returns the datasets that it had to read, which verifies them."""
    read = set()
    for node, dtype, path in {each[:2]: each for each in conversions}.values():
        node = (node.get("values") or node) if node.type == "sparse" else node
        if node.children is None and can_overflow(node.dtype, dtype):
            import numpy as np

            read.add(node)
            room = np.empty(PIECE_SIZE, np.uint8)
            for start in range(0, node.nbytes, PIECE_SIZE):
                piece = room[: node.nbytes - start]
                file.read_into([(node.id, start, piece.size, piece.ctypes.data)], keep_cached=True)
                refuse_values(piece, node.dtype, dtype, path, remedy)
    return read
