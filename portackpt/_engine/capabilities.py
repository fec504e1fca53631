"""Mixins for abilities that only some kinds have. The engine finds them with `isinstance`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._file.entry import Entry
from .._file.node import Node
from .kind import Kind, Parts


class Assigns(Kind):
    """A kind whose objects can take the contents of a saved one.

    `restore` then keeps the object, so the caller's other references to it see the saved state.
    """

    def assign(self, obj: Any, saved: Any) -> None:
        """Give `obj` the contents of `saved`, which has just been built from the file."""
        raise NotImplementedError

    def can_assign(self, obj: Any, entry: Entry) -> bool:
        """Whether `assign` can take this saved value. If it cannot, the value replaces `obj`."""
        return entry.type == self.name

    def is_saved(self, obj: Any, entry: Entry) -> bool:
        """Return True if `obj` already has the saved contents. False is always safe."""
        return False

    def shows_children(self, obj: Any) -> bool:
        """Whether the file holds the object's `children` as they are, not a state made of them."""
        return True


class Unwraps(Kind):
    """A kind whose objects may be inside wrappers, such as DistributedDataParallel.

    Paths leave the wrappers out. The kind's `encode` gets the object with its wrappers, and its
    `match` finds the same in `Site.wrapped`.
    """

    def unwrap(self, obj: Any) -> Any:
        """Return the object inside the wrappers, or `obj` itself if it is not a wrapper."""
        raise NotImplementedError


class Refers(Kind):
    """A kind whose children belong elsewhere in the tree, as an optimizer's parameters do."""

    def owns(self, obj: Any, key: Any) -> bool:
        """Whether this child belongs to `obj` after all, and so has its path under it."""
        return False


class Sanitizes(Kind):
    """A kind whose objects need repair after they have been given parts from a file."""

    def sanitize(self, obj: Any) -> None:
        """Add what an older file lacks and drop what is unsafe, or raise Unstorable."""
        raise NotImplementedError


class InBulk(Kind):
    """A kind that can split and build many objects at once, faster than one by one."""

    def items_of_all(self, objects: list[Any]) -> list[dict[Any, Any]] | None:
        """Return the items that `split` would give for each object. All are of one class.

        Return None unless the objects have no extras and are all valid.
        """
        return None

    def build_like(
        self, first: Any, parts: Parts, rows: Iterable[tuple[Any, ...]]
    ) -> list[Any] | None:
        """Return an object like `first` for each row of items.

        `first` has been built from `parts` and validated. Return None if each of the others has to
        be built and validated in the same way.
        """
        raise NotImplementedError


class HasPlainForm(Kind):
    """A kind whose objects become something other than a dict under `rebuild=False`."""

    def untrusted_kind(self) -> Kind:
        """Return the kind that builds the object when its class is not trusted."""
        return AS_DICT

    def plain_form(self, parts: Parts) -> Any:
        """Return plain data for parts that `rebuild=False` has left unfit for `build`, or None."""
        return None


class ReadsOtherTypes(Kind):
    """A kind whose objects a file may hold under a `type` other than the kind's `name`."""

    def builder_for(self, node: Node) -> Kind | None:
        """Return the kind that builds a group of such a type, or None if no kind can."""
        raise NotImplementedError


class CopiesItself(Kind):
    """A kind whose objects `clone` copies with `copy.deepcopy`, as it does `opaque` ones."""

    def copies_itself(self, obj: Any) -> bool:
        """Whether `obj` is copied that way. If not, it is split and built like any other."""
        return True

    def relink(self, obj: Any, made: Any, copy: Callable[[Any], Any]) -> None:
        """Repair `made`, the deep copy of `obj`. `copy` returns the clone of any other object."""


class HasSideAttributes(Kind):
    """A kind whose objects have attributes without paths, such as a parameter's `main_grad`.

    Those attributes move with the object.
    """

    def side_attributes(self, obj: Any, /) -> dict[str, Any]:
        """Return the object's own dict of those attributes, not a copy of it."""
        raise NotImplementedError


class HasOptimizerState(Kind):
    """A kind whose objects hold state for parameters, which goes to each parameter's device."""

    def parameter_states(self, obj: Any) -> Mapping[Any, Any]:
        """Return the state, keyed by parameter or by the parameter's number."""
        raise NotImplementedError


class MayBeSharded(Kind):
    """A kind whose objects may be spread over ranks, so that all must save or restore together."""

    def is_sharded(self, obj: Any) -> bool:
        """Whether `obj` is spread over ranks."""
        raise NotImplementedError


class HoldsData(Kind):
    """A kind whose objects refer to a dataset, which is not saved and is too large to search."""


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
