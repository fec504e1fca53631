"""Places in the target: what is there, and how to put something else there."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .._file import paths
from .._file.entry import Entry
from .kind import Kind


def _references(kind: Kind, holder: Any, key: Any) -> int:
    return sys.getrefcount(kind.get(holder, key))


_ONLY_ITS_HOLDER = _references(Kind(), {0: object()}, 0)


class Slot:
    """A key of a holder that may be changed, or else of the container in the slot `parent`.

    A slot does not hold its value, so that `is_private` can count who does.
    """

    __slots__ = ("aliases", "depth", "holder", "key", "kind", "parent")

    def __init__(
        self, kind: Kind, key: Any, holder: Any = None, parent: Slot | None = None
    ) -> None:
        self.kind, self.key, self.holder, self.parent = kind, key, holder, parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.aliases: list[Slot] = []  # those that have the same object, and get the same new one

    @property
    def anchor(self) -> Slot:
        return self.parent.anchor if self.parent else self

    @property
    def place(self) -> tuple[Any, ...]:
        """Equal for slots that lead to the same value in the same way."""
        return (self.parent.place if self.parent else id(self.holder)), self.key

    def get(self) -> Any:
        return self.kind.get(self.parent.get() if self.parent else self.holder, self.key)

    def is_private(self) -> bool:
        """Whether its value can be reached only through this slot."""
        if self.parent and not self.parent.is_private():
            return False
        holder = self.parent.get() if self.parent else self.holder
        return _references(self.kind, holder, self.key) == _ONLY_ITS_HOLDER


def put_all(changes: Iterable[tuple[Slot, Any]]) -> None:
    """A container that is immutable, or that something else can see, is replaced by a copy."""
    pending: defaultdict[int, list[tuple[Slot, Any]]] = defaultdict(list)

    def add(slot: Slot, value: Any) -> None:
        for each in (slot, *slot.aliases):
            pending[each.depth].append((each, value))

    for change in changes:
        add(*change)
    while pending:
        by_parent: defaultdict[tuple[Slot, Kind], dict[Any, Any]] = defaultdict(dict)
        for slot, value in pending.pop(max(pending)):
            if slot.get() is value:
                continue
            if slot.parent is None:
                slot.kind.put(slot.holder, slot.key, value)
            else:
                by_parent[slot.parent, slot.kind][slot.key] = value
        for (parent, kind), items in by_parent.items():
            if kind.mutable and parent.is_private():
                for key, value in items.items():
                    kind.put(parent.get(), key, value)
            else:
                add(parent, kind.replaced(parent.get(), items))


class Site(NamedTuple):
    """An object of the target, with what the file has for it."""

    obj: Any
    path: str
    slot: Slot | None  # None if nothing else can be put in its place
    entry: Entry | None
    above: Entry  # the nearest entry that the file has
    is_given: bool = True  # the caller put it in the tree, so its memory may be written
    # For what is kept beside a state dict, and need not fit: what matches it in its kind's place.
    as_attribute: Callable[[Any, Kind, Site], None] | None = None
    beside: Any = None  # an array on whose device new ones are made
    is_value: bool = False  # though it is given, a container here is replaced by a changed copy
    last_resort: Slot | None = None  # without a slot: its place in a copy of the tuple around it

    def child(self, kind: Kind, name: str, key: Any, obj: Any, entry: Entry | None) -> Site:
        # A list in an attribute may well be the caller's batch, but an object there is a part.
        is_value = kind.is_container and (self.is_value or not self.is_given)
        slot = last_resort = None
        if kind.mutable and not (is_value and self.slot):
            slot = Slot(kind, key, self.obj)
        elif self.slot is not None and (is_value or not self.is_given):
            slot = Slot(kind, key, parent=self.slot)
        elif (outer := self.slot or self.last_resort) and not kind.side_attributes(self.obj):
            last_resort = Slot(kind, key, parent=outer)
        path, above = paths.join(self.path, name), self.entry or self.above
        is_given = self.is_given and kind.is_transparent(self.obj)
        return Site(
            obj,
            path,
            slot,
            entry,
            above,
            is_given,
            self.as_attribute,
            self.beside,
            is_value,
            last_resort,
        )
