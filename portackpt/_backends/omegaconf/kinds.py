"""Enters OmegaConf's kinds."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterable, Iterator
from types import MappingProxyType
from typing import Any

from omegaconf._utils import is_structured_config

from ..._engine import registry, slot, trust
from ..._engine.capabilities import Assigns, CopiesItself, HasPlainForm, ReadsOtherTypes
from ..._engine.decode import Decoder, Decodes
from ..._engine.encode import Encoder, Encodes
from ..._engine.findings import Matched, Refusal
from ..._engine.kind import Atom, Kind, Parts, Role, Unstorable
from ..._engine.options import Options
from ..._engine.planner import Child, Matches, Planner
from ..._engine.site import Site
from ..._engine.survey import Survey, Surveys
from ..._engine.trust import NeedsClasses
from ..._engine.walk import holds_state
from ..._errors import FormatError, UnsupportedError
from ..._file import atoms, paths
from ..._file.entry import Entry
from ..._file.node import Node
from ..._report import Difference
from ..python import attributes, settings
from ..python.objects import OBJECT
from .nodes import (
    CONFIGS,
    FLAGS,
    Class,
    Keys,
    class_in,
    contents_of,
    from_plain,
    interpolations,
    mentioned,
    nodes_in,
    place_of,
    to_plain,
)
from .resolvers import hazards_in, held_texts, may_call


class _ClassName(Atom, Encodes, Decodes):
    """Unlike the attribute `class`, it is ignored where it is not trusted."""

    name = "config_class"
    base = Class

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        return atoms.text(self.name, trust.full_name(obj.cls))

    def decode(self, decoder: Decoder, entry: Entry) -> Any:
        name = decoder.text(entry)
        cls = decoder.options.trust.find(name, as_value=False) if decoder.options.rebuild else None
        is_known = isinstance(cls, type) and (
            issubclass(cls, enum.Enum) or is_structured_config(cls)
        )
        return Class(cls) if is_known else name


class Config(
    Encodes, Surveys, Matches, Assigns, HasPlainForm, ReadsOtherTypes, NeedsClasses, CopiesItself
):
    """It is restored whole. Only the outermost config that is saved has this type in the file."""

    mutable = False
    is_shared = trusted_with_package = True
    extra_types = MappingProxyType({"notes": list, "parent": (dict, list, tuple), "place": list})
    names_class = False

    def __init__(self, name: str, plain: type) -> None:
        self.name, self._plain_class, self.sequence = name, plain, plain is not dict
        # The name that a resolver needs in `trusted`. The package allows it too.
        self._permit = trust.full_name(CONFIGS[plain]), False

    def narrow(self, obj: Any) -> Kind:
        is_usual = contents_of(obj) is not None and type(place_of(obj)[0]) in CONFIGS.values()
        return self if is_usual else OBJECT

    def builder_for(self, node: Node) -> Kind | None:
        return OBJECT if node.type == "object" else None

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        """The values that are objects, such as enums, or tensors under `allow_objects`."""
        values = ((keys, n._value()) for keys, n in nodes_in(obj) if contents_of(n) is None)
        return [(keys, value) for keys, value in values if type(value) not in atoms.ENCODERS]

    def replaced(self, obj: Any, changes: dict[Any, Any]) -> Any:
        for keys, node in nodes_in(obj):
            if keys in changes:
                node._val = changes[keys]
        return obj

    def encode(self, encoder: Encoder, obj: Any, path: str) -> None:
        """A model often holds one section of the run's config."""
        outer = obj
        while encoder.is_hidden and (outer := vars(outer).get("_parent")) is not None:
            if encoder.exclusion.path_of(outer) is not None:
                raise Unstorable("excluded from the file")

    def split(self, obj: Any) -> Parts:
        notes: list[dict[str, Any]] = []
        extras: dict[str, Any] = {"notes": notes}
        root, place = place_of(obj)
        if place and interpolations(obj) and any(keys == place for keys, _ in nodes_in(root)):
            parent, kept = to_plain(root, (), notes, place), mentioned(root, place[0])
            if type(parent) is dict:
                parent = {key: each for key, each in parent.items() if key in kept}
            notes[:] = [note for note in notes if kept.issuperset(note["keys"][:1])]
            extras.update(parent=parent, place=list(place))
        else:
            place = ()
            inherited = {flag: obj._get_flag(flag) for flag in FLAGS if obj is not root}
            if flags := {flag: state for flag, state in inherited.items() if state is not None}:
                notes.append({"keys": [], **flags})
        items = to_plain(obj, place, notes)
        return Parts(dict(enumerate(items)) if self.sequence else items, extras)

    def survey(self, survey: Survey, node: Node, path: str) -> Role:
        # A selected part of it is only a dict.
        is_built = node in survey.groups and node not in survey.options.vouched
        hazards = hazards_in(Entry(survey.file, node, path), survey) if is_built else []
        for below, text in hazards[:1]:
            why = "calls a resolver" if text else "is not a plain value"
            where = paths.join(paths.logical(path), below)
            survey.names.setdefault(self._permit, f"{where}, which {why}")
        return Role.FREE

    def plain_form(self, parts: Parts) -> Any:
        return self._plain_class(parts.items.values() if self.sequence else parts.items)

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        notes: dict[Keys, Any] = {}
        for note in parts.extras.get("notes", ()):
            notes.setdefault(tuple(note["keys"]), {}).update(note)
        place = tuple(parts.extras.get("place", ()))
        own = {place: self.plain_form(parts)}
        made = from_plain(parts.extras.get("parent"), (), None, notes, own)
        for key in place:
            made = (contents_of(made) or {})[key]
        return made

    def allow_classes(self, allowed: trust.Trust, obj: Any) -> None:
        """Lets a file name the classes of a config that the target holds."""
        # A config that is stored as an `object` is not checked for resolvers. It names
        # `typing.Any`, so a caller who has chosen to restore one has trusted that.
        allows_nodes = allowed.find("typing.Any", as_value=True) is not None
        for _, node in nodes_in(place_of(obj)[0]):
            own = (type(node), type(node._metadata)) if allows_nodes else ()
            for cls in filter(None, (*own, class_in(node))):
                allowed.allow(cls)

    def assign(self, obj: Any, saved: Any) -> None:
        vars(obj)["_content"] = vars(saved)["_content"]
        obj._metadata.flags = saved._metadata.flags
        obj._invalidate_flags_cache()
        for child in (contents_of(obj) or {}).values():
            child._set_parent(obj)

    def match(self, planner: Planner, site: Site) -> None:
        if site.entry is None:
            planner.replace(site)
            return
        entry, allowed = site.entry.resolved(), planner.request.trust
        planner.report(Matched(site.entry))
        if not site.entry.is_intact:
            problem = (
                f"{paths.shown(site.path)} is an OmegaConf config, which can only be restored whole"
            )
            remedy = "select or rename all of it, or read a part of it with `load`"
            planner.report(Refusal(problem, remedy, site.entry))
            return
        is_alike = entry.type == self.name
        is_twin = is_alike or entry.class_name == trust.full_name(type(site.obj))
        if is_twin and (site.slot is None or site.is_given):
            site = site._replace(slot=slot.contents_of(site.obj))
        planner.replace(site._replace(entry=entry))
        if is_alike and (hazards := hazards_in(entry, Survey(entry.file, Options()))):
            items, extras = self.split(site.obj)
            held = {*held_texts(self.plain_form(Parts(items, {})), "")}
            held.update(held_texts(extras.get("parent"), ".parent"))
            allowed.vouched.update([entry.stored] if held.issuperset(hazards) else ())

    def pair_children(self, planner: Planner, site: Site) -> Iterator[Child]:
        """As an attribute it is a setting: compared, and taken only on request."""
        entry: Any = site.entry
        if entry.type == "object" and not (planner.request.takes_attributes and may_call(entry)):
            attributes.match_all(planner, OBJECT, site, vars(site.obj), dict(entry.links()))
        elif planner.request.takes_attributes and entry.is_whole:
            self.match(planner, site)
        elif entry.is_whole and entry.type in (self.name, "dict", "list", "tuple"):
            # `load` would refuse the file, but a setting is no part of the state.
            with contextlib.suppress(FormatError, UnsupportedError):
                _compare(planner, site, entry)
        return iter(())


def _compare(planner: Planner, site: Site, entry: Entry) -> None:
    hazards = hazards_in(entry, Survey(entry.file, Options()))
    if all(text for _, text in hazards) and not holds_state(site.obj):
        [saved] = Decoder(planner.request.file, Options(rebuild=False)).load(entry)
        if settings.differ(saved, own := to_plain(site.obj, (), [])):
            planner.report(Difference(site.path, saved, own))


_BY_PLAIN_CLASS = {
    plain: Config(f"{plain.__name__}_config", plain) for plain in (tuple, list, dict)
}
_KINDS = {CONFIGS[plain]: kind for plain, kind in _BY_PLAIN_CLASS.items()}


def _choose(cls: type, kind: Kind) -> Kind:
    """A rule rather than a `base`, so that `register` takes these classes and outranks it."""
    return _KINDS.get(cls, kind) if kind is OBJECT else kind


registry.add([*_BY_PLAIN_CLASS.values(), _ClassName()], _choose)
