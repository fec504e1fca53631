"""`Kind`: one family of objects, and all that the engine asks of it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from .._file import atoms, names
from .._file.node import Node, malformed

if TYPE_CHECKING:
    from .._file.entry import Entry
    from .decode import Decoder
    from .encode import Encoder
    from .match import Matcher
    from .placement import Placement
    from .site import HeldAs, Site
    from .survey import Survey
    from .trust import Trust

Types: TypeAlias = Mapping[str, type | tuple[type, ...]]


class Unstorable(Exception):
    """A value cannot be stored or rebuilt. The message completes "<path> is ..."."""

    def __init__(self, what: str, remedy: str = "", *, at_load: str = "") -> None:
        """`remedy` helps with a save, and `at_load` with a file that is there already."""
        super().__init__(what)
        self.remedy = remedy or "say how to store its class with portackpt.register"
        self.at_load = at_load


class Parts(NamedTuple):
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
    """The defaults are those of a container. A backend overrides what differs."""

    name: str  # the `type` attribute in a file
    base: type | None = None  # the class that a file need not name
    sequence = False  # its items are keyed 0, 1, 2 ...
    is_container = False  # such as a list or a dict: it has no behaviour of its own to keep
    mutable = True  # it has an identity, a blank and `put`
    opaque = False  # clone, move and restore do not look inside
    is_matched = False  # `restore` finds it by its path, so what holds it is not replaced whole
    stateful = False  # `restore` hands it a state rather than going inside
    # What a file's parts have to be. A constructor would take a range of 10**12 for a list.
    item_types: Types = MappingProxyType({})
    extra_types: Types = MappingProxyType({"attributes": dict})

    @property
    def shows_state(self) -> bool:
        """Whether its paths are those of its state dict, and its parts lie under `.object`."""
        return self.stateful and not self.opaque

    # Live objects.

    def narrow(self, obj: Any) -> Kind:
        """Where the class alone does not decide the kind."""
        return self

    def unwrap(self, obj: Any) -> Any:
        """The object inside, if `obj` only wraps one of this kind."""
        return obj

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

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        """What `obj` itself holds. `split` may hand out copies or leave things out."""
        return self.split(obj).items.items()

    def names(self, keys: list[Any]) -> list[str]:
        return list(map(str, keys)) if self.sequence else names.names_of(keys)

    def owns(self, obj: Any, key: Any) -> bool:
        """Whether the child lives here, rather than merely being referred to."""
        return True

    def get(self, obj: Any, key: Any) -> Any:
        return obj[key]

    def put(self, obj: Any, key: Any, value: Any) -> None:
        obj[key] = value

    def replaced(self, obj: Any, changes: dict[Any, Any]) -> Any:
        """A shallow copy with other children."""
        items, extras = self.split(obj)
        return self.build(type(obj), self.blank(type(obj)), Parts({**items, **changes}, extras))

    # Saving and loading.

    def is_stored_once(self, parts: Parts) -> bool:
        """Python shares equal constants as it pleases, and that must not show in the file."""
        classes = map(type, parts.items.values())
        return self.mutable or not (self.opaque or atoms.ENCODERS.keys() >= set(classes))

    def may_lack(self, obj: Any, below: str) -> bool:
        """Whether `exclude` may leave out what lies at this path in it."""
        return True

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node | None:
        """Its node, or None to have it stored as what `split` gives."""
        return None

    def survey(self, survey: Survey, node: Node, path: str) -> Role:
        """The role of the arrays in a saved group. It may tell `survey` more about them."""
        return Role.FREE

    def decode(self, decoder: Decoder, entry: Entry) -> Any:
        """The object for a dataset or an array. Other groups are built from their parts."""
        raise malformed(entry.path, f"a dataset cannot have the type {entry.type!r}")

    def decode_state(self, decoder: Decoder, entry: Entry) -> Any:
        """What the saved object's `state_dict()` returned."""
        contents = entry.contents
        return decoder.items(entry) if contents is entry else decoder.decode(contents)

    def as_data(self) -> Kind:
        """What builds it when its class is not trusted."""
        return AS_DICT

    def instead_of_object(self, parts: Parts) -> Any:
        """Plain data, if `rebuild=False` has made parts that it cannot be built from; or None."""
        return None

    def builder_for(self, node: Node) -> Kind | None:
        """What builds a saved group that names a class of this kind, if anything can."""
        return self if node.type == self.name else None

    def comes_with_package(self, cls: type) -> bool:
        """Whether trusting a package admits this class of it."""
        return False

    def admit(self, allowed: Trust, obj: Any) -> None:
        """The target holds `obj`, so let a file name the classes that its like is rebuilt with."""
        if cls := self.class_of(obj):
            allowed.admit(cls)

    def validate(self, cls: Any, parts: Parts) -> None:
        """Raises Unstorable unless an object of `cls` may be built from a stranger's parts."""

    def sanitize(self, obj: Any) -> None:
        """Called on an object that has just been given a stranger's parts."""

    # Restoring.

    def match(self, matcher: Matcher, site: Site) -> None:
        """Plan how `site.obj` gets what the file has for it."""
        matcher.match_children(self, site)

    def pair_children(
        self, matcher: Matcher, site: Site
    ) -> Iterator[tuple[str, Any, Any, Entry | None]]:
        """The name, key and value of each child that is state, and what the file has for it."""
        children = list(self.children(site.obj))
        for name, (key, child) in zip(self.names([k for k, _ in children]), children, strict=True):
            yield name, key, child, site.entry.child(name) if site.entry else None

    def is_transparent(self, obj: Any) -> bool:
        """Whether arrays in it count as given by the caller, if it was."""
        return self.is_container

    def held_as(self, obj: Any, key: Any, outer: HeldAs | None) -> HeldAs | None:
        """The attribute in which a child lies, given the one in which `obj` does."""
        return outer

    def can_assign(self, obj: Any, entry: Entry) -> bool:
        """Whether `obj` can take the contents of the saved value, and so stay the same object."""
        return False

    def assign(self, obj: Any, saved: Any) -> None:
        """Give `obj` the contents of `saved`."""
        raise NotImplementedError

    def is_saved(self, obj: Any, entry: Entry) -> bool:
        """A yes means that `obj` has the saved contents already."""
        return False

    def shows_children(self, obj: Any) -> bool:
        """Whether its `children` are stored as they are, rather than a state made of them."""
        return True

    def caches(self, obj: Any) -> set[str]:
        """The names of the arrays that it declares to be no state."""
        return set()

    def is_borrowed(self, site: Site) -> bool:
        """Whether, as an attribute, it is no part of its holder's state."""
        return False

    # Cloning and moving.

    def copies_itself(self, obj: Any) -> bool:
        return self.opaque

    def relink(self, obj: Any, made: Any, copy: Callable[[Any], Any]) -> None:
        """Called on what `copy.deepcopy` made of `obj`."""

    def side_attributes(self, obj: Any) -> dict[str, Any]:
        """Those that have no paths, such as a parameter's `main_grad`."""
        return {}

    def parameter_states(self, obj: Any) -> Mapping[Any, Any]:
        """An optimizer's state, by parameter or by number."""
        return {}

    def settle(self, obj: Any, path: str, placement: Placement | None) -> None:
        """Make its settings fit the devices that its arrays are on now."""


class Value(Kind):
    """It is rebuilt whole, and replaced whole."""

    mutable = False
    opaque = True

    def may_lack(self, obj: Any, below: str) -> bool:
        return False


class Atom(Value):
    """It has no parts, and is shared rather than copied."""

    def class_of(self, obj: Any) -> type | None:
        return None


class _AsDict(Kind):
    name = "data"

    def blank(self, cls: Any) -> Any:
        return {}

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        blank.update(parts.items)
        return parts.extras.get("state", blank)


AS_DICT = _AsDict()
