"""The datasets of an index that say where each chunk is."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ... import _core
from ..._errors import MismatchError
from .. import atoms
from ..node import Node
from ..share import Point

Box = tuple[Point, Point]


class Tables:
    """Tensors that are cut alike share their `boxes`, and those placed alike their `shards`."""

    def __init__(self) -> None:
        self._boxes: dict[tuple[Point, tuple[Box, ...]], Node] = {}
        self._shards: dict[tuple[int, ...], Node] = {}

    def boxes(self, path: str, shape: Point, boxes: tuple[Box, ...]) -> Node:
        if (shape, boxes) not in self._boxes:
            if flaw := _core.tiling_flaw(shape, boxes):
                raise MismatchError(
                    f"the ranks' shards of {path} {list(shape)} do not cover it exactly once: "
                    f"{flaw}",
                    "save from every rank that has a part of it, in one process group",
                )
            array = np.array(boxes, "<i8").reshape(len(boxes), 2, len(shape))
            self._boxes[shape, boxes] = _dataset(array)
        return self._boxes[shape, boxes]

    def shards(self, numbers: tuple[int, ...]) -> Node:
        if numbers not in self._shards:
            self._shards[numbers] = _dataset(np.array(numbers, "<u4"))
        return self._shards[numbers]


def table_of(columns: Mapping[str, Iterable[str]], sizes: Sequence[int] = ()) -> Node:
    """The group `.shards`."""
    texts = {name: atoms.text("str", "\n".join(lines)) for name, lines in columns.items()}
    if sizes:
        texts["sizes"] = _dataset(np.array(sizes, "<u8"))
    return Node({"save_id": os.urandom(16).hex()}, texts)


def _dataset(array: np.ndarray[Any, Any]) -> Node:
    return atoms.dataset("ndarray", array.dtype.name, array.shape, array.tobytes())
