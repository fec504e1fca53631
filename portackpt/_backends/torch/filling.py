"""The target's tensors that are filled in place: what fits, and what could go wrong."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ... import _core
from ..._engine.findings import Kept, Refusal, tied
from ..._engine.leaf import CPU, Leaf
from ..._engine.placement import Want
from ..._engine.plan import Action, Fill, Load, LoadPhase
from ..._engine.planner import Planner
from ..._errors import UnsupportedError
from ..._file import paths
from ..._file.dtypes import keeps_kind
from ..._file.entry import Entry
from ..._file.node import CONTEXT, Node
from ..._file.strides import c_strides, overlapping_runs, span
from ..._report import Difference
from ..state_dicts import Models
from . import copies, dtensors, dtypes, identity, layout, subclasses, torch_private
from .identity import PLAIN_CLASSES


def is_like(node: Node | None, tensor: torch.Tensor) -> bool:
    """Every call into torch shows in the time to restore many small tensors, so this makes few."""
    if type(tensor) not in PLAIN_CLASSES:
        return node is not None and _is_like_shard(node, tensor)
    return (
        node is not None
        and node.is_dense
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.is_contiguous()
        and (dtypes.STORABLE.get(tensor.dtype), tensor.shape) == (node.dtype, node.shape)
        and tensor.requires_grad == bool(node.attrs.get("requires_grad"))
        and tensor.storage_offset() * tensor.itemsize + node.nbytes
        <= tensor.untyped_storage().nbytes()
    )


def _is_like_shard(node: Node, tensor: torch.Tensor) -> bool:
    if not (torch_private.is_dtensor(tensor.__class__) and node.is_dense):
        return False
    local = dtensors.local_of(tensor)
    return (
        type(local) in PLAIN_CLASSES
        and local.is_cpu
        and local.is_contiguous()
        and (dtypes.STORABLE.get(local.dtype), tensor.shape) == (node.dtype, node.shape)
        and tensor.requires_grad == bool(node.attrs.get("requires_grad"))
        and local.storage_offset() * local.itemsize + local.nbytes
        <= local.untyped_storage().nbytes()
    )


def fits(node: Node, tensor: torch.Tensor, *, any_shape: bool = False) -> bool:
    """Whether `load_state_dict` could copy the one into the other, and keep the kind of value."""
    if type(tensor) not in PLAIN_CLASSES and torch_private.is_sharded(tensor):
        if not torch_private.is_dtensor(tensor.__class__):
            return True  # `check_target` refuses it
        if not node.is_dense_array or node.shape != tensor.shape:
            return False
    elif node.type in ("tensor_subclass", "registered"):
        return node.children is not None and subclasses.fits(node, tensor, fits)
    has_values = (node.is_tensor or node.is_dense_array) and not node.is_meta
    if not has_values or node.dtype == "string" or tensor.is_nested:
        return False
    saved, current = node.attrs.get("dtype", node.dtype), dtypes.name_of(tensor.dtype)
    if saved != current and not keeps_kind(saved, current):
        return False
    if nn.parameter.is_lazy(tensor) or node.type == "uninitialized":
        return nn.parameter.is_lazy(tensor) and (
            node.is_dense_array or node.type == "uninitialized"
        )
    if _is_resized(node, tensor) and not (any_shape and node.type != "quantized"):
        return False
    if subclasses.is_flattened(tensor) and not subclasses.takes_dense_values(tensor):
        return False
    layout_name = f"sparse_{node.attrs.get('layout')}" if node.type == "sparse" else "strided"
    if str(tensor.layout) != f"torch.{layout_name}":
        return False
    return bool(saved == current or (_is_numeric(saved) and _is_numeric(current)))


def _is_resized(node: Node, tensor: torch.Tensor) -> bool:
    """Before torch 0.4 a scalar had the shape [1]."""
    return tensor.shape != node.tensor_shape and bool(tensor.dim() or node.shape != (1,))


def _is_numeric(dtype: str) -> bool:
    return dtype in _core.DTYPES and (not _core.DTYPES[dtype][1] or dtype.startswith("float8"))


def _has_memory(tensor: torch.Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and copies.is_ordinary(tensor)


def check_target(tensor: torch.Tensor, path: str) -> None:
    if dtensors.share_of(tensor, path):
        tensor = dtensors.local_of(tensor)
    if _has_memory(tensor) and copies.is_freed(tensor):
        raise UnsupportedError(
            f"{paths.shown(path)} has no memory, since its storage was freed, as offloading does",
            "restore before offloading",
        )


def plan(planner: Planner, fill: Fill) -> Fill:
    """What the core cannot read into is assigned by torch. Returns the fill as it then stands."""
    entry, tensor, node = fill.entry, fill.array, fill.entry.stored
    attrs = (entry.record or node).attrs
    saved, is_parameter = bool(attrs.get("requires_grad")), attrs.get("parameter")
    # A state dict in the target has no say in what is trained.
    has_a_say = isinstance(tensor, nn.Parameter) if is_parameter else saved
    if tensor.is_leaf and saved != tensor.requires_grad and has_a_say:
        where = paths.join(fill.path, "requires_grad")
        planner.report(Difference(where, saved, tensor.requires_grad))
    if not (node.is_tensor or node.is_dense_array):
        return _plan_subclass(planner, fill)
    is_direct = nn.parameter.is_lazy(tensor) or copies.is_ordinary(tensor) or fill.share
    if node.is_dense_array and is_direct:
        dtypes.to_torch(node.dtype)  # raises if this torch lacks it
        return fill
    # Load code can copy a sparse tensor only into one with as many entries.
    if node.type == "sparse" or (fill.is_read and node.type != "uninitialized"):
        _assign_later(planner, fill)
    return fill._replace(is_read=False)


def _plan_subclass(planner: Planner, fill: Fill) -> Fill:
    """With the context that it was saved with, its inner tensors are filled like any others."""
    entry, tensor, path = fill.entry, fill.array, fill.path
    if not entry.is_whole:
        option = "exclude" if entry.is_selected else "select"
        problem = f"`{option}` names only a part of the tensor {path}"
        planner.report(Refusal(problem, f"{option} all of it"))
    if subclasses.is_filled_directly(fill):
        for _, inner in subclasses.inner_pairs(entry.stored, tensor):
            check_target(inner, path)
        return fill
    if entry.type != "registered" and not subclasses.has_saved_context(entry, tensor):
        is_member = id(tensor) in planner.shared(Models).subclass_members
        if not (is_member or isinstance(tensor, nn.Parameter)):
            problem = (
                f"{paths.shown(path)} is a tensor subclass whose saved context (from "
                "__tensor_flatten__) differs from the target's, and filling a state dict would "
                "not change the context in its module"
            )
            planner.report(Refusal(problem, "restore the module itself, or use `load`"))
        planner.report(Difference(paths.join(path, CONTEXT), "a context", "another until now"))
    _assign_later(planner, fill)
    return fill._replace(is_read=False)


def _assign_later(planner: Planner, fill: Fill) -> None:
    entry, node = fill.entry, fill.entry.stored
    values = {0: Entry(entry.file, node, entry.path)}
    action = _Copy(fill.array, node.is_tensor or node.is_dense_array)
    wants = {node: Want(CPU, fill.leaf)} if node.is_dense_array else on_the_cpu(node, fill.leaf)
    planner.add(Load(fill.path, LoadPhase.MODULES, action, values, wants))


def on_the_cpu(node: Node, leaf: Leaf) -> dict[Node, Want]:
    """Have it read as tensors, for torch to copy from."""
    return {part: Want(CPU, leaf if part.is_dense else None) for part in paths.datasets(node)}


@dataclasses.dataclass(eq=False)
class _Copy(Action):
    tensor: torch.Tensor
    is_plain: bool  # or else the file has a subclass

    def run(self, values: dict[Any, Any]) -> None:
        (_assign if self.is_plain else subclasses.adopt)(self.tensor, values[0])


@torch.no_grad()
def _assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
    value = value.detach()
    if tensor.layout == torch.strided:
        tensor.copy_(value)
        return
    # A sparse tensor's parts may be too small, and may be somebody else's.
    new = identity.as_like(value.to(tensor.device, tensor.dtype), tensor)
    identity.set_state(new, identity.state_of(tensor))
    (torch_private.become if tensor.is_sparse else torch_private.swap)(tensor, new)


def resize(node: Node, tensor: Any) -> None:
    if not node.is_dense_array:
        return
    if nn.parameter.is_lazy(tensor):
        tensor.materialize(node.shape)
    elif _is_resized(node, tensor):
        with torch.inference_mode(tensor.is_inference()):
            torch_private.become(tensor, tensor.new_empty(node.shape))


def without_conflicts(planner: Planner, fills: list[Fill]) -> list[Fill]:
    """Tensors that share memory can only take values that agree. Each tie is filled once."""
    if outer := [fill for fill in fills if fill.entry.type == "tensor_subclass"]:
        inner = [each for fill in outer if fill.is_read for each in subclasses.inner_fills(fill)]
        others = [fill for fill in fills if fill.entry.type != "tensor_subclass"]
        kept = without_conflicts(planner, others + inner)
        is_inner = set(map(id, inner))
        return [fill for fill in kept if id(fill) not in is_inner] + outer
    repeats: set[int] = set()

    def firsts(indices: Iterable[int], key: Callable[[torch.Tensor], Any]) -> list[int]:
        first: dict[Any, int] = {}
        for index in indices:
            other = first.setdefault(key(fills[index].array), index)
            if other != index:
                repeats.add(index)
                one, two = fills[other], fills[index]
                planner.report(Kept(two.entry))
                if not one.entry.file.have_same_values(one.entry.stored, two.entry.stored):
                    planner.report(tied(one.path, two.path))
        return list(first.values())

    firsts((i for i, f in enumerate(fills) if f.share), dtensors.identity_of)
    whole = firsts((i for i, f in enumerate(fills) if not f.share), id)
    places = {i: place for i in whole if (place := _place(planner, fills[i]))}
    indices = list(places)
    for run in overlapping_runs(list(places.values())):
        distinct = firsts(sorted(indices[position] for position in run), layout.view_key)
        dense = (index for index in distinct if fills[index].entry.stored.is_dense_array)
        distinct = sorted(dense, key=places.__getitem__)
        overlapping = [(fills[index], places[index][1]) for index in distinct]
        if overlapping[1:] and not _overlap_as_saved(overlapping):
            _try_out(planner, overlapping, max(places[index][2] for index in distinct))
    return [fill for index, fill in enumerate(fills) if index not in repeats]


def _place(planner: Planner, fill: Fill) -> tuple[int, int, int] | None:
    """The memory that is written, if the tensor keeps what it has."""
    node, tensor = fill.entry.stored, fill.array
    if fill.is_like and node.nbytes:
        address = tensor.data_ptr()
        return 0, address, address + node.nbytes
    if not (_has_memory(tensor) and tensor.numel()) or _is_resized(node, tensor):
        return None
    if node.is_dense_array:
        _check_expanded(planner, fill)
    return layout.place_of(tensor)


def _check_expanded(planner: Planner, fill: Fill) -> None:
    """Elements that share their memory can only take values that were shared as well."""
    node, tensor = fill.entry.stored, fill.array
    saved = node.attrs.get("strides") or c_strides(node.shape)
    steps = list(zip(tensor.shape, tensor.stride(), saved, strict=False))
    room = span(tensor.shape, tensor.stride())
    is_folded = room < math.prod(size for size, own, _ in steps if own) and saved != tensor.stride()
    if is_folded or any(size > 1 and not own and theirs for size, own, theirs in steps):
        problem = (
            f"{paths.shown(fill.path)} is an expanded tensor in the target but not in the file, so "
            "it has no room for the values"
        )
        planner.report(Refusal(problem, "give it memory of its own with clone()"))


def _overlap_as_saved(overlapping: list[tuple[Fill, int]]) -> bool:
    origins = set()
    for fill, begin in overlapping:
        node, spec = fill.entry.stored, layout.spec_of(fill.array)
        attrs = node.attrs
        is_alike = (spec.dtype, spec.strides) == (node.dtype, attrs.get("strides"))
        if "storage" not in attrs or not is_alike:
            return False
        offset = attrs.get("storage_offset", 0) * fill.array.itemsize
        origins.add((attrs["storage"], begin - offset))
    return len(origins) == 1


def _try_out(planner: Planner, overlapping: list[tuple[Fill, int]], end: int) -> None:
    """Fill a scratch copy of their memory, and see whether each still has its values then."""
    start = overlapping[0][1] // 16 * 16
    scratch = torch.empty(end - start, dtype=torch.uint8, device=CPU).untyped_storage()
    written = []
    for fill, begin in overlapping:
        tensor = fill.array
        view = torch.empty(0, dtype=tensor.dtype, device=CPU)
        view.set_(scratch, (begin - start) // tensor.itemsize, tensor.shape, tensor.stride())
        view = view.conj() if tensor.is_conj() else view
        saved = planner.read(Entry(fill.entry.file, fill.entry.node, fill.path), fill.leaf).detach()
        layout.copy_values(view, saved.view(view.shape) if not view.dim() else saved)
        written.append((view, _bytes_of(view)))
    for index, (view, expected) in enumerate(written):
        if not torch.equal(_bytes_of(view), expected):
            planner.report(tied(overlapping[index][0].path, overlapping[-1][0].path))
            return


def equals(tensor: torch.Tensor, saved: torch.Tensor) -> bool:
    return _has_memory(tensor) and torch.equal(
        _bytes_of(saved.detach().to(tensor.dtype)), _bytes_of(tensor.detach())
    )


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    layout.copy_values(copy, tensor)
    return copy.reshape(-1).view(torch.uint8)
