"""Copies out the tensors that the core cannot reach: it is a `Stager` for the file's writer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import _core
from ..._file.node import Node
from ..._file.pieces import pieces
from ..._file.writer import Bytes, Staged, padded
from ..._storage.progress import Advance
from . import pinning, staging

SLOT_SIZE = 8 << 20


class TensorStager:
    def write(self, writer: _core.Writer, nodes: Sequence[Node], advance: Advance) -> None:
        staged = [node for node in nodes if type(node.data) is Staged]
        needed = sum(padded(node.nbytes) for node in staged)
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

        copier = staging.copier_for(node.data.owner for node in staged)
        with staging.Ring(copier, min(needed, SLOT_SIZE)) as ring:
            for node in nodes:
                if type(node.data) is not Staged:
                    batch.append((node.data.address, node.nbytes))
                    continue
                source = node.data.owner
                for piece in pieces(tuple(source.shape), source.itemsize, ring.slot_size):
                    if not ring.has_room(piece.size):
                        turn()
                    room = ring.take(source.dtype, piece)
                    copier.copy(room, piece.of(source))
                    batch.append((room.data_ptr(), piece.size))
            turn()
            turn()

    def pin(self, buffer: Bytes, arrays: Sequence[Any]) -> None:
        if device := next((each.device for each in arrays if not each.is_cpu), None):
            pinning.in_place(buffer, device)

    def copy(self, pairs: Sequence[tuple[Bytes, Any]]) -> None:
        copier = staging.copier_for(tensor for _, tensor in pairs)
        for room, tensor in pairs:
            copier.copy(torch.from_numpy(room).view(tensor.dtype).view(tensor.shape), tensor)
        copier.fence()()


STAGER = TensorStager()
