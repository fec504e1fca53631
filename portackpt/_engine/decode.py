"""Turns entries into objects: survey them, check what they need, read their data, build them."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

from .._file import atoms, names, paths
from .._file.entry import Entry
from .._file.file import File
from .._file.limits import KeyLimits, Nesting
from .._file.node import KEYS, METADATA, OBJECT, SEQUENCES, TENSORS, Node, is_folded, malformed
from . import refusals, registry
from .capabilities import AS_DICT, HasPlainForm, ReadsOtherTypes, Sanitizes
from .kind import Kind, Parts, Unstorable
from .leaf import Leaf
from .options import Options
from .placement import FollowsDevices
from .reading import ArrayReader
from .survey import Survey, is_rebuilt
from .unfolding import Unfolding

_NOT_EXTRAS = (KEYS, TENSORS, METADATA)
# Layers that each refer to the next make a chain of any length, which would overflow the stack. So
# past this depth, a module that is referred to is left blank, and is filled from a loop.
_DEEP = 16
_SHORT = 64  # a longer value is made once, however many links lead to it


class Decodes(Kind):
    """A kind whose objects are stored as a dataset or an array, not as a group of parts."""

    def decode(self, decoder: Decoder, entry: Entry) -> Any:
        """Return the object for an entry that the kind's `encode` made."""
        raise NotImplementedError


class DecodesState(Kind):
    """A kind whose state dict differs from the items of its saved group."""

    def decode_state(self, decoder: Decoder, entry: Entry) -> Any:
        """Return what the saved object's `state_dict()` returned."""
        raise NotImplementedError


class _FromParts(NamedTuple):
    kind: Kind


def is_hashable(value: Any) -> bool:
    """An object that was a key or a set's member may have become a dict."""
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _builder_for(kind: Kind, node: Node) -> Kind | None:
    if node.type == kind.name and not isinstance(kind, Leaf):
        return kind
    return kind.builder_for(node) if isinstance(kind, ReadsOtherTypes) else None


class Decoder:
    """Add entries to `survey`, then `check`, `read`, `decode` each and `finish`; or just `load`."""

    def __init__(self, file: File, options: Options) -> None:
        self.file, self.options = file, options
        self.survey = Survey(file, options, by_column=True)
        self.arrays = ArrayReader(self.survey)
        self.made: dict[Node, Any] = {}
        self.key_limits = KeyLimits()
        self.in_module = False
        self._values: dict[Node, bytes] = {}
        self._nesting = Nesting()
        self._depth = 0
        self._bulk = Unfolding()
        self._blank: list[tuple[Kind, Entry]] = []
        self._built: list[tuple[Entry, Kind, Any, Parts, Any]] = []

    def load(self, *entries: Entry) -> list[Any]:
        for entry in entries:
            self.survey.add(entry)
        self.check()
        self.read()
        made = list(map(self.decode, entries))
        self.finish()
        return made

    def check(self) -> None:
        """Raises if something cannot or may not be rebuilt. Nothing has been read yet."""
        self.survey.finish()
        if self.options.rebuild:
            self.options.trust.require(self.survey.names)

    def read(self, without: Collection[Node] = ()) -> None:
        """All that is not read yet, except for the arrays in `without`."""
        self.arrays.read(without)
        if nodes := [node for node in self.survey.values if node not in self._values]:
            found = self.file.read_bytes([(node, 0, node.nbytes) for node in nodes])
            self._values.update(zip(nodes, found, strict=True))

    def finish(self) -> None:
        """Check each object again, since in a cycle its parts are filled after it is built."""
        built, self._built = self._built, []
        for entry, kind, cls, parts, made in built:
            try:
                kind.validate(cls, parts)
                if isinstance(kind, Sanitizes):
                    kind.sanitize(made)
            except Unstorable as error:
                raise refusals.failed(entry.stored, entry.path, error) from error
        for entry, kind, _, _, made in built:
            try:
                if isinstance(kind, FollowsDevices):
                    kind.adapt_to_devices(made, paths.logical(entry.path), None)
            except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
                why = "its groups, options or state are not as its library keeps them"
                raise refusals.cannot_rebuild(entry.path, why) from error

    def raw(self, node: Node) -> bytes:
        return self._values[node] if node in self._values else self.file.raw(node)

    def text(self, entry: Entry) -> str:
        return atoms.read_text(entry.stored, self.raw(entry.stored))

    def decode(self, entry: Entry) -> Any:
        path, may_wait = entry.path, False
        if entry.type == "reference":
            entry = entry.referent()
            may_wait = self._depth > _DEEP and entry.path != paths.logical(path)
        node, existing = entry.stored, self.options.existing
        if existing and (found := existing.find(node, entry.record, path)):
            return existing.get(found)
        if (entry.record or node) in self.made:
            return self.made[entry.record or node]
        try:
            # Deep trees leave room for only three frames at each level, so this calls `_rebuild`.
            made = self._decode(entry, node, may_wait=may_wait)
            if type(made) is _FromParts:
                made = self._rebuild(made.kind, entry)
            while not self._depth and self._blank:
                self._rebuild(*self._blank.pop())
            return made
        except refusals.PASSED_ON:
            raise
        except Exception as error:
            # The constructors are the libraries' and the caller's, and each fails in its own way.
            raise refusals.failed(node, entry.path, error) from error

    def _decode(self, entry: Entry, node: Node, *, may_wait: bool) -> Any:
        saved_type = node.type
        if node.children is None and saved_type in atoms.DECODERS:
            value = atoms.DECODERS[saved_type](node, self.raw(node))
            return value if node.nbytes <= _SHORT else self.made.setdefault(node, value)
        if saved_type == "unsupported":
            return None
        if node.is_tensor or saved_type == "ndarray":
            return self._array(entry, node)
        kind = registry.named(saved_type)
        if kind is None:
            if self.options.rebuild or not registry.package_for(saved_type):
                raise refusals.unknown_type(saved_type, entry.path)
            return self._without_library(entry, node)
        if kind.shows_state and not is_rebuilt(node, self.options.rebuild):
            state = kind.decode_state(self, entry) if isinstance(kind, DecodesState) else None
            return self.made.setdefault(node, self.state(entry) if state is None else state)
        if may_wait and saved_type == "module":
            builder, cls = self.builder(kind, entry)
            if (blank := builder.blank(cls)) is not None:
                self._blank.append((kind, entry))
                return self.made.setdefault(node, blank)
        return self._dataset(kind, entry) if node.children is None else _FromParts(kind)

    def _dataset(self, kind: Kind, entry: Entry) -> Any:
        if not isinstance(kind, Decodes):
            raise malformed(entry.path, f"a dataset cannot have the type {entry.type!r}")
        return kind.decode(self, entry)

    def _array(self, entry: Entry, node: Node) -> Any:
        if isinstance(leaf := self.arrays.leaf_for(node, entry.path), Decodes):
            return leaf.decode(self, entry)
        if node.children is not None:  # only torch has sparse and quantized ones
            why = f"it is a {node.type} tensor, which {leaf.library} has no array for"
            raise refusals.cannot_load(entry.path, why, refusals.AS_TENSOR)
        return self.arrays.loaded[node]

    def state(self, entry: Entry) -> Any:
        """A state dict that is stored as it was."""
        contents = entry.contents
        return self.items(entry) if contents is entry else self.decode(contents)

    def _without_library(self, entry: Entry, node: Node) -> Any:
        """Plain data for a value of a library that is not installed."""
        if node.type in SEQUENCES:
            kind = registry.BY_NAME["tuple"]
            return self._dataset(kind, entry) if node.children is None else _FromParts(kind)
        if node.children is None:
            return self.text(entry)
        return self.made.setdefault(node, self.items(entry))

    def builder(self, kind: Kind, entry: Entry) -> tuple[Kind, Any]:
        """What builds a group, and its class. The type and the class that it names must agree."""
        name = entry.class_name
        if name is None:
            if kind.base is None and kind.class_of(None):
                raise malformed(entry.path, "it names no class")
            return kind, kind.base
        cls = self.options.trust.find(name, as_value=False)
        if cls is None:  # only without `rebuild`; otherwise `check` has refused the file
            data = kind.untrusted_kind() if isinstance(kind, HasPlainForm) else AS_DICT
            return data, data.base
        parts = entry.link(OBJECT) if kind.shows_state else None
        saved_type = "registered" if parts and parts.type == "registered" else entry.type
        if not isinstance(cls, type):
            raise refusals.other_kind(name, saved_type, entry.path)
        builder = _builder_for(registry.kind_of_class(cls), entry.stored)
        if builder is None and entry.type != "registered":
            raise refusals.other_kind(name, entry.type, entry.path)
        if builder is None or saved_type != entry.type:
            builder = registry.REGISTERED.get(cls)
        if builder is None:
            raise refusals.other_kind(name, saved_type, entry.path)
        has_other_arrays = self.options.arrays is not None and self.options.arrays.name != "tensor"
        if has_other_arrays and entry.type in ("module", "optimizer"):
            raise refusals.cannot_rebuild(
                entry.path,
                "a torch module or optimizer needs torch tensors, and `arrays` asks for another "
                "kind",
            )
        return builder, cls

    def _rebuild(self, kind: Kind, entry: Entry) -> Any:
        """The object for a group, from its parts."""
        node = entry.stored
        builder, cls = self.builder(kind, entry)
        blank = self.made[node] if node in self.made else builder.blank(cls)
        if blank is not None:
            self.made[node] = blank
        outer = self.in_module
        self.in_module = kind.name == "module" or (outer and not kind.stateful)
        self._depth += 1
        source = (kind.shows_state and entry.link(OBJECT)) or entry
        children: Any = source.stored.children or ()
        if is_folded(source.stored) and children in self.survey.folded:
            items = dict(enumerate(self._bulk.values(self, children.column, entry.path)))
        else:
            items = self.items(source)
        parts = Parts(items, {})
        for name in children.reserved if is_folded(source.stored) else children:
            if name[0] == "." and name not in _NOT_EXTRAS:
                parts.extras[name[1:]] = self.child(source, name)
        self._depth -= 1
        self.in_module = outer
        if blank is None and node in self.made:
            return self.made[node]  # a cycle through this object has made it meanwhile
        if kind.name in ("set", "frozenset"):
            self.key_limits.check(parts.items.values(), entry.path)
        made = self.made[node] = self.assemble(builder, cls, blank, parts, entry)
        return made

    def assemble(self, builder: Kind, cls: Any, blank: Any, parts: Parts, entry: Entry) -> Any:
        plain = builder if isinstance(builder, HasPlainForm) and not self.options.rebuild else None
        if plain and (data := plain.plain_form(parts)) is not None:
            return data
        if cls is dict and not parts.extras:
            return builder.build(cls, blank, parts)
        return self._build(builder, cls, blank, parts, entry)

    def _build(self, kind: Kind, cls: Any, blank: Any, parts: Parts, entry: Entry) -> Any:
        """`kind.build`, for parts that may be a stranger's."""
        for values, types in (parts.items, kind.item_types), (parts.extras, kind.extra_types):
            for name, expected in types.items():
                if name in values and not isinstance(values[name], expected):
                    shown = name if values is parts.items else f".{name}"
                    raise TypeError(f"its {shown!r} is a {type(values[name]).__name__}")
        kind.validate(cls, parts)
        made = kind.build(cls, blank, parts)
        if isinstance(kind, Sanitizes):
            kind.sanitize(made)
        self._built.append((entry, kind, cls, parts, made))
        if not kind.shows_state:
            inside = itertools.chain(parts.items.values(), parts.extras.values())
            self._nesting.add(made, inside, entry.path)
        return made

    def child(self, entry: Entry, name: str) -> Any:
        """The object for a link that the entry is known to have."""
        found: Any = entry.link(name)
        return self.decode(found)

    def items(self, entry: Entry) -> dict[Any, Any]:
        items: dict[Any, Any] = {}
        labelled: dict[tuple[str], Any] = {}
        group, prefix = entry.stored, paths.join(entry.path, "")
        children = group.children or {}
        keys = entry.link(KEYS)
        loaded, made = self.arrays.loaded, self.made
        may_skip = TENSORS not in children and KEYS not in entry.path
        plain_attrs = None  # of the latest array that needed nothing but its data
        for name, child in children.items():
            first = name[0]
            if first == ".":
                continue
            if child.attrs is plain_attrs and child in loaded and child not in made:
                value = loaded[child]
            else:
                value = self.decode(Entry(self.file, child, prefix + name, group.record(name)))
                if may_skip and child in loaded and child.attrs.keys() <= {"device", "type"}:
                    plain_attrs = child.attrs
            if first != "@" and "%" not in name:
                items[name] = value
            elif keys is not None and keys.stored.get(name):
                items[name,] = value  # no spelled key is a tuple
                labelled[name,] = self.child(keys, name)
            else:
                items[names.key_of(name)] = value
        if not labelled:
            return items
        self.key_limits.check(labelled.values(), entry.path)
        usable = {label: key if is_hashable(key) else label[0] for label, key in labelled.items()}
        return {usable.get(name, name): value for name, value in items.items()}
