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
    """A value cannot be stored or rebuilt. The message completes "<path> is ..."."""

    def __init__(self, what: str, remedy: str = "", *, at_load: str = "") -> None:
        """`remedy` helps with a save, and `at_load` with a file that is there already."""
        super().__init__(what)
        self.remedy = remedy or "say how to store its class with portackpt.register"
        self.at_load = at_load


class Parts(NamedTuple):
    """An object, taken apart. Each part may be anything that `save` can store."""

    items: dict[Any, Any]  # what paths go through
    extras: dict[str, Any]  # what only rebuilding needs; stored under reserved names

    @property
    def state(self) -> Any:
        """What `__setstate__` or the like is given."""
        return self.extras.get("state", self.items)


class Role(enum.IntEnum):
    """What `load` may change about an array."""

    FREE = 0
    EXACT = 1  # it keeps its dtype
    HOST = 2  # it keeps its dtype and stays on the CPU


class Kind:
    """Teaches `save`, `load`, `restore`, `clone` and `move` one family of objects.

    A new kind needs a `name`, a `base`, `split` and `build`. This one also stays the same object
    in a restore, which is what `Assigns` adds:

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

    A shelf with the thing "a", saved under "s", has that at the path `s/a`. `restore` fills the
    tensors in it as it would in a dict, and `assign` brings the rest. In a module's attribute a
    container is replaced instead, as a list would be.

    Set `is_container` if the object only holds things, `sequence` if its keys are 0, 1, 2 ..., and
    `mutable = False` if it has no `put`. A comment at each flag says what the others do.

    The code goes in a module of `_backends/`, and a line in `_backends/__init__.py` names its
    library and its saved types, so that it is imported only when one of those appears. Anyone can
    write a file that names a kind, so `build` must be harmless whatever parts it gets; see
    `validate`, and `item_types` and `extra_types`, which give the class that each part must have. A
    new type also gets a section in spec/libraries.md.

    What only some kinds do is a mixin, which a kind lists before `Kind` among its bases.
    capabilities.py has the simple ones. The others lie beside the step that calls them: `Encodes`
    (encode.py), `Surveys` (survey.py), `Decodes` and `DecodesState` (decode.py), `Matches`
    (planner.py), `HasAttributes` (site.py), `NeedsClasses` (trust.py) and `FollowsDevices`
    (placement.py). A family of arrays is a `Leaf`, and leaf.py shows how to add one.
    """

    name: str  # the `type` attribute in a file
    base: type | None = None  # its class; for any other, such as a subclass, a file names the class
    names_class = True  # or else its `name` alone says how to build an object of any class
    sequence = False  # its items are keyed 0, 1, 2 ...
    is_container = False  # such as a list or a dict: it has no behaviour of its own to keep
    mutable = True  # it can be changed with `put`; if not, a changed copy takes its place
    is_shared = False  # though it is not `mutable`, two paths to one object stay one object
    opaque = False  # `clone`, `move` and `restore` do not look inside
    is_matched = False  # `restore` finds it by its path, so what holds it is not replaced whole
    stateful = False  # `restore` hands it a state rather than going inside
    role = Role.FREE  # of the arrays in it
    trusted_with_package = False  # naming a package in `trusted` allows its classes of this kind
    # What a file's parts have to be. A constructor would take a range of 10**12 for a list.
    item_types: Types = MappingProxyType({})
    extra_types: Types = MappingProxyType({"attributes": dict})

    @property
    def shows_state(self) -> bool:
        """Whether its paths are those of its state dict, and its parts lie under `.object`."""
        return self.stateful and not self.opaque

    def narrow(self, obj: Any) -> Kind:
        """The kind of this very object, where its class alone does not decide that."""
        return self

    def class_of(self, obj: Any) -> type | None:
        """The class that a file has to name, and that `load` then needs in `trusted`."""
        return type(obj) if self.names_class and type(obj) is not self.base else None

    def split(self, obj: Any, /) -> Parts:
        """Take the object apart, without changing it. Raises Unstorable if that is impossible."""
        raise NotImplementedError

    def blank(self, cls: Any) -> Any:
        """An empty object, made before its parts so that they can refer to it; or None."""
        return None

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        """The object for these parts. If `blank` is not None, fill that and return it."""
        raise NotImplementedError

    def validate(self, cls: Any, parts: Parts) -> None:
        """Raises Unstorable unless an object of `cls` may be built from a stranger's parts."""

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        """The keys and objects that `obj` itself holds, if `split` copies or drops some."""
        return self.split(obj).items.items()

    def get(self, obj: Any, key: Any) -> Any:
        """The child under this key."""
        return obj[key]

    def put(self, obj: Any, key: Any, value: Any) -> None:
        """Replace the child under this key, in an object that is `mutable`."""
        obj[key] = value

    def getter(self, obj: Any) -> Callable[[Any], Any]:
        """`get` for many keys, while `obj` does not change. Override it if `get` has to split."""
        return functools.partial(self.get, obj)

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        """`put` for many keys. Override it if `put` has to split."""
        for key, value in changes.items():
            self.put(obj, key, value)

    def replaced(self, obj: Any, changes: dict[Any, Any]) -> Any:
        """A shallow copy with other children."""
        items, extras = self.split(obj)
        return self.build(type(obj), self.blank(type(obj)), Parts({**items, **changes}, extras))


def link_names(kind: Kind, keys: list[Any]) -> list[str]:
    """The step of a path that stands for each of an object's keys."""
    return list(map(str, keys)) if kind.sequence else names.names_of(keys)


class Indivisible(Kind):
    """It cannot be rebuilt without all its parts, so `exclude` may not reach into it."""

    def may_lack(self, obj: Any, below: str) -> bool:
        """Whether the part at this path in it is an exception."""
        return False


class Value(Indivisible):
    """It is rebuilt whole, and replaced whole."""

    mutable = False
    opaque = True


class Atom(Value):
    """It has no parts, and is shared rather than copied."""

    names_class = False
