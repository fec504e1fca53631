"""Writes a checkpoint whose data is fetched from its source a piece at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from .._errors import CorruptError
from .._format import names
from .._format.node import Node
from .._format.progress import Progress, tracking
from .._format.streams import name_of
from .._save.api import core_writer, encode
from .._tensors import writing

PIECE_SIZE = 16 << 20


class Streamed(NamedTuple):
    """A node's data, as buffers that hold its bytes in order."""

    pieces: Callable[[], Iterator[Any]]


class Contents(NamedTuple):
    """What a file of another format holds. The values of a dict at the top may be nodes."""

    tree: Any
    metadata: dict[str, Any]

    def root(self) -> Node:
        entries = self.tree if isinstance(self.tree, dict) else {}
        if not any(isinstance(value, Node) for value in entries.values()):
            return encode(self.tree, self.metadata, ())
        others = copy.copy(entries)  # with a state dict's module versions
        others.update({key: None for key, value in entries.items() if isinstance(value, Node)})
        root = encode(others, self.metadata, ())
        children: Any = root.children
        for name, value in zip(names.names_of(list(entries)), entries.values(), strict=True):
            if isinstance(value, Node):
                children[name] = value
        return root


def streamed_tensor(
    dtype: str, shape: tuple[int, ...], nbytes: int, pieces: Callable[[], Iterator[Any]]
) -> Node:
    return Node({"device": "cpu"}, None, dtype, shape, nbytes, Streamed(pieces))


def read_pieces(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        piece = file.read(min(size, PIECE_SIZE))
        if not piece:
            raise CorruptError("the file ends in the middle of a tensor; use another copy")
        size -= len(piece)
        yield piece


def seal(root: Node, destination: str, progress: Progress, *, durable: bool = True) -> None:
    with core_writer(destination, durable) as writer:
        awaited = writer.add(root, True)
        label = f"Writing {name_of(destination)}" if durable else "Reading"
        with tracking(progress, label, sum(node.nbytes for node in awaited)) as advance:
            for node in awaited:
                if not isinstance(node.data, Streamed):
                    writing.drain(writer, [node], advance)
                    continue
                for piece in node.data.pieces():
                    array = np.frombuffer(piece, np.uint8)
                    writer.write([(array.ctypes.data, array.nbytes)], advance)
