"""No conversion may wrap an integer or make a finite value infinite."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from .._errors import MismatchError
from .._file import paths, ranges
from .._file.file import File
from .._file.node import Node

can_overflow = functools.cache(ranges.can_overflow)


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
            read.add(node)
            if (value := ranges.beyond(file, node, dtype)) is not None:
                raise MismatchError(
                    f"{paths.shown(path)} is {node.dtype} in the file and holds {value}, which "
                    f"{dtype} cannot hold",
                    remedy,
                )
    return read
