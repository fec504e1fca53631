"""The coordinator's part of a save: the index, from what each rank reports."""

from __future__ import annotations

import os
import pickle
from collections import defaultdict
from typing import Any

import numpy as np
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult

from ... import _core
from ..._backends.torch import dtypes
from ..._engine.encode import Encoder, SavePhase
from ..._errors import MismatchError
from ..._file import atoms, names, paths
from ..._file.node import REQUIRED_FEATURES, Node
from .layout import FEATURE, PLANNER_DATA, TABLE, Point, Steps, name_of, steps_by_key
from .write_shard import Chunk, PickledValue


class IndexDraft:
    """`root` is ready to be written, and names the shards in `files`."""

    def __init__(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        self._values: dict[str, PickledValue] = {}
        self._chunks: defaultdict[str, list[Chunk]] = defaultdict(list)
        self.files: dict[str, int] = {}
        for result in (result for of_rank in results for result in of_rank):
            if isinstance(stored := result.storage_data, PickledValue):
                self._values[result.index.fqn] = stored
            else:
                self._chunks[result.index.fqn].append(stored)
                self.files.setdefault(stored.shard, len(self.files))
        self._boxes: dict[Any, Node] = {}
        self._shards: dict[tuple[int, ...], Node] = {}
        self._encoder, self._lists = Encoder(), list[Node]()
        self.root = Node({REQUIRED_FEATURES: FEATURE, "flattened": 1}, {})
        self._fill(metadata)

    def _fill(self, metadata: Metadata) -> None:
        encoder, entries = self._encoder, metadata.state_dict_metadata
        steps = steps_by_key(entries, metadata.planner_data)
        homes = []
        for key, way in steps.items():
            *above, name = spelled = list(map(name_of, way))
            homes.append(path := "/".join(spelled))
            group, entry = self._group(above, way[1:]), entries[key]
            if key in self._values:
                encoder.link(group, name, pickle.loads(self._values[key].pickled), path)
            elif isinstance(entry, TensorStorageMetadata):
                encoder.attach(group, name, self._tensor(key, entry))
            else:
                raise MismatchError(f"no rank has written {key}", "correct the planner")
        for group in self._lists:
            _fill_gaps(group)
        columns = {"files": self.files, "keys": map(names.escape, steps), "paths": homes}
        texts = {name: atoms.text("str", "\n".join(lines)) for name, lines in columns.items()}
        table = Node({"save_id": os.urandom(16).hex()}, texts)
        if type(metadata.planner_data) is not dict or metadata.planner_data != steps:
            home = paths.join(TABLE, PLANNER_DATA)
            encoder.link(table, PLANNER_DATA, metadata.planner_data, home)
        encoder.attach(self.root, TABLE, table)
        encoder.agenda.drop(SavePhase.OPTIMIZERS)  # their parameters have no paths here
        encoder.finish(self.root)

    def _group(self, way: list[str], following: Steps) -> Node:
        group: Any = self.root
        for name, step in zip(way, following, strict=True):
            if name not in group.children:
                is_list = isinstance(step, int)
                group.children[name] = Node({"type": "list"} if is_list else {}, {})
                self._lists += [group.children[name]] if is_list else []
            group = group.children[name]
        return group  # type: ignore[no-any-return]

    def _tensor(self, key: str, entry: TensorStorageMetadata) -> Node:
        chunks, shape = sorted(self._chunks[key]), tuple(entry.size)
        # A planner may have converted the tensor since it was planned.
        found = {c.dtype for c in chunks} or {dtypes.STORABLE[entry.properties.dtype]}
        if len(found) > 1:
            raise MismatchError(f"the ranks have {key} as {sorted(found)}", "give it one dtype")
        attrs = {"type": "sharded", "dtype": (dtype := found.pop()), "shape": shape}
        if entry.properties.requires_grad and dtypes.to_torch(dtype) == entry.properties.dtype:
            attrs["requires_grad"] = 1  # type: ignore[assignment]
        numbers = tuple(self.files[chunk.shard] for chunk in chunks)
        if numbers not in self._shards:
            self._shards[numbers] = _dataset(np.array(numbers, "<u4"))
        boxes = self._tiling(key, shape, tuple(chunk[:2] for chunk in chunks))
        return Node(attrs, {"boxes": boxes, "shards": self._shards[numbers]})

    def _tiling(self, key: str, shape: Point, boxes: tuple[tuple[Point, Point], ...]) -> Node:
        if (shape, boxes) not in self._boxes:
            array = np.array(boxes, "<i8").reshape(len(boxes), 2, len(shape))
            if flaw := _core.tiling_flaw(shape, boxes):
                raise MismatchError(
                    f"the ranks do not hold {key} {list(shape)} exactly once: {flaw}",
                    "save from every rank that has a part of it, in one process group",
                )
            self._boxes[shape, boxes] = _dataset(array)
        return self._boxes[shape, boxes]


def _dataset(array: np.ndarray[Any, Any]) -> Node:
    return atoms.dataset("ndarray", array.dtype.name, array.shape, array.tobytes())


def _fill_gaps(group: Node) -> None:
    """An empty dict in a list leaves no entry. As in torch, a None keeps the others in place."""
    children = group.children or {}
    count = 1 + max(int(name) for name, _ in group.items())
    none = atoms.ENCODERS[type(None)]
    group.children = {str(n): none(None) for n in range(count)} | children
