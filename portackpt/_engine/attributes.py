"""What a module, an optimizer or an array keeps in attributes, beside its state dict.

Arrays and stateful objects there are restored. Settings, which are plain numbers, strings and
flags, are only compared, unless the caller asks for them. Nothing has to fit: the final check names
what is left.
"""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any

from .._file import atoms, names, paths
from .._file.entry import Entry
from .._file.node import Node
from . import registry
from .coverage import holds_arrays, is_stateful, is_unit
from .decode import Decoder
from .findings import NOTHING, TAKE_SHAPE, describe, describe_node
from .kind import Kind
from .leaf import Leaf
from .plan import Stage
from .reading import Options
from .site import Site, Slot
from .turn import Turn
from .walk import holds_only_data, walk

if TYPE_CHECKING:
    from .match import Matcher

_NO_SETTING = object()
_BY_ITSELF = "put it in the tree beside the module when you save and restore"


def match_all(
    matcher: Matcher, kind: Kind, owner: Site, values: dict[str, Any], saved: dict[str, Entry]
) -> None:
    """`values` has the owner's attributes by their keys, and `saved` the file's by their names."""
    matcher.coverage.attributes += saved.values()
    above = owner.entry or owner.above

    def site_for(key: str, value: Any, entry: Entry | None) -> Site:
        path, slot = paths.join(owner.path, names.escape(key)), Slot(kind, key, owner.obj)
        return Site(value, path, slot, entry, above, False, True, owner.beside)

    for key, value in values.items():
        entry = saved.get(names.escape(key))
        if type(value) not in atoms.ENCODERS or (entry and _differ(_setting(entry), value)):
            matcher.agenda.add(Turn.ATTRIBUTES, matcher.match, site_for(key, value, entry))
    for name, entry in saved.items() if matcher.takes_attributes else ():
        key = names.unescape(name)
        is_free = key.isidentifier() and key[:2] != "__" and not hasattr(owner.obj, key)
        if is_free and holds_arrays(entry.stored):
            matcher.agenda.add(Turn.ATTRIBUTES, _create, matcher, site_for(key, None, entry))


def match(matcher: Matcher, kind: Kind, site: Site) -> None:
    entry, obj = site.entry, site.obj
    if entry is not None and entry.type == "unsupported":
        site, entry = site._replace(entry=None), None
    if isinstance(kind, Leaf):
        kind.match(matcher, site)
    elif entry is None:
        if site.above.is_whole:
            matcher.agenda.add(Turn.LAST, _report_absent, matcher, site)
    elif id(obj) in matcher.done:
        pass  # it is restored at another path
    elif kind.is_borrowed(site) and not matcher.takes_attributes:
        matcher.coverage.leave(site, "pass attributes=True to restore it too")
    elif kind.stateful:
        if is_stateful(entry.node) and (kind.opaque or _shows_state(entry)):
            kind.match(matcher, site._replace(is_attribute=False, is_given=True))
        else:
            matcher.coverage.leave(site, _BY_ITSELF)
    elif _is_vacant(obj) and entry.is_whole and holds_arrays(entry.stored):
        _create(matcher, site)
    elif kind.opaque or is_unit(entry) or (_is_setting(obj) and _setting(entry) is not _NO_SETTING):
        match_setting(matcher, site)
    elif kind.is_container and entry.is_whole and _has_other_keys(kind, site):
        _match_other_keys(matcher, kind, site)
    else:
        matcher.enter(kind, site)


def _shows_state(entry: Entry) -> bool:
    """Or else the file has only the parts that `load` rebuilds it from."""
    node = entry.stored
    return entry.is_attribute or any(node.items()) or "version" in node.attrs


def _has_other_keys(kind: Kind, site: Site) -> bool:
    entry: Any = site.entry
    own = kind.names([key for key, _ in kind.children(site.obj)])
    return set(own) != {name for name, _ in entry.links()}


def _match_other_keys(matcher: Matcher, kind: Kind, site: Site) -> None:
    """A list or a dict that has grown or shrunk."""
    entry: Any = site.entry
    if matcher.takes_attributes and holds_only_data(site.obj) and _can_create(matcher, entry):
        _take(matcher, site)
        return
    if not holds_arrays(entry.stored):
        sizes = len(list(entry.links())), len(list(kind.children(site.obj)))
        matcher.findings.differs(site.path, *(f"{size} items" for size in sizes))
    matcher.enter(kind, site)


def _report_absent(matcher: Matcher, site: Site) -> None:
    """What the target has and the file has not is no loss, but may be stale."""
    for path, obj, kind, _ in walk(
        site.obj, site.path, lambda each: type(each) in (tuple, list, dict)
    ):
        is_state = isinstance(kind, Leaf) or (kind.stateful and kind.name != "module")
        if is_state and id(obj) not in matcher.done and id(obj) not in matcher.arrays.paths:
            matcher.findings.differs(path, NOTHING, describe(obj))


def _can_create(matcher: Matcher, entry: Entry) -> bool:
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
        if node.type in ("unsupported", "callable", "rng") or (kind and kind.shows_state):
            return False
        name = (each.record or node).attrs.get("class")
        if name and matcher.trust.find(name, as_value=False) is None:
            return False
        pending += filter(None, map(each.link, node.children or ()))
    return True


def _create(matcher: Matcher, site: Site) -> None:
    """The target has a place for state that it makes late, such as `self.hidden = None`."""
    entry: Any = site.entry
    if _can_create(matcher, entry):
        matcher.findings.differs(site.path, describe_node(entry.node), f"{site.obj!r} until now")
        _take(matcher, site)
    else:
        matcher.coverage.leave(site, "build it in the target first, or pass its class in `trusted`")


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


def match_setting(matcher: Matcher, site: Site) -> None:
    """For a saved value, or one of the target, that `restore` does not go inside."""
    entry: Any = site.entry
    saved, current = _setting(entry), site.obj
    is_plain = _is_setting(current) or _is_vacant(current)
    if saved is _NO_SETTING and not (is_plain and entry.node is not None and entry.node.is_leaf):
        matcher.coverage.leave(site, "")
    elif saved is not _NO_SETTING and is_plain and not _differ(saved, current):
        pass
    elif matcher.takes_attributes and holds_only_data(current) and _can_create(matcher, entry):
        if is_plain or isinstance(registry.kind_of(current), Leaf):
            _take(matcher, site)
    elif entry.is_array:
        matcher.coverage.leave(site, TAKE_SHAPE)
    elif saved is not _NO_SETTING and is_plain:
        matcher.findings.differs(site.path, saved, current)
    elif isinstance(registry.kind_of(current), Leaf):
        matcher.findings.differs(site.path, NOTHING if saved is None else saved, describe(current))


def _is_vacant(value: Any) -> bool:
    if value is None:
        return True
    kind = registry.kind_of(value)
    return kind.is_container and all(_is_vacant(child) for _, child in kind.children(value))


def _is_setting(value: Any) -> bool:
    items = value if type(value) in (tuple, list) else [value]
    return all(type(item) in atoms.ENCODERS or _is_number(item) for item in items)


def _is_number(value: Any) -> bool:
    return registry.kind_of(value).name == "numpy_scalar"


def _setting(entry: Entry) -> Any:
    """The value of a scalar, or of a flat tuple or list of them."""
    node = entry.referent().stored
    saved_type = node.type
    try:
        if node.children is None and saved_type in atoms.DECODERS:
            return atoms.DECODERS[saved_type](node, entry.file.raw(node))
        if saved_type == "numpy_scalar":
            return Decoder(entry.file, Options()).load(Entry(entry.file, node, entry.path))[0]
        if saved_type not in ("tuple", "list") or "class" in node.attrs:
            return _NO_SETTING
        if node.children is None:
            items = atoms.unpack(node, entry.file.raw(node))
        elif all(
            child.type in atoms.DECODERS or child.type == "numpy_scalar"
            for _, child in node.items()
        ):
            items = [_setting(Entry(entry.file, child)) for _, child in node.items()]
        else:
            return _NO_SETTING
    except (ValueError, KeyError, struct.error):
        return _NO_SETTING  # `load` would refuse it, but it is no part of the state
    if any(item is _NO_SETTING for item in items):
        return _NO_SETTING
    return tuple(items) if saved_type == "tuple" else items


def _differ(saved: Any, current: Any) -> bool:
    """NaN is like NaN."""
    try:
        return bool(saved != current and repr(saved) != repr(current))
    except ValueError:  # Python does not print an integer of thousands of digits
        return True
