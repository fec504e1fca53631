"""What a module, an optimizer or an array keeps in attributes, beside its state dict.

Arrays and stateful objects there are restored. Settings, which are plain numbers, strings and
flags, are only compared, unless the caller asks for them. Nothing has to fit: the final check names
what is left.
"""

from __future__ import annotations

from typing import Any

from ..._engine import registry
from ..._engine.agenda import Turn
from ..._engine.coverage import is_stateful, is_unit
from ..._engine.findings import NOTHING, TAKE_SHAPE, describe
from ..._engine.kind import Kind
from ..._engine.leaf import Leaf
from ..._engine.match import Matcher
from ..._engine.plan import Stage
from ..._engine.site import Site, Slot
from ..._engine.walk import holds_only_data, walk
from ..._file import atoms, names, paths
from ..._file.descriptions import describe_node
from ..._file.entry import Entry
from ..._file.node import Node, holds_arrays
from . import settings
from .objects import Object

_BY_ITSELF = "put it in the tree beside the module when you save and restore"
_AS_ARRAY = "keep it as a plain array, or say how to store its class with portackpt.register"


def match_all(
    matcher: Matcher, kind: Kind, owner: Site, values: dict[str, Any], saved: dict[str, Entry]
) -> None:
    """`values` has the owner's attributes by their keys, and `saved` the file's by their names."""
    matcher.coverage.attributes += saved.values()
    above = owner.entry or owner.above

    def site_for(key: str, value: Any, entry: Entry | None) -> Site:
        path, slot = paths.join(owner.path, names.escape(key)), Slot(kind, key, owner.obj)
        matcher.plan.attributes.append(slot)
        return Site(value, path, slot, entry, above, False, _match, owner.beside)

    for key, value in values.items():
        entry = saved.get(names.escape(key))
        if type(value) not in atoms.ENCODERS or (entry and not settings.is_saved(entry, value)):
            matcher.agenda.add(Turn.ATTRIBUTES, matcher.match, site_for(key, value, entry))
    for name, entry in saved.items() if matcher.takes_attributes else ():
        key = names.unescape(name)
        is_free = key.isidentifier() and key[:2] != "__" and not hasattr(owner.obj, key)
        if is_free and holds_arrays(entry.stored):
            matcher.agenda.add(Turn.ATTRIBUTES, _create, matcher, site_for(key, None, entry))


def _match(matcher: Matcher, kind: Kind, site: Site) -> None:
    entry, obj = site.entry, site.obj
    if entry is None or entry.type == "unsupported":
        if isinstance(kind, Leaf):  # it may be a parameter, which an optimizer has to find
            kind.match(matcher, site._replace(entry=None))
        elif entry and hasattr(type(obj), "__array__"):
            matcher.findings.lost(site.path, "not stored", describe(obj), _AS_ARRAY)
        elif site.above.is_whole:
            matcher.agenda.add(Turn.LAST, _report_absent, matcher, site)
    elif isinstance(kind, Leaf) and (entry.is_array or entry.type == "numpy_scalar"):
        kind.match(matcher, site)
    elif id(obj) in matcher.done:
        pass  # it is restored at another path
    elif kind.is_borrowed(site) and not matcher.takes_attributes:
        matcher.coverage.leave(site, "pass attributes=True to restore it too")
    elif kind.stateful:
        if is_stateful(entry.node) and (kind.opaque or _shows_state(entry)):
            kind.match(matcher, site._replace(as_attribute=None, is_given=True))
        elif kind.name == "stateful" and not holds_arrays(entry.stored) and _has_no_state(obj):
            matcher.coverage.excuse(entry)
        else:
            matcher.coverage.leave(site, _BY_ITSELF)
    elif settings.is_vacant(obj) and entry.is_whole and holds_arrays(entry.stored):
        _create(matcher, site)
    elif isinstance(kind, Leaf) or settings.is_setting(obj):
        _match_setting(matcher, kind, site, entry)
    elif kind.opaque or is_unit(entry):
        _match_value(matcher, site, entry)
    elif kind.is_container and matcher.takes_attributes and _has_other_keys(kind, site, entry):
        _match_value(matcher, site, entry, or_else=kind)
    elif isinstance(kind, Object) and kind.has_other_state(obj, entry):
        kind.match(matcher, site)
    elif kind.mutable and not kind.is_container:  # a helper object
        own = {key: value for key, value in kind.children(obj) if isinstance(key, str)}
        match_all(matcher, kind, site, own, dict(entry.links()))
    else:
        matcher.enter(kind, site)


def _shows_state(entry: Entry) -> bool:
    """Or else the file has only the parts that `load` rebuilds it from."""
    node = entry.stored
    return entry.is_attribute or any(node.items()) or "version" in node.attrs


def _has_no_state(obj: Any) -> bool:
    try:
        return len(obj.state_dict()) == 0
    except Exception:  # then nobody can tell
        return False


def _has_other_keys(kind: Kind, site: Site, entry: Entry) -> bool:
    own = kind.names([key for key, _ in kind.children(site.obj)])
    return set(own) != {name for name, _ in entry.links()}


def _match_setting(matcher: Matcher, kind: Kind, site: Site, entry: Entry) -> None:
    saved, is_array = settings.read(matcher, entry), isinstance(kind, Leaf)
    if saved is settings.OTHER:
        has_settings = kind.is_container and not (is_unit(entry) or holds_arrays(entry.stored))
        _match_value(matcher, site, entry, kind if has_settings else None)
    elif is_array or settings.differ(saved, site.obj):
        if matcher.takes_attributes and entry.is_whole and holds_only_data(site.obj):
            _take(matcher, site)
        else:
            matcher.findings.differs(site.path, saved, describe(site.obj) if is_array else site.obj)


def _match_value(matcher: Matcher, site: Site, entry: Entry, or_else: Kind | None = None) -> None:
    """The file has something of another form. On request it takes the place of the target's."""
    is_data = entry.is_whole and holds_only_data(site.obj) and holds_arrays(entry.stored)
    can_take = is_data and _can_create(matcher, entry)
    if can_take and matcher.takes_attributes:
        _take(matcher, site)
    elif or_else:
        matcher.enter(or_else, site)
    else:
        matcher.coverage.leave(site, TAKE_SHAPE if can_take else "")


def _report_absent(matcher: Matcher, site: Site) -> None:
    """What the target has and the file has not is no loss, but may be stale."""
    held = walk(site.obj, site.path, lambda each: registry.kind_of(each).is_container)
    for path, obj, kind, _ in held:
        is_state = isinstance(kind, Leaf) or (kind.stateful and kind.name != "module")
        if is_state and id(obj) not in matcher.done and id(obj) not in matcher.arrays.paths:
            matcher.findings.differs(path, NOTHING, describe(obj))


def _can_create(matcher: Matcher, entry: Entry, *, if_trusted: bool = False) -> bool:
    """An optimizer and the like are bound to others, so they are the caller's to build."""
    seen: set[Node] = set()
    pending = [entry]
    while pending:
        each = pending.pop().referent()
        node = each.stored
        if node in seen or node in matcher.objects:
            continue
        seen.add(node)
        kind = registry.named(node.type)
        if node.type == "callable":
            if matcher.trust.find(each.file.text(node, each.path), as_value=True) is None:
                return False
        elif node.type in ("unsupported", "rng") or (kind and kind.shows_state):
            return False
        name = (each.record or node).attrs.get("class")
        if name and not if_trusted and matcher.trust.find(name, as_value=False) is None:
            return False
        pending += filter(None, map(each.link, node.children or ()))
    return True


def _create(matcher: Matcher, site: Site) -> None:
    """The target has a place for state that it makes late, such as `self.hidden = None`."""
    entry: Any = site.entry
    if _can_create(matcher, entry):
        matcher.findings.differs(site.path, describe_node(entry.node), f"{site.obj!r} until now")
        _take(matcher, site)
    elif _can_create(matcher, entry, if_trusted=True):
        matcher.coverage.leave(site, "build it in the target first, or pass its class in `trusted`")
    else:
        matcher.coverage.leave(site, "build it in the target first")


def _take(matcher: Matcher, site: Site) -> None:
    slot: Any = site.slot
    matcher.replace(site)
    if site.beside is not None:
        matcher.agenda.add(Turn.LAST, _put_beside, matcher, site._replace(obj=None))
    kind, holder = slot.anchor.kind, slot.anchor.holder
    if matcher.takes_attributes:  # a setting may name code, such as a kernel to download
        matcher.load(Stage.STATEFUL, {}, lambda _: kind.vet(holder), is_own_code=True)


def _put_beside(matcher: Matcher, site: Site) -> None:
    entry: Any = site.entry
    matcher.arrays.put_on(entry, matcher.arrays.device_of(site.beside, site.path))
