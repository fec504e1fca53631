"""Keeps restored attributes through load code, which needs them but may also reset them."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from typing import Any

from .kind import Parts
from .registry import kind_of
from .slot import Slot
from .walk import walk


def keep(slots: Iterable[Slot], restored: Container[int]) -> Callable[[], None]:
    """Returns what puts back the values of the slots that hold one of the `restored` ids."""
    kept = [
        (slot, _keeper(value, set()))
        for slot, value in ((slot, slot.get()) for slot in slots)
        if id(value) in restored
        or any(id(v.obj) in restored for v in walk(value, enters=lambda o: not kind_of(o).stateful))
    ]

    def put_back() -> None:
        for slot, again in kept:
            slot.kind.put(slot.holder, slot.key, again())

    return put_back


def _keeper(obj: Any, seen: set[int]) -> Callable[[], Any]:
    """Returns what gives `obj`, or a container that is as `obj` is now."""
    kind = kind_of(obj)
    if not kind.is_container or id(obj) in seen:
        return lambda: obj
    seen.add(id(obj))
    items, extras = kind.split(obj)
    children = {key: _keeper(child, seen) for key, child in items.items()}

    def again() -> Any:
        then, now = {key: child() for key, child in children.items()}, kind.split(obj).items
        if then.keys() == now.keys() and all(now[key] is child for key, child in then.items()):
            return obj
        return kind.build(type(obj), kind.blank(type(obj)), Parts(then, extras))

    return again
