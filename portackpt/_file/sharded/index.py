"""Reads and checks an index. What passes can be trusted to describe whole tensors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ... import _core
from ..._errors import FormatError, LimitError, UnsupportedError
from .. import atoms, dtypes, names
from ..node import REQUIRED_FEATURES, Node, malformed
from .directory import INDEX, SHARD_NAME
from .tiling import Point, Tiling

FEATURE = "shards"
TABLE = ".shards"
PLANNER_DATA = "planner_data"

_MOST_CHUNKS = 2**28
_MOST_BYTES = 2**56


class Tensor(NamedTuple):
    key: str  # torch.distributed.checkpoint's name for it, escaped
    node: Node
    tiling: Tiling
    shards: np.ndarray[Any, Any]  # for each chunk, the number of its shard


def chunk_name(key: str, start: Point) -> str:
    """What a chunk is called in its shard."""
    return f"{key}@{','.join(map(str, start))}"


class Index:
    """Turns each `sharded` node into the dataset that it stands for, and hides the table."""

    def __init__(self, nodes: list[Node], raw: Callable[[Node], bytes]) -> None:
        root, self._raw = nodes[-1], raw
        if root.attrs.get(REQUIRED_FEATURES) != FEATURE:
            raise FormatError(
                f"its {INDEX} is a checkpoint of its own, not an index of shards; pass that file"
            )
        table = root.get(TABLE)
        if table is None or root.type != "dict":
            raise malformed(INDEX, f"it is not a dict with a table {TABLE}")
        self.table = table
        self.files = self._lines("files")
        if not all(map(SHARD_NAME.fullmatch, self.files)):
            raise malformed(f"{TABLE}/files", "it lists something that is not a shard's name")
        keys, paths = self._lines("keys"), self._lines("paths")
        if len(keys) != len(paths):
            raise malformed(TABLE, "it has not as many keys as paths")
        for column in (self.files, keys, paths):
            if len(set(column)) != len(column):
                raise malformed(TABLE, "it lists a file, a key or a path twice")
        self._tilings: dict[tuple[Node, Point], Tiling] = {}
        self._shards: dict[Node, np.ndarray[Any, Any]] = {}
        self._chunk_count = 0
        self.tensors: dict[int | None, Tensor] = {}  # by the node's id
        self.paths = {names.unescape(key): path for key, path in zip(keys, paths, strict=True)}
        for key, path in zip(keys, paths, strict=True):
            node = root.at(path) if path and "/." not in f"/{path}" else None
            if node is None or node.id in self.tensors:
                raise malformed(TABLE, f"it lists the path {path!r}, which has no node of its own")
            if node.type == "sharded":
                self.tensors[node.id] = self._tensor(key, node, path)
        if any(node.type == "sharded" for node in nodes):
            raise malformed(TABLE, "it leaves out a sharded tensor")
        root.attrs = {k: v for k, v in root.attrs.items() if k != REQUIRED_FEATURES}
        root.children = {k: v for k, v in (root.children or {}).items() if k != TABLE}

    def _lines(self, name: str) -> list[str]:
        node, path = self.table.get(name), f"{TABLE}/{name}"
        if node is None or node.children is not None or node.type != "str":
            raise malformed(path, "it is not a text")
        try:
            text = atoms.read_text(node, self._raw(node))
        except UnicodeDecodeError:
            raise malformed(path, "its text is not UTF-8") from None
        return text.split("\n") if text else []

    def _tensor(self, key: str, node: Node, path: str) -> Tensor:
        dtype, shape = node.attrs.get("dtype"), node.attrs.get("shape")
        boxes, shards = node.get("boxes"), node.get("shards")
        if type(dtype) is not str or type(shape) is not tuple or min(shape, default=0) < 0:
            raise malformed(path, "it lacks a dtype or a shape")
        if dtype not in _core.DTYPES:
            raise UnsupportedError(f"{path} has the unknown dtype {dtype!r}; upgrade portackpt")
        item = dtypes.item_size(dtype)
        if len(shape) > _core.MAX_RANK or item * math.prod(n or 1 for n in shape) > _MOST_BYTES:
            raise LimitError(f"{path} is larger than the format allows; use another checkpoint")
        if (
            boxes is None
            or shards is None
            or not self.tensors.keys().isdisjoint((boxes.id, shards.id))
            or (shards.dtype, len(shards.shape)) != ("uint32", 1)
            or (boxes.dtype, boxes.shape) != ("int64", (*shards.shape, 2, len(shape)))
        ):
            raise malformed(path, "it has not one box and one shard for each chunk")
        self._chunk_count += shards.shape[0]
        if self._chunk_count > _MOST_CHUNKS:
            raise LimitError(f"there are more than {_MOST_CHUNKS} chunks; use another checkpoint")
        tensor = Tensor(key, node, self._tiling(boxes, shape, path), self._numbers(shards, path))
        node.attrs = {name: node.attrs[name] for name in ("requires_grad",) if name in node.attrs}
        node.children, node.dtype, node.shape = None, dtype, shape
        node.nbytes = item * math.prod(shape)
        return tensor

    def _tiling(self, boxes: Node, shape: Point, path: str) -> Tiling:
        if (boxes, shape) not in self._tilings:
            tiling = Tiling(np.frombuffer(self._raw(boxes), "<i8").reshape(boxes.shape))
            if flaw := tiling.flaw(shape):
                raise malformed(path, flaw)
            self._tilings[boxes, shape] = tiling
        return self._tilings[boxes, shape]

    def _numbers(self, shards: Node, path: str) -> np.ndarray[Any, Any]:
        if shards not in self._shards:
            numbers = self._shards[shards] = np.frombuffer(self._raw(shards), "<u4")
            if (numbers >= len(self.files)).any():
                raise malformed(path, "a chunk lies in a shard that is not listed")
        return self._shards[shards]

    def bytes_by_file(self) -> dict[str, float]:
        """How much data each shard has to hold. Floats, since a stranger's sum may overflow."""
        weights: Counter[tuple[Tiling, int]] = Counter()
        numbers = {id(each): each for each in self._shards.values()}
        for tensor in self.tensors.values():
            weights[tensor.tiling, id(tensor.shards)] += dtypes.item_size(tensor.node.dtype)
        totals = np.zeros(len(self.files))
        for (tiling, shards), weight in weights.items():
            volumes = tiling.boxes[:, 1].prod(axis=1, dtype=np.float64)
            np.add.at(totals, numbers[shards], weight * volumes)
        return dict(zip(self.files, totals.tolist(), strict=True))
