"""One rank's part of a save."""

from __future__ import annotations

import io
import math
import pickle
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from ... import _core
from ..._api.save import encode
from ..._backends.torch.table import TensorTable
from ..._engine.encode import is_record
from ..._engine.kind import Unstorable
from ..._errors import MismatchError, UnsupportedError
from ..._file import names
from ..._file.node import Node, holds_arrays
from ..._file.sharded.directory import new_shard_name
from ..._file.share import Point
from ..._file.writer import core_writer, write_data
from ..._storage.folders import Folder, LocalFolder
from .planners import gives_views


class Chunk(NamedTuple):
    """What the coordinator hears of a chunk that has been written."""

    start: Point
    size: Point
    dtype: str
    shard: str


class PickledValue(NamedTuple):
    """A value on its way to the coordinator, which stores it in the index as data.

    It is pickled here, because a failure inside the gather would leave the other ranks waiting.
    """

    pickled: bytes
    is_archive: bool  # `pickle` alone cannot load a tensor of float8, uint16 or their like

    def value(self) -> Any:
        if self.is_archive:
            return torch.load(io.BytesIO(self.pickled), weights_only=False)
        return pickle.loads(self.pickled)


def write_shard(
    folder: Folder, rank: int, items: list[WriteItem], planner: SavePlanner, fsync: bool
) -> list[WriteResult]:
    results, chunks = [], []
    for item in items:
        if item.tensor_data is None or _is_composite(item):
            value = _value(item, planner)
            results.append(WriteResult(item.index, len(value.pickled), value))
        elif math.prod(item.tensor_data.chunk.sizes):
            chunks.append(item)
    if not chunks:
        return results
    name = new_shard_name(rank)
    children: dict[str, Node] = {}
    # An upload cannot go back to write the head, so it needs every tensor up front.
    is_streamed = isinstance(folder, LocalFolder) and not gives_views(planner)
    table = TensorTable()
    with core_writer(folder.join(name), fsync) as writer:
        for item in chunks:
            start, node = _chunk(item, planner, TensorTable() if is_streamed else table)
            children[_core.chunk_name(names.escape(item.index.fqn), start)] = node
            written = Chunk(start, node.shape, node.dtype, name)
            results.append(WriteResult(item.index, node.nbytes, written))
            if is_streamed:
                write_data(writer, writer.add(node, False), None)
                node.data = None
        root = Node({"shard": name, "torch_version": str(torch.__version__)}, children)
        write_data(writer, writer.add(root, True), None)
    return results


def _is_composite(item: WriteItem) -> bool:
    """Sparse and quantized tensors have no boxes to cut out, so they are stored like values."""
    data: Any = item.tensor_data
    if data.properties.layout == torch.strided and "torch.q" not in str(data.properties.dtype):
        return False
    if data.chunk.sizes != data.size:
        raise UnsupportedError(
            f"{item.index.fqn} is a sparse or quantized tensor, which cannot be saved in shards",
            "put its parts in the state dict as dense tensors",
        )
    return True


def _value(item: WriteItem, planner: Any) -> PickledValue:
    if not hasattr(planner, "lookup_object"):
        raise UnsupportedError(
            f"{item.index.fqn} is not a tensor, and a {type(planner).__name__} offers it only as "
            "bytes, which may be a pickle",
            "give the planner a method lookup_object(index) that returns the value, as "
            "DefaultSavePlanner has",
        )
    value = planner.lookup_object(item.index)
    root = encode({item.index.fqn: value}, None, ())  # what cannot be stored fails before writing
    if not holds_arrays(root):
        return PickledValue(pickle.dumps(value), False)
    torch.save(value, archive := io.BytesIO())
    return PickledValue(archive.getvalue(), True)


def _chunk(item: Any, planner: SavePlanner, table: TensorTable) -> tuple[Point, Node]:
    tensor: Any = planner.resolve_data(item)
    key, box = item.index.fqn, item.tensor_data.chunk
    if tensor.numel() != math.prod(box.sizes):
        raise MismatchError(
            f"the plan has a chunk {list(box.sizes)} of {key}, but this rank holds "
            f"{list(tensor.shape)}",
            "shard it as torch.chunk would",
        )
    try:
        node = table.quick_node(tensor) or table.node(tensor, key)
    except Unstorable as why:
        raise UnsupportedError(f"{key} is {why}", "put a plain tensor in the state dict") from None
    node = node.data if is_record(node) else node
    # A new node even for tied tensors, since no two chunks may share a dataset.
    copy = Node(node.attrs, None, node.dtype, tuple(box.sizes), node.nbytes, node.data)
    if copy.shape != node.shape:
        copy.attrs = {name: value for name, value in node.attrs.items() if name != "strides"}
    return tuple(box.offsets), copy
