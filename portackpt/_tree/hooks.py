"""Hook tables and their handles.

A hook's id comes from a counter of the process, so a saved id could collide with a later one. Ids
are therefore stored as bare identities, and each gets a new number when it is rebuilt.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Any

from torch.utils.hooks import RemovableHandle

from .._adapters import torch_private, transformers
from .kind import Kind, Parts, Record


class HookId:
    pass


class HookTable:
    table: dict[int, Any]


# A module and a handle must hand out the same stand-in, for as long as a traversal holds it.
_IDS: weakref.WeakValueDictionary[int, HookId] = weakref.WeakValueDictionary()
_TABLES: weakref.WeakValueDictionary[int, HookTable] = weakref.WeakValueDictionary()


def _stand_in(table: dict[int, Any]) -> HookTable:
    stand_in = _TABLES.setdefault(id(table), HookTable())
    stand_in.table = table
    return stand_in


def take_tables(attributes: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
    """Remove the tables called `names` from `attributes`; return extras for those in use."""
    tables = {name: attributes.pop(name) for name in sorted(names) if name in attributes}
    used = {name: _stand_in(table) for name, table in tables.items() if table}
    return {"hooks": used} if used else {}


class Id(Kind):
    name = "hook_id"
    base = HookId

    def split(self, obj: Any) -> Parts:
        return Parts({}, {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return RemovableHandle(OrderedDict()).id


class Table(Kind):
    name = "hooks"
    base = HookTable
    sequence = True

    def split(self, obj: Any) -> Parts:
        pairs = [
            (_IDS.setdefault(number, HookId()), hook)
            for number, hook in obj.table.items()
            if not transformers.installs_again(hook)
        ]
        return Parts(dict(enumerate(pairs)), {})

    def blank(self, cls: Any) -> Any:
        return OrderedDict()

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        blank.update(parts.items.values())
        return blank


class Handle(Kind):
    name = "hook_handle"
    base = RemovableHandle

    def split(self, obj: Any) -> Parts:
        tables = [reference() for reference in (obj.hooks_dict_ref, *obj.extra_dict_ref)]
        live = [_stand_in(table) for table in tables if table is not None and obj.id in table]
        return Parts({"id": _IDS.setdefault(obj.id, HookId()), "tables": live}, {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        first, *others = parts.items["tables"] or [OrderedDict()]
        handle = RemovableHandle(first, extra_dict=others)
        handle.id = parts.items["id"]
        return handle

    def children(self, obj: Any) -> tuple[()]:
        return ()


class LoadHook(Kind):
    """The wrapper that torch puts around a `load_state_dict` pre-hook."""

    name = "load_hook"
    base = torch_private.WrappedHook
    mutable = False

    def split(self, obj: Any) -> Parts:
        return Parts({"hook": obj.hook, "module": obj.module() if obj.with_module else None}, {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return cls(parts.items["hook"], parts.items["module"])


WEIGHT_NORM_HOOK = Record(
    "weight_norm_hook",
    None,
    lambda hook: {"name": torch_private.weight_norm_hook_name(hook)},
    torch_private.weight_norm_hook,
)
KINDS: list[Kind] = [Id(), Table(), Handle(), LoadHook(), WEIGHT_NORM_HOOK]
