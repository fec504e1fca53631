"""Gives the core the bytes of datasets, from wherever they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .. import _core
from .._adapters import torch_private
from .._format.node import Node
from .._format.progress import Advance
from . import staging

SLOT_SIZE = 8 << 20


class InMemory:
    """A node's data, when it is known to lie in C order at an address."""

    __slots__ = ("address", "memory", "owner")

    def __init__(self, address: int, owner: Any, memory: Any = None) -> None:
        """`memory` keeps the address valid, if `owner` could let go of it."""
        self.address, self.owner, self.memory = address, owner, memory


def as_array(data: Any) -> np.ndarray[Any, Any]:
    return np.frombuffer(data, np.uint8) if isinstance(data, memoryview) else data


def datasets_under(root: Node) -> list[Node]:
    """Each once, also under reserved names."""
    seen, pending = {root: None}, [root]
    while pending:
        for child in (pending.pop().children or {}).values():
            if child not in seen:
                seen[child] = None
                if child.children:
                    pending.append(child)
    return [node for node in seen if node.children is None]


def drain(writer: _core.Writer, nodes: Sequence[Node], advance: Advance) -> None:
    """Write the data of `nodes`, which the writer awaits in this order."""
    staged = [node for node in nodes if type(node.data) is not InMemory]
    needed = sum(staging.padded(node.nbytes) for node in staged)
    batch: list[tuple[int, int]] = []
    previous: tuple[list[tuple[int, int]], Callable[[], None]] | None = None

    def turn() -> None:
        """Write the batch before this one, while this one's copies are under way."""
        nonlocal batch, previous
        fence = ring.turn()
        if previous is not None:
            previous[1]()
            writer.write(previous[0], advance)
        previous, batch = (batch, fence), []

    with staging.Ring(staging.lane_for(n.data for n in staged), min(needed, SLOT_SIZE)) as ring:
        for node in nodes:
            if type(node.data) is InMemory:
                batch.append((node.data.address, node.nbytes))
                continue
            is_tensor = isinstance(node.data, torch.Tensor)
            source = torch_private.bare(node.data) if is_tensor else as_array(node.data)
            for piece in staging.pieces(tuple(source.shape), source.itemsize, ring.slot_size):
                if not ring.has_room(piece.size):
                    turn()
                if is_tensor:
                    room = ring.take(source.dtype, piece)
                    ring.lane.copy(room, staging.part(source, piece))
                else:
                    room = ring.take(torch.uint8, piece._replace(shape=(piece.size,)))
                    typed = room.numpy().view(source.dtype).reshape(piece.shape)
                    np.copyto(typed, staging.part(source, piece))
                batch.append((room.data_ptr(), piece.size))
        turn()
        turn()
