"""An open sharded checkpoint, in the terms of torch.distributed.checkpoint."""

from __future__ import annotations

import contextlib
import errno
import io
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint.planner import LoadPlanner, ReadItem

from ..._backends.torch import dtypes, reading
from ..._engine.decode import Decoder
from ..._engine.options import Options
from ..._engine.trust import Trust
from ..._errors import FormatError, MismatchError
from ..._file import names
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.native import read_index
from ..._file.node import Node
from ..._file.sharded.directory import TABLE
from ..._file.share import Share
from ..._formats.recognition import reader_for
from ..._storage import streams
from ..._storage.folders import folder_at
from .layout import PLANNER_DATA, steps_of


class Opened:
    def __init__(self, location: str, verify: bool, trust: Trust) -> None:
        reader = None
        with contextlib.suppress(NotADirectoryError):
            reader = read_index(folder_at(location))
        if reader is None:
            reader_for(location)  # raises a better error for what is no checkpoint at all
            raise NotADirectoryError(
                errno.ENOTDIR,
                "StorageReader needs a directory; read a checkpoint in one file with "
                "portackpt.load or portackpt.restore",
                streams.name_of(location),
            )
        self.file, self._trust = File(location, reader, verify=verify), trust
        self._root, self._table = (
            Entry(self.file, self.file.root),
            reader.nodes[reader.core.table()],
        )
        if self._table.get("keys") is None:
            raise FormatError(
                "this checkpoint was saved by portackpt.save, so it is not the flat state dict "
                "that StorageReader needs",
                "have every rank call portackpt.restore",
            )
        keys, paths, self._chunks = reader.core.index()
        self._paths = dict(zip(map(names.unescape, keys), paths, strict=True))
        self.save_id = self.file.facts.save_id

    def _entry(self, key: str) -> Entry:
        path = self._paths.get(key)
        found = None if path is None else self._root.find(path, exact=True)
        if found is None:
            raise MismatchError(
                f"the load plan asks for {key}, which is not in the checkpoint",
                "correct the planner",
            )
        return found

    def _decoded(self, entries: list[Entry]) -> list[Any]:
        return Decoder(self.file, Options(self._trust)).load(*entries)

    def metadata(self) -> described.Metadata:
        root, table = self.file.root, self._table
        chunks: dict[int, list[described.ChunkStorageMetadata]] = {}  # tensors cut alike share one
        entries: dict[str, Any] = {}
        for key in self._paths:
            node = self._entry(key).stored
            if (boxes := self._chunks.get(node.id)) is None:
                entries[key] = described.BytesStorageMetadata()
                continue
            if id(boxes) not in chunks:
                chunks[id(boxes)] = [
                    described.ChunkStorageMetadata(torch.Size(start), torch.Size(size))
                    for start, size in boxes
                ]
            properties = described.TensorProperties(
                dtypes.to_torch(node.dtype), requires_grad=bool(node.attrs.get("requires_grad"))
            )
            entries[key] = described.TensorStorageMetadata(
                properties, torch.Size(node.shape), list(chunks[id(boxes)])
            )
        if stored := table.get(PLANNER_DATA):
            entry = Entry(self.file, stored, f"{TABLE}/{PLANNER_DATA}", table.record(PLANNER_DATA))
            [planner_data] = self._decoded([entry])
        else:
            planner_data = {key: steps_of(root, path) for key, path in self._paths.items()}
        origin = described.StorageMeta(checkpoint_id=self.file.name, save_id=self.save_id)
        return described.Metadata(entries, planner_data, storage_meta=origin)

    def read_values(self, items: list[ReadItem], planner: LoadPlanner) -> None:
        """`load_bytes` unpickles anything, so it gets only what was pickled here, from data."""
        values = self._decoded([self._entry(item.storage_index.fqn) for item in items])
        for item, value in zip(items, values, strict=True):
            pickled = io.BytesIO()
            torch.save(value, pickled)
            pickled.seek(0)
            planner.load_bytes(item, pickled)

    def read_tensors(self, items: list[ReadItem], planner: LoadPlanner) -> None:
        targets = [self._target(item, planner) for item in items]
        try:
            reading.fill(self.file, targets)
        finally:
            changed = [tensor for _, tensor in targets if not tensor.is_inference()]
            torch.autograd.graph.increment_version(changed)
        for item, (_, tensor) in zip(items, targets, strict=True):
            planner.commit_tensor(item, tensor)

    def _target(self, item: ReadItem, planner: LoadPlanner) -> tuple[Node, torch.Tensor]:
        key, size = item.storage_index.fqn, tuple(item.lengths)
        node, tensor = self._entry(key).stored, planner.resolve_tensor(item).detach()
        chunk = item.storage_index.offset or (0,) * len(size)
        start = tuple(a + b for a, b in zip(chunk, item.storage_offsets, strict=True))
        is_inside = len(size) == len(node.shape) and all(
            0 <= at <= whole - n for at, n, whole in zip(start, size, node.shape, strict=True)
        )
        if node.id not in self._chunks or not is_inside or tensor.shape != size:
            raise MismatchError(
                f"the load plan reads a chunk {list(size)} at {list(start)} of {key}, which has "
                f"the shape {list(node.shape)}, into a tensor of the shape {list(tensor.shape)}",
                "correct the planner",
            )
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise MismatchError(
                f"{key} is dense in the file but not in the target",
                "make the target's tensor dense",
            )
        return self.file.part(node, Share(start, size)), tensor
