"""`Site`: an object of the target, with what the file has for it and how it is held."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from .._file import paths
from .._file.entry import Entry
from .capabilities import side_attributes
from .kind import Kind
from .slot import Slot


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


class HasAttributes(Kind):
    """A kind whose children are attributes, so their class's code decides how each is restored."""

    def is_transparent(self, obj: Any) -> bool:
        """Whether its children count as put in the tree by the caller, as a dict's items do."""
        raise NotImplementedError

    def held_as(self, obj: Any, key: Any, outer: HeldAs | None) -> HeldAs | None:
        """Return the attribute that holds this child. `outer` is the one that holds `obj`."""
        return outer


class Site(NamedTuple):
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
    wrapped: Any = None  # `obj` in its wrappers, for a kind that `Unwraps`

    def may_change(self, kind: Kind) -> bool:
        """Whether it is changed in place, rather than replaced.

        A list in an attribute may well be the caller's batch, but an object there is a part.
        """
        if not (kind.mutable and kind.is_container):
            return kind.mutable
        is_own = self.is_given or bool(self.held_as and not self.is_item and self.held_as.is_kept)
        attributes = side_attributes(kind, self.obj) if kind.class_of(self.obj) else None
        is_object = bool(attributes) and attributes is not self.obj
        return self.slot is None or is_object or (is_own and not self.is_value)

    def child(self, kind: Kind, name: str, key: Any, obj: Any, entry: Entry | None) -> Site:
        is_value = kind.is_container and self.is_value
        slot = last_resort = None
        if self.may_change(kind):
            slot = Slot(kind, key, self.obj)
        elif self.slot is not None and (is_value or not self.is_given):
            slot = Slot(kind, key, parent=self.slot)
        elif (outer := self.slot or self.last_resort) and not side_attributes(kind, self.obj):
            last_resort = Slot(kind, key, parent=outer)
        path, above = paths.join(self.path, name), self.entry or self.above
        is_given, held_as = self.is_given and kind.is_container, self.held_as
        if isinstance(kind, HasAttributes):
            is_given = self.is_given and kind.is_transparent(self.obj)
            held_as = kind.held_as(self.obj, key, held_as)
        is_item = kind.is_container and (self.is_item or kind.sequence or not is_given)
        holding = self.as_attribute, self.beside, is_value, last_resort, held_as, is_item
        return Site(obj, path, slot, entry, above, is_given, *holding)
