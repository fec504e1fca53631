"""Writes a checkpoint whose data is fetched from its source a piece at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from ..._api.save import encode
from ..._errors import CorruptError
from ..._file import names
from ..._file.node import Node
from ..._file.writer import Streamed, write_tree
from ..._storage.progress import Progress
from ..._storage.streams import name_of

PIECE_SIZE = 16 << 20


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
    label = f"Writing {name_of(destination)}" if durable else "Reading"
    write_tree(root, destination, durable, progress, label)
