"""The one primitive under save, load, restore, clone and move."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Unstorable(Exception):
    """A value cannot be stored or rebuilt. The message completes "<path> is ..."."""


class Parts(NamedTuple):
    items: dict[Any, Any]  # what paths go through
    extras: dict[str, Any]  # what only rebuilding needs; stored under reserved names


class Kind:
    """How to take apart and rebuild the objects of some classes."""

    name: str  # the `type` attribute in a file
    base: type | None = None  # the class that a file need not name
    sequence = False  # items are keyed 0, 1, 2 ...
    mutable = True  # has an identity, a blank and `put`
    keeps_identity = False  # is rebuilt whole, yet its users can change it, so it is stored once
    stateful = False  # `restore` hands it a state rather than going inside
    has_state_view = False  # paths show its state dict; its parts are stored under `.object`
    opaque = False  # clone, move and restore do not look inside

    def class_of(self, obj: Any) -> type | None:
        """The class that a file has to name."""
        return None if type(obj) is self.base else type(obj)

    def split(self, obj: Any) -> Parts:
        raise NotImplementedError

    def blank(self, cls: Any) -> Any:
        """An empty object, made before its parts so that they can refer to it; or None."""
        return None

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        raise NotImplementedError

    def vet(self, obj: Any) -> None:
        """Called on an object that was rebuilt from a file, which may be a stranger's."""

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        """What `obj` itself holds. `split` may hand out copies or leave things out."""
        return self.split(obj).items.items()

    def owns(self, obj: Any, key: Any) -> bool:
        """Whether this is a home of the child, rather than one more way to reach it."""
        return True

    def put(self, obj: Any, key: Any, value: Any) -> None:
        obj[key] = value

    def state(self, obj: Any) -> Any:
        return obj.state_dict()

    def load_state(self, obj: Any, state: Any) -> None:
        obj.load_state_dict(state)


class Record(Kind):
    """A value that is rebuilt whole from named fields."""

    mutable = False
    opaque = True

    def __init__(
        self,
        name: str,
        base: type | None,
        fields: Callable[[Any], dict[str, Any]],
        make: Callable[..., Any],
        *,
        keeps_identity: bool = False,
    ) -> None:
        self.keeps_identity = keeps_identity
        self.name, self.base, self._fields, self._make = name, base, fields, make

    def class_of(self, obj: Any) -> type | None:
        return None

    def split(self, obj: Any) -> Parts:
        return Parts(self._fields(obj), {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return self._make(**parts.items)
