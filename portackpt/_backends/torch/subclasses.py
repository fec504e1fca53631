"""Tensors that their class makes of other tensors, by `__tensor_flatten__` or by `register`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..._engine import registry, trust
from ..._engine.capabilities import HasPlainForm
from ..._engine.encode import Encoder
from ..._engine.kind import Kind, Parts, Role, Value
from ..._engine.plan import Fill
from ..._file import names, paths
from ..._file.entry import Entry
from ..._file.node import ATTRIBUTES, CONTEXT, Node
from ..._file.strides import c_strides
from ..python import context, objects
from . import dtypes, identity, layout, torch_private


def is_flattened(tensor: torch.Tensor) -> bool:
    """Whether it goes by the protocol. One that has memory of its own is stored as that."""
    cls = type(tensor)
    if not hasattr(cls, "__tensor_flatten__") or cls in registry.REGISTERED:
        return False
    is_other = tensor.is_nested or torch_private.is_sharded(tensor) or torch_private.is_fake(tensor)
    return torch_private.intercepts_operations(cls) and not is_other


def is_subclass(tensor: torch.Tensor) -> bool:
    cls = type(tensor)
    is_registered = cls in registry.REGISTERED and torch_private.intercepts_operations(cls)
    return is_registered or is_flattened(tensor)


def flatten(tensor: Any) -> tuple[dict[str, Any], Any]:
    """The inner tensors and the context."""
    keys, rest = tensor.__tensor_flatten__()
    return {key: getattr(tensor, key) for key in keys}, rest


def mapped(tensor: Any, convert: Callable[[list[Any]], list[Any]]) -> torch.Tensor:
    """Its like, of other inner tensors."""
    inner, rest = flatten(tensor)
    inner = dict(zip(inner, convert(list(inner.values())), strict=True))
    shape, strides = tensor.shape, tensor.stride()
    made: torch.Tensor = type(tensor).__tensor_unflatten__(
        inner, copy.deepcopy(rest), shape, strides
    )
    return made


def encode(encoder: Encoder, tensor: torch.Tensor, path: str) -> Node:
    if is_flattened(tensor):
        inner, rest = flatten(tensor)
        with encoder.group(SUBCLASS, tensor, path) as node:
            encoder.fill(node, Parts(inner, {}), path)
        context.add_later(encoder, node, rest, path)
    else:
        node = encoder.parts(registry.REGISTERED[type(tensor)], tensor, path)
    dtype, shape, device, strides, *_ = layout.spec_of(tensor)
    node.attrs.update(dtype=dtype, shape=shape, device=device, **identity.flags_of(tensor))
    if strides is not None:
        node.attrs["strides"] = strides
    return node


class Subclass(Value, HasPlainForm):
    """It builds the tensor that has these attributes in the file."""

    name = "tensor_subclass"
    role = Role.EXACT

    def __init__(self, attrs: dict[str, Any]) -> None:
        self._attrs = attrs

    def untrusted_kind(self) -> Kind:
        return _AS_DATA

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        attrs = self._attrs
        if attrs["type"] == "registered":
            made = registry.REGISTERED[cls].build(cls, blank, parts)
        else:
            if not all(isinstance(each, torch.Tensor) for each in parts.items.values()):
                raise TypeError("it can only be made of torch's tensors")
            shape = attrs["shape"]
            strides = attrs.get("strides") or c_strides(shape)
            if "attributes" in parts.extras:
                made = _unpickled(cls, attrs, strides, parts)
            else:
                rest = parts.extras["context"]
                made = cls.__tensor_unflatten__(parts.items, rest, torch.Size(shape), strides)
        if attrs.get("parameter") and not isinstance(made, nn.Parameter):
            return nn.Parameter(made, bool(attrs.get("requires_grad")))
        return made.requires_grad_() if attrs.get("requires_grad") else made


def _unpickled(cls: Any, attrs: dict[str, Any], strides: Any, parts: Parts) -> Any:
    """A pickle has its attributes in place of its context."""
    if not torch_private.intercepts_operations(cls):
        raise TypeError("its class has values of its own")
    device = next((each.device for each in parts.items.values()), "cpu")
    dtype = dtypes.to_torch(attrs["dtype"])
    made = torch_private.without_memory(cls, attrs["shape"], dtype, strides, device)
    identity.set_state(made, Parts({**parts.items, **parts.extras["attributes"]}, {}))
    if is_flattened(made) and not all(map(torch.is_tensor, flatten(made)[0].values())):
        raise TypeError("it lacks a tensor that its class is made of")
    return made


class _AsData(Kind):
    name = "data"

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return {**parts.items, CONTEXT: parts.extras.get("context", parts.extras.get("attributes"))}


SUBCLASS, _AS_DATA = Subclass({}), _AsData()


def builder_for(node: Node) -> Kind | None:
    return Subclass(node.attrs) if node.type in (SUBCLASS.name, "registered") else None


def fits(node: Node, tensor: torch.Tensor, inner_fits: Callable[[Node, Any], bool]) -> bool:
    """Inner tensors are never converted, since only the class knows what their bits mean."""
    name = trust.full_name(type(tensor))
    if node.attrs.get("class") not in (name, f"__main__.{type(tensor).__qualname__}"):
        return False
    own = dtypes.name_of(tensor.dtype), tuple(tensor.shape)
    if (node.attrs.get("dtype", own[0]), node.attrs.get("shape", own[1])) != own:
        return False
    if node.type == "registered" or not is_flattened(tensor):
        return node.type == "registered" and type(tensor) in registry.REGISTERED
    saved, inner = dict(node.items()), {names.escape(k): v for k, v in flatten(tensor)[0].items()}
    return saved.keys() == inner.keys() and all(
        each.attrs.get("dtype", each.dtype) == dtypes.name_of(inner[key].dtype)
        and inner_fits(each, inner[key])
        for key, each in saved.items()
    )


@torch.no_grad()
def takes_dense_values(tensor: torch.Tensor) -> bool:
    """Whether its class can quantize what `copy_` gives it. That is tried on a copy."""

    def cloned(inner: list[Any]) -> list[Any]:
        return [mapped(each, cloned) if is_flattened(each) else each.clone() for each in inner]

    try:
        mapped(tensor, cloned).copy_(
            torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        )
    except Exception:  # each class refuses in its own way
        return False
    return True


def inner_pairs(node: Node, tensor: torch.Tensor) -> Iterator[tuple[Node, torch.Tensor]]:
    """The dense tensors in one that fits. They are looked up late, since a move replaces them."""
    if node.type == SUBCLASS.name:
        for key, inner in flatten(tensor)[0].items():
            yield from inner_pairs((node.children or {})[names.escape(key)], inner)
    else:
        yield node, tensor


def inner_fills(fill: Fill) -> Iterator[Fill]:
    """One level down."""
    for key, inner in flatten(fill.array)[0].items():
        entry: Any = fill.entry.link(names.escape(key))
        path = paths.join(fill.path, names.escape(key))
        yield Fill(path, entry.resolved(), fill.leaf, inner, fill.is_read)


def is_filled_directly(fill: Fill) -> bool:
    """Whether nothing differs but the values of dense inner tensors."""
    entry, tensor = fill.entry, fill.array
    if entry.type != SUBCLASS.name:
        return entry.stored.is_dense and not torch_private.intercepts_operations(type(tensor))
    return has_saved_context(entry, tensor) and all(map(is_filled_directly, inner_fills(fill)))


def has_saved_context(entry: Entry, tensor: torch.Tensor) -> bool:
    inner, rest = flatten(tensor)
    if (pickled := entry.link(ATTRIBUTES)) is None:
        return context.is_saved(entry.link(CONTEXT), rest)
    own = objects.own_attributes(tensor)
    others = own.keys() - inner.keys() - {torch_private.PARAMETER_MARK}
    return context.is_saved(pickled, {name: own[name] for name in others})


@torch.no_grad()
def adopt(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Give `tensor` all that `new` holds. Its inner tensors are filled, since others share them."""
    if not is_subclass(tensor):
        tensor.copy_(new)
        return
    own = objects.own_attributes(tensor)
    for name, value in objects.own_attributes(new).items():
        old = own.get(name)
        if not isinstance(value, torch.Tensor):
            objects.set_attribute(tensor, name, value)
        elif old is not None and type(old) is type(value) and _facts(old) == _facts(value):
            adopt(old, value)
        else:
            objects.set_attribute(tensor, name, value.to(tensor.device))


def _facts(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.layout is torch.strided or id(tensor)
