"""Places in the target: putting something else there, and keeping it there through load code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import Any

from .kind import Kind, Parts
from .registry import kind_of
from .walk import walk


class Slot:
    """A key of a holder that may be changed, or else of the container in the slot `parent`.

    A slot does not hold its value, so an old array is freed as soon as it is taken out.
    """

    __slots__ = ("aliases", "depth", "holder", "key", "kind", "parent")

    def __init__(
        self, kind: Kind, key: Any, holder: Any = None, parent: Slot | None = None
    ) -> None:
        self.kind, self.key, self.holder, self.parent = kind, key, holder, parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.aliases: list[Slot] = []  # those that have the same object, and get the same new one

    @property
    def place(self) -> tuple[Any, ...]:
        """Equal for slots that lead to the same value in the same way."""
        return (self.parent.place if self.parent else id(self.holder)), self.key

    def get(self) -> Any:
        return self.kind.get(self.parent.get() if self.parent else self.holder, self.key)


class Lookup:
    """The values of many slots, while the target does not change. It opens each holder once."""

    def __init__(self) -> None:
        self._getters: dict[tuple[int, Kind], tuple[Any, Callable[[Any], Any]]] = {}

    def holder(self, slot: Slot) -> Any:
        return self.value(slot.parent) if slot.parent else slot.holder

    def value(self, slot: Slot) -> Any:
        holder = self.holder(slot)
        if (key := (id(holder), slot.kind)) not in self._getters:
            self._getters[key] = holder, slot.kind.getter(holder)  # which keeps the id in use
        return self._getters[key][1](slot.key)


def put_all(changes: Iterable[tuple[Slot, Any]]) -> None:
    """A container that may not be changed is replaced by a changed copy."""
    pending: defaultdict[int, list[tuple[Slot, Any]]] = defaultdict(list)

    def add(slot: Slot, value: Any) -> None:
        for each in (slot, *slot.aliases):
            pending[each.depth].append((each, value))

    for change in changes:
        add(*change)
    while pending:
        lookup = Lookup()
        by_holder: dict[tuple[Slot | int, Kind], tuple[Slot, dict[Any, Any]]] = {}
        for slot, value in pending.pop(max(pending)):
            _, items = by_holder.setdefault((slot.parent or id(slot.holder), slot.kind), (slot, {}))
            if slot.key in items or lookup.value(slot) is not value:
                items[slot.key] = value
        for slot, items in by_holder.values():
            if items and slot.parent:
                add(slot.parent, slot.kind.replaced(lookup.holder(slot), items))
            elif items:
                slot.kind.update(slot.holder, items)


class _Contents(Kind):
    def get(self, obj: Any, key: Any) -> Any:
        return obj

    def put(self, obj: Any, key: Any, value: Any) -> None:
        kind: Any = kind_of(obj)
        kind.assign(obj, value)


_CONTENTS = _Contents()


def contents_of(obj: Any) -> Slot:
    """Putting a value there gives `obj`, whose kind `Assigns`, that value's contents."""
    return Slot(_CONTENTS, None, obj)


def keep(slots: Iterable[Slot], restored: Container[int]) -> Callable[[], None]:
    """Returns what puts back the values of the slots that hold one of the `restored` ids.

    Load code needs the restored attributes, but may also reset them.
    """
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
