"""Copies the data of a tree of nodes into one buffer, so that the originals may change."""

from __future__ import annotations

import numpy as np
import torch

from .. import _core
from .._adapters import torch_private
from .._format.node import Node
from .._tensors import staging, writing
from .._tensors.writing import InMemory


def take_snapshot(root: Node, buffer: torch.Tensor | None) -> torch.Tensor:
    """Point every node at a copy of its data. Returns the buffer: the one given, if it will do."""
    # Inline bytes and views of bytes cannot change.
    nodes = [n for n in writing.datasets_under(root) if not isinstance(n.data, (bytes, memoryview))]
    lane = staging.lane_for(node.data for node in nodes)
    size = sum(staging.padded(node.nbytes) for node in nodes)
    wants_pinned = isinstance(lane, staging.CudaLane)
    if (
        buffer is None
        or not size <= len(buffer) <= 2 * size
        or (wants_pinned and not buffer.is_pinned())
    ):
        del buffer
        buffer = lane.buffer(size)
    base, offset = buffer.data_ptr(), 0
    copies, sources = [], []
    for node in nodes:
        source, size = node.data, node.nbytes
        if type(source) is InMemory:
            copies.append((base + offset, source.address, size))
        elif size and isinstance(source, torch.Tensor):
            room = buffer[offset : offset + size].view(source.dtype).view(source.shape)
            lane.copy(room, torch_private.bare(source))
        elif size:
            room = buffer[offset : offset + size]
            np.copyto(room.numpy().view(source.dtype).reshape(source.shape), source)
        sources.append(source)
        node.data = InMemory(base + offset, buffer)
        offset += staging.padded(size)
    _core.copy(copies)
    lane.fence()()
    return buffer
