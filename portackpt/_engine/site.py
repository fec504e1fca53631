"""Places in the target: what is there, and how to put something else there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from .._file import paths
from .._file.entry import Entry
from .kind import Kind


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
    def anchor(self) -> Slot:
        return self.parent.anchor if self.parent else self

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


class HeldAs(Protocol):
    """The attribute in which something lies, as the code of its holder's class treats it."""

    @property
    def holder(self) -> Any: ...

    @property
    def is_assigned(self) -> bool:
        """Whether methods put another object in its place."""

    @property
    def is_updated(self) -> bool:
        """Whether methods update it from its earlier value."""

    @property
    def is_late(self) -> bool:
        """Whether methods create it, and the constructor does not."""

    @property
    def is_kept(self) -> bool:
        """Whether it is one object for its holder's whole life, and the holder's to change."""

    def is_made_with(self, *names: str) -> bool:
        """Whether the constructor uses one of these names to make it."""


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
    held_as: HeldAs | None = None
    is_item: bool = False  # it lies in a container there, or in a sequence in the tree

    def may_change(self, kind: Kind) -> bool:
        """Whether it is changed in place, rather than replaced.

        A list in an attribute may well be the caller's batch, but an object there is a part.
        """
        if not (kind.mutable and kind.is_container):
            return kind.mutable
        is_own = self.is_given or bool(self.held_as and not self.is_item and self.held_as.is_kept)
        attributes = kind.side_attributes(self.obj) if kind.class_of(self.obj) else None
        is_object = bool(attributes) and attributes is not self.obj
        return self.slot is None or is_object or (is_own and not self.is_value)

    def child(self, kind: Kind, name: str, key: Any, obj: Any, entry: Entry | None) -> Site:
        is_value = kind.is_container and self.is_value
        slot = last_resort = None
        if self.may_change(kind):
            slot = Slot(kind, key, self.obj)
        elif self.slot is not None and (is_value or not self.is_given):
            slot = Slot(kind, key, parent=self.slot)
        elif (outer := self.slot or self.last_resort) and not kind.side_attributes(self.obj):
            last_resort = Slot(kind, key, parent=outer)
        path, above = paths.join(self.path, name), self.entry or self.above
        is_given = self.is_given and kind.is_transparent(self.obj)
        held_as = kind.held_as(self.obj, key, self.held_as)
        is_item = kind.is_container and (self.is_item or kind.sequence or not is_given)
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
            held_as,
            is_item,
        )
