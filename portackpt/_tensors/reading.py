"""Reads datasets into tensors that exist, whatever their device, dtype and strides."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from .._adapters import torch_private
from .._format import dtypes, streams
from .._format.file import File, Request
from .._format.node import Node
from . import layout, staging

SLOT_SIZE = 16 << 20
URL_SLOT_SIZE = 128 << 20  # a slot is all that can be in flight at once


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
    needed = sum(staging.padded(node.nbytes) for node, _ in targets)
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
            for piece in staging.pieces(node.shape, dtype.itemsize, ring.slot_size):
                if not ring.has_room(piece.size):
                    flush()
                room = ring.take(dtype, piece)
                requests.append((node.id, piece.start, piece.size, room.data_ptr()))
                copies.append((staging.part(tensor, piece), room))
        flush()
