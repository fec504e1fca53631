"""The kind of modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from ...._engine.capabilities import CopiesItself, MayBeSharded, Refers, Sanitizes, Unwraps
from ...._engine.encode import Encoder, Encodes
from ...._engine.kind import Parts, Unstorable
from ...._engine.placement import FollowsDevices, Placement
from ...._engine.planner import Matches, Planner
from ...._engine.site import Site
from ...._file import names, paths
from ...._file.node import Node
from ... import transformers
from ...python import methods
from ...python.objects import MayBeBorrowed
from ...state_dicts import SavedModule
from .. import hooks, torch_private
from . import matching, validation, view
from .structure import (
    HOOK_TABLES,
    is_fully_sharded,
    own_hooks,
    plain_attributes,
    unwrap,
    without_sharding,
)

_MEMBERS = torch_private.MEMBER_TABLES


class Module(
    SavedModule,
    Encodes,
    Matches,
    Unwraps,
    Refers,
    Sanitizes,
    MayBeBorrowed,
    CopiesItself,
    FollowsDevices,
    MayBeSharded,
):
    """Its items are everything that `getattr` reaches; its extras say which is which."""

    trusted_with_package = True
    _LISTS = dict.fromkeys((*_MEMBERS, "non_persistent"), list)
    extra_types = MappingProxyType({**_LISTS, "hooks": dict, "parametrized": bool})

    def unwrap(self, obj: Any) -> Any:
        return unwrap(obj)

    def class_of(self, obj: Any) -> type:
        cls = torch_private.class_before_sharding(type(obj))
        cls = cls.__bases__[0] if parametrize.is_parametrized(obj) else cls
        return torch_private.class_before_sharding(cls)  # either may have come first

    def is_sharded(self, obj: Any) -> bool:
        """Its parameters are plain tensors from a forward pass until the backward one."""
        return is_fully_sharded(obj)

    def attributes_of(self, state: dict[str, Any]) -> dict[str, Any]:
        return transformers.without_transient(dict(state))

    def split(self, obj: Any) -> Parts:
        if reason := torch_private.why_not_rebuildable(obj):
            raise Unstorable(reason)
        cls: Any = self.class_of(obj)
        try:
            state = cls.__getstate__(obj)
        except Exception as error:
            raise Unstorable(f"a module whose __getstate__ fails ({error})") from error
        if not isinstance(state, dict) or not all(name in state for name in _MEMBERS.values()):
            raise Unstorable(
                "a module whose __getstate__ does not return the usual attributes of a module"
            )
        items = self.attributes_of(state)
        for mark in torch_private.COMPILED_MARKS:
            items.pop(mark, None)
        extras = hooks.take_tables(items, HOOK_TABLES)
        if items.get(torch_private.BACKWARD_HOOK_STYLE, False) is None:
            del items[torch_private.BACKWARD_HOOK_STYLE]
        if transient := items.pop(torch_private.NON_PERSISTENT, None):
            extras["non_persistent"] = sorted(transient)
        for role, members in [(role, items.pop(table)) for role, table in _MEMBERS.items()]:
            if shadowed := items.keys() & members.keys():
                raise Unstorable(f"a module with two attributes called {shadowed.pop()!r}")
            if members:
                extras[role] = list(members)
                items.update(members)
        if parametrize.is_parametrized(obj):
            extras["parametrized"] = True
        return Parts(items, extras)

    def blank(self, cls: Any) -> Any:
        try:
            return cls.__new__(cls)
        except TypeError:  # it wants the constructor's arguments
            return object.__new__(cls)

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        items, extras = dict(parts.items), parts.extras
        transformers.construct(blank)
        state = {**vars(nn.Module()), **extras.get("hooks", {})}
        state[torch_private.NON_PERSISTENT] = set(extras.get("non_persistent", ()))
        for role, table in _MEMBERS.items():
            if absent := [name for name in extras.get(role, ()) if name not in items]:
                raise Unstorable(f"a module whose {absent[0]!r} was excluded")
            state[table] = {name: items.pop(name) for name in extras.get(role, ())}
        cls.__setstate__(blank, {**state, **items, **transformers.kernel_slots(cls)})
        if extras.get("parametrized"):
            torch_private.reparametrize(blank)
        if isinstance(blank, nn.RNNBase) and hasattr(blank, torch_private.FLAT_WEIGHTS):
            blank.flatten_parameters()
        return blank

    def sanitize(self, obj: Any) -> None:
        transformers.sanitize(obj)

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        for table in _MEMBERS.values():
            yield from list(getattr(obj, table).items())
        yield from plain_attributes(obj).items()
        for name in sorted(HOOK_TABLES):
            if own_hooks(obj, name):
                yield name, getattr(obj, name)

    def owns(self, obj: Any, key: Any) -> bool:
        return key not in vars(obj)

    def _table(self, obj: Any, key: Any) -> Any:
        tables = (getattr(obj, table) for table in _MEMBERS.values())
        return next((table for table in tables if key in table), vars(obj))

    def get(self, obj: Any, key: Any) -> Any:
        table = self._table(obj, key)
        return table[key] if key in table else None  # noqa: SIM401  TorchScript's have no `get`

    def put(self, obj: Any, key: Any, value: Any) -> None:
        self._table(obj, key)[key] = value

    def validate(self, cls: Any, parts: Parts) -> None:
        validation.check_module(cls, parts)

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        return view.encode(encoder, _AS_SAVED, obj, path)

    def match(self, planner: Planner, site: Site) -> None:
        matching.match(planner, self, site)

    def renames_keys(self, obj: Any) -> bool:
        return bool(own_hooks(obj, torch_private.LOAD_PRE_HOOKS))

    def caches(self, obj: Any) -> set[str]:
        return set(getattr(obj, torch_private.NON_PERSISTENT, ()))

    def is_borrowed(self, site: Site) -> bool:
        """One that is kept in a list, not as a child, is meant to be left alone."""
        return site.is_item or (site.slot is not None and site.slot.kind.stateful)

    def copies_itself(self, obj: Any) -> bool:
        return is_fully_sharded(obj) or hasattr(self.class_of(obj), "__deepcopy__")

    def relink(self, obj: Any, made: Any, copy: Callable[[Any], Any]) -> None:
        if isinstance(obj, torch.jit.ScriptModule):  # it copies its tensors by itself
            for old, new in zip(obj.modules(), made.modules(), strict=True):
                for table in (torch_private.parameters(old), torch_private.buffers(old)):
                    for name, tensor in table.items():
                        self.put(new, name, copy(tensor))

    def adapt_to_devices(self, obj: Any, path: str, placement: Placement | None) -> None:
        """A `torch.device` attribute goes where `device` sends its path."""
        for name, value in plain_attributes(obj).items() if placement else ():
            if placement and isinstance(value, torch.device):
                new = placement.by_path([paths.join(path, names.escape(name))])
                vars(obj)[name] = value if new is None else torch.device(new)


class _AsSaved(Module):
    """A file has the model as it was before it was sharded, while a clone keeps its hooks."""

    def attributes_of(self, state: dict[str, Any]) -> dict[str, Any]:
        return without_sharding(super().attributes_of(state))


MODULE, _AS_SAVED = Module(), _AsSaved()
methods.LOAD_CODE.update((torch_private.LOAD_METHOD, "set_extra_state"))
methods.PLUMBING.add(torch_private.MOVE_METHOD)
