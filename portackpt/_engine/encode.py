"""Turns a tree of objects into a tree of nodes.

The paths that users see are made first. What only rebuilding needs follows, once everything that
has a path is in its place. There, whatever is stored already is referred to by its path, so no link
can close a cycle and HDF5 tools show each array under the name that users know; and a value that
cannot be stored leaves a marker instead of failing the save.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _core
from .._errors import LimitError, MismatchError, UnsupportedError, warn
from .._file import atoms, names, paths
from .._file.columns.rows import SEQUENCES
from .._file.limits import KeyLimits
from .._file.node import KEYS, METADATA, OBJECT, TENSORS, VALUE, WITHHELD, Node
from .._printable import listed
from . import registry, secrets, trust
from .agenda import Agenda
from .capabilities import Unwraps
from .exclusion import Exclusion, offer_exclusion
from .kind import Indivisible, Kind, Parts, Unstorable, Value
from .leaf import Leaf
from .site import HasAttributes
from .walk import walk

if TYPE_CHECKING:
    from .._file.columns.folding import Folding

T = TypeVar("T")

SHORTEST_FOLDED = 256  # a shorter sequence would gain only milliseconds


class Markers(enum.IntEnum):
    """What may leave a marker when it cannot be stored."""

    NONE = enum.auto()
    FUNCTIONS = enum.auto()  # in a state dict; `restore` keeps the target's own
    ANY = enum.auto()


class SavePhase(enum.IntEnum):
    """What is stored after the first pass over the tree."""

    OPTIMIZERS = enum.auto()  # their state, now that each parameter has its paths
    PARTS = enum.auto()  # what only rebuilding needs
    HIDDEN_OPTIMIZERS = enum.auto()  # the state of optimizers that were found among those parts
    OTHER_PARTS = enum.auto()  # last, or an object would be met first where nobody restores it
    END = enum.auto()


class Encodes(Kind):
    """A kind that makes its own node, instead of being stored as a group of its `split` parts."""

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node | None:
        """Return the node for `obj`, or None to have it stored in the usual way after all."""
        raise NotImplementedError


def _is_stored_once(kind: Kind, parts: Parts) -> bool:
    """Python shares equal constants as it pleases, and that must not show in the file."""
    if kind.mutable or kind.is_shared:
        return True
    return not (kind.opaque or atoms.ENCODERS.keys() >= set(map(type, parts.items.values())))


def _hides_children(kind: Kind, obj: Any) -> bool:
    is_open = kind.is_transparent(obj) if isinstance(kind, HasAttributes) else kind.is_container
    return kind.mutable and not is_open


def is_record(node: Node) -> bool:
    """A record stands for one array object. Until it is linked, `data` is its values' node."""
    return type(node.data) is Node


class Encoder:
    def __init__(
        self, exclude: str | Iterable[str] = (), *, is_collective: bool = False, folds: bool = False
    ) -> None:
        """With `folds`, long sequences of like records are stored as columns."""
        self.exclusion = Exclusion(exclude)
        self.is_collective = is_collective  # other ranks are saving their trees too
        self.agenda = Agenda[SavePhase]()
        self.root = Node({}, {})
        self.is_hidden = False  # no path leads to what is stored now
        self.holder: Any = None  # whose attributes are stored now, if `restore` looks at them
        # By class: a function that makes a usual array's node at once, or gives None.
        self.shortcuts: dict[type, Callable[[Any], Node | None]] = {}
        self._shared: dict[Any, Any] = {}
        self._allowed = Markers.NONE
        # It holds each object, so that the id stays that object's own.
        self._memo: dict[int, tuple[Node, str, Any]] = {}
        self._open: dict[Node, tuple[Kind, Any, str]] = {}  # those being stored, outermost first
        self._state_values: dict[str, Any] = {}
        self._key_limits = KeyLimits()
        self._markers: dict[Node, tuple[Any, Unstorable]] = {}
        self._left_out: dict[int, str] = {}
        self._withheld: dict[str, None] = {}
        self._met_again: set[tuple[Node, Markers]] = set()
        self._folds = folds
        self._folding: Folding | None = None

    def encode(self, obj: Any, metadata: Any = None) -> Node:
        """The root group."""
        root = Node({"type": "value"}, {})
        self.link(root, VALUE, obj, "")
        top = root.get(VALUE)
        root = self.root = root if top is None or top.is_leaf else top
        self.agenda.run(until=SavePhase.OPTIMIZERS)
        self.add_metadata(root, metadata)
        self.finish(root)
        return root

    def add_metadata(self, root: Node, metadata: Any) -> None:
        if metadata is not None:
            self._open[root] = Kind(), None, ""  # the metadata may hold the tree itself
            self.link(root, METADATA, metadata, METADATA)
            del self._open[root]

    def finish(self, root: Node) -> None:
        self.exclusion.check_ties(self.known)
        self.is_hidden = True
        with self.allowing(Markers.ANY):
            self.agenda.run()
        self.is_hidden = False
        if self._folding:
            self._folding.finish(root, self._memo, is_collective=self.is_collective)
        if not self.is_collective:
            self.exclusion.check_all_matched(root)
        if found := list(self._withheld):
            warn(
                f"{listed(found, 5)} is not saved, since it looks like a secret; to save such a "
                "value, give it a key of its own in what you pass to `save`"
            )
        for versions in registry.VERSIONS:
            root.attrs = {**root.attrs, **versions()}

    def shared(self, make: Callable[[Encoder], T]) -> T:
        """What a backend keeps for the length of one save. It is made on first use."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]  # type: ignore[no-any-return]

    def known(self, obj: Any) -> tuple[Node, str] | None:
        """The node of an object that has one, and where it was first stored."""
        if entry := self._memo.get(id(obj)):
            return entry[:2]
        if self._folding and id(obj) in self._folding.cells:  # it has no node of its own
            return Node({}, {}), self._folding.path_of(obj)
        return None

    def remember(self, obj: Any, node: Node, path: str) -> Node:
        self._memo[id(obj)] = node, path, obj
        return node

    def require_ranks(self, path: str) -> None:
        """For an object of which this rank has only a part."""
        if not self.is_collective:
            raise UnsupportedError(
                f"{paths.shown(paths.logical(path))} is sharded over processes",
                "have every rank pass it to portackpt.save, with collective=True",
            )

    def leave_out(self, obj: Any, why: str) -> None:
        """Wherever no path leads to it from now on, it leaves a marker."""
        self._left_out[id(obj)] = why

    @contextlib.contextmanager
    def allowing(self, markers: Markers) -> Iterator[None]:
        before = self._allowed
        self._allowed = max(before, markers)
        try:
            yield
        finally:
            self._allowed = before

    def link(self, group: Node, name: str, obj: Any, path: str) -> None:
        """Store `obj` as a child of `group`, unless it is excluded."""
        if self.exclusion.active and self.exclusion.leaves_out(path, obj):
            if (whole := self._whole(path)) is not None:
                raise MismatchError(
                    f"`exclude` leaves out {paths.logical(path)}, without which "
                    f"{paths.shown(paths.logical(whole))} could not be loaded",
                    "exclude all of it or none",
                )
            return
        if type(obj) in secrets.TYPES and self._withholds(group, name, obj, path):
            self._withheld[paths.logical(path)] = None
            children: Any = group.children
            children[name] = atoms.ENCODERS[type(None)](None)
            children[name].attrs[WITHHELD] = 1
            return
        try:
            # Deep trees leave room for only three frames at each level, so this calls `parts`.
            node = self._ready(obj, path)
            if node is None:
                kind = registry.kind_of(obj)
                if isinstance(kind, Unwraps):
                    node = self._ready(kind.unwrap(obj), path)
                if node is None and isinstance(kind, Encodes):
                    node = kind.encode(self, obj, path)
                elif isinstance(kind, Leaf):
                    node = self.remember(obj, kind.store(obj), path)
                node = node or self.parts(kind, obj, path)
        except Unstorable as why:
            node = self._marker(obj, path, why)
        self.attach(group, name, node)

    def _withholds(self, group: Node, name: str, obj: Any, path: str) -> bool:
        """Not a part of a value, such as a key or a path's text, which could then not be loaded."""
        holder = self._open[group][1] if group in self._open else None
        if not (secrets.is_secret(name, obj, holder) and self._is_in_an_attribute()):
            return False
        is_in_value = self._whole(path) is not None
        return not is_in_value and f"/{KEYS}/" not in f"/{path}"

    def _is_in_an_attribute(self) -> bool:
        """Whether what is stored now came along with an object, rather than by itself."""
        holders = ((kind, obj) for kind, obj, _ in self._open.values() if obj is not None)
        return self.is_hidden or any(_hides_children(*holder) for holder in holders)

    def _whole(self, path: str) -> str | None:
        """The path of the outermost object that cannot do without what is stored at `path` now."""
        for kind, obj, above in self._open.values():
            below = path[len(above) :].lstrip("/")
            if isinstance(kind, Indivisible) and not kind.may_lack(obj, below):
                return above
        return None

    def attach(self, group: Node, name: str, node: Node) -> None:
        children: Any = group.children
        if is_record(node):
            children.setdefault(TENSORS, Node({}, {})).children[name] = node
            node = node.data
        children[name] = node

    def _marker(self, obj: Any, path: str, why: Unstorable) -> Node:
        is_function = callable(obj) and registry.kind_of(obj).name == "callable"
        if self._allowed >= (Markers.FUNCTIONS if is_function else Markers.ANY):
            marker = atoms.text("unsupported", str(why))
            self._markers[marker] = obj, why
            return marker
        values = [above for kind, _, above in self._open.values() if isinstance(kind, Value)]
        wholes = [each for each in (self._whole(path), *values, path) if each is not None]
        leave_out = offer_exclusion(min(wholes, key=len))
        raise UnsupportedError(
            f"{paths.shown(paths.logical(path))} is {why}", f"{why.remedy}{leave_out}"
        ) from why.__cause__

    def _meet_markers_again(self, node: Node, path: str) -> None:
        """A marker that was good enough at a container's first path may not be at this one."""
        if node in self._markers:
            obj, why = self._markers[node]
            self._marker(obj, path, why)
        elif (node, self._allowed) not in self._met_again:
            self._met_again.add((node, self._allowed))
            kind = registry.BY_NAME.get(node.type)
            if node.children and kind is not None and not kind.shows_state:
                for name, child in node.children.items():
                    self._meet_markers_again(child, paths.join(path, name))

    def _ready(self, obj: Any, path: str) -> Node | None:
        """The node of a plain value, or of an object that is stored already."""
        if encode := atoms.ENCODERS.get(type(obj)):
            return self._plain_value(obj, path, encode)
        if entry := self._memo.get(id(obj)):
            node = entry[0]
            if self.is_hidden or node in self._open:
                return atoms.text("reference", entry[1])
            if self._markers and self._allowed is not Markers.ANY:
                self._meet_markers_again(node, path)
            return node
        if self.is_hidden and self._folding and (row := self.known(obj)):
            return atoms.text("reference", row[1])
        if self.is_hidden and id(obj) in self._left_out:
            raise Unstorable(self._left_out[id(obj)])
        if self.is_hidden and self.exclusion.path_of(obj) is not None:
            raise Unstorable("excluded from the file")
        return None

    def _plain_value(self, obj: Any, path: str, encode: Callable[[Any], Node]) -> Node:
        """Under `.object`, a value of the state dict is referred to, so that an edit reaches it."""
        if self.is_hidden:
            twin = paths.logical(path)
            if twin in self._state_values and self._state_values[twin] is obj:
                return atoms.text("reference", twin)
        elif self._allowed is Markers.FUNCTIONS:
            self._state_values[path] = obj
        return encode(obj)

    def validate(self, kind: Kind, obj: Any, parts: Parts) -> None:
        """Nothing is saved that `load` would refuse."""
        kind.validate(type(obj), parts)

    def parts(self, kind: Kind, obj: Any, path: str) -> Node:
        """An object as what `split` gives."""
        parts = kind.split(obj)
        if type(obj) is not dict:
            self.validate(kind, obj, parts)
        if kind.name in ("set", "frozenset"):
            self._key_limits.check(parts.items.values(), path)
        if packed := self._packed(kind, obj, parts):
            return self.remember(obj, packed, path) if kind.mutable else packed
        with self.group(kind, obj, path, remember=_is_stored_once(kind, parts)) as node:
            if len(parts.items) >= SHORTEST_FOLDED and self._fold(kind, obj, node, parts, path):
                parts = Parts({}, parts.extras)
            self.fill(node, parts, path, sequence=kind.sequence)
        return node

    def _fold(self, kind: Kind, obj: Any, node: Node, parts: Parts, path: str) -> bool:
        """Whether its items go into columns. Lists of arrays, or of names, keep their form."""
        if not self._folds or kind.name not in SEQUENCES or kind.class_of(obj):
            return False
        if self.is_collective and not path:  # the ranks' roots share their attributes
            return False
        items = list(parts.items.values())
        classes = set(map(type, items))
        if classes == {str} or any(isinstance(registry.kind_of_class(c), Leaf) for c in classes):
            return False
        is_deep = path.count("/") > _core.MAX_DEPTH - 50
        if is_deep or path.endswith("param_groups") or self.exclusion.may_reach_into(path):
            return False
        from .._file.columns.folding import Folding  # NumPy is slow to import
        from .sorting import Context, fold

        self._folding = self._folding or Folding()
        # A row that leads back to its holder would close a cycle if it were linked from elsewhere.
        unwanted = {id(each) for _, each, _ in self._open.values()}
        if self.is_hidden:
            unwanted = self.exclusion.ids().union(self._left_out)
        context = Context(self._memo, unwanted, self.is_hidden, self._is_in_an_attribute())
        return fold(self._folding, node, items, path, context, self._node_of)

    def _node_of(self, obj: Any, path: str) -> Node:
        """What `link` would attach."""
        if not self.is_hidden and (shortcut := self.shortcuts.get(type(obj))):
            if id(obj) in self._memo:
                return self._ready(obj, path)  # type: ignore[return-value]
            if made := shortcut(obj):
                return self.remember(obj, made, path)
        self.link(holder := Node({}, {}), "0", obj, path)
        return holder.record("0") or holder.get("0")  # type: ignore[return-value]

    def _packed(self, kind: Kind, obj: Any, parts: Parts) -> Node | None:
        if not kind.sequence or parts.extras or kind.class_of(obj):
            return None
        lists_names = self.is_hidden and type(parts.items.get(0)) is str
        if len(parts.items) < atoms.SHORTEST_PACKED and not lists_names:
            return None
        items = list(parts.items.values())
        if type(items[0]) is str and self._is_in_an_attribute() and secrets.has_secret(items):
            return None
        return atoms.pack(kind.name, items)

    @contextlib.contextmanager
    def group(self, kind: Kind, obj: Any, path: str, *, remember: bool = True) -> Iterator[Node]:
        """The group of `obj`. Until the block ends, reaching `obj` again makes a reference."""
        if path.count("/") + 1 >= _core.MAX_DEPTH:
            raise LimitError(
                f"{path[:60]}... is nested more than {_core.MAX_DEPTH} levels deep",
                "flatten the tree",
            )
        attrs = {} if kind.name == "dict" else {"type": kind.name}
        if cls := kind.class_of(obj):
            attrs["class"] = trust.full_name(cls)
        node = Node(attrs, {})
        if remember:
            self.remember(obj, node, path)
        self._open[node] = kind, obj, path
        yield node
        del self._open[node]

    def fill(self, node: Node, parts: Parts, path: str, *, sequence: bool = False) -> None:
        prefix = f"{path}/" if path else ""
        children: Any = node.children
        keys = list(parts.items)
        spelled = list(map(str, keys)) if sequence else names.names_of(keys)
        if not sequence and spelled != keys:
            self._key_limits.check([k for k in keys if names.name_of(k) is None], path)
        shortcuts, memo = {} if self.exclusion.active else self.shortcuts, self._memo
        for name, key, child in zip(spelled, keys, list(parts.items.values()), strict=True):
            shortcut = shortcuts.get(type(child))
            if shortcut and id(child) not in memo and (made := shortcut(child)) is not None:
                children[name] = made
                memo[id(child)] = made, prefix + name, child
                if name is key:
                    continue
            else:
                self.link(node, name, child, prefix + name)
            if name not in children:
                if sequence:  # the other items keep their places
                    children[name] = atoms.ENCODERS[type(None)](None)
            elif name.startswith("@="):
                unspelled = children.setdefault(KEYS, Node({}, {}))
                self.link(unspelled, name, key, f"{prefix}{KEYS}/{name}")
        for name, extra in parts.extras.items():
            self.link(node, f".{name}", extra, f"{prefix}.{name}")

    def add_state(self, node: Node, state: Any, path: str) -> None:
        """What `state_dict()` gave: a dict's items are the node's own."""
        if type(state) is dict:
            self.fill(node, Parts(state, {}), path)
        else:
            self.link(node, VALUE, state, paths.join(path, VALUE))

    def needs_state(self, kind: Kind, obj: Any, path: str) -> bool:
        """Whether `restore` could ask for the state dict of an object that is stored now.

        Where no path leads, it can if that is part of a module or an optimizer, and not its owner.
        """
        if not self.is_hidden:
            return True
        if self.holder is None or paths.is_reserved(paths.logical(path)):
            return False
        may_own = kind.name in ("stateful", "module")
        return not (may_own and any(visit.obj is self.holder for visit in walk(obj)))

    def add_parts_later(
        self, node: Node, kind: Kind, obj: Any, path: str, *, as_holder: bool = False
    ) -> None:
        def add() -> None:
            registered = registry.REGISTERED.get(type(obj))
            try:
                parts = (registered or kind).split(obj)
            except Unstorable as why:
                self.attach(node, OBJECT, atoms.text("unsupported", str(why)))
                return
            group = Node({"type": "registered"} if registered else {}, {})
            self.attach(node, OBJECT, group)
            self.holder = obj if as_holder and not registered else None
            self.fill(group, parts, paths.join(path, OBJECT))
            self.holder = None

        self.agenda.add(SavePhase.PARTS if as_holder else SavePhase.OTHER_PARTS, add)
