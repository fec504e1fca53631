"""A file of another format as a tree, whose data is fetched a piece at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..._api.save import encode
from ..._file import names
from ..._file.node import Node
from ..._file.writer import Streamed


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
