"""Places in the target in which something else can be put."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from .kind import Kind
from .registry import kind_of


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


def put_all(changes: Iterable[tuple[Slot, Any]]) -> None:
    """A container that may not be changed is replaced by a changed copy."""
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
            add(parent, kind.replaced(parent.get(), items))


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
