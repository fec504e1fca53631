"""`Kind`: one family of objects, and how to take one of them apart and build it again."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from .._file import names

Types: TypeAlias = Mapping[str, type | tuple[type, ...]]


class Unstorable(Exception):
    """A kind raises this for a value that it cannot store or rebuild.

    The engine adds the path, so write the message to complete the sentence "<path> is ...".
    """

    def __init__(self, what: str, remedy: str = "", *, at_load: str = "") -> None:
        """`remedy` tells the user what to do in a save, and `at_load` what to do in a load."""
        super().__init__(what)
        self.remedy = remedy or "say how to store its class with portackpt.register"
        self.at_load = at_load


class Parts(NamedTuple):
    """The parts of an object. Each part may be anything that `save` can store."""

    items: dict[Any, Any]  # the children, each of which gets a path under the object's
    extras: dict[str, Any]  # the rest of what `build` needs, stored under reserved names

    @property
    def state(self) -> Any:
        """The state that the object's `__setstate__`, or a function like it, is given."""
        return self.extras.get("state", self.items)


class Role(enum.IntEnum):
    """What `load` may change about an array."""

    FREE = 0
    EXACT = 1  # it keeps its dtype
    HOST = 2  # it keeps its dtype and stays on the CPU


class Kind:
    """Teaches `save`, `load`, `restore`, `clone` and `move` to handle one family of objects.

    A kind takes an object apart with `split`, and makes it again with `build`. It also needs a
    `name`, which is written to the file, and a `base`, which is the class that it handles. This
    example also has the mixin `Assigns`, so that `restore` keeps the caller's object and gives it
    the saved contents:

        from portackpt._engine import registry
        from portackpt._engine.capabilities import Assigns
        from portackpt._engine.kind import Kind, Parts

        class Shelf:  # some library's container
            def __init__(self, label):
                self.label, self.things = label, {}

        class ShelfKind(Assigns, Kind):
            name, base, is_container = "shelf", Shelf, True

            def split(self, obj):
                return Parts(dict(obj.things), {"label": obj.label})

            def build(self, cls, blank, parts):
                shelf = Shelf(parts.extras["label"])
                shelf.things.update(parts.items)
                return shelf

            def get(self, obj, key):
                return obj.things.get(key)

            def put(self, obj, key, value):
                obj.things[key] = value

            def assign(self, obj, saved):
                obj.label, obj.things = saved.label, saved.things

        registry.add([ShelfKind()])

    If a shelf is saved under "s", its thing "a" has the path `s/a`. `restore` fills a shelf's
    tensors in place, as it would a dict's, and calls `assign` for the rest, such as the label. A
    container in a module's attribute is replaced instead, as a list would be.

    Set `is_container` if the object only holds other objects, `sequence` if its keys are 0, 1, 2
    and so on, and `mutable = False` if it cannot have a `put`. The comments below explain the other
    flags.

    To add a kind to the package:

    1. Put its code in a module of `_backends/`.
    2. Name its library and its saved types in `_backends/__init__.py`, so that the module is
       imported only when one of those appears.
    3. Make `build` harmless whatever parts it gets, because anyone can write a file that names the
       kind. `item_types` and `extra_types` give the class that each part must have, and `validate`
       can check more.
    4. Describe the new type in spec/libraries.md.

    An ability that only some kinds have is a mixin, which a kind lists before `Kind` among its
    bases. The simple mixins are in capabilities.py. Each of the others is beside the step that
    calls it: `Encodes` (encode.py), `Surveys` (survey.py), `Decodes` and `DecodesState`
    (decode.py), `Matches` (planner.py), `HasAttributes` (site.py), `NeedsClasses` (trust.py) and
    `FollowsDevices` (placement.py). For a family of arrays, derive from `Leaf` (leaf.py) instead.
    """

    name: str  # it is written to the file as the group's `type`
    base: type | None = None  # the class that it handles; a file has to name any other class
    names_class = True  # if False, no class is named, and `name` alone says what to build
    sequence = False  # its items are keyed 0, 1, 2 ...
    is_container = False  # its objects only hold others, as a list or a dict does
    mutable = True  # `put` changes an object; if False, a changed copy replaces the object
    is_shared = False  # an object with two paths stays one object, although it is not `mutable`
    opaque = False  # `clone`, `move` and `restore` do not look inside its objects
    is_matched = False  # `restore` matches each object by path, and never replaces its holder whole
    stateful = False  # `restore` gives an object its state, instead of going through its children
    role = Role.FREE  # what `load` may change about the arrays in its objects
    trusted_with_package = False  # naming a package in `trusted` allows its classes of this kind
    # The class that each part in a file must have. Without that check, a file could give a
    # constructor range(10**12) in place of a list.
    item_types: Types = MappingProxyType({})
    extra_types: Types = MappingProxyType({"attributes": dict})

    @property
    def shows_state(self) -> bool:
        """Whether an object's paths are those of its state dict, with its parts under `.object`."""
        return self.stateful and not self.opaque

    def narrow(self, obj: Any) -> Kind:
        """Return the kind for `obj`. Override this if the class alone does not decide that."""
        return self

    def class_of(self, obj: Any) -> type | None:
        """Return the class that the file has to name and `load` has to trust, or None."""
        return type(obj) if self.names_class and type(obj) is not self.base else None

    def split(self, obj: Any, /) -> Parts:
        """Return the parts of `obj` without changing it, or raise Unstorable if that fails."""
        raise NotImplementedError

    def blank(self, cls: Any) -> Any:
        """Return an empty object, or None if there is no such thing.

        The empty object is made before its parts, so that they can refer back to it.
        """
        return None

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        """Return an object made of `parts`. If `blank` is not None, fill and return that one."""
        raise NotImplementedError

    def validate(self, cls: Any, parts: Parts) -> None:
        """Raise Unstorable unless it is safe to build a `cls` from these parts of a file."""

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        """Return the keys and objects in `obj`. Override this if `split` copies or drops some."""
        return self.split(obj).items.items()

    def get(self, obj: Any, key: Any) -> Any:
        """Return the child of `obj` that has this key."""
        return obj[key]

    def put(self, obj: Any, key: Any, value: Any) -> None:
        """Replace the child of `obj` that has this key. Only a `mutable` kind needs this."""
        obj[key] = value

    def getter(self, obj: Any) -> Callable[[Any], Any]:
        """Return a function that does `get` for any key, for as long as `obj` does not change.

        Override this if `get` has to split the object, so that it is split only once.
        """
        return functools.partial(self.get, obj)

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        """Do `put` for many keys. Override this if each `put` has to split the object."""
        for key, value in changes.items():
            self.put(obj, key, value)

    def replaced(self, obj: Any, changes: dict[Any, Any]) -> Any:
        """Return a shallow copy of `obj` in which the children in `changes` are replaced."""
        items, extras = self.split(obj)
        return self.build(type(obj), self.blank(type(obj)), Parts({**items, **changes}, extras))


def link_names(kind: Kind, keys: list[Any]) -> list[str]:
    """Return the name that each of an object's keys has in a path."""
    return list(map(str, keys)) if kind.sequence else names.names_of(keys)


class Indivisible(Kind):
    """A kind whose objects need all their parts, so `exclude` may not name a path inside one."""

    def may_lack(self, obj: Any, below: str) -> bool:
        """Whether the part at the path `below`, inside `obj`, may be excluded all the same."""
        return False


class Value(Indivisible):
    """A kind whose objects are rebuilt whole, and which `restore` replaces instead of filling."""

    mutable = False
    opaque = True


class Atom(Value):
    """A kind whose objects have no parts. `clone` shares them instead of copying them."""

    names_class = False
