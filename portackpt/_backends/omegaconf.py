"""OmegaConf's configs, as plain nested items. Nothing here resolves an interpolation.

That rules out OmegaConf's indexing, iteration and `==`, so this reads and makes the nodes itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Iterable, Iterator
from types import MappingProxyType
from typing import Any

import omegaconf
from omegaconf import AnyNode, DictConfig, ListConfig, UnionNode, grammar_parser
from omegaconf._utils import is_structured_config

from .._engine import registry, trust
from .._engine.decode import Decoder
from .._engine.encode import Encoder
from .._engine.kind import Atom, Kind, Parts, Role
from .._engine.match import Matcher
from .._engine.reading import Options
from .._engine.site import Site, Slot
from .._engine.survey import Survey
from .._engine.walk import holds_state
from .._errors import FormatError, UnsupportedError
from .._file import atoms, names, paths
from .._file.entry import Entry
from .._file.node import Node, malformed
from .python import attributes, settings
from .python.objects import OBJECT

Keys = tuple[Any, ...]

# Before 2.4, OmegaConf makes a ListConfig of a tuple.
_TupleConfig = getattr(omegaconf, "TupleConfig", ListConfig)
_CONFIGS: dict[type, Any] = {dict: DictConfig, list: ListConfig, tuple: _TupleConfig}
_FLAGS = ("struct", "readonly", "allow_objects", "convert")
_PATHS = ("posix_path", "pure_posix_path", "windows_path", "pure_windows_path")
_PLAIN = {*atoms.DECODERS, *_PATHS, "dict", "list", "tuple", "config_class"}


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> tuple[bool, bool]:
    """Whether it calls a resolver, and whether an interpolation in it has another inside."""
    grammar = grammar_parser.OmegaConfGrammarParser
    try:
        pending = [(grammar_parser.parse(text), 0)]
    except Exception:  # a resolver may paste a key, which need not parse, into an interpolation
        return True, True
    calls, deepest = False, 0
    while pending:
        part, depth = pending.pop()
        calls |= isinstance(part, grammar.InterpolationResolverContext)
        depth += isinstance(part, grammar.InterpolationContext)
        deepest = max(deepest, depth)
        pending += ((child, depth) for child in getattr(part, "children", None) or ())
    return calls, deepest > 1


def _calls_resolver(text: str) -> bool:
    return "${" in text and ":" in text and _parsed(text)[0]


def _has_nested(text: str) -> bool:
    return text.count("${") > 1 and _parsed(text)[1]


def _contents(node: Any) -> dict[Any, Any] | None:
    """The child nodes of a container, unless that is None, missing or an interpolation."""
    content = vars(node).get("_content")
    if isinstance(content, list):
        return dict(enumerate(content))
    return content if isinstance(content, dict) else None


def _nodes(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    while isinstance(node, UnionNode) and isinstance(node._value(), omegaconf.Node):
        node = node._value()
    yield keys, node
    for key, child in (_contents(node) or {}).items():
        yield from _nodes(child, (*keys, key))


def _place(config: Any) -> tuple[Any, Keys]:
    """The outermost config, and the keys that lead from it to this one."""
    keys: Keys = ()
    while (parent := vars(config).get("_parent")) is not None:
        keys = keys if isinstance(parent, UnionNode) else (config._key(), *keys)
        config = parent
    return config, keys


def _interpolations(config: Any) -> list[str]:
    values = (node._value() for _, node in _nodes(config))
    return [value for value in values if isinstance(value, str) and "${" in value]


def _mentioned(root: Any, own: Any) -> set[Any]:
    """The top-level keys that interpolations under the key `own` could lead to."""
    contents = _contents(root) or {}
    found, pending = {own}, [own]
    while pending:
        texts = _interpolations(contents[pending.pop()])
        if any(map(_has_nested, texts)) or type(root) is not DictConfig:
            return set(contents)
        text = " ".join(texts).replace("\\", "")
        pending += (new := [key for key in contents if key not in found and str(key) in text])
        found.update(new)
    return found


@dataclasses.dataclass(frozen=True)
class _Class:
    """A schema or an enum. The wrapper keeps a file from calling it."""

    cls: Any


class _ClassName(Atom):
    """Unlike the attribute `class`, it is ignored where it is not trusted."""

    name = "config_class"
    base = _Class

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        return atoms.text(self.name, trust.full_name(obj.cls))

    def decode(self, decoder: Decoder, entry: Entry) -> Any:
        name = atoms.read_text(entry.stored, decoder.raw(entry.stored))
        cls = decoder.options.trust.find(name, as_value=False) if decoder.options.rebuild else None
        is_known = isinstance(cls, type) and (
            issubclass(cls, enum.Enum) or is_structured_config(cls)
        )
        return _Class(cls) if is_known else name


def _class_in(node: Any) -> type | None:
    value, schema = node._value(), node._metadata.object_type
    if isinstance(value, enum.Enum):
        return type(value) if value.name in type(value).__members__ else None
    return schema if _contents(node) is not None and is_structured_config(schema) else None


def _plain(node: Any, keys: Keys, notes: list[dict[str, Any]], hole: Keys | None = None) -> Any:
    """Its value, with None at `hole`. What that does not show is added to `notes`."""
    if keys == hole:
        return None
    node = next(_nodes(node))[1]
    value, contents, cls = node._value(), _contents(node), _class_in(node)
    note = {flag: state for flag, state in node._metadata.flags.items() if flag in _FLAGS}
    if note or cls:
        notes.append({"keys": list(keys), **note, **({"class": _Class(cls)} if cls else {})})
    if contents is None:
        if type(value).__name__ == "_EscapedMissing":
            return f"\\{value}"
        return value.name if cls else value
    items = {key: _plain(child, (*keys, key), notes, hole) for key, child in contents.items()}
    if isinstance(node, DictConfig):
        return items
    return list(items.values()) if isinstance(node, ListConfig) else tuple(items.values())


def _node(value: Any, keys: Keys, parent: Any, notes: dict[Keys, Any], own: dict[Keys, Any]) -> Any:
    """The reverse of `_plain`. `own` has the value for the hole."""
    value, note, key = own.get(keys, value), notes.get(keys, {}), keys[-1] if keys else None
    cls = note["class"].cls if isinstance(note.get("class"), _Class) else None
    if type(value) in _CONFIGS:
        node = _CONFIGS[type(value)](type(value)(), key=key, parent=parent)
        items = value.items() if type(value) is dict else enumerate(value)
        made = {k: _node(each, (*keys, k), node, notes, own) for k, each in items}
        vars(node)["_content"] = made if type(value) is dict else list(made.values())
        if type(value) is dict and is_structured_config(cls):
            node._metadata.object_type = cls
    elif type(value) is str and value.lstrip("\\") == "???":
        node = AnyNode(value, key, parent)  # which removes the escape, if there is one
    else:
        node = AnyNode(None, key, parent)
        node._val = getattr(cls, "__members__", {}).get(value, value) if cls else value
    for flag in _FLAGS:
        if flag in note:
            node._set_flag(flag, note[flag] is True)
    return node


def _texts(entry: Entry) -> list[str]:
    node = entry.stored
    if node.children is None and node.dtype == "string" and node.shape:
        return entry.file.texts(node, entry.path)
    is_text = node.children is None and node.type == "str"
    return [entry.file.text(node, entry.path)] if is_text else []


def _hazards(top: Entry, survey: Survey) -> list[tuple[str, str | None]]:
    """What needs trust: a path and a text for each resolver, and a path for each other object."""
    found: list[tuple[str, str | None]] = []
    seen, pending = {top.stored}, [("", top)]
    while pending:
        above, group = pending.pop()
        for name in group.stored.children or ():
            link: Any = group.link(name)
            path, entry = paths.join(above, name), link.referent()
            node = entry.stored
            survey.budget.copy(node, top.path)
            if _calls_resolver(names.unescape(name) if "${" in name else ""):
                found.append((path, name))
            if node.type not in _PLAIN or "class" in node.attrs:
                found.append((path, None))
                continue
            if node.children and node in seen:  # each level of these would double the config
                raise malformed(top.path, "it has the same dict or list twice")
            seen.add(node)
            pending.append((path, entry))
            for count, text in enumerate(_texts(entry)):
                if _calls_resolver(text):
                    found.append((path if node.type == "str" else f"{path}/{count}", text))
    return found


def _may_call(top: Entry) -> bool:
    """Whether a config that is stored as an `object` has anything that could call a resolver."""
    seen, pending = set(), [top]
    while pending:
        entry = pending.pop().referent()
        if entry.stored not in seen:
            seen.add(entry.stored)
            if entry.type == "numpy_other" or any(map(_calls_resolver, _texts(entry))):
                return True
            pending += filter(None, map(entry.link, entry.stored.children or ()))
    return False


def _held(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """The texts of plain items whose calls no other item can steer, as in `${eval:${x}}`."""
    if type(value) is str and not _has_nested(value):
        yield path, value
    elif type(value) is dict:
        for name, each in zip(names.names_of(list(value)), value.values(), strict=True):
            yield from _held(each, paths.join(path, name))
    elif type(value) in _CONFIGS:
        for count, each in enumerate(value):
            yield from _held(each, paths.join(path, str(count)))


class _InPlace(Kind):
    """The contents of a config that cannot itself be replaced, such as the root of the target."""

    def get(self, obj: Any, key: Any) -> Any:
        return obj

    def put(self, obj: Any, key: Any, value: Any) -> None:
        vars(obj)["_content"] = vars(value)["_content"]
        obj._metadata.flags = value._metadata.flags
        obj._invalidate_flags_cache()
        for child in (_contents(obj) or {}).values():
            child._set_parent(obj)


class Config(Kind):
    """It is replaced whole. Only the outermost config that is saved has this type in the file."""

    mutable = False
    extra_types = MappingProxyType({"notes": list, "parent": (dict, list, tuple), "place": list})

    def __init__(self, name: str, plain: type) -> None:
        self.name, self._plain_class, self.sequence = name, plain, plain is not dict
        # The name that a resolver needs in `trusted`. The package admits it too.
        self._permit = trust.full_name(_CONFIGS[plain]), False

    def narrow(self, obj: Any) -> Kind:
        is_usual = _contents(obj) is not None and type(_place(obj)[0]) in _CONFIGS.values()
        return self if is_usual else OBJECT

    def class_of(self, obj: Any) -> type | None:
        return None

    def builder_for(self, node: Node) -> Kind | None:
        return OBJECT if node.type == "object" else None

    def comes_with_package(self, cls: type) -> bool:
        return True

    def is_stored_once(self, parts: Parts) -> bool:
        return True

    def copies_itself(self, obj: Any) -> bool:
        return True

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        """The values that are objects, such as enums, or tensors under `allow_objects`."""
        values = ((keys, node._value()) for keys, node in _nodes(obj) if _contents(node) is None)
        return [(keys, value) for keys, value in values if type(value) not in atoms.ENCODERS]

    def replaced(self, obj: Any, changes: dict[Any, Any]) -> Any:
        for keys, node in _nodes(obj):
            if keys in changes:
                node._val = changes[keys]
        return obj

    def split(self, obj: Any) -> Parts:
        notes: list[dict[str, Any]] = []
        extras: dict[str, Any] = {"notes": notes}
        root, place = _place(obj)
        if place and _interpolations(obj) and any(keys == place for keys, _ in _nodes(root)):
            parent, kept = _plain(root, (), notes, place), _mentioned(root, place[0])
            if type(parent) is dict:
                parent = {key: each for key, each in parent.items() if key in kept}
            notes[:] = [note for note in notes if kept.issuperset(note["keys"][:1])]
            extras.update(parent=parent, place=list(place))
        else:
            place = ()
            inherited = {flag: obj._get_flag(flag) for flag in _FLAGS if obj is not root}
            if flags := {flag: state for flag, state in inherited.items() if state is not None}:
                notes.append({"keys": [], **flags})
        items = _plain(obj, place, notes)
        return Parts(dict(enumerate(items)) if self.sequence else items, extras)

    def survey(self, survey: Survey, node: Node, path: str) -> Role:
        is_built = node in survey.groups  # a selected part of it is only a dict
        for below, text in _hazards(Entry(survey.file, node, path), survey)[:1] if is_built else ():
            why = "calls a resolver" if text else "is no plain value"
            where = paths.join(paths.logical(path), below)
            survey.names.setdefault(self._permit, f"{where}, which {why}")
        return Role.FREE

    def instead_of_object(self, parts: Parts) -> Any:
        return self._plain_class(parts.items.values() if self.sequence else parts.items)

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        notes: dict[Keys, Any] = {}
        for note in parts.extras.get("notes", ()):
            notes.setdefault(tuple(note["keys"]), {}).update(note)
        place = tuple(parts.extras.get("place", ()))
        own = {place: self.instead_of_object(parts)}
        made = _node(parts.extras.get("parent"), (), None, notes, own)
        for key in place:
            made = (_contents(made) or {})[key]
        return made

    def admit(self, allowed: trust.Trust, obj: Any) -> None:
        """Lets a file name the classes of a config that the target holds."""
        super().admit(allowed, obj)
        # A config that is stored as an `object` is not screened for resolvers. It names
        # `typing.Any`, so a caller who has chosen to restore one has trusted that.
        admits_nodes = allowed.find("typing.Any", as_value=True) is not None
        for _, node in _nodes(_place(obj)[0]):
            own = (type(node), type(node._metadata)) if admits_nodes else ()
            for cls in filter(None, (*own, _class_in(node))):
                allowed.admit(cls)

    def match(self, matcher: Matcher, site: Site) -> None:
        if site.entry is None:
            matcher.replace(site)
            return
        matcher.coverage.consume(site.entry)
        entry, survey = site.entry.resolved(), matcher.plan.values.survey
        if not site.entry.is_intact:
            matcher.coverage.excuse(site.entry)
            matcher.findings.refuse(
                f"{paths.shown(site.path)} is a config, which is restored whole; select or rename "
                "all of it, or read a part of it with `load`"
            )
            return
        is_alike = entry.type == self.name
        if site.slot is None and (is_alike or entry.class_name == trust.full_name(type(site.obj))):
            site = site._replace(slot=Slot(_InPlace(), None, site.obj))
        self.admit(matcher.trust, site.obj)
        was_needed = self._permit in survey.names
        matcher.replace(site._replace(entry=entry))
        if is_alike and not was_needed and self._permit in survey.names:
            items, extras = self.split(site.obj)
            held = {*_held(self.instead_of_object(Parts(items, {})), "")}
            held.update(_held(extras.get("parent"), ".parent"))
            if held.issuperset(_hazards(entry, survey)):
                del survey.names[self._permit]

    def line_up(self, matcher: Matcher, site: Site) -> Iterator[tuple[str, Any, Any, Entry | None]]:
        """As an attribute it is a setting: compared, and taken only on request."""
        entry: Any = site.entry
        if entry.type == "object" and not (matcher.takes_attributes and _may_call(entry)):
            attributes.match_all(matcher, OBJECT, site, vars(site.obj), dict(entry.links()))
        elif matcher.takes_attributes and entry.is_whole:
            self.match(matcher, site)
        elif entry.is_whole and entry.type in (self.name, "dict", "list", "tuple"):
            # `load` would refuse the file, but a setting is no part of the state.
            with contextlib.suppress(FormatError, UnsupportedError):
                _compare(matcher, site, entry)
        return iter(())


def _compare(matcher: Matcher, site: Site, entry: Entry) -> None:
    hazards = _hazards(entry, Survey(matcher.file, None, rebuild=False))
    if all(text for _, text in hazards) and not holds_state(site.obj):
        [saved] = Decoder(matcher.file, Options(rebuild=False)).load(entry)
        if settings.differ(saved, own := _plain(site.obj, (), [])):
            matcher.findings.differs(site.path, saved, own)


_BY_PLAIN_CLASS = {
    plain: Config(f"{plain.__name__}_config", plain) for plain in (tuple, list, dict)
}
_KINDS = {_CONFIGS[plain]: kind for plain, kind in _BY_PLAIN_CLASS.items()}


def _choose(cls: type, kind: Kind) -> Kind:
    """A rule rather than a `base`, so that `register` takes these classes and outranks it."""
    return _KINDS.get(cls, kind) if kind is OBJECT else kind


registry.add([*_BY_PLAIN_CLASS.values(), _ClassName()], _choose)
