"""Plain data in the target, such as a list of losses: it takes the saved contents, whatever their
keys, and stays the same object. So does what is mutable inside it.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._file import atoms, paths
from .._file.entry import Entry
from .._file.node import WITHHELD
from . import registry, trust
from .agenda import MatchPhase
from .kind import Kind
from .leaf import Leaf
from .plan import Replace
from .site import Site, Slot
from .walk import has_identity, walk

if TYPE_CHECKING:
    from .match import Matcher


class _Contents(Kind):
    def get(self, obj: Any, key: Any) -> Any:
        return obj

    def put(self, obj: Any, key: Any, value: Any) -> None:
        registry.kind_of(obj).assign(obj, value)


_CONTENTS = _Contents()


def contents_of(obj: Any) -> Slot:
    """Putting a value there gives `obj` that value's contents."""
    return Slot(_CONTENTS, None, obj)


def match(matcher: Matcher, kind: Kind, site: Site) -> None:
    entry = site.entry
    if entry is None or entry.node is None or not entry.is_intact:
        matcher.replace(site)
    elif kind.can_assign(site.obj, entry) and (site.is_given or site.may_change(kind)):
        _assign(matcher, kind, site, entry)
    elif (site.is_given and _is_tuple_to_enter(kind, site.obj, entry)) or _has_secret(kind, entry):
        matcher.enter(kind, site)
    elif kind.is_container and not site.is_given and kind.is_saved(site.obj, entry):
        matcher.coverage.excuse(entry)  # a copy would only part it from whoever else has it
        matcher.findings.restored(site.path, entry.path)
    else:
        matcher.replace(site)


def _has_secret(kind: Kind, entry: Entry) -> bool:
    """Then it is restored item by item, since the file has none to put in the target's place."""
    return kind.is_container and any(WITHHELD in n.attrs for _, n in paths.walk(entry.stored))


def _is_tuple_to_enter(kind: Kind, obj: Any, entry: Entry) -> bool:
    return (
        kind.name == entry.type == "tuple"
        and len(obj) == len(list(entry.stored.items()))
        and any(has_identity(visit.kind) for visit in walk(obj))
    )


def _assign(matcher: Matcher, kind: Kind, site: Site, entry: Entry) -> None:
    obj, node = site.obj, entry.stored
    if id(obj) in matcher.kept:
        if matcher.kept[id(obj)] is node:
            matcher.coverage.consume(entry)
        else:  # it was two objects when it was saved
            matcher.replace(site)
        return
    matcher.kept[id(obj)] = node
    # Whatever refers to the node gets the target's object, so its contents are made from a copy.
    matcher.objects.setdefault(node, obj)
    contents = copy.copy(node)
    if staying := dict(_staying(matcher, kind, site, entry)):
        standing = {name: matcher.stand_in(value) for name, value in staying.items()}
        contents.children = {**(node.children or {}), **standing}
    if "class" in node.attrs and (cls := kind.class_of(obj)):
        contents.attrs = {**node.attrs, "class": trust.full_name(cls)}
    saved = Entry(entry.file, contents, entry.path)
    matcher.coverage.consume(entry)
    matcher.coverage.cover(node)
    matcher.findings.restored(site.path, entry.path)
    matcher.plan.values.survey.add(saved)
    matcher.plan.replacements.append(Replace(saved, contents_of(obj), bool(site.as_attribute)))
    kind.admit(matcher.trust, obj)


def _staying(matcher: Matcher, kind: Kind, site: Site, entry: Entry) -> Iterator[tuple[str, Any]]:
    """The children that the saved contents leave in their places, to be matched by themselves."""
    obj, node = site.obj, entry.stored
    children = {} if kind.opaque else dict(kind.children(obj))
    # The items of a log or a replay buffer are not what they were, and may be views of the data.
    is_log = kind.name == "deque" or (kind.sequence and len(children) != len(list(node.items())))
    for name, (key, child) in zip(kind.names(list(children)), children.items(), strict=True):
        if kind.is_container and type(child) in (bool, int, float):
            continue
        is_position = name.startswith("@=") and any(has_identity(v.kind) for v in walk(key))
        found = None if is_position or is_log else entry.link(name)
        below = site.child(kind, name, key, child, found)._replace(as_attribute=None)
        if not kind.shows_children(obj) or not _is_matched_by_itself(kind, below):
            matcher.let_go(found, child, below.path)
            continue
        if found:
            matcher.agenda.add(MatchPhase.TREE, matcher.match, below)
        # An array that gets new memory is not held on to.
        is_let_go = found and isinstance(registry.kind_of(child), Leaf) and not below.is_given
        yield name, None if is_let_go else child
    if kind.is_container and any(name[0] == "." for name in node.children or ()):
        extras = kind.split(obj).extras.items()  # such as a defaultdict's factory
        yield from ((f".{name}", each) for name, each in extras if callable(each))


def _is_matched_by_itself(kind: Kind, child: Site) -> bool:
    """Or else it comes, or goes, with the saved contents.

    An attribute that the class has gained since the save stays, unless its methods create it.
    """
    if child.entry is None:
        return not kind.is_container and not (child.held_as and child.held_as.is_late)
    is_value = type(child.obj) in atoms.ENCODERS and WITHHELD not in child.entry.stored.attrs
    return child.entry.type != "reference" and not is_value
