"""Reads datasets into new or existing tensors, whatever their device, dtype and strides."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch

from ... import _core
from ..._engine.leaf import Memory, Spec
from ..._file.file import File, Request
from ..._file.node import Node
from ..._file.pieces import pieces
from ..._file.writer import padded
from ..._storage import streams
from . import dtypes, layout, staging, torch_private

SLOT_SIZE = 16 << 20
URL_SLOT_SIZE = 128 << 20  # a slot is all that can be in flight at once


def read(
    file: File, as_stored: list[Node], specs: Mapping[Node, Spec], memory: Memory
) -> dict[Node, torch.Tensor]:
    """Where it can, the core makes the tensors itself, which spares a call into torch for each."""
    exotic = {
        name
        for name in {node.dtype for node in as_stored}
        if dtypes.to_torch(name) and _core.DTYPES[name][1]
    }
    others = as_stored
    if memory in (Memory.FASTEST, Memory.MAPPED):
        others = [node for node in as_stored if node.nbytes <= 16 and layout.is_tiny(node.shape)]
    specs = {**specs, **{node: Spec(node.dtype, node.shape) for node in others}}
    ours = [node for node in as_stored if node not in specs] if others else as_stored
    capsules = file.read_new(ours, memory is Memory.MAPPED)
    made = dict(zip(ours, map(torch_private.from_capsule, capsules), strict=True))
    for node in ours if exotic else ():
        made[node] = (
            made[node].view(dtypes.to_torch(node.dtype)) if node.dtype in exotic else made[node]
        )
    arranged = list(zip(specs, layout.arrange(list(specs.values()), memory), strict=True))
    fill(file, arranged)
    made.update(arranged)
    return made


def fill(file: File, targets: Iterable[tuple[Node, torch.Tensor]]) -> None:
    """Each tensor has its node's shape."""
    direct: list[Request] = []
    staged = []
    for node, tensor in targets:
        if not node.nbytes or tensor.is_meta:
            continue
        if tensor.shape != node.shape:
            raise AssertionError("a tensor was resized while it was waiting to be filled")
        if tensor.dtype is dtypes.to_torch(node.dtype) and layout.is_addressable(tensor):
            direct.append((node.id, 0, node.nbytes, tensor.data_ptr()))
        else:
            staged.append((node, torch_private.bare(tensor)))
    file.read_into(direct)
    if staged:
        _fill_staged(file, staged)


def _fill_staged(file: File, targets: list[tuple[Node, torch.Tensor]]) -> None:
    needed = sum(padded(node.nbytes) for node, _ in targets)
    requests: list[Request] = []
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def flush() -> None:
        file.read_into(requests)
        for target, room in copies:
            with torch.inference_mode(target.is_inference()):
                ring.lane.copy(target, room)
        ring.turn()
        requests.clear()
        copies.clear()

    slot_size = min(needed, URL_SLOT_SIZE if streams.is_url(file.name) else SLOT_SIZE)
    with staging.Ring(staging.lane_for(t for _, t in targets), slot_size) as ring:
        for node, tensor in targets:
            dtype = dtypes.to_torch(node.dtype)
            for piece in pieces(node.shape, dtype.itemsize, ring.slot_size):
                if not ring.has_room(piece.size):
                    flush()
                room = ring.take(dtype, piece)
                requests.append((node.id, piece.start, piece.size, room.data_ptr()))
                copies.append((piece.of(tensor), room))
        flush()
