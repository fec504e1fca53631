"""What sort of thing a part of the target is, which decides how it is restored."""

from __future__ import annotations

from collections import UserDict, UserList, deque
from typing import Any

import torch
from torch import nn

from .._load.survey import STATE_DICT_MARKS
from .._tree import containers, objects, registry
from .._tree.kind import Kind, Unstorable
from .._tree.walk import walk
from .source import Branch


def holds_state(obj: Any) -> bool:
    if isinstance(registry.kind_of(obj), registry.Registered):
        return False  # it can only be made anew
    return any(visit.kind is None or visit.kind.stateful for visit in walk(obj))


def is_trained(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def are_lists(branch: Branch | None, obj: Any) -> bool:
    """Whether both are lists or deques, and `select` and `rename` leave the saved one as it is."""
    if branch is None or not branch.is_whole or branch.is_reshaped:
        return False
    return branch.type in ("list", "deque") and isinstance(obj, (list, deque))


def is_data(obj: Any) -> bool:
    """Whether it holds nothing that others are bound to, so that the caller could empty it."""
    return not any(v.kind.stateful if v.kind else is_trained(v.obj) for v in walk(obj))


def is_detached_state(obj: Any) -> bool:
    """Unlike a module's, these state dicts are copies, at least in part."""
    return type(obj) is dict and any(obj.keys() >= marks for marks in STATE_DICT_MARKS)


def wraps_what_was_saved(obj: Any, branch: Branch | None) -> bool:
    """A UserDict or a UserList keeps its items in an attribute, which a saved dict has not."""
    if branch is None or not isinstance(obj, (UserDict, UserList)):
        return False
    saved = registry.BY_NAME.get(branch.type)
    wanted = containers.Mapping if isinstance(obj, UserDict) else containers.Sequence
    return isinstance(saved, wanted) and registry.kind_of(obj) is objects.OBJECT


def transient(kind: Kind, obj: Any) -> set[Any]:
    """The attributes that an object's `__getstate__` leaves out."""
    if kind is not objects.OBJECT:
        return set()
    try:
        items, extras = kind.split(obj)
    except Unstorable:
        return set()
    return set() if extras else objects.own_attributes(obj).keys() - items.keys()
