"""Mixins for what only some kinds can do. The engine asks with `isinstance`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._file.entry import Entry
from .._file.node import Node
from .kind import Kind, Parts


class Assigns(Kind):
    """An object that takes a saved one's contents, so that the caller's names for it stay good."""

    def assign(self, obj: Any, saved: Any) -> None:
        """Give `obj` the contents of `saved`, which has just been built from the file."""
        raise NotImplementedError

    def can_assign(self, obj: Any, entry: Entry) -> bool:
        """Whether `assign` takes this saved value. If not, the value replaces `obj`."""
        return entry.type == self.name

    def is_saved(self, obj: Any, entry: Entry) -> bool:
        """A yes means that `obj` has the saved contents already."""
        return False

    def shows_children(self, obj: Any) -> bool:
        """Whether its `children` are stored as they are, rather than a state made of them."""
        return True


class Unwraps(Kind):
    """Its objects may come in wrappers, such as DistributedDataParallel, that paths leave out.

    Its `encode` gets the object in its wrappers, and its `match` finds that in `Site.wrapped`.
    """

    def unwrap(self, obj: Any) -> Any:
        """The object inside, or `obj` if that is no wrapper."""
        raise NotImplementedError


class Refers(Kind):
    """It holds objects that belong elsewhere in the tree, as an optimizer does its parameters."""

    def owns(self, obj: Any, key: Any) -> bool:
        """Whether this child is an exception, and has its path here."""
        return False


class Sanitizes(Kind):
    """An object needs mending after it has been given a file's parts."""

    def sanitize(self, obj: Any) -> None:
        """Add what an older file lacks and drop what is unsafe, or raise Unstorable."""
        raise NotImplementedError


class InBulk(Kind):
    """Many of its objects can be taken apart and built faster than one by one."""

    def items_of_all(self, objects: list[Any]) -> list[dict[Any, Any]] | None:
        """What `split` would give for objects of one class, if it has no extras and is valid."""
        return None

    def build_like(
        self, first: Any, parts: Parts, rows: Iterable[tuple[Any, ...]]
    ) -> list[Any] | None:
        """An object for each row of items, given one that was built of `parts` and validated.

        None if each needs that same care.
        """
        raise NotImplementedError


class HasPlainForm(Kind):
    """Under `rebuild=False` it becomes other plain data than a dict of its items."""

    def untrusted_kind(self) -> Kind:
        """What builds it when its class is not trusted."""
        return AS_DICT

    def plain_form(self, parts: Parts) -> Any:
        """Plain data, if `rebuild=False` has made parts that it cannot be built from; or None."""
        return None


class ReadsOtherTypes(Kind):
    """A file may have an object of one of its classes under another `type` than its `name`."""

    def builder_for(self, node: Node) -> Kind | None:
        """What builds a group of such a type, if anything can."""
        raise NotImplementedError


class CopiesItself(Kind):
    """`clone` leaves it to `copy.deepcopy`, as it does whatever is `opaque`."""

    def copies_itself(self, obj: Any) -> bool:
        """If not, this object is split and built like any other."""
        return True

    def relink(self, obj: Any, made: Any, copy: Callable[[Any], Any]) -> None:
        """Mend what `copy.deepcopy` made of `obj`. `copy` gives the clone of any other object."""


class HasSideAttributes(Kind):
    """It has attributes without paths, such as a parameter's `main_grad`, that move with it."""

    def side_attributes(self, obj: Any, /) -> dict[str, Any]:
        """The object's own table of them, not a copy."""
        raise NotImplementedError


class HasOptimizerState(Kind):
    """Some of its arrays go to the device of the parameter that they are for."""

    def parameter_states(self, obj: Any) -> Mapping[Any, Any]:
        """The state, by parameter or by number."""
        raise NotImplementedError


class MayBeSharded(Kind):
    """Some of its objects are spread over ranks, so that saving or restoring one takes them all."""

    def is_sharded(self, obj: Any) -> bool:
        raise NotImplementedError


class HoldsData(Kind):
    """It leads to a dataset, which is not saved, and is too large to be searched."""


def side_attributes(kind: Kind, obj: Any) -> dict[str, Any]:
    return kind.side_attributes(obj) if isinstance(kind, HasSideAttributes) else {}


class _AsDict(Kind):
    name = "data"

    def blank(self, cls: Any) -> Any:
        return {}

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        blank.update(parts.items)
        return parts.extras.get("state", blank)


AS_DICT = _AsDict()
