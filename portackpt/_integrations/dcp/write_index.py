"""The coordinator's part of a save: the index, from what each rank reports."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult

from ..._backends.torch import dtypes
from ..._engine.encode import Encoder, SavePhase
from ..._errors import MismatchError
from ..._file import atoms, names, paths
from ..._file.flattened import MARK, Steps, steps_by_key
from ..._file.node import REQUIRED_FEATURES, Node
from ..._file.sharded.directory import FEATURE, TABLE
from ..._file.sharded.tables import Tables, table_of
from .layout import PLANNER_DATA, name_of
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
        self._tables = Tables()
        self._encoder, self._lists = Encoder(), list[Node]()
        self.root = Node({REQUIRED_FEATURES: FEATURE, MARK: 1}, {})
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
                encoder.link(group, name, self._values[key].value(), path)
            elif isinstance(entry, TensorStorageMetadata):
                encoder.attach(group, name, self._tensor(key, entry))
            else:
                raise MismatchError(f"no rank has written {key}", "correct the planner")
        for group in self._lists:
            _fill_gaps(group)
        table = table_of({"files": self.files, "keys": map(names.escape, steps), "paths": homes})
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
            raise MismatchError(
                f"the ranks have {key} in the different dtypes {sorted(found)}", "give it one dtype"
            )
        attrs = {"type": "sharded", "dtype": (dtype := found.pop()), "shape": shape}
        if entry.properties.requires_grad and dtypes.to_torch(dtype) == entry.properties.dtype:
            attrs["requires_grad"] = 1  # type: ignore[assignment]
        shards = self._tables.shards(tuple(self.files[chunk.shard] for chunk in chunks))
        boxes = self._tables.boxes(key, shape, tuple(chunk[:2] for chunk in chunks))
        return Node(attrs, {"boxes": boxes, "shards": shards})


def _fill_gaps(group: Node) -> None:
    """An empty dict in a list leaves no entry. As in torch, a None keeps the others in place."""
    children = group.children or {}
    count = 1 + max(int(name) for name, _ in group.items())
    none = atoms.ENCODERS[type(None)]
    group.children = {str(n): none(None) for n in range(count)} | children
