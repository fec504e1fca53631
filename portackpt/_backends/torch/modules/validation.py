"""What a module may be rebuilt from. python/validation.py gives the reasons."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ...._engine.kind import Parts, Unstorable
from ...python.validation import NEXT_CLASS, check_attributes, is_list_of
from .. import hooks, torch_private
from .structure import MACHINERY, TABLE_KEYS


def check_module(cls: type, parts: Parts) -> None:
    items, extras = parts
    roles = {"parameters": torch.Tensor, "buffers": torch.Tensor, "modules": nn.Module}
    if not all(is_list_of(extras.get(role, []), str) for role in (*roles, "non_persistent")):
        raise TypeError("it has something else where it needs a list of names")
    members = {name: base for role, base in roles.items() for name in extras.get(role, ())}
    for name, base in members.items():
        if not isinstance(items.get(name), (base, type(None))):
            raise Unstorable(f"a module whose {name!r} is not a {base.__name__}")
    attributes = {name: value for name, value in items.items() if name not in members}
    check_attributes(cls, attributes)
    own_tables = (MACHINERY - {torch_private.BACKWARD_HOOK_STYLE}) & attributes.keys()
    if own_tables or not hooks.check_tables(parts):
        raise Unstorable("a module that has something else in place of one of torch's tables")
    if issubclass(cls, nn.ParameterDict):
        keys = items.get(TABLE_KEYS, {})
        if not isinstance(keys, dict) or not all(k in items and not hasattr(cls, k) for k in keys):
            raise Unstorable("a ParameterDict with a key that is not one of its items")
    if issubclass(cls, nn.RNNBase) and not _names_its_weights(items):
        raise Unstorable("a recurrent layer without the names of its weights")
    if extras.get("parametrized"):
        table = items.get("parametrizations")
        if type(table) is not nn.ModuleDict or any(
            name.startswith("__") or name == NEXT_CLASS for name in table
        ):
            raise Unstorable("a module with parametrizations of something that is not a tensor")


def _names_its_weights(items: dict[Any, Any]) -> bool:
    """Otherwise torch makes up names for as many layers as the file says."""
    by_layer = (
        items[n] for n in (torch_private.WEIGHT_NAMES_BY_LAYER, "all_weights") if n in items
    )
    return (
        is_list_of(items.get(torch_private.FLAT_WEIGHT_NAMES), str)
        and all(
            is_list_of(layers, list) and layers and is_list_of(layers[0], str)
            for layers in by_layer
        )
        and isinstance(items.get(torch_private.WEIGHT_NAMES_BY_LAYER), list)
    )
