"""DTensors: which box of one this rank holds, and new ones that are sharded like another."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ..._engine.kind import Unstorable
from ..._errors import UnsupportedError
from ..._file import paths
from ..._file.share import Share
from ..._file.strides import Shape
from . import torch_private
from .identity import PLAIN_CLASSES

_REDISTRIBUTE = "redistribute it to Shard and Replicate placements first"
_SHARES: dict[int, dict[Any, Share]] = {}  # by the id of a mesh, for as long as that lives


def share_of(tensor: torch.Tensor, path: str) -> Share | None:
    """None if it is not sharded. It is an error if this rank's part is not one box."""
    if type(tensor) in PLAIN_CLASSES or not torch_private.is_sharded(tensor):
        return None
    try:
        return _checked(tensor)
    except Unstorable as why:
        where = paths.shown(paths.logical(path))
        raise UnsupportedError(f"{where} is sharded over processes as {why}", why.remedy) from None


def _checked(tensor: torch.Tensor) -> Share:
    if not torch_private.is_dtensor(tensor.__class__):
        raise Unstorable(f"a {type(tensor).__name__}", "shard it as a DTensor, as fully_shard does")
    local, mesh, placements = torch_private.dtensor_parts(tensor)
    share = _share(mesh, placements, tensor.shape)
    if type(local) not in PLAIN_CLASSES and not torch_private.is_device_backend(local):
        raise Unstorable(f"a DTensor of a {type(local).__name__}", "shard a plain tensor")
    if local.shape != share.size and share.replica >= 0 and (local.numel() or 0 not in share.size):
        raise Unstorable(
            f"a DTensor whose local shard has the shape {list(local.shape)}, although its "
            f"placements give {list(share.size)}",
            "split it as torch.chunk does, and give from_local the whole `shape` and `stride`",
        )
    return share


def _share(mesh: Any, placements: tuple[Any, ...], shape: Shape) -> Share:
    """Comparing placements themselves would take longer than all else for a small tensor."""
    if (known := _SHARES.get(id(mesh))) is None:
        known = _SHARES[id(mesh)] = {}
        weakref.finalize(mesh, _SHARES.pop, id(mesh), None)
    key = shape, *[p.dim if type(p).__name__ == "Shard" else repr(p) for p in placements]
    if (share := known.get(key)) is None:
        share = known[key] = _computed(mesh, placements, tuple(shape))
    return share


def _computed(mesh: Any, placements: tuple[Any, ...], shape: Shape) -> Share:
    _check_placements(mesh, placements)
    team, place = hash(tuple(sorted(mesh.mesh.flatten().tolist()))), mesh.get_coordinate()
    if place is None:  # this rank is not in the mesh
        return Share((0,) * (len(shape) or 1), (0,) * (len(shape) or 1), team, -1, 1)
    size, start = torch_private.local_box(shape, mesh, placements)
    replica, replicas = 0, 1
    for placement, at, count in zip(placements, place, mesh.shape, strict=True):
        if placement.is_replicate():
            replica, replicas = replica * count + at, replicas * count
    return Share((0,) * len(shape) if 0 in size else start, size, team, replica, replicas)


def _check_placements(mesh: Any, placements: Sequence[Any]) -> None:
    """FSDP over tensor parallelism cuts one dimension twice, which still leaves each rank a box."""
    for number, placement in enumerate(placements):
        name = type(placement).__name__
        if name == "_StridedShard":
            later = list(zip(placements, mesh.shape, strict=True))[number + 1 :]
            cuts = (n for each, n in later if getattr(each, "dim", None) == placement.dim)
            name = "Shard" if placement.split_factor == math.prod(cuts) else name
        if name not in ("Shard", "Replicate"):
            raise Unstorable(f"a DTensor with the placement {placement!r}", _REDISTRIBUTE)


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch_private.dtensor_parts(tensor)[0]


def placements_text(tensor: torch.Tensor) -> str:
    return " ".join(map(str, torch_private.dtensor_parts(tensor)[2]))


def identity_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for DTensors on the same memory, also on a rank whose part is empty."""
    local = local_of(tensor)
    storage = torch_private.storage_identity(local)
    return storage, local.storage_offset(), local.stride(), local.dtype, tensor.shape


def share_like(tensor: torch.Tensor, shape: Shape, path: str) -> Share | None:
    """For a new tensor. It is replicated along a dimension in which it has another size."""
    if share_of(tensor, path) is None:
        return None
    from torch.distributed.tensor import Replicate

    _, mesh, placements = torch_private.dtensor_parts(tensor)
    if shape != tensor.shape:
        kept = {d for d, (n, own) in enumerate(zip(shape, tensor.shape, strict=False)) if n == own}
        kept = kept if len(shape) == tensor.dim() else set()
        placements = tuple(
            p if getattr(p, "dim", None) in kept else Replicate() for p in placements
        )
    return _share(mesh, placements, shape)._replace(layout=(mesh, placements, shape))


def share_as_saved(tensor: torch.Tensor, shape: Shape, text: str, path: str) -> Share | None:
    """For a new tensor on the mesh of this one, with the placements that a file gives."""
    from torch.distributed.tensor import Replicate, Shard

    mesh = torch_private.dtensor_parts(tensor)[1]
    known = {str(each): each for each in (Replicate(), *map(Shard, range(len(shape))))}
    placements = tuple(known.get(word) for word in text.split())
    if len(placements) != mesh.ndim or not all(placements):
        return share_like(tensor, shape, path)
    return _share(mesh, placements, shape)._replace(layout=(mesh, placements, shape))


def around(local: torch.Tensor, share: Share) -> torch.Tensor:
    """`share` comes from `share_like`."""
    return torch_private.new_dtensor(local, *share.layout)
