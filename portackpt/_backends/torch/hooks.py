"""Hook tables and their handles.

A hook's id comes from a counter of the process, so a saved id could collide with a later one. Ids
are therefore stored as bare identities, and each gets a new number when it is rebuilt.
"""

from __future__ import annotations

import types
import weakref
from collections import OrderedDict
from typing import Any

from torch.utils.hooks import RemovableHandle

from ..._engine.capabilities import HasPlainForm
from ..._engine.encode import Encoder, Encodes
from ..._engine.kind import Kind, Parts, Unstorable
from ..._engine.registry import kind_of
from ..._engine.walk import walk
from .. import transformers
from ..python.callables import Callable
from ..python.objects import MayBeBorrowed
from ..python.values import Struct
from . import torch_private


class HookId:
    pass


class HookTable:
    table: dict[int, Any]


# A module and a handle must hand out the same object, for as long as a traversal holds it.
_IDS: weakref.WeakValueDictionary[int, HookId] = weakref.WeakValueDictionary()
_TABLES: weakref.WeakValueDictionary[int, HookTable] = weakref.WeakValueDictionary()


def _table_for(table: dict[int, Any]) -> HookTable:
    made = _TABLES.setdefault(id(table), HookTable())
    made.table = table
    return made


def take_tables(attributes: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
    """Remove the tables called `names` from `attributes`; return extras for those in use."""
    tables = {name: attributes.pop(name) for name in sorted(names) if name in attributes}
    used = {name: _table_for(table) for name, table in tables.items() if table}
    return {"hooks": used} if used else {}


def check_tables(parts: Parts) -> bool:
    """Whether the extras have nothing but hook tables, under names that such tables have."""
    tables = parts.extras.get("hooks", {})
    if not all(type(each) is OrderedDict for each in tables.values()):
        raise TypeError("its '.hooks' holds something that is not a table of hooks")
    return all(type(name) is str and "_hooks" in name for name in tables)


class Id(Kind):
    name = "hook_id"
    base = HookId

    def split(self, obj: Any) -> Parts:
        return Parts({}, {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return RemovableHandle(OrderedDict()).id


def _is_around_a_hook(obj: Any) -> bool:
    return (kind := kind_of(obj)).is_container or kind.name in ("partial", "load_hook")


class Hooks(Encodes):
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

    def encode(self, encoder: Encoder, obj: Any, path: str) -> None:
        """A hook may be the training loop, or be bound to it. That is no part of the model."""
        for _, each, kind, _ in walk(list(obj.table.values()), enters=_is_around_a_hook):
            is_object = kind.mutable and not (kind.is_container or encoder.known(each))
            if is_object and any(visit.obj is encoder.holder for visit in walk(each)):
                why = f"a {type(each).__qualname__} that holds the model, and is not in the tree"
                encoder.leave_out(each, why)

    def blank(self, cls: Any) -> Any:
        return OrderedDict()

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        if not all(
            type(e) is tuple and len(e) == 2 and type(e[0]) is int for e in parts.items.values()
        ):
            raise TypeError("it does not hold pairs of an id and a hook")
        blank.update(parts.items.values())
        return blank


class Handle(MayBeBorrowed):
    name = "hook_handle"
    base = RemovableHandle
    item_types = types.MappingProxyType({"id": int, "tables": list})

    def split(self, obj: Any) -> Parts:
        tables = [reference() for reference in (obj.hooks_dict_ref, *obj.extra_dict_ref)]
        live = [_table_for(table) for table in tables if table is not None and obj.id in table]
        return Parts({"id": _IDS.setdefault(obj.id, HookId()), "tables": live}, {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        first, *others = parts.items["tables"] or [OrderedDict()]
        handle = RemovableHandle(first, extra_dict=others)
        handle.id = parts.items["id"]
        return handle

    def children(self, obj: Any) -> tuple[()]:
        return ()


class LoadHook(HasPlainForm):
    """The wrapper that torch puts around a `load_state_dict` pre-hook."""

    name = "load_hook"
    base = torch_private.WrappedHook
    mutable = False

    def split(self, obj: Any) -> Parts:
        return Parts({"hook": obj.hook, "module": obj.module() if obj.with_module else None}, {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return cls(parts.items["hook"], parts.items["module"])

    def validate(self, cls: Any, parts: Parts) -> None:
        if isinstance(parts.items["hook"], type):
            # Torch's wrapper would take all of the class's methods as attributes of its own.
            raise Unstorable("a load hook that is a class")

    def plain_form(self, parts: Parts) -> Any:
        return parts.items if isinstance(parts.items.get("module"), dict) else None


class Function(Callable):
    """One closure of torch's can be made again."""

    base = types.FunctionType

    def narrow(self, obj: Any) -> Kind:
        return WEIGHT_NORM_HOOK if torch_private.is_weight_norm_hook(obj) else self


WEIGHT_NORM_HOOK = Struct(
    "weight_norm_hook",
    None,
    lambda hook: {"name": torch_private.weight_norm_hook_name(hook)},
    torch_private.weight_norm_hook,
    {"name": str},
)
KINDS: list[Kind] = [Id(), Hooks(), Handle(), LoadHook(), Function(), WEIGHT_NORM_HOOK]
