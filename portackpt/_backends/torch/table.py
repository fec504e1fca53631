"""Tensors as nodes. Each tensor's values are stored once, however many objects show them."""

from __future__ import annotations

import math
import operator
import weakref
from typing import Any

import torch
from torch import nn

from ... import _core
from ..._engine import trust
from ..._engine.encode import Encoder, SavePhase
from ..._engine.exclusion import offer_exclusion
from ..._engine.kind import Unstorable
from ..._engine.leaf import CPU
from ..._errors import LimitError, UnsupportedError
from ..._file import paths
from ..._file.node import PLACEMENTS, Node
from ..._file.share import LocalPart, Share
from ..._file.strides import Shape, c_strides
from ..._file.writer import InMemory, Staged
from . import composite, dtensors, dtypes, identity, layout, subclasses, torch_private
from .writing import STAGER

# All that an ordinary tensor's node depends on, fetched in one call.
_FACTS = operator.attrgetter("__class__", "dtype", "shape", "is_cpu", "requires_grad")


def _shard_facts(tensor: torch.Tensor, local: torch.Tensor, share: Share) -> tuple[Any, ...]:
    """The same for a DTensor, which is a parameter by a mark rather than by its class."""
    flags = tensor.requires_grad, isinstance(tensor, nn.Parameter)
    return id(share), local.stride(), local.dtype, local.is_cpu, flags


def _without_data(path: str, why: str) -> UnsupportedError:
    path, leave_out = paths.logical(path), offer_exclusion(path)
    return UnsupportedError(
        f"{paths.shown(path)} has no data ({why})", f"materialise it first{leave_out}"
    )


def _check_storable(tensor: torch.Tensor, path: str) -> None:
    if nn.parameter.is_lazy(tensor):
        return
    if tensor.is_meta or torch_private.is_fake(tensor):
        raise _without_data(path, "it is a meta tensor")
    if tensor.is_nested:
        raise Unstorable("a nested tensor", "call unbind() on it")
    intercepts = torch_private.intercepts_operations(type(tensor))
    if intercepts and not torch_private.is_device_backend(tensor):
        raise Unstorable(
            f"a {type(tensor).__name__}, a tensor subclass that keeps its values in other objects"
        )


def _dataset(
    tensor: torch.Tensor, path: str, attrs: dict[str, Any]
) -> tuple[Node, tuple[int, int, int] | None]:
    """The node of a dense tensor, and the memory that it spans unless it is empty."""
    tensor = torch_private.bare(tensor)  # another thread may give the original other memory
    shape, nbytes = tuple(tensor.shape), tensor.nbytes
    dtype = dtypes.STORABLE.get(tensor.dtype)
    if dtype is None:
        raise Unstorable(
            f"a tensor of {tensor.dtype}, which portackpt cannot store", "convert it with to()"
        )
    if len(shape) > _core.MAX_RANK:
        raise LimitError(
            f"{paths.shown(path)} has {len(shape)} dimensions, where the limit is {_core.MAX_RANK}",
            "reshape it",
        )
    node = Node(attrs, None, dtype, shape, nbytes, Staged(tensor, STAGER))
    if not nbytes:
        return node, None
    place: tuple[int, int, int]
    if layout.is_addressable(tensor):
        address = tensor.data_ptr()
        place, node.data = (0, address, address + nbytes), InMemory(address, tensor)
    else:
        place = layout.place_of(tensor)
    if tensor.stride() != c_strides(shape):
        node.attrs = {**attrs, "strides": tensor.stride()}
    if place[0] == 0:
        end = tensor.storage_offset() * tensor.itemsize + place[2] - place[1]
        if not place[1] or end > tensor.untyped_storage().nbytes():
            raise _without_data(
                path, "its storage was never allocated, or was freed, as offloading does"
            )
    return node, place


class TensorTable:
    def __init__(self, encoder: Encoder | None = None) -> None:
        if encoder is not None:
            encoder.shortcuts.update(dict.fromkeys(identity.PLAIN_CLASSES, self.quick_node))
            encoder.agenda.add(SavePhase.END, self._note_overlaps)
        # A cycle would keep the tensors alive.
        self._encoder: Any = encoder and weakref.proxy(encoder)
        self._sharded: dict[tuple[Any, ...], Node] = {}
        self._shard_patterns: dict[tuple[Any, ...], Node] = {}
        self._patterns: dict[tuple[Any, ...], tuple[Node, Shape]] = {}
        self._by_place: dict[tuple[int, int, int], Node] = {}  # the first at each place
        self._by_view: dict[tuple[Any, ...], Node] = {}  # the others
        self.subclasses: dict[Node | None, Node] = {}  # by their first inner tensors
        self._nodes: list[Node] = []
        self._places: list[tuple[int, int, int]] = []

    def quick_node(self, tensor: torch.Tensor) -> Node | None:
        """The node for a tensor that is just like an earlier one, if it has memory of its own.

        Every call into torch shows in the time to save many small tensors, so this makes few.
        """
        try:
            facts = _FACTS(tensor)
            pattern = self._patterns.get(facts)
            if pattern is None or tensor.stride() != pattern[1]:
                return None
            storage, address = tensor.untyped_storage(), tensor.data_ptr()
        except RuntimeError:  # nested and sparse tensors lack some of these
            return None
        like = pattern[0]
        end = address + like.nbytes
        place = 0, address, end
        if (
            not address
            or place in self._by_place
            or not 0 <= address - storage.data_ptr() <= storage.nbytes() - like.nbytes
            or tensor.is_neg()
            or tensor.__dict__
            or (facts[-1] and not tensor.is_leaf)
        ):
            return None
        data = InMemory(address, tensor, storage)
        node = Node(like.attrs, None, like.dtype, like.shape, like.nbytes, data)
        self._by_place[place] = node
        self._nodes.append(node)
        self._places.append(place)
        return node

    def node(self, tensor: torch.Tensor, path: str) -> Node:
        """A node for a tensor object that has none yet: a record, if its values' node won't do."""
        if share := dtensors.share_of(tensor, path):
            values, is_new = self._of_shard(tensor, share, path)
            return (
                values
                if is_new
                else Node({"type": "tensor_object", **identity.flags_of(tensor)}, {}, data=values)
            )
        _check_storable(tensor, path)
        values, is_new = self._any(tensor, path)
        is_in_order = type(values.data) is InMemory and "strides" not in values.attrs
        # A complex tensor may be conjugated, which `quick_node` does not ask.
        is_usual = is_in_order and tensor.is_leaf and not tensor.is_complex()
        if is_new and is_usual and values.attrs["device"] == CPU:  # a paged one only seems so
            self._patterns[_FACTS(tensor)] = values, tensor.stride()
        cls = identity.class_of(tensor)
        is_plain = cls in identity.PLAIN_CLASSES or values.type == "uninitialized"
        if is_new and is_plain and not identity.attributes_of(tensor):
            return values
        attrs = {"type": "tensor_object", **identity.flags_of(tensor)}
        if not is_plain:
            attrs["class"] = trust.full_name(cls)
        return Node(attrs, {}, data=values)

    def quick_shard(self, tensor: torch.Tensor) -> Node | None:
        """Like `quick_node`, for a DTensor."""
        try:
            share: Any = dtensors.share_of(tensor, "")
        except UnsupportedError:  # it is tried again with its path
            return None
        local = dtensors.local_of(tensor)
        pattern = self._shard_patterns.get(_shard_facts(tensor, local, share))
        if pattern is None or (key := dtensors.identity_of(tensor)) in self._sharded:
            return None
        whole, like, storage = pattern, pattern.data.node, local.untyped_storage()
        address = local.data_ptr()
        is_freed = not address or address - storage.data_ptr() + like.nbytes > storage.nbytes()
        if is_freed or local.is_neg() or (tensor.requires_grad and not tensor.is_leaf):
            return None
        part = Node(
            like.attrs, None, like.dtype, like.shape, like.nbytes, InMemory(address, local, storage)
        )
        node = Node(
            whole.attrs, None, whole.dtype, whole.shape, whole.nbytes, LocalPart(share, part)
        )
        return self._sharded.setdefault(key, node)

    def _of_shard(self, tensor: torch.Tensor, share: Share, path: str) -> tuple[Node, bool]:
        """A node for the whole tensor, whose data is this rank's box."""
        if found := self._sharded.get(key := dtensors.identity_of(tensor)):
            return found, False
        local, shape, encoder = dtensors.local_of(tensor), tuple(tensor.shape), self._encoder
        _check_storable(local, path)
        if share.size != shape:
            encoder.require_ranks(path)
        attrs = {"device": str(local.device), PLACEMENTS: dtensors.placements_text(tensor)}
        part, nbytes = _dataset(local, path, {})[0], math.prod(shape) * local.itemsize
        data = LocalPart(share, part) if encoder.is_collective else part.data
        node = Node(attrs | identity.flags_of(tensor), None, part.dtype, shape, nbytes, data)
        is_usual = type(part.data) is InMemory and tensor.is_leaf and not tensor.is_complex()
        if is_usual and encoder.is_collective:
            encoder.shortcuts[type(tensor)] = self.quick_shard
            self._shard_patterns[_shard_facts(tensor, local, share)] = node
        return self._sharded.setdefault(key, node), True

    def _any(self, tensor: torch.Tensor, path: str) -> tuple[Node, bool]:
        if not composite.is_composite(tensor):
            return self._dense(tensor, path, layout.device_of(tensor))
        attrs, components = composite.split(tensor)
        children = {
            name: self._dense(part, paths.join(path, name), str(part.device))[0]
            for name, part in components.items()
        }
        return Node({**attrs, **identity.flags_of(tensor)}, children), True

    def _dense(self, tensor: torch.Tensor, path: str, device: str) -> tuple[Node, bool]:
        """The dataset, and whether it is new."""
        node, place = _dataset(tensor, path, {"device": device, **identity.flags_of(tensor)})
        if place is None:
            return node, True
        tensor = node.data.owner
        if self._by_place.setdefault(place, node) is not node:
            if twin := self.find(tensor):
                return twin, False
            self._by_view[layout.view_key(tensor)] = node
        self._nodes.append(node)
        self._places.append(place)
        return node, True

    def find(self, tensor: torch.Tensor) -> Node | None:
        """The dataset that holds the same values from the same memory."""
        if torch_private.is_sharded(tensor):
            return self._sharded.get(dtensors.identity_of(tensor))
        if subclasses.is_flattened(tensor):
            inner = next(iter(subclasses.flatten(tensor)[0].values()), None)
            return None if inner is None else self.subclasses.get(self.find(inner))
        key = layout.view_key(tensor)
        first = self._by_place.get(key[0])
        if first is not None and layout.view_key(first.data.owner) == key:
            return first
        return self._by_view.get(key)

    def _note_overlaps(self) -> None:
        found = layout.overlaps(self._places, lambda index: self._nodes[index].data.owner)
        for index, (storage, offset) in found.items():
            node = self._nodes[index]
            node.attrs = {**node.attrs, "storage": storage, "storage_offset": offset}
